"""From two reconstructed frames in a folder to the displacement between them."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from aipr_jax.geometry.grid import Grid
from aipr_jax.geometry.particles import Particles, render_volume
from aipr_jax.geometry.rays import sees
from aipr_jax.geometry.vectors import Flag, VectorField, node_points
from aipr_jax.io.results import read_particles, read_volume
from aipr_jax.piv.recording import Experiment
from aipr_jax.piv.run_record import particles_file, volume_file
from aipr_jax.piv.settings import VelocitySettings
from aipr_jax.velocimetry.correlation import correlate_volumes
from aipr_jax.velocimetry.particle_field import track_particles

Frame = Particles | np.ndarray


def read_frame(out: Path, index: int, settings: VelocitySettings, grid: Grid, has_volumes: bool) -> Frame:
    if settings.technique == "tracking":
        return read_particles(particles_file(out, index))
    if has_volumes:
        return read_volume(volume_file(out, index))[0]
    return render_volume(read_particles(particles_file(out, index)), grid, 1.0)


def measure_pair(
    frames: Sequence[Frame], experiment: Experiment, settings: VelocitySettings, spacing: int
) -> tuple[VectorField, np.ndarray | None]:
    """The displacement, without what fewer than two cameras see; and from tracking, (n, 8) rows of matches.

    A row holds the two particles' places in their lists, the point halfway between them, and their displacement.
    """
    (first, second), grid, rows = frames, experiment.grid, None
    if isinstance(first, Particles) and isinstance(second, Particles):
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
        field = correlate_volumes(
            np.asarray(first), np.asarray(second), grid, spacing=spacing, window=window, max_shift=reach
        )
    nodes = node_points(field.grid).reshape(-1, 3)
    views = np.sum([sees(*own, nodes) for own in zip(experiment.cameras, experiment.valid, strict=True)], 0)
    return field.flagged(views.reshape(field.grid.shape) < 2, Flag.MASKED), rows
