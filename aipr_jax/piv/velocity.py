"""From an experiment file to velocity: reconstructs what is missing, then measures each pair of frames."""

import contextlib
import logging
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from aipr_jax.errors import FramesFailedError, InputError, NoMatchError, OtherResultsError, naming
from aipr_jax.geometry.vectors import Flag, VectorField
from aipr_jax.io.ledger import Kind, Ledger, Record, read_record
from aipr_jax.io.results import read_particles, write_matches
from aipr_jax.io.vectors import write_field
from aipr_jax.parallel import Progress, quiet
from aipr_jax.piv.campaign import Outcome, own_share, raise_failures, run_campaign
from aipr_jax.piv.capacity import check_memory, frames_at_once
from aipr_jax.piv.pair_methods import measure_pair
from aipr_jax.piv.pairing import check_evenly_spaced, choose_pairing, find_pairs
from aipr_jax.piv.pipeline import reconstruct_frames
from aipr_jax.piv.recording import Experiment, load_experiment
from aipr_jax.piv.report import REPORT_FILE, write_report
from aipr_jax.piv.run_record import RECORD_FILE, frame_stamp, particles_file, resolved_settings
from aipr_jax.piv.series import SERIES_FILE, VELOCITY_RECORD, Units, field_file, write_series
from aipr_jax.piv.settings import DEFAULT_METHOD, Settings, VelocitySettings
from aipr_jax.velocimetry.derived import q_criterion, vorticity
from aipr_jax.velocimetry.particle_field import default_spacing

log = logging.getLogger(__name__)

_RESULT = re.compile(rf"velocity_\d{{6,}}\.vtkhdf|matches_\d{{6,}}\.csv|{re.escape(SERIES_FILE)}")
_Measured = tuple[VectorField, np.ndarray | None, float]  # displacements, matches and seconds


def _reconstruction_settings(out: Path, given: dict[str, Any], technique: str | None) -> Settings:
    """What is not given follows the reconstructions that are already in the folder."""
    given, earlier = {name: value for name, value in given.items() if value is not None}, {}
    with contextlib.suppress(InputError, KeyError):  # the ledger names a damaged record
        record = read_record(out / RECORD_FILE, "frames")
        if record["frames"] and given.get("method", record["settings"]["method"]) == record["settings"]["method"]:
            earlier = {name: record["settings"][name] for name in ("method", "iterations", "volume")}
    needs_volumes = given.get("method", DEFAULT_METHOD) != "fit" and technique != "tracking"
    return replace(Settings(volume=needs_volumes), **earlier | given)


def _ledger(experiment: Experiment, out: Path, chosen: Settings, settings: VelocitySettings, overwrite: bool) -> Ledger:
    def stamp(index: int) -> str | None:
        return frame_stamp(experiment, index, index + 1)

    def files(index: int) -> list[Path]:
        return [field_file(out, index), *[out / f"matches_{index:06d}.csv"] * (settings.technique == "tracking")]

    kind = Kind(out / VELOCITY_RECORD, "pairs", stamp, files, _RESULT)
    resolved = {
        **asdict(settings),
        "dt": experiment.file.timing.dt,
        "reconstruction": resolved_settings(experiment, chosen),
    }
    return Ledger(kind, resolved, overwrite=overwrite)


