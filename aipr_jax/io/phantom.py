"""Phantom .cine recordings, flipped and turned as the camera's software exports them."""

import logging
from pathlib import Path

import numpy as np

from aipr_jax.errors import InputError
from aipr_jax.io.recording_file import RecordingFile, import_extra

log = logging.getLogger(__name__)

_JPEG, _MOSAIC = 1, 2  # the file header's `Compression`
_PACKED_10_BITS = 256  # the bitmap header's
_STAMP_ERROR = 2e-6  # seconds; time stamps count microseconds
_CLOCK_ERROR = 1e-4  # of a rate


def _rate_and_step(stated: float, times: np.ndarray) -> tuple[float | None, int]:
    """From the header's rate and the frames' time stamps, which are right where a camera follows an outside clock."""
    steps = np.diff(times)
    if not len(steps) or steps.min() <= 0:
        return stated, 1
    if np.ptp(steps) > 2 * _STAMP_ERROR + 0.1 * steps.min():  # bursts, or a rate that changes
        return None, 1
    step = max(1, round(steps.mean() * stated))
    if stated and abs(steps.sum() - len(steps) * step / stated) < _STAMP_ERROR + _CLOCK_ERROR * steps.sum():
        return stated, step
    return float(1 / steps.mean()), 1


def open_cine(path: Path) -> RecordingFile:
    """The frames of a Phantom .cine file."""
    cine = import_extra("pims.cine", "phantom", path).Cine(str(path))
    setup = cine.setup_fields_dict
    if cine.bitmapinfo_dict["bi_compression"] == _PACKED_10_BITS:
        raise InputError(f"{path}: packed 10-bit counts are not linear in the light; save the cine unpacked")
    if cine.compression == _JPEG:
        raise InputError(f"{path}: a cine of JPEG images is not read; save it as Cine Raw")
    if cine.compression == _MOSAIC:  # pims refuses a colour sensor's raw counts, which are stored just as grey ones
        cine.header_dict["compression"] = setup["cfa"] = 0
    flips = tuple(axis for axis, flag in enumerate(("b_flip_v", "b_flip_h")) if setup[flag])
    turns = setup.get("rotate", 0) // 90  # anticlockwise
    if flips or turns:
        log.info("%s: the images are flipped or turned, as its header says", path)
    bits = min(setup.get("real_bpp") or 16, 8 * cine.pixel_type.itemsize)
    timing = _rate_and_step(cine.frame_rate, np.array([cine.get_time_to_trigger(i) for i in range(len(cine))]))

    def read(index: int) -> np.ndarray:
        return np.rot90(np.flip(np.asarray(cine[index]), flips), turns)

    return RecordingFile(len(cine), int(np.prod(cine.frame_shape)), read, bits, *timing)
