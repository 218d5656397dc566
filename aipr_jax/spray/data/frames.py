"""From files to the network's input: square images on one fixed scale of brightness."""

from collections.abc import Iterable

import numpy as np
from PIL import Image

from aipr_jax.errors import InputError
from aipr_jax.io.images import Page, Picture, read_picture


def read_square(page: Page, size: int) -> tuple[Picture, float]:
    """The whole image at (size, size), since a crop could lose the injector; and its brightest count before that."""
    counts, bits = read_picture(page, upright=True)
    resized = Image.fromarray(counts).resize((size, size), Image.Resampling.BILINEAR, reducing_gap=2.0)
    return Picture(np.asarray(resized), bits), float(counts.max())


def white(bits: int) -> float:
    if not 1 <= bits <= 32:
        raise InputError(f"--bits must be from 1 to 32, not {bits}")
    return 2.0**bits - 1


def bits_for(brightest: Iterable[float], least: int = 1) -> int:
    """The smallest usual depth that holds these counts. Floats from 0 to 1 count as one bit."""
    top = max(brightest)
    if 0 < top < 2 and least > 1:
        raise InputError(f"the counts only reach {top:.3g}: state --bits 1 if 1 is white, or else the camera's depth")
    return next((bits for bits in (1, 8, 10, 12, 14, 16, 24) if bits >= least and top <= white(bits)), 32)
