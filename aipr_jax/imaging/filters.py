"""Separable filters over the last two axes, as sums of shifted slices, which XLA vectorises."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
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


@jax.jit(static_argnames="reach", inline=True)  # traced once for each shape
def gaussian_blur(images: Array, sigma: float | Array, reach: int) -> Array:
    """Blurs by `sigma` pixels, cut off after `reach`."""
    taps = jnp.exp(-0.5 * (jnp.arange(-reach, reach + 1, dtype=jnp.float32) / jnp.maximum(sigma, 1e-3)) ** 2)
    return convolve(images, taps / taps.sum())


@jax.jit(static_argnames="reach", inline=True)
def dilate(images: Array, reach: int = 1) -> Array:
    """The maximum within `reach` pixels."""
    return _separable(images, 2 * reach + 1, functools.partial(functools.reduce, jnp.maximum), "edge")


def erode(images: Array, reach: int = 1) -> Array:
    """The minimum within `reach` pixels."""
    return -dilate(-images, reach)


@jax.jit(static_argnames=("block", "combine", "fill"))
def block_reduce(images: Array, block: int, combine: Callable[[Array, Array], Array], fill: float) -> Array:
    """Combines each block × block square into one value; `fill` completes the squares at the far edges."""
    spare = [(0, 0)] * (images.ndim - 2) + [(0, -side % block) for side in images.shape[-2:]]
    padded = materialise(jnp.pad(images, spare, constant_values=fill))
    rows = materialise(functools.reduce(combine, (padded[..., i::block, :] for i in range(block))))
    return materialise(functools.reduce(combine, (rows[..., i::block] for i in range(block))))


def enlarge(blocks: Array, block: int, shape: Sequence[int]) -> Array:
    """Interpolates one value per block × block square linearly back to pixels, (..., *shape[-2:])."""
    for axis in (-1, -2):
        at = np.clip((np.arange(shape[axis]) + 0.5) / block - 0.5, 0, blocks.shape[axis] - 1)
        before, after = (jnp.take(blocks, end(at).astype(np.int32), axis, mode="clip") for end in (np.floor, np.ceil))
        fraction = (at % 1).astype(np.float32).reshape((-1,) + (1,) * (-1 - axis))
        blocks = materialise(before + fraction * (after - before))
    return blocks
