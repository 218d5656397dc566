"""From files to the network's input: square images on one fixed scale of brightness."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
from PIL import Image

from aipr_jax.errors import InputError
from aipr_jax.io.images import Page, Picture, read_picture
from aipr_jax.spray.data.recordings import find_recordings, spread

_AVERAGED = 16  # frames of an empty recording


def read_square(page: Page, size: int) -> tuple[Picture, float]:
    """The whole image at (size, size), since a crop could lose the injector; and its brightest count before that."""
    counts, bits = read_picture(page, upright=True)
    resized = Image.fromarray(counts).resize((size, size), Image.Resampling.BILINEAR, reducing_gap=2.0)
    return Picture(np.asarray(resized), bits), float(counts.max())


def read_mask(path: Path) -> np.ndarray:
    """(rows, columns): true where the image is nearer to its own white than to black."""
    counts = read_picture(Page(path), upright=True).counts
    if not counts.max() > 0:
        raise InputError(f"{path}: the mask is black all over; white marks the pixels that are used")
    return counts > counts.max() / 2


def read_empty_frame(path: Path) -> Picture:
    """An image, or the mean of some frames of a recording or a folder."""
    pages = [page for recording in find_recordings(path) for page in recording.pages]
    pictures = [read_picture(pages[i], upright=True) for i in spread(len(pages), _AVERAGED)]
    if len({picture.counts.shape for picture in pictures}) > 1:
        raise InputError(f"{path}: the frames of a background must be of one size")
    return Picture(np.mean([picture.counts for picture in pictures], 0), pictures[0].bits)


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
