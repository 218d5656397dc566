"""LaVision DaVis images: one .im7 file, or a whole set. Counts are scaled and masked as DaVis shows them."""

import functools
import struct
import threading
from pathlib import Path
from typing import Any

import numpy as np

from aipr_jax.errors import InputError
from aipr_jax.io.recording_file import RecordingFile, import_extra

_PLAIN = (0, -2, -3, -4)  # the contents that readim7 reads: counts of 8 or 16 bits, and float32
_VECTORS = range(1, 7)


def _as_shown(stored: np.ndarray, slope: float, offset: float, valid: np.ndarray | None) -> np.ndarray:
    counts = stored if (slope, offset) == (1, 0) else offset + slope * stored
    return counts if valid is None else np.ma.array(counts, mask=valid == 0)


def _from_lvpyio(frame: Any) -> np.ndarray:
    return _as_shown(frame.images[0], frame.scales.i.slope, frame.scales.i.offset, frame.masks[0])


def open_im7(path: Path) -> RecordingFile:
    """The frames of one DaVis image file."""
    with path.open("rb") as file:  # the libraries can only load a whole file
        _, _, content, _, columns, rows, planes, frames = struct.unpack("<4h4i", file.read(24))
    if path.suffix.lower() == ".vc7" or content in _VECTORS:
        raise InputError(f"{path}: this is a DaVis vector field, not a camera image; use the .im7 images")
    if planes != 1 or min(columns, rows) < 1 or frames > 256:
        raise InputError(f"{path}: not a DaVis camera image: it says {frames} frames of {columns}×{rows}×{planes}")
    if content not in _PLAIN:
        lvpyio = import_extra("lvpyio", "lavision", path, "DaVis images of float64, int32 or colour")
        buffer = functools.cache(lambda: lvpyio.read_buffer(str(path)))
        return RecordingFile(frames, rows * columns, lambda index: _from_lvpyio(buffer()[index]))
    readim7 = import_extra("readim7", "davis", path)
    load = functools.cache(lambda: readim7.get_Buffer_andAttributeList(str(path)))

    def read(index: int) -> np.ndarray:
        buffer, attributes = load()
        scale = attributes.get(f"FrameScaleI{index}") or attributes.get("_SCALE_I") or "1 0"
        slope, offset = map(float, scale.split()[:2])
        return _as_shown(buffer.array[index], slope, offset, None if buffer.mask is None else buffer.mask[index])

    return RecordingFile(frames, rows * columns, read)


def set_of(path: Path) -> Path:
    """For an .ims stream, the .set file that stands beside its folder, if it does. Any other path as it is."""
    if path.suffix.lower() != ".ims":
        return path
    described = Path(f"{path.parent if path.parent.name else path.absolute().parent}.set")
    return described if described.is_file() else path


def open_set(path: Path) -> RecordingFile:
    """The frames of a DaVis set."""
    if (path := set_of(path)).suffix.lower() == ".ims":
        raise InputError(f"{path}: a DaVis stream is read through {path.parent}.set, which is missing")
    if not path.with_suffix("").is_dir():
        raise InputError(f"{path}: this only describes a DaVis set; its folder {path.stem} is missing")
    lvpyio = import_extra("lvpyio", "lavision", path)
    if lvpyio.is_multiset(str(path)):
        raise InputError(f"{path}: this holds several DaVis sets; name one of those in {path.with_suffix('')}")
    triggers, lock = lvpyio.read_set(str(path)), threading.Lock()
    load = functools.lru_cache(4)(triggers.__getitem__)
    if not len(triggers):
        return RecordingFile(0, 0, load)
    first = load(0)
    if first[0].type_id != "ImageFrame" or len(first[0]) != 1:
        raise InputError(f"{path}: this DaVis set holds vectors or volumes, not camera images")

    def read(index: int) -> np.ndarray:
        with lock:
            return _from_lvpyio(load(index // len(first))[index % len(first)])

    pixels = max(frame.images[0].size for frame in first.frames)
    return RecordingFile(len(triggers) * len(first), pixels, read, per_trigger=len(first))
