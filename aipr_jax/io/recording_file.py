"""What every reader of a camera's own format gives."""

import importlib
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import numpy as np

from aipr_jax.errors import InputError


class RecordingFile(NamedTuple):
    """An open file of a camera maker's or a video format, whose frames are read on demand."""

    frames: int
    pixels: int  # per frame
    read: Callable[[int], np.ndarray]  # counts, top row first: (rows, columns) or (rows, columns, 3); may be masked
    bits: int | None = None  # of the brightest possible count, where the file says
    rate: float | None = None  # the camera's frames per second, where the file says
    step: int = 1  # a recording can be saved with only every n-th frame
    per_trigger: int | None = (
        None  # frames, where the file holds several cameras or exposures for each of many triggers
    )


def import_extra(module: str, extra: str, path: Path, what: str = "this format") -> ModuleType:
    """An optional module that `path` needs, or an error that names the `extra` to install."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(f'{path}: reading {what} needs an extra: pip install "aipr_jax[{extra}]"') from error
