"""Vectors on a grid."""

from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import TYPE_CHECKING

import jax
import numpy as np

from aipr_jax.errors import InputError
from aipr_jax.geometry.grid import Grid

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr

MAX_VECTORS = 2**25
EXTRAS = {"gradient": (3, 3), "pressure": (), "pressure_sigma": (), "vorticity_sigma": (3,)}  # shapes at a node


class Flag(IntEnum):
    MEASURED = 0
    REJECTED = 1  # there are particles, but no displacement to trust: NaN
    FILLED = 2  # over a small gap, or just past the outermost particles
    MASKED = 3  # no particles, or not seen by the cameras: NaN


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False)
class VectorField:
    """Displacements or velocities on a regular grid. It is a JAX pytree, whose grid is static.

    >>> still = np.zeros((2, 3, 4, 3))
    >>> flow = VectorField(Grid.centred((2, 3, 4)), still + [1, 0, 0], still, np.zeros((2, 3, 4), np.int8))
    >>> float(flow.per_second(0.5).to_xarray().u.mean())
    2.0
    """

    grid: Grid = field(metadata={"static": True})  # a vector stands at the centre of each of its voxels
    vectors: np.ndarray  # (z, y, x, 3) along x, y, z; in the grid's unit of length, per frame or per second
    sigma: np.ndarray  # (z, y, x, 3) their standard uncertainty
    flag: np.ndarray  # (z, y, x) int8 `Flag`
    gradient: np.ndarray | None = None  # (z, y, x, 3, 3) of a fitted field: [i, j] is component i's slope along axis j
    pressure: np.ndarray | None = None  # (z, y, x) Pa, up to a constant
    pressure_sigma: np.ndarray | None = None
    vorticity_sigma: np.ndarray | None = None  # (z, y, x, 3) where the equations of motion were fitted

    def __repr__(self) -> str:
        counts = " × ".join(map(str, self.grid.counts))
        return f"VectorField({counts} vectors along x, y, z, {self.grid.voxel_size:g} apart)"

    def columns(self) -> dict[str, np.ndarray]:
        """(z, y, x) arrays, named as in velocity.nc: `u`, `v`, `w`, their sigmas, `flag`, and any pressure."""
        parts = ("", self.vectors), ("_sigma", self.sigma)
        arrays = {name + suffix: own[..., axis] for suffix, own in parts for axis, name in enumerate("uvw")}
        if self.vorticity_sigma is not None:
            arrays |= {f"vorticity_{name}_sigma": self.vorticity_sigma[..., axis] for axis, name in enumerate("xyz")}
        return arrays | {"flag": self.flag} | {name: own for name, own in self.extras().items() if own.ndim == 3}

    def extras(self) -> dict[str, np.ndarray]:
        """Those of the `EXTRAS` that it has."""
        return {name: own for name in EXTRAS if (own := getattr(self, name)) is not None}

    def to_xarray(self) -> "xr.Dataset":
        """The `columns`, with their coordinates."""
        import xarray as xr

        coordinates = {name: self.grid.coordinates(axis) for axis, name in enumerate("xyz")}
        return xr.Dataset({name: (tuple("zyx"), np.asarray(own)) for name, own in self.columns().items()}, coordinates)

    def to_pandas(self) -> "pd.DataFrame":
        """A row for each vector: `x`, `y`, `z` and the `columns`."""
        table = self.to_xarray().to_dataframe().reset_index()
        return table[["x", "y", "z", *table.columns[3:]]]

    def per_second(self, dt: float) -> "VectorField":
        """A displacement over `dt` seconds as a velocity."""
        gradient = None if self.gradient is None else self.gradient / dt
        return replace(self, vectors=self.vectors / dt, sigma=self.sigma / dt, gradient=gradient)

    def flagged(self, where: np.ndarray, flag: Flag) -> "VectorField":
        """Without the vectors at a (z, y, x) mask."""
        arrays = {"vectors": self.vectors, "sigma": self.sigma} | self.extras()
        arrays = {name: np.where(where.T, np.nan, own.T).T for name, own in arrays.items()}
        return VectorField(self.grid, flag=np.where(where, flag, self.flag).astype(np.int8), **arrays)


def check_vector_count(count: int, spacing: str) -> None:
    if count > MAX_VECTORS:
        raise InputError(
            f"{count:,} vectors a field are past the limit of {MAX_VECTORS:,}: "
            f"use a spacing of more than {spacing}, or smaller bounds"
        )


def vector_grid(grid: Grid, spacing: int) -> Grid:
    """One node in the middle of each whole block of `spacing`³ voxels."""
    if not 1 <= spacing <= min(grid.shape):
        raise InputError(f"a vector spacing of {spacing} voxels does not suit a volume of {grid.shape}")
    depth, rows, columns = (side // spacing for side in grid.shape)
    check_vector_count(depth * rows * columns, f"{spacing} voxels")
    return Grid(
        (depth, rows, columns), tuple(grid.to_world([(spacing - 1) / 2] * 3).tolist()), spacing * grid.voxel_size
    )


def node_points(grid: Grid) -> np.ndarray:
    """(z, y, x, 3) world points."""
    return grid.to_world(np.moveaxis(np.indices(grid.shape)[::-1], 0, -1))
