"""The kernels of 3D cross-correlation. Volumes are (z, y, x); displacements are (x, y, z), in voxels."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from aipr_jax.errors import InputError
from aipr_jax.imaging.vertex import vertex
from aipr_jax.parallel import from_tiles
from aipr_jax.velocimetry.fourier import cross_correlate
from aipr_jax.xla import map_in_turn_on_cpu, materialise, on_cpu, wide_jit

Shape = tuple[int, ...]  # z, y, x

_WINDOWS_PER_CALL, _WINDOWS_PER_CALL_CPU = 512, 32  # enough to fill a GPU; few, so that all cores get some


class Peaks(NamedTuple):
    centres: tuple[Array, ...]  # of the windows along z, y and x, in voxels
    displacement: Array  # (z, y, x, 3); NaN for an empty window, or a peak on the edge of the search
    coefficient: Array  # (z, y, x) the peak's height, 1 for identical windows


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
    displacement = best - sizes // 2 + vertex(*jnp.log(values)).clip(-0.6, 0.6)
    invalid = flat | ((best == 0) | (best == sizes - 1)).any()
    return jnp.append(jnp.where(invalid, jnp.nan, displacement[::-1]), near.max())


@wide_jit("window", "count")
def _peaks(first: Array, second: Array, corners: Array, start: Array, *, window: Shape, count: int) -> Array:
    """(count, 4) `_peak`s of the windows at some of the (n, 3) corners."""

    def one(corner: Array) -> Array:
        return _peak(
            *(
                lax.dynamic_slice(volume, corner, window, allow_negative_indices=False).astype(jnp.float32)
                for volume in (first, second)
            )
        )

    chosen = lax.dynamic_slice(corners, start, (count, 3))
    return map_in_turn_on_cpu(one, chosen)


def correlate(
    first: Array | np.ndarray, second: Array | np.ndarray, *, window: Shape = (32, 32, 32), step: Shape = (16, 16, 16)
) -> Peaks:
    """One pass of Fourier cross-correlation, which finds displacements of up to a third of the (z, y, x) `window`."""
    if first.shape != second.shape or not all(3 <= w <= n for w, n in zip(window, first.shape, strict=False)):
        raise InputError(f"volumes of {first.shape} and {second.shape} must be alike, and hold a window of {window}")
    if not len(window) == len(step) == first.ndim == 3 or min(step) < 1:
        raise InputError(f"expected (z, y, x) volumes, window and step, not {first.shape}, {window} and {step}")
    starts = [np.arange((n - w) % s // 2, n - w + 1, s) for n, w, s in zip(first.shape, window, step, strict=True)]
    corners = np.stack(np.meshgrid(*starts, indexing="ij"), -1).astype(np.int32)
    total = corners.size // 3
    count = min(total, _WINDOWS_PER_CALL_CPU if on_cpu() else _WINDOWS_PER_CALL)
    arrays = jax.device_put((first, second, corners.reshape(-1, 3)))
    found = from_tiles(
        functools.partial(_peaks, *arrays, window=tuple(window), count=count), (total, 4), (count, 4), jnp.float32
    )
    centres = tuple(jnp.asarray(own + (w - 1) / 2, jnp.float32) for own, w in zip(starts, window, strict=True))
    return Peaks(centres, found[:, :3].reshape(corners.shape), found[:, 3].reshape(corners.shape[:3]))


@jax.jit
def _scaled(planes: Array, largest: float) -> Array:
    return jnp.where(jnp.isfinite(planes), planes.astype(jnp.float32) / largest * 2**15, 0).astype(jnp.float16)


def compact(volume: Array | np.ndarray) -> Array:
    """On the device in half the memory: scaled to the range of float16, and dark where it is not finite."""
    if isinstance(volume, Array) and volume.dtype == jnp.float16 and jnp.isfinite(volume).all():
        return volume
    volume, planes = np.asarray(volume), min(8, len(volume))
    largest = max(float(abs(plane[np.isfinite(plane)]).max(initial=0)) for plane in volume) or 1.0
    some = functools.partial(lambda corner: _scaled(volume[corner[0] : corner[0] + planes], largest))
    return from_tiles(some, volume.shape, (planes, *volume.shape[1:]), jnp.float16, most=2)


def _trilinear(volume: Array, position: list[Array]) -> Array:
    """At (z, y, x) fractional indices; zero outside."""
    flat, taps = volume.ravel(), []
    for at, size, stride in zip(position, volume.shape, (volume[0].size, volume.shape[2], 1), strict=True):
        low = jnp.clip(jnp.floor(at), 0, size - 2)
        taps.append([((low.astype(jnp.int32) + k) * stride, jnp.maximum(1 - abs(at - low - k), 0)) for k in (0, 1)])
    return sum(
        (
            wz * wy * wx * flat.at[z + y + x].get(mode="clip", wrap_negative_indices=False).astype(jnp.float32)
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

    def smooth(taps: list[Array]) -> Array:
        return materialise((taps[0] + taps[3]) * 0.17 + (taps[1] + taps[2]) * 0.33)

    def plane(z: Array) -> Array:
        values = smooth(
            [
                jnp.where((k >= 0) & (k < len(volume)), volume[k].astype(jnp.float32), 0)
                for k in 2 * z + jnp.arange(-1, 3)
            ]
        )
        for axis in range(2):
            padded, last = (
                jnp.pad(values, [(int(own == axis),) * 2 for own in range(2)]),
                values.shape[axis] // 2 * 2 - 1,
            )
            values = smooth([lax.slice_in_dim(padded, k, k + last, 2, axis) for k in range(4)])
        return values

    return lax.map(plane, jnp.arange(len(volume) // 2))
