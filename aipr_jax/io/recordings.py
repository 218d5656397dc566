"""Recordings as cameras write them, known by their suffix and read a frame at a time."""

import functools
from collections.abc import Callable
from pathlib import Path

from aipr_jax.errors import InputError
from aipr_jax.io import davis, phantom, photron, video
from aipr_jax.io.recording_file import RecordingFile

_OPENERS: dict[str, Callable[[Path], RecordingFile]] = {
    **dict.fromkeys((".im7", ".vc7"), davis.open_im7),
    **dict.fromkeys((".set", ".ims"), davis.open_set),
    **dict.fromkeys((".mraw", *photron.HEADERS), photron.open_mraw),
    ".cine": phantom.open_cine,
    **dict.fromkeys(video.CONTAINERS, video.open_video),
}


def is_recording(path: Path) -> bool:
    """Whether its suffix is that of a camera maker's format or a video."""
    return path.suffix.lower() in _OPENERS


def open_recording(path: Path) -> RecordingFile:
    """It stays open for later calls, until the file changes."""
    status = path.stat()
    return _open(path.absolute(), status.st_mtime_ns, status.st_size)


@functools.lru_cache(16)  # a header can list every frame, and a video is decoded in order
def _open(path: Path, *_version: int) -> RecordingFile:
    recording = _OPENERS[path.suffix.lower()](path)
    if recording.frames < 1:
        raise InputError(f"{path}: the recording holds no frames")
    return recording
