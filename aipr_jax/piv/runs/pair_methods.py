"""From the frames of an experiment in a folder to the velocity between two of them."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy.spatial import KDTree

from aipr_jax.errors import InputError
from aipr_jax.geometry.grid import Grid
from aipr_jax.geometry.particles import render_volume
from aipr_jax.geometry.rays import seen_by
from aipr_jax.geometry.tracks import Tracks, join_tracks
from aipr_jax.geometry.vectors import Flag, node_points, vector_grid
from aipr_jax.io.ledger import Ledger
from aipr_jax.io.results import read_particles, read_volume
from aipr_jax.piv.experiment.experiment import Experiment
from aipr_jax.piv.results.pair_record import content_of
from aipr_jax.piv.results.run_record import particles_file, untracked_file, volume_file
from aipr_jax.piv.runs.measuring import Measured
from aipr_jax.piv.runs.track_fields import Fluid, TrackFields, fluid_in
from aipr_jax.reconstruction.settings import VelocitySettings
from aipr_jax.velocimetry.correlation import correlate_volumes
from aipr_jax.velocimetry.pairs import Matches
from aipr_jax.velocimetry.particle_field import track_particles
from aipr_jax.velocimetry.windows import compact

_SAME = 1.0  # voxels within which a tracked particle is a listed one


def fluid_of(experiment: Experiment, settings: VelocitySettings) -> Fluid | None:
    """If pressure is asked for, which must then be possible."""
    if not settings.pressure:
        return None
    table, file = experiment.file.fluid, experiment.file
    if not (table and table.density and table.kinematic_viscosity):
        raise InputError("--pressure needs [fluid], with density in kg/m³ and kinematic_viscosity in m²/s")
    if not file.timing.dt:
        raise InputError("--pressure needs dt under [timing]")
    return fluid_in(file.volume.unit, table.density, table.kinematic_viscosity, str(settings.pairing))


def pair_method(
    experiment: Experiment,
    frames: Ledger,
    ledger: Ledger,
    settings: VelocitySettings,
    spacing: int,
    pairs: Sequence[int],
) -> Callable[[int], Measured]:
    """What measures one of the `pairs` of `frames` for a `ledger`, without what fewer than two cameras see."""
    out = frames.kind.path.parent
    fields = TrackFields(out, ledger.settings, vector_grid(experiment.grid, spacing), experiment.solids)
    if fluid := fluid_of(experiment, settings):
        fields.add_pressure(fluid, pairs, range(len(experiment.frames)))

    def measure(index: int) -> Measured:
        lists = [read_particles(particles_file(out, own)).positions for own in (index, index + 1)]
        if settings.tracks:
            field, matches, entry = _from_tracks(out, index, lists, experiment, settings, fields)
        else:
            has_volumes = frames.settings["volume"]
            field, matches, entry = _from_pair(out, index, lists, experiment, settings, spacing, has_volumes)
        views = seen_by(experiment.cameras, experiment.valid, None, node_points(field.grid).reshape(-1, 3)).sum(0)
        entry = {"tick": experiment.timeline.ticks[index], **entry, **content_of(frames, index)}
        return Measured(field.flagged(views.reshape(field.grid.shape) < 2, Flag.MASKED), matches, entry)

    return measure


def _rows(lists: list[np.ndarray], matches: Matches) -> np.ndarray:
    """(n, 8) two particles' places in their lists, their midpoint and their displacement."""
    start, end = (points[own] for points, own in zip(lists, matches, strict=True))
    return np.column_stack([*matches, (start + end) / 2, end - start])


def _partners(points: np.ndarray, among: np.ndarray, grid: Grid) -> np.ndarray:
    """(n,) for each of the points, which may be NaN, the one `among` others that is the same particle, or −1."""
    partner, known = np.full(len(points), -1), np.flatnonzero(np.isfinite(points).all(1))
    distance, nearest = KDTree(among).query(points[known], distance_upper_bound=_SAME * grid.voxel_size)
    order = np.argsort(distance)[: np.isfinite(distance).sum()]
    closest = order[np.unique(nearest[order], return_index=True)[1]]
    partner[known[closest]] = nearest[closest]
    return partner


def _from_tracks(
    out: Path,
    index: int,
    lists: list[np.ndarray],
    experiment: Experiment,
    settings: VelocitySettings,
    fields: TrackFields,
) -> Measured:
    tracks, untracked = fields.around(index), []
    for frame, points in enumerate(lists, index):
        if (path := untracked_file(out, frame)).exists():
            points = read_particles(path).positions
        points = points[_partners(points, tracks.position[tracks.frame == frame], experiment.grid) < 0]
        numbers = np.full(len(points), frame)
        times = np.full(len(points), experiment.timeline.ticks[frame] * (experiment.file.timing.dt or 1.0))
        untracked.append(Tracks(numbers, numbers, times, points))
    field, ends, entry = fields.measure(tracks, index, join_tracks(untracked), settings.max_shift)
    listed = Matches(*(_partners(own, points, experiment.grid) for own, points in zip(ends, lists, strict=True)))
    listed = listed.take((listed.first >= 0) & (listed.second >= 0))
    return Measured(field, _rows(lists, listed.take(np.argsort(listed.first))), entry)


def _volume(out: Path, index: int, grid: Grid, has_volumes: bool) -> np.ndarray:
    if has_volumes:
        return read_volume(volume_file(out, index))[0]
    return render_volume(read_particles(particles_file(out, index)), grid, 1.0)


def _from_pair(
    out: Path,
    index: int,
    lists: list[np.ndarray],
    experiment: Experiment,
    settings: VelocitySettings,
    spacing: int,
    has_volumes: bool,
) -> Measured:
    grid, rows, (first, second) = experiment.grid, None, lists
    options: dict[str, Any] = {"spacing": spacing, "max_shift": settings.max_shift, "solids": experiment.solids}
    if settings.technique == "tracking":
        field, matches = track_particles(first, second, grid, divergence_free=bool(settings.divergence_free), **options)
        rows = _rows(lists, matches)
    else:
        before, after = (compact(_volume(out, own, grid, has_volumes)) for own in (index, index + 1))
        window = settings.window or 4 * spacing
        field = correlate_volumes(before, after, grid, window=window, particles=(first, second), **options)
    return Measured(field.per_second(experiment.file.timing.dt or 1), rows, {})
