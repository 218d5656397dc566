"""Prepares cameras and a grid for the sweep kernel, once per rig.

Array shapes are chosen on the host. The arrays are filled there too, in float64, unless the cameras are traced.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from aipr_jax.errors import InputError
from aipr_jax.geometry.camera import Camera, stack_cameras
from aipr_jax.geometry.grid import Grid, box_lattice, check_indices
from aipr_jax.geometry.rays import across, depth_axes, intersect
from aipr_jax.geometry.shadows import Shadows
from aipr_jax.imaging.sampling import bilinear
from aipr_jax.tomo.ray_maps import (
    MapFit,
    crossings,
    in_slab,
    map_fit,
    on_middle_plane,
    rays_through,
    share_inside,
    tile_drift,
)
from aipr_jax.tomo.sweep import BORDER, SweepShapes, from_slab, spread, to_slab
from aipr_jax.tracing import check_shape, known_values, namespace, power
from aipr_jax.xla import materialise

_TILES = (64, 32, 16, 4, 1)  # voxels in a run, longest and quickest first
_MOST_DRIFT = 0.5  # voxels along a tile, within which three neighbours hold all of every output's weight
_LEEWAY = 1.1  # factor on that for cameras that have moved since the shapes were chosen
_SAMPLES = 11  # along each axis, for polynomials of degree 5
_USUAL_SLOPE = 0.65  # tan 33°: rays get room for such tilts anyway, so that shapes do not follow the calibration
_OWN_VARIANCE = 1.5  # pixels² of voxel area up to which a spot's own width stops aliasing
_NEEDS_NEAR = "under jit or vmap, make_projector needs near=: cameras with known values close to the traced ones"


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
@dataclass(frozen=True, repr=False)
class Projector:
    """Cameras and a grid, ready for `project`, `mlos` and `mart`. Made by `make_projector`."""

    sweeps: tuple[Sweep, ...]
    seen_by: Array  # int8 slab in the first sweep's layout: how many cameras see each voxel
    blur: Array  # (cameras,) Gaussian sigma in pixels that stops aliasing where voxels are larger than pixels
    blur_reach: int = field(metadata={"static": True})
    shape: tuple[int, int, int] = field(metadata={"static": True})  # z, y, x
    images_shape: tuple[int, int, int] = field(metadata={"static": True})  # cameras, rows, columns
    # For traced cameras: 1 while these shapes suit them, and else NaN.
    validity: Array | None = None

    def __repr__(self) -> str:
        return f"Projector(shape={self.shape}, images_shape={self.images_shape})"

    def check_images(self, images: Array) -> None:
        """Refuses images of another shape than it was made for."""
        check_shape("images (cameras, rows, columns)", images, self.images_shape)

    def if_valid(self, result: Array) -> Array:
        """A result, or NaN if traced cameras have moved too far from those that set the shapes."""
        return result if self.validity is None else result * self.validity


class _Samples(NamedTuple):
    """Where one camera's maps are fitted."""

    points: Any  # (n, 3) voxel indices
    rays: Any  # (n, 2) column and row of the rays through them, for the camera that set the shapes
    to_rays: MapFit
    to_voxels: MapFit


