"""From pixels back into the volume."""

from collections.abc import Sequence

import numpy as np
from jax import lax

from aipr_jax.geometry.camera import Array, Camera
from aipr_jax.geometry.grid import Grid
from aipr_jax.geometry.shadows import Shadows
from aipr_jax.geometry.sightlines import NEWTON_STEPS, newton_step
from aipr_jax.tracing import namespace

_MOST_STEPS = 12  # of Newton's method on the host
_CONVERGED, _FOUND = 1e-5, 1e-2  # pixels of miss at which it stops, and up to which a point counts
_LEAST_COSINE = 0.495  # of 60°, less a little for a rig that is built at just that angle


def across(axis: int) -> list[int]:
    """The two world axes other than `axis`."""
    return [other for other in range(3) if other != axis]


def intersect(camera: Camera, pixels: Array, axis: int, start: Array) -> Array:
    """(n, 3) points that project to the (n, 2) pixels, found by Newton's method from `start`, (3,) or (n, 3).

    They keep the coordinate that `start` has along `axis`. NaN where the camera has no such point.
    """
    xp, freedom = namespace(camera, pixels, start), 1 - np.eye(3)[:, axis, None]

    def step(points: Array, _: None = None) -> tuple[Array, Array]:
        return newton_step(camera, pixels.T, points, freedom)[::2]

    points = xp.broadcast_to(xp.asarray(start, float), (len(pixels), 3)).T
    if xp is np:
        with np.errstate(all="ignore"):
            for _ in range(_MOST_STEPS):
                points, miss = step(points)
                if not (miss > _CONVERGED).any():
                    break
    else:
        points, misses = lax.scan(step, points, length=NEWTON_STEPS)
        miss = misses[-1]
    return xp.where(miss < _FOUND, points, np.nan).T


def depth_axes(cameras: Sequence[Camera], point: np.ndarray) -> list[int]:
    """Per camera, the world axis that it looks along at `point`; the same for all if none is over 60° from it."""
    cosines = abs(np.stack([camera.direction(point) for camera in cameras]))
    shared = int(cosines.min(0).argmax())
    return [shared] * len(cameras) if cosines[:, shared].min() > _LEAST_COSINE else cosines.argmax(1).tolist()


def pixels_per_unit(camera: Camera, point: np.ndarray) -> float:
    """Magnification across the line of sight at `point`."""
    return float(np.sqrt(camera.pixel_density(point)))


def pixels_per_voxel(cameras: Sequence[Camera], grid: Grid) -> float:
    """The cameras' mean magnification in the middle of a grid."""
    return float(np.mean([pixels_per_unit(camera, grid.bounds.mean(1)) for camera in cameras])) * grid.voxel_size


def sees(camera: Camera, valid: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Which of the (n, 3) points land on a pixel where `valid` (rows, columns) is true."""
    pixel = np.rint(camera.project(points))
    inside = ((pixel >= 0) & (pixel < valid.shape[::-1])).all(-1)
    column, row = np.where(inside[:, None], pixel, 0).astype(int).T
    return inside & valid[row, column]


def seen_by(cameras: Sequence[Camera], valid: np.ndarray, shadows: Shadows | None, points: np.ndarray) -> np.ndarray:
    """(cameras, n) which cameras see each of the (n, 3) points, on a valid pixel and with no solid in the way."""
    seen = np.stack([sees(camera, mask, points) for camera, mask in zip(cameras, valid, strict=True)])
    if shadows is not None:
        seen &= ~np.stack([shadows.hide(j, points.T, *camera.project(points).T) for j, camera in enumerate(cameras)])
    return seen
