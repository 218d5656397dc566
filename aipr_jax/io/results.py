"""Volumes and particle lists on disk."""

from dataclasses import replace
from pathlib import Path

import h5netcdf
import numpy as np

from aipr_jax.errors import InputError, check_version
from aipr_jax.geometry.grid import Grid
from aipr_jax.geometry.particles import Particles
from aipr_jax.io.atomic import replacing
from aipr_jax.io.hdf5 import hdf5_stream

FORMAT_VERSION = 1
_REDO = "If aipr_jax made it, delete it and reconstruct again"
_CONVENTIONS = "Coordinates are voxel centres on the calibration's own axes. Intensity is relative."


def write_volume(path: Path, volume: np.ndarray, grid: Grid, unit: str, method: str, frame: int) -> None:
    """netCDF-4 with `intensity (z, y, x)`, coordinates and units, and the `frame` along which xarray joins files."""
    with hdf5_stream(path) as stream, h5netcdf.File(stream, "w") as file:
        file.attrs.update(
            format_version=FORMAT_VERSION, method=method, voxel_size=grid.voxel_size, comment=_CONVENTIONS
        )
        file.dimensions = dict(zip(("z", "y", "x", "frame"), (*grid.shape, 1), strict=True))
        file.create_variable("frame", ("frame",), data=[frame])
        for axis, name in enumerate("xyz"):
            file.create_variable(name, (name,), data=grid.coordinates(axis)).attrs["units"] = unit
        intensity = file.create_variable("intensity", ("z", "y", "x"), np.float32)
        intensity.attrs["units"] = "1"
        for start in range(0, len(volume), 8):  # a cropped volume would otherwise be copied whole
            intensity[start : start + 8] = volume[start : start + 8]


def read_volume(path: Path | str) -> tuple[np.ndarray, Grid]:
    """The (z, y, x) float32 intensities in a result's volume_*.nc, and their grid."""
    try:
        with h5netcdf.File(path) as file:
            check_version(file.attrs["format_version"], FORMAT_VERSION, path)
            volume, (x, y, z) = file["intensity"][...], (float(file[axis][0]) for axis in "xyz")
            return volume, Grid(volume.shape, (x, y, z), float(file.attrs["voxel_size"]))
    except (OSError, KeyError) as error:
        raise InputError(f"{path}: it is missing, damaged, or no volume. {_REDO}") from error


def read_particles(path: Path | str) -> Particles:
    """A result's particles_*.csv, in world units."""
    try:
        header, *lines = Path(path).read_text(encoding="utf-8-sig").splitlines() or [""]
        if not header.startswith("x,y,z,intensity"):
            raise ValueError("its header is not x,y,z,intensity")
        table = np.loadtxt(lines, delimiter=",", ndmin=2) if lines else np.zeros((0, 4))
        chances = table[:, 7] if header.endswith("sigma_z,ghost_chance") and lines else None
        return Particles(table[:, :3], table[:, 3], table[:, 4:7] if table.shape[1] >= 7 else None, chances)
    except (OSError, ValueError, IndexError) as error:
        raise InputError(f"{path}: the particle list is damaged or of another kind ({error}). {_REDO}") from error


def write_matches(path: Path, rows: np.ndarray) -> None:
    """CSV of two particles' rows in their lists, from 0, the point halfway between them, and their displacement."""
    with replacing(path) as partial:
        np.savetxt(
            partial,
            rows,
            ["%d"] * 2 + ["%.9g"] * 3 + ["%.6g"] * 3,
            ",",
            header="first,second,x,y,z,dx,dy,dz",
            comments="",
        )


def write_particles(path: Path, particles: Particles, *, with_chances: bool = False) -> None:
    """CSV of x, y, z, intensity and, where known, sigma_x, sigma_y, sigma_z and, if asked for, ghost_chance."""
    columns = (particles if with_chances else replace(particles, ghost_chance=None)).columns()
    header, table = ",".join(columns), np.column_stack(list(columns.values()))
    with replacing(path) as partial:
        np.savetxt(partial, table, ["%.9g"] * 3 + ["%.4g"] * (table.shape[1] - 3), ",", header=header, comments="")
