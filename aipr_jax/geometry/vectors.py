"""Vectors on a grid."""

from dataclasses import dataclass, replace
from enum import IntEnum

import numpy as np

from aipr_jax.errors import InputError
from aipr_jax.geometry.grid import Grid

MAX_VECTORS = 2**25


class Flag(IntEnum):
    MEASURED = 0
    REJECTED = 1  # there are particles, but no displacement to trust: NaN
    FILLED = 2  # over a small gap, or just past the outermost particles
    MASKED = 3  # no particles, or not seen by the cameras: NaN


@dataclass(frozen=True)
class VectorField:
    grid: Grid  # a vector stands at the centre of each of its voxels
    vectors: np.ndarray  # (z, y, x, 3) along x, y, z; in the grid's unit of length, per frame or per second
    sigma: np.ndarray  # (z, y, x, 3) their standard uncertainty
    flag: np.ndarray  # (z, y, x) int8 `Flag`

    def per_second(self, dt: float) -> "VectorField":
        """A displacement over `dt` seconds as a velocity."""
        return replace(self, vectors=self.vectors / dt, sigma=self.sigma / dt)

    def flagged(self, where: np.ndarray, flag: Flag) -> "VectorField":
        """Without the vectors at a (z, y, x) mask."""
        vectors, sigma = (np.where(where[..., None], np.nan, array) for array in (self.vectors, self.sigma))
        return VectorField(self.grid, vectors, sigma, np.where(where, flag, self.flag).astype(np.int8))


def vector_grid(grid: Grid, spacing: int) -> Grid:
    """One node in the middle of each whole block of `spacing`³ voxels."""
    if not 1 <= spacing <= min(grid.shape):
        raise InputError(f"a vector spacing of {spacing} voxels does not suit a volume of {grid.shape}")
    depth, rows, columns = (side // spacing for side in grid.shape)
    if depth * rows * columns > MAX_VECTORS:
        raise InputError(
            f"{depth * rows * columns:,} vectors a field are past the limit of {MAX_VECTORS:,}: "
            f"use a spacing of more than {spacing} voxels, or smaller bounds"
        )
    return Grid(
        (depth, rows, columns), tuple(grid.to_world([(spacing - 1) / 2] * 3).tolist()), spacing * grid.voxel_size
    )


def node_points(grid: Grid) -> np.ndarray:
    """(z, y, x, 3) world points."""
    return grid.to_world(np.moveaxis(np.indices(grid.shape)[::-1], 0, -1))
