"""The kernels of 3D cross-correlation. Volumes are (z, y, x); displacements are (x, y, z), in voxels."""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from aipr_jax.xla import materialise

Shape = tuple[int, int, int]


class Peaks(NamedTuple):
    centres: tuple[Array, ...]  # of the windows along z, y and x, in voxels
    displacement: Array  # (z, y, x, 3); NaN for an empty window, or a peak on the edge of the search
    coefficient: Array  # (z, y, x) the peak's height, 1 for identical windows


def gaussian_peak(before: ArrayLike, top: ArrayLike, after: ArrayLike) -> Array:
    """Where a Gaussian through three successive positive values peaks, from the middle one."""
    rise, fall = jnp.log(top) - jnp.log(before), jnp.log(top) - jnp.log(after)
    return (rise - fall) / jnp.maximum(2 * (rise + fall), 1e-6)


@jax.jit(static_argnames=("window", "step"))
def correlate(first: Array, second: Array, *, window: Shape = (32, 32, 32), step: Shape = (16, 16, 16)) -> Peaks:
    """One pass of FFT cross-correlation, which finds displacements of up to a third of the (z, y, x) `window`."""
    chex.assert_equal_shape([first, second])
    starts = [np.arange((n - w) % s // 2, n - w + 1, s) for n, w, s in zip(first.shape, window, step, strict=True)]
    shifts = [np.arange(-reach, reach + 1) for reach in (min(w // 3 + 1, (w - 1) // 2) for w in window)]
    sizes, side = np.array([len(own) for own in shifts]), np.array(window)

    def one(corner: Array) -> tuple[Array, Array]:
        a, b = (lax.dynamic_slice(volume, corner, window).astype(jnp.float32) for volume in (first, second))
        flat = (a.max() == a.min()) | (b.max() == b.min())
        a, b = a - a.mean(), b - b.mean()
        circular = jnp.fft.irfftn(jnp.fft.rfftn(a).conj() * jnp.fft.rfftn(b), window)
        near = circular[np.ix_(*shifts)] / (jnp.linalg.norm(a) * jnp.linalg.norm(b) + 1e-30)
        best = jnp.stack(jnp.unravel_index(near.argmax(), near.shape))
        at = best + np.array([-1, 0, 1])[:, None, None] * np.eye(3, dtype=int)
        overlap = (1 - abs(at - sizes // 2) / side).prod(-1)  # fewer pairs stay in the window at larger shifts
        values = jnp.maximum(near[at[..., 0], at[..., 1], at[..., 2]] / overlap, 1e-3 * near.max() + 1e-30)
        displacement = best - sizes // 2 + gaussian_peak(*values).clip(-0.6, 0.6)
        return jnp.where(flat | ((best == 0) | (best == sizes - 1)).any(), jnp.nan, displacement[::-1]), near.max()

    corners = np.stack(np.meshgrid(*starts, indexing="ij"), -1)
    batch = 16 if jax.default_backend() == "cpu" else 512
    displacement, coefficient = lax.map(one, corners.reshape(-1, 3), batch_size=batch)
    centres = tuple(jnp.asarray(own + (w - 1) / 2, jnp.float32) for own, w in zip(starts, window, strict=True))
    return Peaks(centres, displacement.reshape(corners.shape), coefficient.reshape(corners.shape[:3]))


def _trilinear(volume: Array, position: list[Array]) -> Array:
    """At (z, y, x) fractional indices; zero outside."""
    flat, taps = volume.ravel(), []
    for at, size, stride in zip(position, volume.shape, (volume[0].size, volume.shape[2], 1), strict=True):
        low = jnp.clip(jnp.floor(at), 0, size - 2)
        taps.append([((low.astype(jnp.int32) + k) * stride, jnp.maximum(1 - abs(at - low - k), 0)) for k in (0, 1)])
    return sum(
        (
            wz * wy * wx * flat.at[z + y + x].get(mode="clip", wrap_negative_indices=False)
            for z, wz in taps[0]
            for y, wy in taps[1]
            for x, wx in taps[2]
        ),
        jnp.float32(0),
    )


def _between_nodes(field: Array, voxels: Array, spacing: int, axis: int) -> Array:
    """Interpolates along one axis, and goes on linearly past the outermost nodes."""
    at, last = (voxels + 0.5) / spacing - 0.5, field.shape[axis] - 1
    low = jnp.clip(jnp.floor(at), 0, max(last - 1, 0)).astype(jnp.int32)
    before, after = jnp.take(field, low, axis), jnp.take(field, jnp.minimum(low + 1, last), axis)
    return materialise(before + (at - low).reshape(-1, *[1] * (field.ndim - 1 - axis)) * (after - before))


@jax.jit(static_argnames="spacing")
def block_sums(first: Array, second: Array, field: Array, spacing: int) -> Array:
    """Deforms both volumes halfway along a (z, y, x, 3) field with a node per block of `spacing`³ voxels.

    Returns (11, z, y, x) means over the blocks: of a, b, a², b² and ab, then for x, y and z of ab with b shifted
    by −1 and +1. One layer of blocks is deformed at a time, so no deformed volume is ever stored.
    """
    layers, rows, columns = field.shape[:3]
    y, x = (jnp.arange(-1, n * spacing + 1, dtype=jnp.float32) for n in (rows, columns))

    def layer(index: Array) -> Array:
        z = index * spacing + jnp.arange(-1, spacing + 1, dtype=jnp.float32)
        half = jnp.moveaxis(field, -1, 0)[::-1] / 2
        for axis, voxels in ((1, z), (3, x), (2, y)):
            half = _between_nodes(half, voxels, spacing, axis)
        place = z[:, None, None], y[:, None], x
        a, b = (
            materialise(_trilinear(volume, [own + way * shift for own, shift in zip(place, half, strict=True)]))
            for volume, way in ((first, -1), (second, 1))
        )

        def moved(volume: Array, axis: int = 0, by: int = 0) -> Array:
            return lax.dynamic_slice(volume, [1 + by * (axis == 2 - own) for own in range(3)], [n - 2 for n in a.shape])

        def mean(values: Array) -> Array:
            plane = materialise(sum(list(values), jnp.float32(0)))
            return plane.reshape(rows, spacing, -1).sum(1).reshape(rows, columns, spacing).sum(2) / spacing**3

        a0, b0 = moved(a), moved(b)
        shifted = [(a0 * moved(b, axis, by) + moved(a, axis, -by) * b0) / 2 for axis in range(3) for by in (-1, 1)]
        return jnp.stack([mean(values) for values in (a0, b0, a0 * a0, b0 * b0, a0 * b0, *shifted)])

    return jnp.moveaxis(lax.map(layer, jnp.arange(layers)), 1, 0)


@jax.jit
def halve(volume: Array) -> Array:
    """At half the resolution and smoothed, which widens the particles and so the correlation peak."""
    for axis in range(3):
        count = volume.shape[axis] // 2
        padded = jnp.pad(volume, [(1, 1) if own == axis else (0, 0) for own in range(3)])
        taps = [lax.slice_in_dim(padded, k, k + 2 * count - 1, 2, axis) for k in range(4)]
        volume = materialise((taps[0] + taps[3]) * 0.17 + (taps[1] + taps[2]) * 0.33)
    return volume
