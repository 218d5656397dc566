"""What opaque solids hide from each camera."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from aipr_jax.geometry.camera import Camera
from aipr_jax.geometry.grid import Grid
from aipr_jax.geometry.handedness import handedness
from aipr_jax.geometry.sightlines import block_lines
from aipr_jax.geometry.solids import Solid

_MOST_LINES = 2**20  # a camera; larger images have a line for each block of pixels


class Shadows(NamedTuple):
    """A point is hidden from a camera if `sight @ point` exceeds the `limit` at its pixel."""

    sight: Any  # (cameras, 3) unit vectors, from each camera towards the volume
    limit: Any  # (cameras, rows, columns) where a pixel's line of sight first meets a solid; infinite if it never does

    def in_voxels(self, grid: Grid, binning: int = 1) -> "Shadows":
        """For `grid`'s fractional voxel indices, and images of `binning` × `binning` pixels in one."""
        limit = self.limit[:, binning // 2 :: binning, binning // 2 :: binning]
        limit = (limit - (self.sight @ grid.origin)[:, None, None]) / grid.voxel_size
        return Shadows(np.float32(self.sight), np.float32(limit))

    def at(self, camera: Any, column: Any, row: Any) -> Any:
        """(...) the limit at a camera's (...) pixels. With NumPy or JAX arrays."""
        xp, (_, rows, columns) = column.__array_namespace__(), self.limit.shape
        row, column = (xp.nan_to_num(at + 0.5).clip(0, n - 1).astype(int) for at, n in ((row, rows), (column, columns)))
        return self.limit[camera, row, column]

    def hide(self, camera: Any, point: Any, column: Any, row: Any) -> Any:
        """(...) whether the lines of sight of a camera's (...) pixels end before their (3, ...) points."""
        return sum(self.sight[camera, axis] * point[axis] for axis in range(3)) > self.at(camera, column, row)


def cast_shadows(
    solids: Sequence[Solid], cameras: Sequence[Camera], grid: Grid, image_shape: Sequence[int]
) -> Shadows | None:
    """In world units, for images of (rows, columns). None if no solid is opaque."""
    if not (opaque := [solid for solid in solids if not solid.transparent]):
        return None
    block = int(np.ceil(np.sqrt(np.prod(image_shape) / _MOST_LINES)))
    outside = 2 * np.linalg.norm(np.ptp(np.hstack([grid.bounds, *(solid.bounds for solid in opaque)]), axis=1))
    middle, limits = grid.bounds.mean(1), []
    # Without perspective to tell which way a camera looks, the axes are taken as right-handed.
    sights = np.stack([camera.direction(middle) * (handedness(camera, middle) or 1) for camera in cameras])
    for camera, sight in zip(cameras, sights, strict=True):
        lines = block_lines(camera, grid, image_shape, block)
        points, steps = lines.reshape(2, 3, -1).mT.astype(float)
        steps /= (steps @ sight)[:, None]
        starts = grid.to_world(points) - outside * steps
        limit = starts @ sight + np.min([solid.first_hit(starts, steps) for solid in opaque], 0)
        limits.append(
            np.where(np.isnan(limit), np.inf, limit).reshape(lines.shape[2:]).repeat(block, 0).repeat(block, 1)
        )
    return Shadows(sights, np.array(limits, np.float32)[:, : image_shape[0], : image_shape[1]])
