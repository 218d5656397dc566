"""The kernels of 3D cross-correlation. Volumes are (z, y, x); displacements are (x, y, z), in voxels."""

import functools
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from aipr_jax.parallel import from_tiles
from aipr_jax.velocimetry.fourier import cross_correlate
from aipr_jax.xla import materialise, wide_jit

Shape = tuple[int, int, int]


class Peaks(NamedTuple):
    centres: tuple[Array, ...]  # of the windows along z, y and x, in voxels
    displacement: Array  # (z, y, x, 3); NaN for an empty window, or a peak on the edge of the search
    coefficient: Array  # (z, y, x) the peak's height, 1 for identical windows


def gaussian_peak(before: ArrayLike, top: ArrayLike, after: ArrayLike) -> Array:
    """Where a Gaussian through three successive positive values peaks, from the middle one."""
    rise, fall = jnp.log(top) - jnp.log(before), jnp.log(top) - jnp.log(after)
    return (rise - fall) / jnp.maximum(2 * (rise + fall), 1e-6)


def _peak(a: Array, b: Array) -> Array:
    """The (x, y, z) displacement between two windows, and the height of its peak."""
    shifts = [np.arange(-reach, reach + 1) for reach in (min(w // 3 + 1, (w - 1) // 2) for w in a.shape)]
    sizes, side = np.array([len(own) for own in shifts]), np.array(a.shape)
    flat = (a.max() == a.min()) | (b.max() == b.min())
    a, b = a - a.mean(), b - b.mean()
    near = cross_correlate(a, b, shifts) / (jnp.linalg.norm(a) * jnp.linalg.norm(b) + 1e-30)
    plane = near.max((1, 2)).argmax()  # a maximum is far quicker than its place
    best = jnp.stack([plane, *jnp.unravel_index(near[plane].argmax(), near.shape[1:])])
    at = best + np.array([-1, 0, 1])[:, None, None] * np.eye(3, dtype=int)
    overlap = (1 - abs(at - sizes // 2) / side).prod(-1)  # fewer pairs stay in the window at larger shifts
    values = jnp.maximum(near[at[..., 0], at[..., 1], at[..., 2]] / overlap, 1e-3 * near.max() + 1e-30)
    displacement = best - sizes // 2 + gaussian_peak(*values).clip(-0.6, 0.6)
    invalid = flat | ((best == 0) | (best == sizes - 1)).any()
    return jnp.append(jnp.where(invalid, jnp.nan, displacement[::-1]), near.max())


@wide_jit("window", "count")
def _peaks(first: Array, second: Array, corners: Array, start: Array, *, window: Shape, count: int) -> Array:
    """(count, 4) `_peak`s of the windows at some of the (n, 3) corners."""

    def one(corner: Array) -> Array:
        return _peak(*(lax.dynamic_slice(volume, corner, window, allow_negative_indices=False).astype(jnp.float32) for volume in (first, second)))

    chosen = lax.dynamic_slice(corners, start, (count, 3))
    return lax.map(one, chosen) if jax.default_backend() == "cpu" else jax.vmap(one)(chosen)


def correlate(first: Array, second: Array, *, window: Shape = (32, 32, 32), step: Shape = (16, 16, 16)) -> Peaks:
    """One pass of Fourier cross-correlation, which finds displacements of up to a third of the (z, y, x) `window`."""
    chex.assert_equal_shape([first, second])
    starts = [np.arange((n - w) % s // 2, n - w + 1, s) for n, w, s in zip(first.shape, window, step, strict=True)]
    corners = np.stack(np.meshgrid(*starts, indexing="ij"), -1).astype(np.int32)
    total = corners.size // 3
    count = min(total, 32 if jax.default_backend() == "cpu" else 512)
    arrays = jax.device_put((first, second, corners.reshape(-1, 3)))
    found = from_tiles(
        functools.partial(_peaks, *arrays, window=window, count=count), (total, 4), (count, 4), jnp.float32
    )
    centres = tuple(jnp.asarray(own + (w - 1) / 2, jnp.float32) for own, w in zip(starts, window, strict=True))
    return Peaks(centres, found[:, :3].reshape(corners.shape), found[:, 3].reshape(corners.shape[:3]))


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


@wide_jit("spacing")
def _layer_sums(first: Array, second: Array, field: Array, corner: Array, *, spacing: int) -> Array:
    rows, columns = field.shape[1:3]
    y, x = (jnp.arange(-1, n * spacing + 1, dtype=jnp.float32) for n in (rows, columns))
    z = corner[1] * spacing + jnp.arange(-1, spacing + 1, dtype=jnp.float32)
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
    return jnp.stack([mean(values) for values in (a0, b0, a0 * a0, b0 * b0, a0 * b0, *shifted)])[:, None]


def block_sums(first: Array, second: Array, field: np.ndarray, spacing: int) -> Array:
    """Deforms both volumes halfway along a (z, y, x, 3) field with a node per block of `spacing`³ voxels.

    Returns (11, z, y, x) means over the blocks: of a, b, a², b² and ab, then for x, y and z of ab with b shifted
    by −1 and +1. One layer of blocks is deformed at a time, so no deformed volume is ever stored.
    """
    layer = functools.partial(_layer_sums, first, second, jnp.asarray(field), spacing=spacing)
    return from_tiles(layer, (11, *field.shape[:3]), (11, 1, *field.shape[1:3]), jnp.float32, most=8)


@jax.jit
def halve(volume: Array) -> Array:
    """At half the resolution and smoothed, which widens the particles and so the correlation peak."""
    for axis in range(3):
        count = volume.shape[axis] // 2
        padded = jnp.pad(volume, [(1, 1) if own == axis else (0, 0) for own in range(3)])
        taps = [lax.slice_in_dim(padded, k, k + 2 * count - 1, 2, axis) for k in range(4)]
        volume = materialise((taps[0] + taps[3]) * 0.17 + (taps[1] + taps[2]) * 0.33)
    return volume
