"""From pixels back into the volume."""

from collections.abc import Sequence

import numpy as np

from aipr_jax.geometry.camera import Camera
from aipr_jax.geometry.grid import Grid
from aipr_jax.geometry.shadows import Shadows


def across(axis: int) -> list[int]:
    """The two world axes other than `axis`."""
    return [other for other in range(3) if other != axis]


def intersect(camera: Camera, pixels: np.ndarray, axis: int, start: np.ndarray) -> np.ndarray:
    """(n, 3) points that project to the (n, 2) pixels, found by Newton's method from `start`, (3,) or (n, 3).

    They keep the coordinate that `start` has along `axis`. NaN where the camera has no such point.
    """
    points = np.array(np.broadcast_to(start, (len(pixels), 3)), float)
    free = across(axis)
    with np.errstate(all="ignore"):
        for _ in range(12):
            miss = pixels - camera.project(points)
            if not (abs(miss) > 1e-5).any():
                break
            (a, b), (c, d) = np.moveaxis(camera.jacobian(points)[..., free], 0, -1)
            step = np.stack([d * miss[:, 0] - b * miss[:, 1], a * miss[:, 1] - c * miss[:, 0]], 1)
            points[:, free] += step / (a * d - b * c)[:, None]
    return np.where((abs(miss) < 1e-2).all(1, keepdims=True), points, np.nan)


def depth_axes(cameras: Sequence[Camera], point: np.ndarray) -> list[int]:
    """Per camera, the world axis that it looks along at `point`; the same for all if none is over 60° from it."""
    cosines = abs(np.stack([camera.direction(point) for camera in cameras]))
    shared = int(cosines.min(0).argmax())
    return [shared] * len(cameras) if cosines[:, shared].min() > 0.495 else cosines.argmax(1).tolist()


def pixels_per_unit(camera: Camera, point: np.ndarray) -> float:
    """Magnification across the line of sight at `point`."""
    return float(np.sqrt(np.linalg.svd(camera.jacobian(point), compute_uv=False).prod()))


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
