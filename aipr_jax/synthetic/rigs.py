"""Camera arrangements around a volume."""

from collections.abc import Sequence

import numpy as np

from aipr_jax.geometry.camera import Camera, euler_axes, parallel_camera, pinhole_camera
from aipr_jax.geometry.grid import Grid

ViewAngles = tuple[float, float]  # degrees: tilt from the z axis, and the azimuth of that tilt
CROSS: tuple[ViewAngles, ...] = ((30, 0), (30, 90), (30, 180), (30, 270))
_FRAME = 6  # pixels around the volume's outline


def make_rig(
    grid: Grid, views: Sequence[ViewAngles] = CROSS, distance: float | None = None
) -> tuple[list[Camera], tuple[int, int]]:
    """Upright cameras at one pixel per voxel, and the (rows, columns) of images that hold the whole grid.

    `distance`, in voxels, makes pinholes; without it the views are parallel, as in the AI-PR paper.
    """
    centre, corners = grid.bounds.mean(1), grid.lattice(2)
    cameras = []
    for tilt, azimuth in views:
        euler = (azimuth + 90, tilt, -azimuth - 90)
        if distance is None:
            cameras.append(parallel_camera(euler, pixels_per_unit=1 / grid.voxel_size))
        else:
            axes = euler_axes(euler)
            cameras.append(pinhole_camera(centre - distance * grid.voxel_size * axes[2], axes, focal_length=distance))
    outlines = np.stack([camera.project(corners) for camera in cameras])
    columns, rows = (np.ceil((np.ptp(outlines, axis=1).max(0) + 2 * _FRAME) / 32) * 32).astype(int).tolist()
    shifts = (np.array([columns, rows]) - 1 - outlines.min(1) - outlines.max(1)) / 2
    return [camera.shifted(shift) for camera, shift in zip(cameras, shifts, strict=True)], (rows, columns)
