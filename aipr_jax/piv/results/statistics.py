"""statistics.nc and its picture, from a result's tracks."""

import logging
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

import h5netcdf
import numpy as np

from aipr_jax.errors import InputError
from aipr_jax.fields.statistics import FEWEST_PASSES, STRESSES, Statistics, bin_statistics
from aipr_jax.fields.statistics_bins import Axis, Bins, choose_edges
from aipr_jax.geometry.tracks import Tracks, track_spans
from aipr_jax.io.figures import save_figure
from aipr_jax.io.hdf5 import hdf5_stream
from aipr_jax.io.tracks import TracksSummary, iter_tracks, summarise_tracks, track_parts
from aipr_jax.piv.results.statistics_plots import draw_statistics

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
STATISTICS_FILE = "statistics.nc"
_TITLE = "aipr_jax statistics"
_PHASES = 12  # by default
_FEW_FRAMES = 10  # that cannot show how long an eddy lasts
_FEW_INDEPENDENT = 25  # samples in a typical bin, below which the intervals begin to cover less than they state


def track_statistics(
    folder: Path | str,
    *,
    x: Axis = None,
    y: Axis = None,
    z: Axis = None,
    size: float | None = None,
    period: float | None = None,
    phases: int | None = None,
    phase_zero: float = 0.0,
    frames: slice = slice(None),
) -> Statistics:
    """Means and Reynolds stresses in bins, from all tracks of a result, with 95 % intervals. In the tracks' units.

    Args:
        folder: A result that has tracks/.
        x: The number of bins along x, or their edges. Likewise `y` and `z`.
        size: Of the bins along the other axes, roughly. By default, such that each holds some 2,000 rows.
        period: Of a periodic flow, to bin by phase as well.
        phases: The number of bins in a period; 12 by default. The first is centred on phase 0.
        phase_zero: A time at which the phase is 0.
        frames: Only these.
    """
    chosen, rows = summarise_tracks(folder).chosen(frames, folder), 0
    ends: list[np.ndarray] = []

    def surveyed() -> Iterator[Tracks]:
        nonlocal rows
        for part in iter_tracks(folder):
            if part.velocity is not None:
                used = (
                    np.isfinite(part.velocity).all(axis=1) & (part.frame >= chosen.start) & (part.frame < chosen.stop)
                )
                ends.extend(way(part.position[used], axis=0) for way in (np.min, np.max) if used.any())
                rows += used.sum()
            yield part

    spans = track_spans(surveyed())
    if not rows:
        raise InputError(f"{folder}: none of these tracks has a velocity")
    phases = phases if phases is not None else 1 if period is None else _PHASES
    bounds = np.c_[np.min(ends, axis=0), np.max(ends, axis=0)]
    bins = Bins(choose_edges((x, y, z), size, bounds, rows / max(phases, 1)), period, phases, phase_zero)
    statistics = bin_statistics(lambda: iter_tracks(folder, chosen), bins, spans, chosen)
    if np.isnan(statistics.mean).all():
        where = ", ".join(f"{axis} = {low:.4g} to {high:.4g}" for axis, (low, high) in zip("xyz", bounds, strict=True))
        raise InputError(
            f"{folder}: no bin is passed by {FEWEST_PASSES} particles; use larger ones. The tracks lie in {where}"
        )
    return statistics


def statistics_warnings(statistics: Statistics) -> Iterator[str]:
    """Where the intervals cannot be relied on."""
    if (typical := np.nanmedian(statistics.independent)) < _FEW_INDEPENDENT:
        cause = f"the number of independent samples in a typical bin is only {typical:.0f}"
    elif len(statistics.frames) < _FEW_FRAMES:
        cause = f"{len(statistics.frames)} frames cannot show how the flow changes"
    else:
        return
    yield (
        f"{cause}. The means are those of this short recording. Unless the flow is steady, its own may lie outside "
        "their intervals, and its stresses may be larger: record for longer"
    )


def write_statistics(
    folder: Path | str, out: Path | str | None = None, *, overwrite: bool = False, **options: Any
) -> Path:
    """Stores `track_statistics(folder, **options)` as netCDF, with a picture beside it, and returns the file's path.

    Args:
        folder: A result that has tracks/.
        out: statistics.nc in that folder, by default. Earlier statistics there are replaced.
        overwrite: Replaces other files of these names too.
    """
    summary, place = summarise_tracks(folder), track_parts(folder)[0].parent.resolve()
    out = (place.parent if place.samefile(folder) else Path(folder)) / STATISTICS_FILE if out is None else Path(out)
    if out.suffix != ".nc" or out.resolve().is_relative_to(place):
        raise InputError(f"{out}: the statistics need a name that ends in .nc, outside the folder of the tracks")
    picture = out.with_suffix(".png")
    if not overwrite and not _is_ours(out) and (theirs := next(filter(Path.exists, (out, picture)), None)):
        raise InputError(f"{theirs} is not from this command; choose another --out, or replace it with --overwrite")
    statistics = track_statistics(folder, **options)
    warnings = list(statistics_warnings(statistics))
    for warning in warnings:
        log.warning("%s", warning)
    _store(out, statistics, summary, warnings)
    save_figure(draw_statistics(statistics, summary.unit, summary.time_unit), picture)
    return out


def _is_ours(path: Path) -> bool:
    try:
        with h5netcdf.File(path, "r") as file:
            return bool(file.attrs.get("title") == _TITLE)
    except (OSError, ValueError):
        return False


def _store(path: Path, statistics: Statistics, summary: TracksSummary, warnings: list[str]) -> None:
    bins, speed = statistics.bins, f"{summary.unit}/{summary.time_unit}"
    squared, axes = f"{summary.unit}^2/{summary.time_unit}^2", ("phase", "z", "y", "x")[-len(bins.shape) :]
    with hdf5_stream(path) as stream, h5netcdf.File(stream, "w") as file:

        def store(name: str, values: np.ndarray, units: str, along: tuple[str, ...] = axes) -> None:
            file.create_variable(name, along, data=values).attrs["units"] = units

        file.attrs.update(title=_TITLE, format_version=FORMAT_VERSION, aipr_jax=version("aipr_jax"))
        file.attrs.update(
            first_frame=statistics.frames[0], last_frame=statistics.frames[-1], warnings="; ".join(warnings)
        )
        file.attrs["comment"] = "Stresses are covariances of velocity. The 95 % interval is the value ± its _ci95."
        file.dimensions = dict(zip(axes, bins.shape, strict=True))
        for axis, (name, edges) in enumerate(zip("xyz", bins.edges, strict=True)):
            file.dimensions[f"{name}_edges"] = len(edges)
            store(name, (edges[1:] + edges[:-1]) / 2, summary.unit, (name,))
            store(f"{name}_edges", edges, summary.unit, (f"{name}_edges",))
            store(f"{name}_centroid", statistics.centroid[..., axis], summary.unit)
            store(f"{'uvw'[axis]}_mean", statistics.mean[..., axis], speed)
            store(f"{'uvw'[axis]}_mean_ci95", statistics.mean_ci95[..., axis], speed)
        for nth, name in enumerate(STRESSES):
            store(name, statistics.stress[..., nth], squared)
            store(f"{name}_ci95", statistics.stress_ci95[..., nth], squared)
            store(f"{name}_noise", statistics.stress_noise[..., nth], squared)
        store("count", statistics.samples, "1")
        store("independent_samples", statistics.independent, "1")
        if bins.period is not None:
            file.attrs.update(period=bins.period, phase_zero=bins.phase_zero)
            store("phase", 360 * np.arange(bins.phases) / bins.phases, "degree", ("phase",))
