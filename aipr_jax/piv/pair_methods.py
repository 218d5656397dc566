"""From two reconstructed frames in a folder to the displacement between them."""

from pathlib import Path

import numpy as np

from aipr_jax.geometry.grid import Grid
from aipr_jax.geometry.particles import render_volume
from aipr_jax.geometry.rays import sees
from aipr_jax.geometry.vectors import Flag, VectorField, node_points
from aipr_jax.io.results import read_particles, read_volume
from aipr_jax.piv.recording import Experiment
from aipr_jax.piv.run_record import particles_file, volume_file
from aipr_jax.piv.settings import VelocitySettings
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
    if settings.technique == "tracking":
        first, second = (read_particles(particles_file(out, own)) for own in (index, index + 1))
        field, matches = track_particles(
            first.positions,
            second.positions,
            grid,
            spacing=spacing,
            max_shift=settings.max_shift,
            divergence_free=settings.divergence_free,
        )
        start, end = first.positions[matches.first], second.positions[matches.second]
        rows = np.column_stack([*matches, (start + end) / 2, end - start])
    else:
        window, reach = settings.window or 4 * spacing, settings.max_shift or 16
        before, after = (compact(_volume(out, own, grid, has_volumes)) for own in (index, index + 1))
        field = correlate_volumes(before, after, grid, spacing=spacing, window=window, max_shift=reach)
    nodes = node_points(field.grid).reshape(-1, 3)
    views = np.sum([sees(*own, nodes) for own in zip(experiment.cameras, experiment.valid, strict=True)], 0)
    return field.flagged(views.reshape(field.grid.shape) < 2, Flag.MASKED), rows
