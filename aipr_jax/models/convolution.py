"""3×3×3 convolution: plain on an accelerator, and on a CPU in forms that XLA runs many times faster than its own.

Those use Winograd's F(4, 3) (Lavin and Gray 2016), which gives four outputs from six products in place of twelve.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from aipr_jax.xla import materialise

STEP = 4  # outputs per group
_INPUT = (
    (4, 0, -5, 0, 1, 0),
    (0, -4, -4, 1, 1, 0),
    (0, 4, -4, -1, 1, 0),
    (0, -2, -1, 2, 1, 0),
    (0, 2, -1, -2, 1, 0),
    (0, 4, 0, -5, 0, 1),
)
_KERNEL = (
    (1 / 4, 0, 0),
    (-1 / 6, -1 / 6, -1 / 6),
    (-1 / 6, 1 / 6, -1 / 6),
    (1 / 24, 1 / 12, 1 / 6),
    (1 / 24, -1 / 12, 1 / 6),
    (0, 0, 1),
)
_OUTPUT = ((1, 1, 1, 1, 1, 0), (0, 1, -1, 2, -2, 0), (0, 1, 1, 4, 4, 0), (0, 1, -1, 8, -8, 1))


def _mix(matrix: Sequence[Sequence[float]], arrays: Sequence[Array]) -> list[Array]:
    return [functools.reduce(jnp.add, (c * a for c, a in zip(row, arrays, strict=True) if c)) for row in matrix]


@jax.jit(static_argnames="products", inline=True)
def convolve_volumes(volumes: Array, kernel: Array, products: DTypeLike = jnp.float32) -> Array:
    """(batch, z, y, x, in) to float32 (batch, z, y, x, out), with zero padding: what `flax.linen.Conv` computes.

    An accelerator multiplies in the type of `products`; a CPU always in float32.
    """

    def plain(volumes: Array, kernel: Array) -> Array:
        return convolve_plainly(volumes.astype(products), kernel.astype(products), "SAME").astype(jnp.float32)

    return lax.platform_dependent(volumes, kernel, cpu=_convolve_planes, default=plain)


def convolve_plainly(volumes: Array, kernel: Array, padding: str) -> Array:
    """XLA's own convolution of (batch, z, y, x, in) volumes. It follows `jax.default_matmul_precision`."""
    return lax.conv_general_dilated(volumes, kernel, (1, 1, 1), padding, dimension_numbers=("NDHWC", "DHWIO", "NDHWC"))


def _convolve_planes(volumes: Array, kernel: Array) -> Array:
    """F(4, 3) along depth, and 2D convolutions of the planes."""
    batch, depth, *plane, _ = volumes.shape
    padded = jnp.pad(volumes, ((0, 0), (1, -depth % STEP + STEP - 1), (0, 0), (0, 0), (0, 0)))
    groups = padded.reshape(batch, -1, STEP, *volumes.shape[2:])
    planes = [groups[:, :-1, i] for i in range(STEP)] + [groups[:, 1:, i] for i in range(2)]
    planes = [p.reshape(-1, *volumes.shape[2:]) for p in planes]
    products = [
        lax.conv_general_dilated(x, k, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
        for x, k in zip(_mix(_INPUT, planes), _mix(_KERNEL, list(kernel)), strict=True)
    ]
    return jnp.stack(_mix(_OUTPUT, products), 1).reshape(batch, -1, *plane, kernel.shape[-1])[:, :depth]


def strip_weights(kernel: Array) -> Array:
    """A (3, 3, 3, in, out) kernel as the (36, 3 × out, in) matrices of `convolve_strip`."""
    inputs, outputs = kernel.shape[-2:]
    mixed = jnp.asarray(np.kron(_KERNEL, _KERNEL), jnp.float32) @ kernel.mT.reshape(9, -1)
    return mixed.reshape(36, 3 * outputs, inputs)


def _mix_both_ways(matrix: Sequence[Sequence[float]], values: Array) -> Array:
    """Along the first two axes of (6, 6, n) values. With one long last axis, XLA's loops are whole vectors."""
    for axis in range(2):
        values = jnp.stack(_mix(matrix, jnp.unstack(materialise(values), axis=axis)), axis)
    return values


def convolve_strip(strip: Array, weights: Array) -> Array:
    """(6, 6, in, n + 2) voxels along z, y, channels and x, to the (4, 4, out, n) results within them.

    For inference on a CPU: F(4, 3) along z and y, on little enough to stay in a core's cache.
    """
    length = strip.shape[-1]
    taps = weights @ _mix_both_ways(_INPUT, materialise(strip).reshape(6, 6, -1)).reshape(36, -1, length)
    # Each tap moves along x by its place. What that carries over from the next channel is cut off at the end.
    size, flat = taps[0].size // 3, jnp.pad(taps.reshape(6, 6, -1), [(0, 0), (0, 0), (0, 2)])
    summed = functools.reduce(jnp.add, (flat[..., tap * (size + 1) :][..., :size] for tap in range(3)))
    return materialise(_mix_both_ways(_OUTPUT, summed)).reshape(STEP, STEP, -1, length)[..., :-2]
