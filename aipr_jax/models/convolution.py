"""3×3×3 convolution as 2D convolutions of planes, which XLA's CPU back end runs several times faster.

Along depth it uses Winograd's F(4, 3) (Lavin and Gray 2016): four output planes from six products in place of twelve.
"""

import functools
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

STEP = 4  # output planes per group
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


def convolve_planes(planes: Sequence[Array], kernel: Array) -> list[Array]:
    """The four middle results of six successive (batch, y, x, in) planes and a (3, 3, 3, in, out) kernel."""
    products = [
        # The transforms amplify rounding, so a GPU must not drop to TF32.
        lax.conv_general_dilated(x, k, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"), precision="highest")
        for x, k in zip(_mix(_INPUT, planes), _mix(_KERNEL, list(kernel)), strict=True)
    ]
    return _mix(_OUTPUT, products)


def convolve_volumes(volumes: Array, kernel: Array) -> Array:
    """(batch, z, y, x, in) to (batch, z, y, x, out), with zero padding: what `flax.linen.Conv` computes."""
    batch, depth, *plane, _ = volumes.shape
    padded = jnp.pad(volumes, ((0, 0), (1, -depth % STEP + STEP - 1), (0, 0), (0, 0), (0, 0)))
    groups = padded.reshape(batch, -1, STEP, *volumes.shape[2:])
    planes = [groups[:, :-1, i] for i in range(STEP)] + [groups[:, 1:, i] for i in range(2)]
    results = convolve_planes([p.reshape(-1, *volumes.shape[2:]) for p in planes], kernel)
    return jnp.stack(results, 1).reshape(batch, -1, *plane, kernel.shape[-1])[:, :depth]
