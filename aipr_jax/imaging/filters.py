"""Separable filters over the last two axes, as sums of shifted slices, which XLA vectorises."""

import functools
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array, lax

from aipr_jax.xla import materialise


def _separable(images: Array, width: int, combine: Callable[[list[Array]], Array], mode: str) -> Array:
    reach = width // 2
    padded = jnp.pad(images, [(0, 0)] * (images.ndim - 2) + [(reach, reach)] * 2, mode=mode)
    for axis in (-2, -1):
        padded = materialise(padded)
        padded = combine([lax.slice_in_dim(padded, i, i + images.shape[axis], axis=axis) for i in range(width)])
    return materialise(padded)


def convolve(images: Array, taps: Sequence[float] | Array) -> Array:
    """Applies an odd, symmetric kernel along rows and columns, with zeros outside."""

    def weighted(shifted: list[Array]) -> Array:
        return functools.reduce(jnp.add, (taps[i] * values for i, values in enumerate(shifted)))

    return _separable(images, len(taps), weighted, "constant")


def gaussian_blur(images: Array, sigma: float | Array, reach: int) -> Array:
    """Blurs by `sigma` pixels, cut off after `reach`."""
    taps = jnp.exp(-0.5 * (jnp.arange(-reach, reach + 1, dtype=jnp.float32) / jnp.maximum(sigma, 1e-3)) ** 2)
    return convolve(images, taps / taps.sum())


def dilate(images: Array, reach: int = 1) -> Array:
    """The maximum within `reach` pixels."""
    return _separable(images, 2 * reach + 1, functools.partial(functools.reduce, jnp.maximum), "edge")


def erode(images: Array, reach: int = 1) -> Array:
    """The minimum within `reach` pixels."""
    return -dilate(-images, reach)
