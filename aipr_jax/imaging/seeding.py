"""How wide and how many the spots are: counted where they stand apart, and from the image's moments where not."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.spatial import KDTree

from aipr_jax.imaging.blobs import Blobs, ImageBlobs, find_blobs
from aipr_jax.imaging.filters import block_reduce
from aipr_jax.imaging.levels import Levels
from aipr_jax.imaging.spot_statistics import SpotStatistics, measure_spots
from aipr_jax.parallel import cores, in_threads

APART = 0.42  # `Seeding.contact` up to which blobs are mostly single particles: 0.06 ppp for a sigma of 0.75
_COUNTABLE = 0.2  # and up to which nearly all are
_HAZY = 0.27
_FAINTEST = 0.02  # of a typical particle's peak
CERTAIN = 5.0  # noise levels from which a blob is certainly no noise
_DIMMEST = 0.1  # of a typical blob; fainter ones are not counted
_SMOOTHING = 0.8  # of the spots' sigma; a little less than a matched filter, which parts neighbours better
_WIDEST = 1.7  # sigma in pixels that the moments and the fit take; wider spots are binned


class Seeding(NamedTuple):
    """How many and how wide a frame's spots are, and how much they touch."""

    spots: SpotStatistics  # in the images' own pixels
    binning: int  # pixels along each side that may be taken as one
    binned: SpotStatistics  # of images binned so, from their moments
    contact: float  # mean `Blobs.contact` of the brighter blobs

    @property
    def smoothing(self) -> float:
        """The sigma in pixels that suits blobs which are sharpened and matched."""
        return max(0.74 + 0.18 * self.haze, 0.5 * float(self.spots.sigma.mean()))

    @property
    def haze(self) -> float:
        """For `find_blobs`. The more blobs touch, the more of the faint light between them is other particles'."""
        return min(self.contact / _HAZY, 1.0)


def bin_images(images: Array, binning: int) -> Array:
    """Means of binning × binning pixels, over the last two axes."""
    return images if binning == 1 else block_reduce(images, binning, jnp.add, 0) / binning**2


def bin_mask(mask: np.ndarray, binning: int) -> np.ndarray:
    """True where all of binning × binning pixels are."""
    return mask if binning == 1 else np.asarray(block_reduce(jnp.asarray(mask), binning, jnp.logical_and, False))


def bin_levels(levels: Levels, binning: int) -> Levels:
    """The levels of images in which `binning` × `binning` pixels are averaged."""
    return levels._replace(noise=levels.noise / binning)


def frame_blobs(
    above: Array, valid: np.ndarray, levels: Levels, smoothing: float, haze: float | None = None
) -> list[ImageBlobs]:
    """Each camera's blobs, in typical peaks, from (cameras, rows, columns) counts above the background."""

    def find(j: int) -> ImageBlobs:
        peak = levels.peak[j]
        return find_blobs(np.asarray(above)[j] / peak, valid[j], smoothing, levels.noise[j] / peak, _FAINTEST, haze)

    return list(in_threads(find, range(len(valid)), cores()))


def _prominence(blobs: Blobs) -> np.ndarray:
    """Weights that pass over noise and faint flaws, however many."""
    return np.minimum(blobs.height, 1) ** 2 * np.where(blobs.contrast > CERTAIN, 1, 1e-3)


def _typical(values: np.ndarray, blobs: Blobs) -> float:
    return float(np.quantile(values, 0.5, weights=_prominence(blobs), method="inverted_cdf"))


def _count(blobs: Blobs, smoothing: float, pixels: int) -> tuple[list[float], int, float]:
    """Sigmas along columns and rows, the number of blobs, and that per pixel where they are."""
    sigma = [np.sqrt(max(_typical(blobs.spread[:, k, k], blobs) - 1.1 * smoothing**2, 0.25)) for k in range(2)]
    centres = blobs.centre[(blobs.contrast > CERTAIN) & (blobs.height > _DIMMEST * _typical(blobs.height, blobs))]
    if len(centres) < 20:
        return sigma, len(centres), len(centres) / pixels
    return sigma, len(centres), 8.67 / np.pi / np.median(KDTree(centres).query(centres, [10])[0]) ** 2


def measure_seeding(above: Array, valid: np.ndarray, region: np.ndarray, levels: Levels) -> Seeding:
    """From (cameras, rows, columns) counts above the background, within the `region` of the `valid` pixels."""
    for binning in (1, 2, 3):
        masks = bin_mask(valid, binning), bin_mask(region, binning)
        binned = measure_spots(bin_images(above, binning), *masks, bin_levels(levels, binning))
        if binned.sigma.mean() < _WIDEST:
            break
    sigma = np.sqrt((binning * binned.sigma) ** 2 - (binning**2 - 1) / 12)
    spots, smoothing = (
        binned._replace(sigma=sigma, ppp=binned.ppp / binning**2),
        _SMOOTHING * max(float(sigma.mean()), 0.75),
    )
    for attempt in range(3):  # grain and flat tops make the moments' sigma too small
        views = frame_blobs(above, region, levels, smoothing)
        if min(len(view.blobs.height) for view in views) < 2:
            return Seeding(spots, binning, binned, 0.0)
        blobs = Blobs(*map(np.concatenate, zip(*(view.blobs for view in views), strict=True)))
        contact = float(np.average(blobs.contact, weights=_prominence(blobs)))
        suited = _SMOOTHING * np.sqrt(max(_typical(blobs.area, blobs) - 1.1 * smoothing**2, 0.25))
        if contact > APART or suited < 1.15 * smoothing or attempt == 2:
            break
        smoothing = float(suited)
    each = (_count(view.blobs, smoothing, mask.sum()) for view, mask in zip(views, region, strict=True))
    sigma, number, ppp = (np.array(own, np.float32) for own in zip(*each, strict=True))
    # Many small features also fool the moments, which then count several times what is there.
    if contact < _COUNTABLE or (contact < APART and spots.number.mean() > 2.5 * number.mean()):
        spots = SpotStatistics(sigma.T, np.ones_like(number), number, ppp)
    return Seeding(spots, binning, binned, contact)
