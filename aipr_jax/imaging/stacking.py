"""Tells two exposures that are stacked in one image from one tall image."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage, special
from scipy.spatial import KDTree

_REACH = 32  # pixels that particles move between exposures, at most
_SPOTS_PER_PIXEL, _MOST_SPOTS = 0.01, 8000  # the brightest are used
_SPREADS = (2, 4, 8)  # pixels over which the moves in one part of the image may differ
_PARTS = (1, 3, 6)  # along each side
_CHANCE = 1e-12  # real images that are not stacked reach 1e-8
_ALIKE = 3  # factor by which two laser pulses may differ


def _spot_light(image: np.ndarray) -> np.ndarray:
    for axis in (0, 1):  # walls, and a sensor's rows and columns
        image = image - np.median(image, axis, keepdims=True)
    light = ndimage.gaussian_filter(image, 0.7) - ndimage.uniform_filter(image, 9)
    return light if np.mean(light**3) > 0 else -light  # dark particles


def _brightest_spots(image: np.ndarray) -> np.ndarray:
    """(n, 2) rows and columns."""
    light = _spot_light(image)
    tops = np.argwhere((light == ndimage.maximum_filter(light, 3)) & (light > light.std()))
    return tops[np.argsort(-light[tuple(tops.T)])[: min(_MOST_SPOTS, int(_SPOTS_PER_PIXEL * image.size))]]


def _at_least(count: float, mean: float) -> float:
    """Poisson's chance of such a count or more. scipy.stats would add a third of a second to every command."""
    return float(special.gammainc(count, mean))


def _chance(upper: np.ndarray, lower: np.ndarray) -> float:
    """That unrelated images would have as many spots a like way apart, in some part of them."""
    first, second = _brightest_spots(upper), _brightest_spots(lower)
    if not len(first) or not len(second):
        return 1.0
    pairs = KDTree(first).sparse_distance_matrix(KDTree(second), _REACH, p=np.inf, output_type="ndarray")
    moves, side, chances = second[pairs["j"]] - first[pairs["i"]] + _REACH, 2 * _REACH + 1, []
    for parts in _PARTS:
        counts = np.zeros((parts, parts, side, side))
        np.add.at(counts, (*(first[pairs["i"]] * parts // upper.shape).T, *moves.T), 1)
        for spread in _SPREADS:
            sums = np.rint(ndimage.uniform_filter(counts, (1, 1, spread, spread), mode="constant") * spread**2)
            # Edges and stripes along either axis, and patchy seeding, raise whole lines or regions of moves.
            around = ndimage.uniform_filter(sums, (1, 1, 4 * spread + 1, 4 * spread + 1))
            usual = np.maximum(np.maximum(sums.mean(2, keepdims=True), sums.mean(3, keepdims=True)), around)
            best = np.unravel_index(np.argmax((sums - usual) / np.sqrt(usual + 1)), sums.shape)
            chances.append(_at_least(sums[best], usual[best] + 0.1) * sums.size / spread)
    return float(np.clip(min(chances) * len(chances), 1e-300, 1))


def is_lit_below(image: np.ndarray) -> bool:
    """Whether the lower half of a (rows, columns) image has about as much light in spots as the upper, or more."""
    upper, lower = (np.cbrt(np.mean(_spot_light(half) ** 3)) for half in np.split(image, 2))
    return bool(_ALIKE * lower > upper)


def halves_match(images: Sequence[np.ndarray]) -> bool:
    """Whether the lower halves of these (rows, columns) images show the spots of the upper ones, a little moved."""
    surprise = -sum(np.log(_chance(*np.split(image, 2))) for image in images)
    return bool(special.gammaincc(len(images), surprise) < _CHANCE)  # Fisher's method
