"""Prepares cameras and a grid for the sweep kernel, once per rig, on the host and in float64."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from aipr_jax.errors import InputError
from aipr_jax.geometry.camera import Camera
from aipr_jax.geometry.grid import Grid, box_lattice, check_indices
from aipr_jax.geometry.rays import across, depth_axes, intersect, pixels_per_unit
from aipr_jax.geometry.shadows import Shadows
from aipr_jax.imaging.sampling import bilinear
from aipr_jax.tomo.sweep import BORDER, TERMS, SweepShapes, from_slab, powers, spread, to_slab
from aipr_jax.xla import materialise

_TILES = (64, 32, 16, 4, 1)
_LOW_DEGREE = np.array([sum(p) < TERMS for p in itertools.product(range(TERMS), repeat=3)])


class CameraRays(NamedTuple):
    """One camera's rays; in a `Sweep` each array has a leading camera axis."""

    to_rays: Array  # (2, TERMS, TERMS, TERMS) polynomial from slab indices to ray (column, row)
    to_voxels: Array  # its inverse, plane by plane
    pixels: Array  # (2, rows, columns) image column and row of each ray
    area: Array  # (rows, columns) pixels per ray
    share: Array  # (rows, columns) fraction of a ray's lit length that lies in the grid
    usable: Array  # (rows, columns) whether a ray ends on a valid pixel
    # With solids: 1 if the camera looks towards higher planes, else −1; and that times the plane where each ray ends.
    ends: tuple[Array, Array] | None = None

    def unhidden(self, slab: Array, layout: SweepShapes, hidden: Array | float = 0.0) -> Array:
        """A slab with `hidden` in place of the voxels that a solid hides from this camera."""
        if self.ends is None:
            return slab
        way, last = self.ends
        depth = way * jnp.arange(len(slab))[:, None, None, None]
        return jnp.where(depth <= spread(last, self.to_rays, layout), slab, hidden).astype(slab.dtype)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Sweep:
    """The cameras that look along one axis."""

    views: CameraRays
    cameras: tuple[int, ...] = field(metadata={"static": True})
    layout: SweepShapes = field(metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Projector:
    """Cameras and a grid, ready for `project`, `mlos` and `mart`. Made by `make_projector`."""

    sweeps: tuple[Sweep, ...]
    seen_by: Array  # int8 slab in the first sweep's layout: how many cameras see each voxel
    blur: Array  # (cameras,) Gaussian sigma in pixels that stops aliasing where voxels are larger than pixels
    blur_reach: int = field(metadata={"static": True})
    shape: tuple[int, int, int] = field(metadata={"static": True})  # z, y, x
    images_shape: tuple[int, int, int] = field(metadata={"static": True})  # cameras, rows, columns


def make_projector(
    cameras: Sequence[Camera],
    grid: Grid,
    images: np.ndarray | tuple[int, int],
    *,
    lit_beyond: np.ndarray | None = None,
    shadows: Shadows | None = None,
) -> Projector:
    """Prepares a rig.

    Calibration values are traced, so new ones reuse compiled code; shapes change only for a rig of another kind
    (views over about 33° from the depth axis, or another strength of perspective).

    Args:
        cameras: two or more.
        grid: the voxels to reconstruct.
        images: the images' (rows, columns), or a (cameras, rows, columns) mask, true on usable pixels.
        lit_beyond: (3, 2) booleans for the lower and upper x, y, z faces: whether particles go on past them.
            MART then places only the share of a ray's light that belongs inside the grid.
        shadows: from `cast_shadows`. A camera then has no say on the voxels behind a solid.
    """
    valid = np.ones((len(cameras), *images), bool) if isinstance(images, tuple) else np.asarray(images, bool)
    check_indices(grid.voxels, grid)
    in_voxels = [camera.in_voxels(grid) for camera in cameras]
    middle = (grid.counts - 1) / 2
    axes = depth_axes(in_voxels, middle)
    lit = np.zeros((3, 2), bool) if lit_beyond is None else lit_beyond
    sweeps = tuple(
        _plan_sweep(in_voxels, tuple(j for j, a in enumerate(axes) if a == axis), grid, axis, valid, lit)
        for axis in sorted(set(axes), reverse=True)
    )
    if shadows is not None:
        sweeps = tuple(_shaded(sweep, shadows.in_voxels(grid)) for sweep in sweeps)
    magnification = np.array([pixels_per_unit(camera, middle) for camera in in_voxels])
    blur = np.sqrt(np.maximum(magnification**2 - 1.5, 0) / 6)
    return Projector(
        sweeps=sweeps,
        seen_by=_count_views(sweeps, grid.shape),
        blur=jnp.asarray(blur, jnp.float32),
        blur_reach=int(np.ceil(3 * blur.max())),
        shape=grid.shape,
        images_shape=(len(cameras), valid.shape[1], valid.shape[2]),
    )


def _plan_sweep(
    cameras: list[Camera], members: tuple[int, ...], grid: Grid, axis: int, valid: np.ndarray, lit: np.ndarray
) -> Sweep:
    points = box_lattice(grid.voxel_bounds, 11)
    start = points.copy()
    start[:, axis] = (grid.counts[axis] - 1) / 2
    crossings = [intersect(cameras[j], cameras[j].project(points), axis, start)[:, across(axis)] for j in members]
    for j, crossing in zip(members, crossings, strict=True):
        if np.isnan(crossing).any():
            raise _unusable(j)
    (columns, rows), planes = grid.counts[across(axis)].tolist(), int(grid.counts[axis])
    # Room for ordinary tilts whether needed or not, so that shapes do not follow the calibration.
    span = np.maximum(np.ptp(crossings, axis=1).max(0), np.array([columns, rows]) + 0.65 * planes + 4) + 6
    ray_columns, ray_rows = (int(-(-side // step) * step) for side, step in zip(span, (_TILES[0], 16), strict=True))
    layout = SweepShapes(axis, (planes, rows, columns), (ray_rows, ray_columns), _TILES[0])
    firsts = [np.floor(crossing.min(0)) - 2 for crossing in crossings]
    rays = [crossing - first for crossing, first in zip(crossings, firsts, strict=True)]
    in_slab, plane = points[:, across(axis)] + (0, BORDER), points[:, axis]
    ray_counts = (planes, ray_rows, ray_columns)
    to_voxels = [_fit_map(plane, ray, ray_counts, in_slab) for ray in rays]
    layout = replace(
        layout,
        tile=min(
            _longest_tile(mapping, plane, ray, ray_counts, j)
            for mapping, ray, j in zip(to_voxels, rays, members, strict=True)
        ),
    )
    check_indices(math.prod(layout.slab), grid)
    slab_counts = (planes, layout.slab[1], layout.slab[2] * layout.tile)
    views = []
    for j, ray, first, inverse in zip(members, rays, firsts, to_voxels, strict=True):
        pixels, area, usable = _ray_pixels(
            jax.tree.map(np.float32, cameras[j]), first.astype(np.float32), valid[j], layout
        )
        to_rays = _fit_map(plane, in_slab, slab_counts, ray)
        share = _share_inside(inverse, layout, lit[across(axis)])
        views.append(CameraRays(_single(to_rays), _single(inverse), pixels, area, _single(share), usable))
    return Sweep(jax.tree.map(lambda *leaves: jnp.stack(leaves), *views), members, layout)


def _shaded(sweep: Sweep, shadows: Shadows) -> Sweep:
    """With the plane at which each ray meets a solid."""
    layout, planes, ends = sweep.layout, sweep.layout.voxels[0], []
    for j, to_voxels, pixels in zip(sweep.cameras, sweep.views.to_voxels, sweep.views.pixels, strict=True):
        sight, way = shadows.sight[j], np.sign(shadows.sight[j, layout.axis])
        first, last = (
            np.tensordot(sight[across(layout.axis)], _crossings(to_voxels, plane, layout), 1)
            + sight[layout.axis] * plane
            for plane in (0, planes)
        )
        limit = shadows.at(j, *np.asarray(pixels)) + sight[across(layout.axis)[1]] * BORDER
        ends.append((way, way * np.clip(planes * (limit - first) / (last - first), -1, planes)))
    ways, lasts = (_single(np.stack(own)) for own in zip(*ends, strict=True))
    return replace(sweep, views=sweep.views._replace(ends=(ways, lasts)))


def _crossings(to_voxels: np.ndarray, plane: float, layout: SweepShapes) -> np.ndarray:
    """(2, rows, columns) the slab's column and row at which each ray crosses a plane."""
    by_row, by_column = (powers(np.arange(n), n) for n in layout.rays)
    return by_row @ np.einsum("ckji,k->cji", to_voxels, powers(np.array(plane), layout.voxels[0])) @ by_column.T


def _single(values: np.ndarray) -> Array:
    return jnp.asarray(values, jnp.float32)


def _unusable(camera: int) -> InputError:
    return InputError(
        f"the calibration of camera {camera + 1} folds or stretches too much within the volume: "
        "keep the volume to the region that the markers cover"
    )


def _design(plane: np.ndarray, position: np.ndarray, counts: Sequence[int], slope: int | None = None) -> np.ndarray:
    """(n, TERMS³) terms at planes and (column, row) positions, or their slopes along index 1 (row) or 2 (column)."""
    indices = (plane, position[:, 1], position[:, 0])
    factors = [powers(index, n, slope=i == slope) for i, (index, n) in enumerate(zip(indices, counts, strict=True))]
    return np.einsum("nk,nj,ni->nkji", *factors).reshape(len(plane), -1)


def _fit_map(plane: np.ndarray, position: np.ndarray, counts: Sequence[int], target: np.ndarray) -> np.ndarray:
    mapping = np.zeros((2, TERMS**3))
    mapping[:, _LOW_DEGREE] = np.linalg.lstsq(_design(plane, position, counts)[:, _LOW_DEGREE], target, rcond=None)[0].T
    return mapping.reshape(2, TERMS, TERMS, TERMS)


def _longest_tile(
    to_voxels: np.ndarray, plane: np.ndarray, rays: np.ndarray, counts: Sequence[int], camera: int
) -> int:
    """The longest run over which three neighbours hold all of every output's weight."""
    (_, row_by_row), (column_by_column, row_by_column) = (
        to_voxels.reshape(2, -1) @ _design(plane, rays, counts, slope).T for slope in (1, 2)
    )
    if min(column_by_column.min(), row_by_row.min()) > 0:
        stretch = np.maximum(abs(column_by_column - 1), abs(1 / column_by_column - 1))
        for tile in _TILES:
            along = (stretch * (tile + 1) / 2).max()
            down = (abs(row_by_column) * (tile - 1) / 2 + row_by_row - 1).max()
            if max(along, down) <= 0.5:
                return tile
    raise _unusable(camera)


@jax.jit(static_argnames="layout")
def _ray_pixels(camera: Camera, first: Array, valid: Array, layout: SweepShapes) -> tuple[Array, Array, Array]:
    row, column = jnp.indices(layout.rays, jnp.float32)

    point = [column + first[0], row + first[1]]
    point.insert(layout.axis, jnp.full(layout.rays, (layout.voxels[0] - 1) / 2))
    pixels = materialise(camera.column_row(*point))
    along, down = jnp.gradient(pixels, axis=2), jnp.gradient(pixels, axis=1)
    area = abs(along[0] * down[1] - along[1] * down[0])
    return pixels, area, bilinear(valid.astype(jnp.float32), *pixels) > 0.999


def _share_inside(to_voxels: np.ndarray, layout: SweepShapes, lit: np.ndarray) -> np.ndarray:
    """Of each ray's length through the particles, the part within the grid; `lit` is (column or row, 2)."""
    if not lit.any():
        return np.ones(layout.rays)
    planes, rows, columns = layout.voxels
    near, far = (_crossings(to_voxels, plane, layout) for plane in (-0.5, planes - 0.5))
    faces = np.array([[0, columns], [BORDER, BORDER + rows]])[..., None, None] - 0.5
    travel = np.where(abs(far - near) < 1e-9, 1e-9, far - near)

    def length_between(lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
        meets = (np.stack([lower, upper]) - near) / travel
        return np.maximum(meets.max(0).min(0).clip(0, 1) - meets.min(0).max(0).clip(0, 1), 0)

    open_faces = np.where(lit[..., None, None], np.array([-1e9, 1e9])[:, None, None], faces)
    return length_between(faces[:, 0], faces[:, 1]) / np.maximum(length_between(*open_faces.swapaxes(0, 1)), 1e-9)


@jax.jit(static_argnames="shape")
def _count_views(sweeps: tuple[Sweep, ...], shape: tuple[int, int, int]) -> Array:
    def count(sweep: Sweep) -> Array:
        def add(total: Array, view: CameraRays) -> tuple[Array, None]:
            in_view = spread(view.usable.astype(jnp.float32), view.to_rays, sweep.layout)
            return total + (view.unhidden(in_view, sweep.layout) > 0.5), None

        return from_slab(jax.lax.scan(add, jnp.zeros(sweep.layout.slab, jnp.int8), sweep.views)[0], sweep.layout)

    return to_slab(sum(map(count, sweeps), jnp.zeros(shape, jnp.int8)), sweeps[0].layout)
