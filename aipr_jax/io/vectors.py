"""Vector fields on disk: a VTKHDF file per pair of frames for ParaView, and one netCDF file for a whole series."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import h5netcdf
import h5py
import numpy as np

from aipr_jax.errors import InputError, check_version
from aipr_jax.geometry.grid import Grid
from aipr_jax.geometry.vectors import Flag, VectorField
from aipr_jax.io.hdf5 import hdf5_stream

FORMAT_VERSION = 1
CONVENTIONS = (
    "Components run along x, y, z, the calibration's own axes, and hold halfway between a pair's frames. "
    "Vorticity takes these axes as right-handed."
)


def write_field(path: Path, field: VectorField, name: str, derived: Mapping[str, np.ndarray], units: str) -> None:
    """VTKHDF image data with the vectors as `name`, their sigma and flag, and the `derived` arrays."""
    with hdf5_stream(path) as stream, h5py.File(stream, "w") as file:
        file.attrs.update(format_version=FORMAT_VERSION, vectors=name, units=units, comment=CONVENTIONS)
        root = file.create_group("VTKHDF")
        root.attrs.update(
            Version=[2, 0],
            Type=np.bytes_("ImageData"),
            WholeExtent=np.c_[np.zeros(3, int), field.grid.counts - 1].ravel(),
            Origin=field.grid.origin,
            Spacing=[field.grid.voxel_size] * 3,
            Direction=np.eye(3).ravel(),
        )
        points = root.create_group("PointData")
        points["flag"] = field.flag
        for key, array in {name: field.vectors, "sigma": field.sigma, **derived}.items():
            points[key] = array.astype(np.float32)


def read_field(path: Path | str) -> VectorField:
    """What `aipr velocity` stored for one pair of frames."""
    try:
        with h5py.File(path) as file:
            check_version(file.attrs["format_version"], FORMAT_VERSION, path)
            root, points = file["VTKHDF"].attrs, file["VTKHDF/PointData"]
            grid = Grid(points["flag"].shape, tuple(root["Origin"].tolist()), float(root["Spacing"][0]))
            return VectorField(grid, points[file.attrs["vectors"]][:], points["sigma"][:], points["flag"][:])
    except (OSError, KeyError) as error:
        raise InputError(
            f"{path}: the field is missing or damaged; delete it, and run `aipr velocity` again"
        ) from error


Store = Callable[[str, np.ndarray, str, int | None], None]  # name, (z, y, x) values, units, and the step in time if any


@contextlib.contextmanager
def series_file(
    path: Path, grid: Grid, unit: str, times: Mapping[str, tuple[np.ndarray, str]], attributes: Mapping[str, Any]
) -> Iterator[Store]:
    """Yields a function that stores one array of a netCDF-4 series. `times` holds `t` and other values along it."""
    with hdf5_stream(path) as stream, h5netcdf.File(stream, "w") as file:
        file.attrs.update(format_version=FORMAT_VERSION, **attributes)
        file.dimensions = dict(zip("tzyx", (len(times["t"][0]), *grid.shape), strict=True))
        for name, (values, units) in times.items():
            file.create_variable(name, ("t",), data=values).attrs["units"] = units
        for axis, name in enumerate("xyz"):
            file.create_variable(name, (name,), data=grid.coordinates(axis)).attrs["units"] = unit
        variables = {}

        def store(name: str, values: np.ndarray, units: str, step: int | None) -> None:
            if name not in variables:
                kind = np.float32 if values.dtype.kind == "f" else values.dtype
                variables[name] = file.create_variable(name, tuple("zyx" if step is None else "tzyx"), kind)
                meanings = {
                    "flag_values": np.array(list(Flag), np.int8),
                    "flag_meanings": " ".join(f.name.lower() for f in Flag),
                }
                variables[name].attrs.update(meanings if name == "flag" else {"units": units})
            variables[name][... if step is None else step] = values

        yield store
