"""From an experiment file to velocity: tracks or reconstructs what is missing, then measures each pair of frames."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from aipr_jax.errors import FramesFailedError, InputError, naming
from aipr_jax.io.ledger import Ledger
from aipr_jax.io.records import Record
from aipr_jax.parallel import Progress, quiet
from aipr_jax.piv.experiment.experiment import Experiment, load_experiment
from aipr_jax.piv.experiment.pairing import check_evenly_spaced, choose_pairing, find_pairs
from aipr_jax.piv.results.pair_record import earlier_settings, open_pairs
from aipr_jax.piv.results.run_record import following, open_record
from aipr_jax.piv.results.time_steps import has_noise
from aipr_jax.piv.runs.measuring import Measuring, gather, spare_users_files
from aipr_jax.piv.runs.pair_methods import fluid_of, pair_method
from aipr_jax.piv.runs.reconstruct import reconstruct_frames
from aipr_jax.piv.runs.scheduler import own_share, raise_failures
from aipr_jax.piv.runs.spacing import usual_spacing
from aipr_jax.piv.runs.track import track_frames
from aipr_jax.piv.runs.track_fields import pressure_frames
from aipr_jax.reconstruction.memory import check_memory, frames_at_once
from aipr_jax.reconstruction.settings import DEFAULT_METHOD, Settings, VelocitySettings

log = logging.getLogger(__name__)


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
        overwrite: whether to replace the velocities in `out`, and the reconstructions if they are of other settings or
            images; with `frames`, only those of these pairs.
        jobs: as for `reconstruct`.
        on_progress: called with the items done, their total and the stage.
        reconstruction: as for `reconstruct`; by default as in `out`, or else `fit` without volume files.
    """
    experiment, out = load_experiment(experiment), Path(out)
    settings = settings or VelocitySettings()
    given = {name: value for name, value in reconstruction.items() if value is not None}
    needs_volumes = given.get("method", DEFAULT_METHOD) != "fit" and settings.technique != "tracking"
    chosen, lost_model = following(out, given, Settings(volume=needs_volumes))
    pairing, assumed = choose_pairing(experiment, settings.pairing)
    earlier = {} if overwrite and frames == slice(None) else earlier_settings(out)
    settings = _resolved(replace(settings, pairing=pairing), experiment, chosen.method, earlier)
    technique, selected = str(settings.technique), experiment.select(frames)
    every = find_pairs(experiment, pairing)
    if not (pairs := [index for index in every if index in selected]):
        raise InputError(f"{experiment.path}: no {pairing} pair starts at the frames asked for")
    with naming(experiment.path):
        check_memory(experiment.grid, technique)
        fluid = fluid_of(experiment, settings)
    if experiment.file.timing.dt is None:
        log.warning("there is no dt under [timing], so the vectors are displacements per frame, and not velocities")
    if not overwrite:
        spare_users_files(out)
    asked = None if frames == slice(None) else {*selected, *(index + 1 for index in selected)}
    reconstructed = open_record(experiment, out, chosen, overwrite, asked, for_pairs=True, checksum=lost_model)
    ledger = open_pairs(experiment, reconstructed, settings, overwrite, asked and selected)
    pending = ledger.pending(own_share(pairs))
    needed = sorted({index + later for index in pending for later in (0, 1)})
    if fluid:
        needed = pressure_frames(pending, range(len(experiment.frames)))
    if lost_model and reconstructed.pending(needed):
        raise InputError(f"the frames in {out} are of other weights than the shipped ones: give the same --model again")

    def names(index: int) -> list[str]:
        return [str(experiment.frames[index + later][0]) for later in (0, 1)]

    def is_noisy(index: int) -> bool:
        return has_noise(experiment.read_frame(index), experiment.valid)

    with ledger:
        arguments = experiment, reconstructed, chosen, needed, jobs
        if not settings.tracks:
            reconstruct_frames(*arguments, lambda i, n: on_progress(i, n, "reconstructing"))
        elif needed:
            options: Record = dict(max_shift=settings.max_shift, overwrite=overwrite, asked=asked, pairs=every)
            track_frames(*arguments, lambda i, n: on_progress(i, n, "tracking"), pairing=pairing, **options)
        if ready := [index for index in pending if not reconstructed.pending([index, index + 1])]:
            spacing = settings.spacing or ledger.settle(
                "spacing_voxels", lambda: usual_spacing(experiment, reconstructed, chosen, settings)
            )
            limit = ", or try without --max-shift in another --out" * bool(settings.max_shift)
            advice = f"check the pairing, and that no frames are missing between them{limit}"
            method = pair_method(experiment, reconstructed, ledger, settings, spacing, ready)
            measuring = Measuring(ledger, method, names, advice)
            if assumed and len(ready) > 1 and not ledger.done:
                check_evenly_spaced(ready, measuring.trial, has_tracks=bool(settings.tracks))
            measuring.run(ready, frames_at_once(experiment.grid, experiment.valid.size, technique, jobs), on_progress)
    gather(ledger, names, is_noisy if settings.check_steps else None)
    _raise_failures((reconstructed, needed), (ledger, ready))
    return ledger.record


def _resolved(settings: VelocitySettings, experiment: Experiment, method: str, earlier: Record) -> VelocitySettings:
    """With what was left open decided, by the method of reconstruction and the `earlier` pairs' settings."""
    needs_tracks = settings.tracks or settings.pressure
    if needs_tracks and method != "fit":
        raise InputError(f"--tracks and --pressure are for --method fit, and the frames are by {method}")
    technique = settings.technique or ("tracking" if method == "fit" else "correlation")
    by_default = settings.tracks is None and method == "fit" and (not earlier or bool(earlier.get("tracks")))
    tracks, divergence_free = technique == "tracking" and (needs_tracks or by_default), settings.divergence_free
    if not tracks and divergence_free is None:
        divergence_free = technique == "tracking" and experiment.file.fluid is not None
    return replace(settings, technique=technique, tracks=tracks, divergence_free=divergence_free)


def _raise_failures(*parts: tuple[Ledger, Sequence[int]]) -> None:
    problems = []
    for ledger, indices in parts:
        try:
            raise_failures(ledger, indices)
        except FramesFailedError as error:
            problems.append(str(error))
    if problems:
        raise FramesFailedError("; ".join(problems))
