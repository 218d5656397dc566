"""Brings the cameras' raw counts to one scale, on which the background is 0 and a typical particle peaks at 1."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from aipr_jax.imaging.background import estimate_background
from aipr_jax.imaging.filters import convolve, dilate
from aipr_jax.tracing import check_shape

_SPOT = (0.25, 0.5, 0.25)
_SPOT_NOISE = 0.375  # what that filter leaves of white noise
_TIP_QUANTILE = 0.9  # a normal variable that exceeds 1 to 2 sigmas does so by about one more, this seldom
_FEWEST_TIPS = 0.001  # share of the pixels; fewer are hot pixels
_FAINT = 0.1  # of the spots that hold most of the light: fainter ones are too often noise to count as typical


class Levels(NamedTuple):
    """Per camera, in counts."""

    noise: np.ndarray  # standard deviation of a pixel
    peak: np.ndarray  # height of a typical particle above the background; 0 if there is none
    ceiling: np.ndarray  # where the sensor saturates; infinite if it does not


def measure_noise(image: np.ndarray, valid: np.ndarray, samples: int = 20_000) -> float:
    """Pixel noise from the finest chequered detail, which particle spots hardly reach."""
    step = max(1, int(np.sqrt(np.count_nonzero(valid) / samples)))
    patches, usable = (np.lib.stride_tricks.sliding_window_view(a, (11, 11))[::step, ::step] for a in (image, valid))
    patches = patches[usable.all((-2, -1))].astype(float)
    if not len(patches):
        return 0.0
    kernel = np.poly(np.ones(10))  # the tenth difference
    kernel /= np.linalg.norm(kernel)
    rounding = np.sqrt(1 / 12) if (patches == np.rint(patches)).all() else 1e-4 * np.ptp(patches)
    return max(float(np.median(abs(patches @ kernel @ kernel))) / 0.6745, rounding, _clipped_noise(patches))


def _clipped_noise(patches: np.ndarray) -> float:
    """Where the black level is clipped, only the noise's tips show: as lit pixels among black ones."""
    above = patches - patches.min()
    lit = above > 0
    if lit.mean() > 0.6:
        return 0.0
    beside = lit[:, :-2, 1:-1] * 1 + lit[:, 2:, 1:-1] + lit[:, 1:-1, :-2] + lit[:, 1:-1, 2:]
    tips = above[:, 1:-1, 1:-1][lit[:, 1:-1, 1:-1] & (beside == 0)]
    return float(np.quantile(tips, _TIP_QUANTILE)) if len(tips) > max(30, _FEWEST_TIPS * beside.size) else 0.0


@jax.jit
def spot_mask(signal: Array, noise: Array) -> Array:
    """True on the brightest pixel of each spot that stands well clear of the noise, in (..., rows, columns)."""
    padded = jnp.pad(signal, [(0, 0)] * (signal.ndim - 2) + [(1, 0), (1, 1)], constant_values=-jnp.inf)
    earlier = jnp.maximum(jnp.maximum(padded[..., :-1, :-2], padded[..., :-1, 1:-1]), padded[..., :-1, 2:])
    first = signal > jnp.maximum(earlier, padded[..., 1:, :-2])  # of a saturated spot's equal pixels
    return (signal == dilate(signal)) & first & (convolve(signal, _SPOT) > 5 * _SPOT_NOISE * noise[..., None, None])


def _ceiling(values: np.ndarray, signal: np.ndarray) -> float:
    """The top value if far more pixels share it than lie just below it."""
    top = values.max()
    at_top = values == top
    near_top = (values > top - 0.03 * signal[at_top].max(initial=0)) & ~at_top
    return float(top) if at_top.sum() >= max(5, near_top.sum()) else np.inf


def _typical(heights: np.ndarray) -> float:
    if not len(heights):
        return 0.0

    def median(values: np.ndarray, weights: np.ndarray) -> float:
        return float(np.quantile(values, 0.5, weights=weights, method="inverted_cdf"))

    heights = np.maximum(heights, 1e-30).astype(float)
    glints = np.sort(heights)[-min(len(heights), max(5, len(heights) // 50))]
    heights = heights[heights > _FAINT * median(np.minimum(heights, glints), np.minimum(heights, glints) ** 2)]
    return median(heights, np.sqrt(heights))


def measure_peaks(signal: Array, noise: np.ndarray, region: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
    """From counts above the background, within a mask of their shape: `Levels.peak`, and each camera's spots.

    Those are (n, 3): column, row and height.
    """
    spots = []
    for image, mask, wanted in zip(np.asarray(signal), np.asarray(spot_mask(signal, noise)), region, strict=True):
        row, column = np.divmod(np.flatnonzero(mask & wanted), image.shape[1])
        spots.append(np.c_[column, row, image[row, column]])
    return np.array([_typical(own[:, 2]) for own in spots], np.float32), spots


def measure_noises(images: np.ndarray, valid: np.ndarray, samples: int = 20_000) -> np.ndarray:
    """`Levels.noise`, from (cameras, rows, columns) counts."""
    return np.array([measure_noise(*own, samples) for own in zip(images, valid, strict=True)], np.float32)


def measure_ceilings(images: np.ndarray, signal: Array, valid: np.ndarray) -> np.ndarray:
    """`Levels.ceiling`, from (cameras, rows, columns) counts and those above the background."""
    each = zip(images, np.asarray(signal), valid, strict=True)
    return np.array([_ceiling(image[mask], above[mask]) for image, above, mask in each], np.float32)


def _check_shapes(images: ArrayLike, valid: ArrayLike) -> None:
    check_shape("images (cameras, rows, columns)", images, (None, None, None))
    check_shape("a mask like the images,", valid, np.shape(images))


def measure_levels(images: np.ndarray, valid: np.ndarray, looks_at_volume: np.ndarray | None = None) -> Levels:
    """From one frame of (cameras, rows, columns) counts. Masks of that shape mark the pixels to use."""
    _check_shapes(images, valid)
    noise = measure_noises(images, valid)
    signal = remove_background(images, valid, noise)
    peak, _ = measure_peaks(signal, noise, valid if looks_at_volume is None else valid & looks_at_volume)
    return Levels(noise, peak, measure_ceilings(images, signal, valid))


@jax.jit
def remove_background(images: Array, valid: Array, noise: Array) -> Array:
    """(cameras, rows, columns) counts above the background, noise and all; 0 where not `valid`."""
    images = images.astype(jnp.float32)
    return jnp.where(valid, images - jax.vmap(estimate_background)(images, valid, noise), 0)


@jax.jit
def clean_signal(signal: Array, levels: Levels) -> Array:
    """`clean_images`, for the result of `remove_background`."""
    lit = dilate(convolve(signal, _SPOT)) > 3.5 * _SPOT_NOISE * levels.noise[:, None, None]
    return jnp.where(lit & (signal > 0), signal, 0) / jnp.maximum(levels.peak, 1e-30)[:, None, None]


def clean_images(images: ArrayLike, valid: ArrayLike, levels: Levels) -> Array:
    """Raw (cameras, rows, columns) counts to the input of `mlos` and `mart`: equalised, and 0 away from particles."""
    _check_shapes(images, valid)
    return clean_signal(remove_background(images, valid, levels.noise), levels)
