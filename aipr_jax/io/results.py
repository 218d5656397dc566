"""Volumes and particle lists on disk."""

from pathlib import Path

import h5netcdf
import numpy as np

from aipr_jax.geometry.grid import Grid
from aipr_jax.geometry.particles import Particles
from aipr_jax.io.atomic import replacing

FORMAT_VERSION = 1
_CONVENTIONS = "Coordinates are voxel centres on the calibration's own axes. Intensity is relative."


def write_volume(path: Path, volume: np.ndarray, grid: Grid, unit: str, method: str) -> None:
    """netCDF-4 with `intensity (z, y, x)`, coordinates and units."""
    # Through a Python file, since HDF5's own driver can crash the process when the disk is full.
    with replacing(path) as partial, partial.open("w+b") as stream, h5netcdf.File(stream, "w") as file:
        file.attrs.update(
            format_version=FORMAT_VERSION, method=method, voxel_size=grid.voxel_size, comment=_CONVENTIONS
        )
        file.dimensions = dict(zip("zyx", grid.shape, strict=True))
        for axis, name in enumerate("xyz"):
            file.create_variable(name, (name,), data=grid.coordinates(axis)).attrs["units"] = unit
        intensity = file.create_variable("intensity", ("z", "y", "x"), np.float32)
        intensity.attrs["units"] = "1"
        for start in range(0, len(volume), 8):  # a cropped volume would otherwise be copied whole
            intensity[start : start + 8] = volume[start : start + 8]


def write_particles(path: Path, particles: Particles) -> None:
    """CSV of x, y, z, intensity and, where known, sigma_x, sigma_y, sigma_z."""
    header, columns = "x,y,z,intensity", [particles.positions, particles.intensity]
    if particles.uncertainty is not None:
        header, columns = header + ",sigma_x,sigma_y,sigma_z", [*columns, particles.uncertainty]
    table = np.column_stack(columns)
    with replacing(path) as partial:
        np.savetxt(partial, table, ["%.9g"] * 3 + ["%.4g"] * (table.shape[1] - 3), ",", header=header, comments="")
