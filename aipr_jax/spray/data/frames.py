"""From files to the network's input: square images on one fixed scale of brightness."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from aipr_jax.errors import InputError, naming
from aipr_jax.io.images import Page, Picture, read_picture
from aipr_jax.spray.data.recordings import find_recordings, spread

_AVERAGED = 16  # frames of an empty recording
_SCALED = 2.0  # floats below this are taken to run from 0 to 1, with some noise past white


class Crop(NamedTuple):
    """The part of each frame that is used, in pixels."""

    left: int
    top: int
    width: int
    height: int
    frame_width: int  # of the frames that it was stated for
    frame_height: int

    def of(self, frame: np.ndarray) -> np.ndarray:
        size = f"{frame.shape[1]}×{frame.shape[0]}"
        if frame.shape != (self.frame_height, self.frame_width):
            raise InputError(f"it has {size} pixels, and the crop is for {self.frame_width}×{self.frame_height}")
        part = frame[self.top : self.top + self.height, self.left : self.left + self.width]
        if part.shape != (self.height, self.width):
            raise InputError(f"--crop {' '.join(map(str, self[:4]))} reaches past its {size} pixels")
        return part


class ImageCorrection(NamedTuple):
    """What is taken out of every image before the network sees it. Each is (size, size), from 0 to 1."""

    mask: Any = None  # 1 where pixels are used
    background: Any = None

    def masked(self, images: Any) -> Any:
        return images if self.mask is None else images * self.mask

    def apply(self, images: Any) -> Any:
        """For (..., size, size) NumPy or JAX arrays. The background's pattern goes, at each image's own light."""
        if self.background is None:
            return self.masked(images)
        median, background = images.__array_namespace__().median, self.masked(self.background)
        levels = [median(self.masked(own)[..., ::4, ::4], (-2, -1), keepdims=True) for own in (images, background)]
        light = (levels[0] + 0.01) / (levels[1] + 0.01)  # on black, that is 1
        return self.masked(images - light * (background - levels[1]))


def square(frame: np.ndarray, size: int, crop: Crop | None = None) -> np.ndarray:
    """All of a frame or its crop at (size, size), since cutting it square could lose the injector."""
    image = Image.fromarray(np.asarray(crop.of(frame) if crop else frame, np.float32))
    return np.asarray(image.resize((size, size), Image.Resampling.BILINEAR, reducing_gap=2.0))


def read_square(page: Page, size: int, crop: Crop | None = None) -> tuple[Picture, float]:
    """The `square` of a frame, and its brightest count before that."""
    counts, bits = read_picture(page, upright=True)
    with naming(page):
        return Picture(square(counts, size, crop), bits), float(counts.max())


def share_of_white(frame: np.ndarray, bits: int) -> np.ndarray:
    """A grey or colour frame from 0 to 1. 8-bit frames and floats to 1 say their own white; counts have `bits`."""
    if frame.ndim not in (2, 3) or frame.shape[2:] > (4,) or not frame.size or not np.isfinite(frame).all():
        raise InputError(f"expected frames of (rows, columns) finite numbers, and found the shape {frame.shape}")
    if frame.dtype == np.uint8:
        bits = 8
    elif frame.dtype.kind not in "iu" and frame.max() < _SCALED:
        bits = 1
    elif frame.max() > white(bits):
        raise InputError(f"counts reach {frame.max():.0f}, past the white of {bits} bits; state bits")
    grey = frame[..., : 3 if frame.shape[2] >= 3 else 1].mean(-1) if frame.ndim == 3 else frame
    return grey / np.float32(white(bits))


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


def read_correction(
    mask: Path | str | None, background: Path | str | None, size: int, crop: Crop | None, bits: int | None
) -> ImageCorrection:
    """From files that show whole frames. `bits` is for a background that leaves its depth open."""
    correction = ImageCorrection()
    if mask:
        used = read_mask(Path(mask))
        with naming(mask):
            correction = correction._replace(mask=np.float32(square(used, size, crop) > 0.999))
    if background:
        counts, own = read_empty_frame(Path(background))
        with naming(background):
            scaled = square(counts, size, crop) / np.float32(white(own or bits_for([counts.max()], bits or 1)))
        correction = correction._replace(background=scaled)
    return correction


def white(bits: int) -> float:
    """The brightest count of so many bits."""
    if not 1 <= bits <= 32:
        raise InputError(f"--bits must be from 1 to 32, not {bits}")
    return 2.0**bits - 1


def bits_for(brightest: Iterable[float], least: int = 1) -> int:
    """The smallest usual depth that holds these counts. Floats from 0 to 1 count as one bit."""
    top = max(brightest)
    if 0 < top < _SCALED and least > 1:
        raise InputError(f"the counts only reach {top:.3g}: state --bits 1 if 1 is white, or else the camera's depth")
    return next((bits for bits in (1, 8, 10, 12, 14, 16, 24) if bits >= least and top <= white(bits)), 32)