def make_projector(
    cameras: Sequence[Camera],
    grid: Grid,
    images: np.ndarray | tuple[int, int],
    *,
    lit_beyond: np.ndarray | None = None,
    shadows: Shadows | None = None,
    near: Sequence[Camera] | None = None,
) -> Projector:
    """Prepares a rig. It can be differentiated with respect to the cameras.

    Calibration values are traced, so new ones reuse compiled code; shapes change only for a rig of another kind
    (views over about 33° from the depth axis, or another strength of perspective).

    Args:
        cameras: two or more.
        grid: the voxels to reconstruct.
        images: the images' (rows, columns), or a (cameras, rows, columns) mask, true on usable pixels.
        lit_beyond: (3, 2) booleans for the lower and upper x, y, z faces: whether particles go on past them.
            MART then places only the share of a ray's light that belongs inside the grid.
        shadows: from `cast_shadows`. A camera then has no say on the voxels behind a solid.
        near: cameras with known values, which set the shapes; needed where `jit` or `vmap` traces `cameras`.
            If those move so far from them that the shapes no longer suit, all results are NaN.

    >>> import aipr_jax as ap
    >>> grid = ap.Grid.centred((48, 96, 120))
    >>> cameras, image_shape = ap.make_rig(grid, distance=3000)
    >>> make_projector(cameras, grid, image_shape)
    Projector(shape=(48, 96, 120), images_shape=(4, 128, 160))
    """
    valid = np.ones((len(cameras), *images), bool) if np.ndim(images) == 1 else np.asarray(images, bool)
    check_shape("a mask (cameras, rows, columns)", valid, (len(cameras), None, None))
    check_indices(grid.voxels, grid)
    if near is not None and len(near) != len(cameras):
        raise InputError(f"expected {len(cameras)} cameras as near=, not {len(near)}")
    is_traced = near is not None or namespace(cameras) is jnp
    known = [known_values(camera, _NEEDS_NEAR).in_voxels(grid) for camera in near or cameras]
    cameras, middle = [camera.in_voxels(grid) for camera in cameras] if is_traced else known, (grid.counts - 1) / 2
    axes, lit = depth_axes(known, middle), np.zeros((3, 2), bool) if lit_beyond is None else np.asarray(lit_beyond)
    sweeps, suited = [], []
    for axis in sorted(set(axes), reverse=True):
        members = tuple(j for j, own in enumerate(axes) if own == axis)
        layout, samples = _plan_sweep(known, members, grid, axis)
        aim = _aim_traced if is_traced else _aim_on_host
        sides = tuple(map(tuple, lit[across(axis)].tolist()))
        views, suits = aim([cameras[j] for j in members], samples, valid[list(members)], layout, sides)
        sweep = Sweep(views, members, layout)
        sweeps.append(sweep if shadows is None else _shaded(sweep, shadows.in_voxels(grid)))
        suited.append(suits)
    blur = np.array([_blur(camera, middle) for camera in known])
    reach = int(np.ceil(3 * blur.max()))
    if is_traced:
        blur = _traced_blur(stack_cameras(cameras), middle)
    return Projector(
        sweeps=tuple(sweeps),
        seen_by=_count_views(lax.stop_gradient(tuple(sweeps)), grid.shape),
        blur=jnp.asarray(blur, jnp.float32),
        blur_reach=reach,
        shape=grid.shape,
        images_shape=(len(cameras), valid.shape[1], valid.shape[2]),
        validity=jnp.where(jnp.array([*suited, 3 * blur.max() < reach + 1]).all(), 1.0, jnp.nan) if is_traced else None,
    )


def _blur(camera: Camera, point: np.ndarray) -> Any:
    """`Projector.blur`, for a camera in voxels. A triangle as wide as a voxel has a variance of its area / 6."""
    return power((camera.pixel_density(point) - _OWN_VARIANCE) / 6, 0.5)


_traced_blur = jax.jit(jax.vmap(_blur, (0, None)))


