"""From two frames' particles to the displacement between them."""

import numpy as np

from aipr_jax.geometry.grid import Grid
from aipr_jax.geometry.vectors import VectorField, vector_grid
from aipr_jax.velocimetry.kriging import fit_field
from aipr_jax.velocimetry.tracking import Matches, match_frames, particle_spacing

_SPACINGS = (4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128)


def default_spacing(points: np.ndarray, grid: Grid) -> int:
    """Voxels between vectors, somewhat fewer than between these (n, 3) particles, so that the grid loses nothing."""
    most = min(0.8 * particle_spacing(grid.to_voxels(points)) if len(points) > 1 else 8, min(grid.shape) / 2)
    return max((spacing for spacing in _SPACINGS if spacing <= most), default=min(4, *grid.shape))


def track_particles(
    first: np.ndarray,
    second: np.ndarray,
    grid: Grid,
    *,
    spacing: int | None = None,
    max_shift: float | None = None,
    divergence_free: bool = False,
) -> tuple[VectorField, Matches]:
    """The displacement from (n, 3) to (m, 3) world points, halfway between the frames, and the pairs behind it.

    `spacing`, between vectors, and `max_shift` are in the voxels of `grid`.
    """
    matches = match_frames(grid.to_voxels(first), grid.to_voxels(second), max_shift=max_shift)
    start, end = first[matches.first], second[matches.second]
    nodes, unmatched = vector_grid(grid, spacing or default_spacing(first, grid)), np.delete(first, matches.first, 0)
    return fit_field(
        (start + end) / 2, end - start, nodes, divergence_free=divergence_free, unmatched=unmatched
    ), matches