def velocity(
    experiment: Experiment | Path | str,
    out: Path | str,
    settings: VelocitySettings | None = None,
    *,
    frames: slice = slice(None),
    overwrite: bool = False,
    jobs: int | None = None,
    on_progress: Progress = quiet,
    **reconstruction: Any,
) -> Record:
    """Measures velocity into the folder `out`, and returns the content of its velocity.json.

    Reconstructions and pairs that are already there are kept. A bad frame does not stop the others; an `InputError`
    names it at the end. Several runs may share the folder, and the last to finish writes velocity.nc and the report.

    Args:
        experiment: an experiment file, or the result of `load_experiment`.
        out: the result folder.
        settings: how to measure.
        frames: the pairs whose first frame has these places in the sequence.
        overwrite: whether to replace the velocities in `out`, and the reconstructions if they are of other settings.
        jobs: as for `reconstruct`.
        on_progress: called with the items done, their total and the stage.
        reconstruction: as for `reconstruct`; by default as in `out`, or else `fit` without volume files.
    """
    experiment, out = load_experiment(experiment), Path(out)
    settings = settings or VelocitySettings()
    chosen = _reconstruction_settings(out, reconstruction, settings.technique)
    pairing, assumed = choose_pairing(experiment, settings.pairing)
    technique = settings.technique or ("tracking" if chosen.method == "fit" else "correlation")
    settings, selected = replace(settings, technique=technique, pairing=pairing), experiment.select(frames)
    pairs = [index for index in find_pairs(experiment, pairing) if index in selected]
    if not pairs:
        raise InputError(f"{experiment.path}: no {pairing} pair starts at the frames asked for")
    with naming(experiment.path):
        check_memory(experiment.grid, technique)
    if experiment.file.timing.dt is None:
        log.warning("there is no dt under [timing], so the vectors are displacements per frame, and not velocities")
    ledger, own = _ledger(experiment, out, chosen, settings, overwrite), own_share(pairs)
    with ledger:
        pending = ledger.pending(own)
        needed = sorted({index + later for index in pending for later in (0, 1)})

        def reconstruct(afresh: bool) -> Ledger:
            return reconstruct_frames(
                experiment, out, chosen, needed, afresh, jobs, lambda i, n: on_progress(i, n, "reconstructing")
            )

        try:
            reconstructed = reconstruct(False)
        except OtherResultsError:
            if not overwrite:
                raise
            reconstructed = reconstruct(True)
        ready = [index for index in pending if not reconstructed.pending([index, index + 1])]
        _measure(
            experiment, ledger, chosen, settings, ready, assumed, jobs, lambda i, n: on_progress(i, n, "measuring")
        )
    with ledger.last_to_leave() as is_last:
        if is_last and ledger.done:
            write_series(out, ledger.record)
            write_report(out)
        elif ledger.done:
            log.info("other runs are at work in %s; the last one writes %s and %s", out, SERIES_FILE, REPORT_FILE)
    problems = []
    for own_ledger, asked in ((reconstructed, needed), (ledger, ready)):
        try:
            raise_failures(own_ledger, asked)
        except FramesFailedError as error:
            problems.append(str(error))
    if problems:
        raise FramesFailedError("; ".join(problems))
    return ledger.record


def _measure(
    experiment: Experiment,
    ledger: Ledger,
    chosen: Settings,
    settings: VelocitySettings,
    pairs: Sequence[int],
    assumed: bool,
    jobs: int | None,
    on_progress: Callable[[int, int], None],
) -> None:
    if not pairs:
        return
    out, grid, dt = ledger.kind.path.parent, experiment.grid, experiment.file.timing.dt
    units = Units(experiment.file.volume.unit, dt)
    spacing = settings.spacing or ledger.settle(
        "spacing_voxels", lambda: _usual_spacing(experiment, out, settings, pairs[0])
    )

    def shift_of(field: VectorField) -> float:
        lengths = np.linalg.norm(field.vectors[field.flag == Flag.MEASURED], axis=1)
        return round(float(np.median(lengths)) / grid.voxel_size, 3) if len(lengths) else 0.0

    def measure(index: int) -> _Measured:
        started = time.perf_counter()
        return *measure_pair(out, index, experiment, settings, spacing, chosen.volume), time.perf_counter() - started

    tried: dict[int, _Measured] = {}

    def compute(index: int, _read: None, _device: object) -> Outcome:
        try:
            shifts, matches, seconds = tried.pop(index) if index in tried else measure(index)
        except NoMatchError as error:
            names = " and ".join(str(experiment.frames[index + later][0]) for later in (0, 1))
            raise NoMatchError(f"{names}: {error}; check the pairing, or raise --max-shift") from error
        field = shifts.per_second(dt or 1)
        entry = {
            "tick": experiment.timeline.ticks[index],
            "seconds": round(seconds, 4),
            "median_shift_voxels": shift_of(shifts),
            "vectors": {flag.name.lower(): int((field.flag == flag).sum()) for flag in Flag},
            **({} if matches is None else {"matches": len(matches)}),
        }

        def write(_is_first: bool) -> None:
            field_path, *matches_path = ledger.kind.files(index)
            derived = {"vorticity": vorticity(field), "q_criterion": q_criterion(field)}
            write_field(field_path, field, units.quantity, derived, units.vector)
            if matches is not None:
                write_matches(matches_path[0], matches)

        return entry, write

    def trial(index: int) -> float | None:
        with contextlib.suppress(NoMatchError):
            tried[index] = measure(index)
            return shift_of(tried[index][0])
        return None

    if assumed and len(pairs) > 1 and not ledger.done:
        check_evenly_spaced({index: trial(index) for index in pairs[:2]})
    on_progress(0, len(pairs))
    jobs = frames_at_once(grid, experiment.valid.size, str(settings.technique), jobs)
    run_campaign(ledger, pairs, lambda _: None, compute, on_progress, jobs)  # volumes are too large to read ahead


def _usual_spacing(experiment: Experiment, out: Path, settings: VelocitySettings, index: int) -> int:
    if settings.window:
        return max(2, settings.window // 8 * 2)
    spacing = default_spacing(read_particles(particles_file(out, index)).positions, experiment.grid)
    return spacing if settings.technique == "tracking" else max(spacing, 8)
