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
from aipr_jax.geometry.vectors import EXTRAS, Flag, VectorField
from aipr_jax.io.atomic import write_json
from aipr_jax.io.hdf5 import hdf5_stream

FORMAT_VERSION = 1
CONVENTIONS = (
    "Components run along x, y, z, the calibration's own axes, and hold halfway between a pair's frames. "
    "Vorticity takes these axes as right-handed: if `handedness` is left, its physical sign is the opposite."
)
FILE_SERIES_MARK = '"written-by": "aipr_jax"'
_WITHHELD = "withheld"  # a group that ParaView does not show


def write_field(
    path: Path,
    field: VectorField,
    name: str,
    derived: Mapping[str, np.ndarray],
    units: str,
    *,
    time: tuple[float, str] | None = None,
    handedness: str = "unknown",
    withheld: VectorField | None = None,
) -> None:
    """VTKHDF image data with the vectors as `name`, their sigma, flag and extras, and the `derived` arrays.

    `time` is a value and its unit. `withheld` is what was measured, if `field` does not show it.
    """
    shape = [side for side in field.grid.shape if side > 1] or [1]  # VTK has no axis for a single node

    def store(group: h5py.Group, own: VectorField, more: Mapping[str, np.ndarray]) -> None:
        group["flag"] = own.flag.reshape(shape)
        for key, array in {name: own.vectors, "sigma": own.sigma, **own.extras(), **more}.items():
            group[key] = array.astype(np.float32).reshape(*shape, *[-1] * (array.ndim > 3))

    with hdf5_stream(path) as stream, h5py.File(stream, "w") as file:
        file.attrs.update(
            format_version=FORMAT_VERSION, vectors=name, units=units, handedness=handedness, comment=CONVENTIONS
        )
        root = file.create_group("VTKHDF")
        root.attrs.update(
            Version=[2, 0],
            Type=np.bytes_("ImageData"),
            WholeExtent=np.c_[np.zeros(3, int), field.grid.counts - 1].ravel(),
            Origin=field.grid.origin,
            Spacing=[field.grid.voxel_size] * 3,
            Direction=np.eye(3).ravel(),
        )
        store(root.create_group("PointData"), field, derived)
        if time:  # VTK's reader passes over the `Steps` of a file that has only one
            root["FieldData/TimeValue"], file.attrs["time_units"] = [float(time[0])], time[1]
        if withheld:
            store(file.create_group(_WITHHELD), withheld, {})


def write_file_series(path: Path, times: Mapping[str, float]) -> None:
    """ParaView's list of files, by name, with their times."""
    files = [{"name": name, "time": time} for name, time in times.items()]
    write_json(path, {"file-series-version": "1.0", "written-by": "aipr_jax", "files": files})


@contextlib.contextmanager
def _opened(path: Path | str) -> Iterator[h5py.File]:
    try:
        with h5py.File(path) as file:
            check_version(file.attrs["format_version"], FORMAT_VERSION, path)
            yield file
    except (OSError, KeyError) as error:
        raise InputError(
            f"{path}: it is missing, damaged, or no vector field. If `aipr velocity` made it, delete it and run that "
            "again without --frames"
        ) from error


def is_withheld(path: Path) -> bool:
    with _opened(path) as file:
        return _WITHHELD in file


def read_field(path: Path | str, step: int | None = None, *, withheld: bool = False) -> VectorField:
    """What `aipr velocity` stored for one pair of frames.

    Args:
        path: a pair's .vtkhdf file, or velocity.nc.
        step: the pair's place along velocity.nc's `t`; the first if not given.
        withheld: from a .vtkhdf file, the vectors as measured, even if the pair does not span one time step.
    """
    with _opened(path) as file:
        if "VTKHDF" not in file:
            return _read_step(file, step or 0, path)
        root, points = file["VTKHDF"].attrs, file[_WITHHELD if withheld and _WITHHELD in file else "VTKHDF/PointData"]
        nx, ny, nz = (root["WholeExtent"][1::2] + 1).tolist()
        grid = Grid((nz, ny, nx), tuple(root["Origin"].tolist()), float(root["Spacing"][0]))
        vectors, sigma = (points[name][:].reshape(*grid.shape, 3) for name in (file.attrs["vectors"], "sigma"))
        extras = {name: points[name][:].reshape(*grid.shape, *own) for name, own in EXTRAS.items() if name in points}
        return VectorField(grid, vectors, sigma, points["flag"][:].reshape(grid.shape), **extras)


def _read_step(file: h5py.File, step: int, path: Path | str) -> VectorField:
    if not -len(file["t"]) <= step < len(file["t"]):
        raise InputError(f"{path} has steps 0 to {len(file['t']) - 1}, and not {step}")
    x, y, z = (file[axis][:] for axis in "xyz")
    spacing = next((axis[1] - axis[0] for axis in (x, y, z) if len(axis) > 1), 1)
    grid = Grid((len(z), len(y), len(x)), (float(x[0]), float(y[0]), float(z[0])), float(spacing))
    vectors, sigma = (np.stack([file[axis + suffix][step] for axis in "uvw"], -1) for suffix in ("", "_sigma"))
    pressures = {name: file[name][step] for name in EXTRAS if name in file}
    return VectorField(grid, vectors, sigma, file["flag"][step], **pressures)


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