def _plan_sweep(
    cameras: Sequence[Camera], members: Sequence[int], grid: Grid, axis: int
) -> tuple[SweepShapes, list[_Samples]]:
    points, planes = box_lattice(grid.voxel_bounds, _SAMPLES), int(grid.counts[axis])
    plane, (columns, rows) = points[:, axis], grid.counts[across(axis)].tolist()
    rays = [rays_through(cameras[j], points, axis, planes)[0] for j in members]
    for j, own in zip(members, rays, strict=True):
        if np.isnan(own).any():
            raise _unusable(j)
    span = np.maximum(np.ptp(rays, axis=1).max(0), np.array([columns, rows]) + _USUAL_SLOPE * planes + 4) + 6
    ray_columns, ray_rows = (int(-(-side // step) * step) for side, step in zip(span, (_TILES[0], 16), strict=True))
    counts, tile = (planes, ray_rows, ray_columns), _TILES[0]
    fits = [map_fit(plane, own, counts) for own in rays]
    for j, own, fit in zip(members, rays, fits, strict=True):
        if not (fitting := tile_drift(fit(in_slab(points, axis)), plane, own, counts, _TILES) <= _MOST_DRIFT).any():
            raise _unusable(j)
        tile = min(tile, _TILES[fitting.argmax()])
    layout = SweepShapes(axis, (planes, rows, columns), (ray_rows, ray_columns), tile)
    check_indices(math.prod(layout.slab), grid)
    to_rays = map_fit(plane, in_slab(points, axis), (planes, layout.slab[1], layout.slab[2] * tile))
    return layout, [_Samples(points, own, to_rays, fit) for own, fit in zip(rays, fits, strict=True)]


def _unusable(camera: int) -> InputError:
    return InputError(
        f"the calibration of camera {camera + 1} folds or stretches too much within the volume: "
        "keep the volume to the region that the markers cover"
    )


def _aim(camera: Camera, samples: _Samples, valid: Any, layout: SweepShapes, lit: Any) -> tuple[CameraRays, Any]:
    """One camera's rays, and whether the layout suits them."""
    xp, axis, planes = namespace(camera), layout.axis, layout.voxels[0]
    rays, first = rays_through(camera, samples.points, axis, planes)
    sampled = camera.column_row(*on_middle_plane((samples.rays + first).T, axis, planes)).T
    to_voxels = samples.to_voxels(in_slab(intersect(camera, sampled, axis, samples.points), axis))
    drift = tile_drift(to_voxels, samples.points[:, axis], samples.rays, (planes, *layout.rays), layout.tile)
    suits = (rays.max(0) < xp.array(layout.rays[::-1]) - 1).all() & (drift <= _LEEWAY * _MOST_DRIFT)
    floats = camera, first, samples.to_rays(rays), to_voxels, share_inside(to_voxels, layout, np.array(lit))
    camera, first, to_rays, to_voxels, share = jax.tree.map(lambda array: xp.asarray(array, np.float32), floats)
    pixels, area, usable = _ray_pixels(camera, first, valid, layout)
    return CameraRays(to_rays, to_voxels, pixels, area, share, usable), suits


def _stacked(trees: Sequence[Any]) -> Any:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)


def _aim_on_host(cameras: list[Camera], samples: list[_Samples], valid: Any, layout: SweepShapes, lit: Any) -> Any:
    return _stacked([_aim(*own, layout, lit)[0] for own in zip(cameras, samples, valid, strict=True)]), True


@jax.jit(static_argnums=(3, 4))
@jax.default_matmul_precision("highest")
def _aim_traced(cameras: list[Camera], samples: list[_Samples], valid: Any, layout: SweepShapes, lit: Any) -> Any:
    aim = functools.partial(_aim, layout=layout, lit=lit)
    views, suits = lax.map(lambda own: aim(*own), (stack_cameras(cameras), _stacked(samples), valid))
    return views, suits.all()


@jax.jit(static_argnames="layout")
def _ray_pixels(camera: Camera, first: Array, valid: Array, layout: SweepShapes) -> tuple[Array, Array, Array]:
    row, column = jnp.indices(layout.rays, jnp.float32)
    point = on_middle_plane((column + first[0], row + first[1]), layout.axis, layout.voxels[0])
    pixels = materialise(camera.column_row(*point))
    along, down = jnp.gradient(pixels, axis=2), jnp.gradient(pixels, axis=1)
    area = abs(along[0] * down[1] - along[1] * down[0])
    return pixels, area, bilinear(valid.astype(jnp.float32), *pixels) > 0.999


@jax.default_matmul_precision("highest")
def _shaded(sweep: Sweep, shadows: Shadows) -> Sweep:
    """With the plane at which each ray meets a solid."""
    xp, layout, planes, ends = namespace(sweep), sweep.layout, sweep.layout.voxels[0], []
    shadows, maps, images = jax.tree.map(xp.asarray, (shadows, sweep.views.to_voxels, sweep.views.pixels))
    for j, to_voxels, pixels in zip(sweep.cameras, maps, images, strict=True):
        deep, sideways = shadows.sight[j, layout.axis], shadows.sight[j, across(layout.axis)]
        first, last = (xp.tensordot(sideways, crossings(to_voxels, at, layout), 1) + deep * at for at in (0, planes))
        limit, way = shadows.at(j, *pixels) + sideways[1] * BORDER, xp.sign(deep)
        ends.append((way, way * xp.clip(planes * (limit - first) / (last - first), -1, planes)))
    ways, lasts = (jnp.asarray(xp.stack(own), jnp.float32) for own in zip(*ends, strict=True))
    return replace(sweep, views=sweep.views._replace(ends=lax.stop_gradient((ways, lasts))))


@jax.jit(static_argnames="shape")
def _count_views(sweeps: tuple[Sweep, ...], shape: tuple[int, int, int]) -> Array:
    def count(sweep: Sweep) -> Array:
        def add(total: Array, view: CameraRays) -> tuple[Array, None]:
            in_view = spread(view.usable.astype(jnp.float32), view.to_rays, sweep.layout)
            return total + (view.unhidden(in_view, sweep.layout) > 0.5), None

        return from_slab(jax.lax.scan(add, jnp.zeros(sweep.layout.slab, jnp.int8), sweep.views)[0], sweep.layout)

    return to_slab(sum(map(count, sweeps), jnp.zeros(shape, jnp.int8)), sweeps[0].layout)
