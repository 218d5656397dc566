"""Recordings as cameras write them: DaVis .im7, Photron .mraw, Phantom .cine and video, read a frame at a time."""

import functools
import importlib
import re
import struct
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple
from xml.etree import ElementTree

import imagecodecs
import numpy as np

from aipr_jax.errors import InputError
from aipr_jax.io.text import MAX_BYTES

PHOTRON_HEADERS = (".cihx", ".cih")
_VIDEO_FORMATS = {".avi": "avi", ".mp4": "mov", ".mov": "mov"}


class Recording(NamedTuple):
    frames: int
    pixels: int  # per frame
    read: Callable[[int], np.ndarray]  # stored counts, top row first: (rows, columns) or (rows, columns, 3)
    bits: int | None = None  # of the brightest possible count, where the file says
    rate: float | None = None  # the camera's frames per second, where the file says
    step: int = 1  # a recording can be saved with only every n-th frame


def is_recording(path: Path) -> bool:
    return path.suffix.lower() in _OPENERS


def open_recording(path: Path) -> Recording:
    status = path.stat()
    return _open(path.absolute(), status.st_mtime_ns, status.st_size)


@functools.lru_cache(16)  # a header can list every frame, and a video is decoded in order
def _open(path: Path, *_version: int) -> Recording:
    recording = _OPENERS[path.suffix.lower()](path)
    if recording.frames < 1:
        raise InputError(f"{path}: the recording holds no frames")
    return recording


def _extra(module: str, extra: str, path: Path) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(f'{path}: reading this format needs an extra: pip install "aipr_jax[{extra}]"') from error


def _open_davis(path: Path) -> Recording:
    with path.open("rb") as file:  # the library can only load a whole file
        _, _, content, _, columns, rows, planes, frames = struct.unpack("<4h4i", file.read(24))
    if path.suffix.lower() == ".vc7" or 1 <= content <= 6:
        raise InputError(f"{path}: this is a DaVis vector field, not a camera image; use the .im7 images")
    if planes != 1 or min(columns, rows) < 1 or frames > 256:
        raise InputError(f"{path}: not a DaVis camera image: it says {frames} frames of {columns}×{rows}×{planes}")
    library = _extra("readim7", "davis", path)

    @functools.cache
    def load() -> np.ndarray:
        return library.get_Buffer_andAttributeList(str(path))[0].array

    return Recording(frames, rows * columns, lambda index: load()[index])


def _beside(path: Path, suffixes: tuple[str, ...]) -> Path | None:
    names = (path.with_suffix(case) for suffix in suffixes for case in (suffix, suffix.upper()))
    return next((name for name in names if name.is_file()), None)


def _photron_header(path: Path) -> dict[str, str]:
    with path.open("rb") as file:
        text = file.read(MAX_BYTES).decode("utf-8", "replace")
    if path.suffix.lower() == ".cih":
        return dict(re.findall(r"^(.+?) : (.*?)\s*$", text, re.MULTILINE))
    tree = ElementTree.fromstring(text[text.index("<cih>") : text.index("</cih>") + 6])  # binary data surrounds it
    places = {
        "Record Rate(fps)": "recordInfo/recordRate",
        "Total Frame": "frameInfo/totalFrame",
        "Save Step": "frameInfo/skipFrame",
        "Image Width": "imageDataInfo/resolution/width",
        "Image Height": "imageDataInfo/resolution/height",
        "Color Type": "imageDataInfo/colorInfo/type",
        "Color Bit": "imageDataInfo/colorInfo/bit",
        "EffectiveBit Depth": "imageDataInfo/effectiveBit/depth",
        "EffectiveBit Side": "imageDataInfo/effectiveBit/side",
    }
    return {name: value for name, place in places.items() if (value := tree.findtext(place))}


def _open_photron(path: Path) -> Recording:
    described, data = _beside(path, PHOTRON_HEADERS), _beside(path, (".mraw",))
    if data is None:
        raise InputError(f"{path}: this is only a header; its data file {path.stem}.mraw is missing")
    if described is None:
        raise InputError(f"{path}: its header {path.stem}.cihx (or .cih) is missing")
    header = _photron_header(described)
    frames, rows, columns, stored, depth = (
        int(header[name]) for name in ("Total Frame", "Image Height", "Image Width", "Color Bit", "EffectiveBit Depth")
    )
    if header["Color Type"].lower() not in ("mono", "raw") or stored not in (8, 12, 16):
        raise InputError(f"{path}: {header['Color Type']} in {stored} bits is not read; save 8, 12 or 16-bit mono")
    size = rows * columns * stored // 8
    if data.stat().st_size != frames * size:
        raise InputError(f"{data}: {data.stat().st_size:,} bytes, where {described.name} describes {frames * size:,}")

    def read(index: int) -> np.ndarray:
        raw = np.fromfile(data, np.uint8, size, offset=index * size)
        counts = imagecodecs.packints_decode(raw.tobytes(), "u2", 12) if stored == 12 else raw.view(f"<u{stored // 8}")
        return counts.reshape(rows, columns)

    bits = min(depth, stored) if header["EffectiveBit Side"].lower() == "lower" else stored
    rate, step = float(header["Record Rate(fps)"]), max(1, int(header.get("Save Step", 1)))
    return Recording(frames, rows * columns, read, bits, rate, step)


def _open_phantom(path: Path) -> Recording:
    cine = _extra("pims.cine", "phantom", path).Cine(str(path))
    if cine.bitmapinfo_dict["bi_compression"] == 256:
        raise InputError(f"{path}: packed 10-bit counts are not linear in the light; save the cine unpacked")
    span = cine.get_time_to_trigger(len(cine) - 1) - cine.get_time_to_trigger(0)
    rate, step = cine.frame_rate, max(1, round(span * cine.frame_rate / max(1, len(cine) - 1)))
    bits = min(cine.setup_fields_dict.get("real_bpp") or 16, 8 * cine.pixel_type.itemsize)
    return Recording(len(cine), int(np.prod(cine.frame_shape)), lambda index: np.asarray(cine[index]), bits, rate, step)


def _open_video(path: Path) -> Recording:
    av, container_format = _extra("av", "video", path), _VIDEO_FORMATS[path.suffix.lower()]
    with av.open(str(path), format=container_format) as container:
        stream = container.streams.video[0]
        frames = sum(packet.size > 0 for packet in container.demux(stream))
        if frames < stream.frames:
            raise InputError(f"{path}: the video is truncated or has dropped frames: {frames} of {stream.frames}")
        pixels, deep = stream.width * stream.height, stream.format.components[0].bits > 8
        wanted = "gray16le" if deep else "gray" if stream.format.name == "gray" else "rgb24"

    def decode() -> Iterator[tuple[int, Any]]:
        with av.open(str(path), format=container_format) as container:
            yield from enumerate(container.decode(video=0))

    decoder, latest, lock = decode(), (-1, None), threading.Lock()

    def read(index: int) -> np.ndarray:
        nonlocal decoder, latest
        with lock:
            if index < latest[0]:
                decoder, latest = decode(), (-1, None)
            while latest[0] < index:
                latest = next(decoder)
            return latest[1].to_ndarray(format=wanted)  # type: ignore[attr-defined]

    return Recording(frames, pixels, read)  # a video's rate is that of playback, not of the camera


_OPENERS: dict[str, Callable[[Path], Recording]] = {
    **dict.fromkeys((".im7", ".vc7"), _open_davis),
    **dict.fromkeys((".mraw", *PHOTRON_HEADERS), _open_photron),
    ".cine": _open_phantom,
    **dict.fromkeys(_VIDEO_FORMATS, _open_video),
}
