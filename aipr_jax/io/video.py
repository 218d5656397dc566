"""Video files. Frames may be asked for in any order and by several threads, though they only decode forwards."""

import bisect
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from aipr_jax.errors import InputError
from aipr_jax.io.recording_file import RecordingFile, import_extra

CONTAINERS = {".avi": "avi", ".mp4": "mov", ".mov": "mov"}
_KEPT_PIXELS, _KEPT_FRAMES = 2**26, (16, 128)  # of the frames last decoded; fewest and most


class _Reader:
    def __init__(self, path: Path) -> None:
        self.path, self.av = path, import_extra("av", "video", path)
        with self._open() as container:
            stream = container.streams.video[0]
            packets = [(p.pts, p.is_keyframe, p.is_discard) for p in container.demux(stream) if p.size > 0]
            codec, stated = stream.codec_context, stream.frames
            self.pixels, self.bits = codec.width * codec.height, max(8, codec.format.components[0].bits)
            is_grey, is_reordered = codec.format.name == "gray", codec.has_b_frames
        # A video that was trimmed without encoding it again begins with packets that only prime the decoder.
        shown = [time for time, _, discarded in packets if not discarded]
        if len(shown) == len(packets) < stated:
            raise InputError(f"{path}: the video is truncated or has dropped frames: {len(packets)} of {stated}")
        self.frames, self.format = len(shown), f"gray{self.bits}le" if self.bits > 8 else "gray" if is_grey else "rgb24"
        is_timed = None not in shown and len(set(shown)) == len(shown)
        can_seek = is_timed and not (is_reordered and path.suffix.lower() == ".avi")  # whose times are of decoding
        self.places = {time: place for place, time in enumerate(sorted(shown))} if can_seek else {}
        self.starts = sorted((self.places[time], time) for time, is_key, _ in packets if is_key and time in self.places)
        self.room = int(np.clip(_KEPT_PIXELS // self.pixels, *_KEPT_FRAMES))
        self.kept: dict[int, Any] = {}
        self.decoder, self.latest, self.lock = self._decode(None), -1, threading.Lock()

    def _open(self) -> Any:
        return self.av.open(str(self.path), format=CONTAINERS[self.path.suffix.lower()])

    def _decode(self, time: int | None) -> Iterator[tuple[int, Any]]:
        """Frames with their places, from the start or from the key frame of that time."""
        with self._open() as container:
            if time is None:
                yield from enumerate(container.decode(video=0))
            else:
                container.seek(time, stream=container.streams.video[0])
                yield from ((self.places[frame.pts], frame) for frame in container.decode(video=0))

    def read(self, index: int) -> np.ndarray:
        with self.lock:
            if index not in self.kept:
                self._reach(index)
            return self.kept[index].to_ndarray(format=self.format)

    def _reach(self, index: int) -> None:
        known = bisect.bisect(self.starts, index, key=lambda start: start[0])
        place, time = self.starts[known - 1] if known else (0, None)
        if index <= self.latest or place > self.latest + self.room:
            self.decoder = self._decode(time if place else None)
        self.latest = self.frames  # so that the next read starts afresh, should this one fail
        for place, frame in self.decoder:
            self.kept.pop(place, None)
            self.kept[place] = frame
            if len(self.kept) > self.room:
                del self.kept[next(iter(self.kept))]
            if place == index:
                self.latest = index
                return
        raise InputError(f"{self.path}: the video is damaged: frame {index} of {self.frames} does not decode")


def open_video(path: Path) -> RecordingFile:
    """The frames of a video."""
    reader = _Reader(path)
    return RecordingFile(reader.frames, reader.pixels, reader.read, reader.bits)  # its rate is only that of playback
