"""The width, brightness and number of particle spots, from an image's moments. They hold however much spots overlap."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from aipr_jax.imaging.filters import block_reduce, dilate, erode, gaussian_blur
from aipr_jax.imaging.levels import Levels, remove_background, spot_mask

_SURROUND = 2.0, 5  # sigma and reach, in pixels, of the blur whose removal leaves single spots
_BRIGHTEST = 4.0  # typical peaks; a few glints must not decide a third moment


class SpotStatistics(NamedTuple):
    sigma: np.ndarray  # (2, cameras) pixels, along columns and rows
    peak: np.ndarray  # (cameras,) of one typical particle, without its neighbours' light, as a share of `Levels.peak`
    ppp: np.ndarray  # (cameras,) particles per pixel, counted in units of that particle's energy


@jax.jit
def find_glare(signal: Array) -> Array:
    """True on and around bright areas that are far too wide for particles, in images whose spots peak near 1."""
    wide = dilate(erode(block_reduce(signal, 3, jnp.minimum, jnp.inf)), 4) > 1
    return wide.repeat(3, -2).repeat(3, -1)[..., : signal.shape[-2], : signal.shape[-1]]


@jax.jit
def near_spots(signal: Array, noise: Array) -> Array:
    """True within three pixels of a spot's peak."""
    return dilate(spot_mask(signal, noise), 3)


@jax.jit
def _detail(signal: Array) -> Array:
    return jnp.clip(signal - gaussian_blur(signal, *_SURROUND), -_BRIGHTEST, _BRIGHTEST)


def measure_spots(images: np.ndarray, valid: np.ndarray, region: np.ndarray, levels: Levels) -> SpotStatistics:
    """From (cameras, rows, columns) counts, within the `region` of the `valid` pixels; both are masks of that shape.

    For spots at random places, the image's autocorrelation is that of one spot, and its second and third moments
    are the particles' (Campbell's theorem).
    """
    signal = np.asarray(remove_background(images, valid, levels.noise)) / levels.peak[:, None, None]
    noise = levels.noise / levels.peak
    region = region & ~np.asarray(find_glare(signal))
    lit = region & np.asarray(near_spots(signal, noise))
    sigma = np.array([_width(*camera) for camera in zip(np.minimum(signal, _BRIGHTEST), lit, noise, strict=True)]).T
    offset = np.arange(-12, 13)
    lone = np.exp(-0.5 * ((offset / sigma[0, :, None, None]) ** 2 + (offset[:, None] / sigma[1, :, None, None]) ** 2))
    lone, detail = np.asarray(_detail(lone)), np.asarray(_detail(signal)) * lit
    energy = np.maximum((detail**2).sum((1, 2), float) - 0.93 * noise**2 * lit.sum((1, 2)), 1e-9) / (lone**2).sum(
        (1, 2)
    )
    peak = np.clip((detail**2 * detail).sum((1, 2), float) / (lone**3).sum((1, 2)) / energy, 0.35, 1.1)
    return SpotStatistics(sigma, peak, energy / peak**2 / np.maximum(region.sum((1, 2)), 1))


def _width(image: np.ndarray, lit: np.ndarray, noise: float) -> list[float]:
    """Differences over one and two pixels have variances in the ratio 1 + q + q² + q³, with q = exp(−1 / 4σ²)."""
    sigmas = np.linspace(0.4, 2, 161)
    ratios = np.polyval(np.ones(4), np.exp(-0.25 / sigmas**2))
    widths = []
    for values, mask in ((image.T, lit.T), (image, lit)):
        one, two = (
            ((values[k:] - values[:-k])[mask[k:] & mask[:-k]] ** 2 - 2 * noise**2).sum(dtype=float) for k in (1, 2)
        )
        widths.append(float(np.interp(two / max(one, 1e-12), ratios, sigmas)))
    return widths
