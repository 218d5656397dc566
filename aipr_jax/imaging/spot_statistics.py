"""The width, brightness and number of particle spots, from an image's moments. They hold however much spots overlap."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from aipr_jax.imaging.filters import block_reduce, dilate, erode, gaussian_blur
from aipr_jax.imaging.levels import Levels, spot_mask
from aipr_jax.xla import materialise

_SURROUND = 2.0, 5  # sigma and reach, in pixels, of the blur whose removal leaves single spots
_BRIGHTEST = 4.0  # typical peaks; a few glints must not decide a third moment


class SpotStatistics(NamedTuple):
    """The typical spot of each camera, and how many there are."""

    sigma: np.ndarray  # (2, cameras) pixels, along columns and rows
    peak: np.ndarray  # (cameras,) of one typical particle, without its neighbours' light, as a share of `Levels.peak`
    number: np.ndarray  # (cameras,) particles, counted in units of that particle's energy
    ppp: np.ndarray  # (cameras,) particles per pixel, where the particles are


def _find_glare(signal: Array) -> Array:
    """True on and around bright areas that are far too wide for particles, in images whose spots peak near 1."""
    wide = dilate(erode(block_reduce(signal, 3, jnp.minimum, jnp.inf)), 4) > 1
    return wide.repeat(3, -2).repeat(3, -1)[..., : signal.shape[-2], : signal.shape[-1]]


@jax.jit
def find_light(signal: Array, valid: Array, levels: Levels) -> tuple[Array, Array, Array]:
    """From counts above the background: the same in typical peaks, the pixels without glare, and those near a spot."""
    signal = materialise(signal / levels.peak[:, None, None])
    usable = valid & ~_find_glare(signal)
    return signal, usable, usable & dilate(spot_mask(signal, levels.noise / levels.peak), 4)


@jax.jit
def _detail(signal: Array) -> Array:
    return jnp.clip(signal - gaussian_blur(signal, *_SURROUND), -_BRIGHTEST, _BRIGHTEST)


def measure_spots(above: Array, valid: np.ndarray, region: np.ndarray, levels: Levels) -> SpotStatistics:
    """From (cameras, rows, columns) counts `above` the background, within the `region` of the `valid` pixels.

    For spots at random places, the image's autocorrelation is that of one spot, and its second and third moments
    are the particles' (Campbell's theorem).
    """
    signal, usable, lit = map(np.asarray, find_light(above, valid, levels))
    noise, region, lit = levels.noise / levels.peak, region & usable, region & lit
    sigma = np.array(
        [_width(*camera) for camera in zip(np.minimum(signal, _BRIGHTEST), lit, region, noise, strict=True)], np.float32
    ).T
    lone, detail = np.asarray(_lone_detail(sigma)), np.asarray(_detail(signal)) * lit
    unit_count, _ = count_spots(signal, noise, lit, sigma, np.ones_like(noise))
    cubes = (detail**2 * detail).sum((1, 2), float) / (lone**3).sum((1, 2))
    peak = np.clip(cubes / np.maximum(unit_count, 1e-9), 0.35, 1.1).astype(np.float32)
    return SpotStatistics(sigma, peak, *map(np.asarray, count_spots(signal, noise, lit, sigma, peak)))


@jax.jit
def _lone_detail(sigma: Array) -> Array:
    offset = jnp.arange(-12, 13) + 0.25  # a typical distance from a pixel's centre
    return _detail(
        jnp.exp(-0.5 * ((offset / sigma[0, :, None, None]) ** 2 + (offset[:, None] / sigma[1, :, None, None]) ** 2))
    )


@jax.jit
def count_spots(signal: Array, noise: Array, lit: Array, sigma: Array, peak: Array) -> tuple[Array, Array]:
    """`SpotStatistics.number` and `ppp` of the `lit` pixels, from their energy, for spots of known width and peak."""
    energy = jnp.where(lit, _detail(signal) ** 2 - 0.93 * noise[:, None, None] ** 2, 0)  # 0.93 of noise is detail
    blocks = block_reduce(block_reduce(energy, 8, jnp.add, 0), 4, jnp.add, 0)
    blocks /= (peak**2 * (_lone_detail(sigma) ** 2).sum((1, 2)))[:, None, None]
    count = jnp.maximum(blocks.sum((1, 2)), 1e-3)
    # Each block weighs its neighbour's count, not its own, which a single bright particle would inflate.
    left, right = blocks[..., :-1], blocks[..., 1:]
    around = (left * right).sum((1, 2)) / jnp.maximum((left + right).sum((1, 2)) / 2, 1e-3) / 32**2
    return count, jnp.maximum(around, count / signal[0].size)


def _width(image: np.ndarray, lit: np.ndarray, region: np.ndarray, noise: float) -> list[float]:
    """Differences over one and two pixels have variances in the ratio 1 + q + q² + q³, with q = exp(−1 / 4σ²)."""
    sigmas = np.linspace(0.4, 2, 161)
    ratios = np.polyval(np.ones(4), np.exp(-0.25 / sigmas**2))
    widths = []
    for values, mask, usable in ((image.T, lit.T, region.T), (image, lit, region)):
        one, two = (
            ((values[k:] - values[:-k])[(mask[k:] | mask[:-k]) & usable[k:] & usable[:-k]] ** 2 - 2 * noise**2).sum(
                dtype=float
            )
            for k in (1, 2)
        )
        widths.append(float(np.interp(two / max(one, 1e-12), ratios, sigmas)))
    return widths
