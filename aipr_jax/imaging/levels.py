"""Brings the cameras' raw counts to one scale, on which the background is 0 and a typical particle peaks at 1."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from aipr_jax.imaging.background import estimate_background
from aipr_jax.imaging.filters import convolve, dilate

_SPOT = (0.25, 0.5, 0.25)
_SPOT_NOISE = 0.375  # what that filter leaves of white noise


class Levels(NamedTuple):
    """Per camera, in counts. Measured once and kept for a whole recording, so that frames stay comparable."""

    noise: np.ndarray  # standard deviation of a pixel
    peak: np.ndarray  # height of a typical particle above the background; 0 if there is none
    ceiling: np.ndarray  # where the sensor saturates; infinite if it does not


def measure_noise(image: np.ndarray, valid: np.ndarray) -> float:
    """Pixel noise from the finest chequered detail, which particle spots hardly reach."""
    step = max(1, int(np.sqrt(valid.sum() / 20_000)))
    patches, usable = (np.lib.stride_tricks.sliding_window_view(a, (11, 11))[::step, ::step] for a in (image, valid))
    patches = patches[usable.all((-2, -1))].astype(float)
    if not len(patches):
        return 0.0
    kernel = np.poly(np.ones(10))  # the tenth difference
    kernel /= np.linalg.norm(kernel)
    rounding = np.sqrt(1 / 12) if (patches == np.rint(patches)).all() else 1e-4 * np.ptp(patches)
    return max(float(np.median(abs(patches @ kernel @ kernel))) / 0.6745, rounding)


@jax.jit
def spot_mask(signal: Array, noise: Array) -> Array:
    """True on the brightest pixel of each spot that stands well clear of the noise, in (..., rows, columns)."""
    return (signal == dilate(signal)) & (convolve(signal, _SPOT) > 5 * _SPOT_NOISE * noise[..., None, None])


def _ceiling(values: np.ndarray, signal: np.ndarray) -> float:
    """The top value if far more pixels share it than lie just below it."""
    top = values.max()
    at_top = values == top
    near_top = (values > top - 0.03 * signal[at_top].max(initial=0)) & ~at_top
    return float(top) if at_top.sum() >= max(5, near_top.sum()) else np.inf


def measure_levels(images: np.ndarray, valid: np.ndarray, looks_at_volume: np.ndarray | None = None) -> Levels:
    """From one frame of (cameras, rows, columns) counts. Masks of that shape mark the pixels to use."""
    noise = np.array([measure_noise(image, mask) for image, mask in zip(images, valid, strict=True)], np.float32)
    signal = np.asarray(remove_background(images, valid, noise))
    spots = np.asarray(spot_mask(signal, noise)) & (valid if looks_at_volume is None else valid & looks_at_volume)
    heights = [np.maximum(values[mask], 1e-30) for values, mask in zip(signal, spots, strict=True)]
    peak = [np.quantile(h, 0.5, weights=np.sqrt(h), method="inverted_cdf") if len(h) else 0 for h in heights]
    ceiling = [_ceiling(image[mask], above[mask]) for image, above, mask in zip(images, signal, valid, strict=True)]
    return Levels(noise, np.array(peak, np.float32), np.array(ceiling, np.float32))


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
    return clean_signal(remove_background(images, valid, levels.noise), levels)
