"""From two reconstructed frames in a folder to the displacement between them."""

from pathlib import Path
from typing import Any

import numpy as np

from aipr_jax.geometry.grid import Grid
from aipr_jax.geometry.particles import render_volume
from aipr_jax.geometry.rays import seen_by
from aipr_jax.geometry.vectors import Flag, VectorField, node_points
from aipr_jax.io.results import read_particles, read_volume
from aipr_jax.piv.experiment.experiment import Experiment
from aipr_jax.piv.results.run_record import particles_file, volume_file
from aipr_jax.reconstruction.settings import VelocitySettings
from aipr_jax.velocimetry.correlation import correlate_volumes
from aipr_jax.velocimetry.particle_field import track_particles
from aipr_jax.velocimetry.windows import compact


def _volume(out: Path, index: int, grid: Grid, has_volumes: bool) -> np.ndarray:
    if has_volumes:
        return read_volume(volume_file(out, index))[0]
    return render_volume(read_particles(particles_file(out, index)), grid, 1.0)


def measure_pair(
    out: Path, index: int, experiment: Experiment, settings: VelocitySettings, spacing: int, has_volumes: bool
) -> tuple[VectorField, np.ndarray | None]:
    """The displacement from frame `index` to the next, without what fewer than two cameras see.

    Tracking also gives (n, 8) matches: two particles' places in their lists, their midpoint and their displacement.
    """
    grid, rows = experiment.grid, None
    first, second = (read_particles(particles_file(out, own)).positions for own in (index, index + 1))
    options: dict[str, Any] = {"spacing": spacing, "max_shift": settings.max_shift, "solids": experiment.solids}
    if settings.technique == "tracking":
        field, matches = track_particles(first, second, grid, divergence_free=settings.divergence_free, **options)
        start, end = first[matches.first], second[matches.second]
        rows = np.column_stack([*matches, (start + end) / 2, end - start])
    else:
        before, after = (compact(_volume(out, own, grid, has_volumes)) for own in (index, index + 1))
        window = settings.window or 4 * spacing
        field = correlate_volumes(before, after, grid, window=window, particles=(first, second), **options)
    views = seen_by(experiment.cameras, experiment.valid, None, node_points(field.grid).reshape(-1, 3)).sum(0)
    return field.flagged(views.reshape(field.grid.shape) < 2, Flag.MASKED), rows
