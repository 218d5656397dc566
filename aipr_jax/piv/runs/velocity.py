"""From an experiment file to velocity: reconstructs what is missing, then measures each pair of frames."""

import contextlib
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from aipr_jax.errors import FramesFailedError, InputError, NoMatchError, naming
from aipr_jax.geometry.vectors import Flag, VectorField
from aipr_jax.io.guard import refuse_to_replace
from aipr_jax.io.ledger import Ledger
from aipr_jax.io.records import Record
from aipr_jax.io.results import write_matches
from aipr_jax.io.vectors import FILE_SERIES_MARK
from aipr_jax.parallel import Progress, quiet
from aipr_jax.piv.experiment.experiment import Experiment, load_experiment
from aipr_jax.piv.experiment.pairing import check_evenly_spaced, choose_pairing, find_pairs
from aipr_jax.piv.results.findings import findings
from aipr_jax.piv.results.pair_record import content_of, matches_file, open_pairs
from aipr_jax.piv.results.report import REPORT_FILE, REPORT_MARK, write_report
from aipr_jax.piv.results.run_record import following, open_record
from aipr_jax.piv.results.series import PARAVIEW_FILE, SERIES_FILE, store_field, uneven_pairs, write_series
from aipr_jax.piv.results.time_steps import has_noise
from aipr_jax.piv.runs.pair_methods import measure_pair
from aipr_jax.piv.runs.reconstruct import reconstruct_frames
from aipr_jax.piv.runs.scheduler import Outcome, own_share, raise_failures, run_campaign
from aipr_jax.piv.runs.spacing import usual_spacing
from aipr_jax.reconstruction.memory import check_memory, frames_at_once
from aipr_jax.reconstruction.settings import DEFAULT_METHOD, Settings, VelocitySettings

log = logging.getLogger(__name__)

_Measured = tuple[VectorField, np.ndarray | None, float]  # displacements, matches and seconds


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
    technique = settings.technique or ("tracking" if chosen.method == "fit" else "correlation")
    settings, selected = replace(settings, technique=technique, pairing=pairing), experiment.select(frames)
    pairs = [index for index in find_pairs(experiment, pairing) if index in selected]
    if not pairs:
        raise InputError(f"{experiment.path}: no {pairing} pair starts at the frames asked for")
    with naming(experiment.path):
        check_memory(experiment.grid, technique)
    if experiment.file.timing.dt is None:
        log.warning("there is no dt under [timing], so the vectors are displacements per frame, and not velocities")
    if not overwrite:
        refuse_to_replace([out / REPORT_FILE], REPORT_MARK)
        refuse_to_replace([out / PARAVIEW_FILE], FILE_SERIES_MARK)
    asked = None if frames == slice(None) else {*selected, *(index + 1 for index in selected)}
    reconstructed = open_record(experiment, out, chosen, overwrite, asked, for_pairs=True, checksum=lost_model)
    ledger = open_pairs(experiment, reconstructed, settings, overwrite, asked and selected)
    pending = ledger.pending(own_share(pairs))
    needed = sorted({index + later for index in pending for later in (0, 1)})
    if lost_model and reconstructed.pending(needed):
        raise InputError(f"the frames in {out} are of other weights than the shipped ones: give the same --model again")
    with ledger:
        reconstruct_frames(
            experiment, reconstructed, chosen, needed, jobs, lambda i, n: on_progress(i, n, "reconstructing")
        )
        ready = [index for index in pending if not reconstructed.pending([index, index + 1])]
        if ready:
            spacing = settings.spacing or ledger.settle(
                "spacing_voxels", lambda: usual_spacing(experiment, reconstructed, chosen, settings)
            )
            measuring = _Measuring(experiment, reconstructed, ledger, settings, spacing)
            measuring.run(ready, assumed, jobs, lambda i, n: on_progress(i, n, "measuring"))
    with ledger.last_to_leave() as is_last:
        if is_last and ledger.done and not ledger.is_replacing:
            _gather(experiment, ledger, settings.check_steps)
        elif ledger.done and not is_last:
            log.info("other runs are at work in %s; the last one writes %s and %s", out, SERIES_FILE, REPORT_FILE)
    problems = []
    for own_ledger, indices in ((reconstructed, needed), (ledger, ready)):
        try:
            raise_failures(own_ledger, indices)
        except FramesFailedError as error:
            problems.append(str(error))
    if problems:
        raise FramesFailedError("; ".join(problems))
    return ledger.record


def _gather(experiment: Experiment, ledger: Ledger, check_steps: bool) -> None:
    """Writes what is of all pairs together, and says what it found in them."""
    out = ledger.kind.path.parent

    def is_noisy(index: int) -> bool:
        return has_noise(experiment.read_frame(index), experiment.valid)

    uneven = uneven_pairs(out, ledger.record, is_noisy) if check_steps else {}
    ledger.notes["holes"] = write_series(out, ledger.record, uneven)
    ledger.notes["uneven_pairs"] = [
        {"index": index, "time_steps": steps, "images": _names(experiment, index)}
        for index, steps in sorted(uneven.items())
    ]
    ledger.notes["pairs_gathered"] = len(ledger.done)
    ledger.save()
    for finding in findings(ledger.record, "pairs"):
        log.warning("%s", finding)
    write_report(out, overwrite=True)


def _names(experiment: Experiment, index: int) -> list[str]:
    return [str(experiment.frames[index + later][0]) for later in (0, 1)]


class _Measuring:
    """Measures pairs of reconstructed `frames` into a ledger."""

    def __init__(
        self, experiment: Experiment, frames: Ledger, ledger: Ledger, settings: VelocitySettings, spacing: int
    ) -> None:
        self.experiment, self.frames, self.ledger, self.settings = experiment, frames, ledger, settings
        self.out, self.spacing, self.tried = ledger.kind.path.parent, spacing, dict[int, _Measured]()

    def run(self, pairs: Sequence[int], assumed: bool, jobs: int | None, progress: Callable[[int, int], None]) -> None:
        if assumed and len(pairs) > 1 and not self.ledger.done:
            check_evenly_spaced(pairs, self._trial)
        progress(0, len(pairs))
        jobs = frames_at_once(self.experiment.grid, self.experiment.valid.size, str(self.settings.technique), jobs)
        run_campaign(self.ledger, pairs, lambda _: None, self._compute, progress, jobs)  # volumes are not read ahead

    def _measure(self, index: int) -> _Measured:
        started, has_volumes = time.perf_counter(), self.frames.settings["volume"]
        measured = measure_pair(self.out, index, self.experiment, self.settings, self.spacing, has_volumes)
        return *measured, time.perf_counter() - started

    def _lengths(self, shifts: VectorField) -> np.ndarray:
        """Of the measured vectors, in voxels; a single 0 if there are none."""
        lengths = np.linalg.norm(shifts.vectors[shifts.flag == Flag.MEASURED], axis=1)
        return lengths / self.experiment.grid.voxel_size if len(lengths) else np.zeros(1)

    def _trial(self, index: int) -> float | None:
        """The rms shift: the median is 0 where most of the fluid is still."""
        with contextlib.suppress(InputError):  # it is named when its turn comes
            self.tried[index] = self._measure(index)
            return float(np.sqrt(np.mean(self._lengths(self.tried[index][0]) ** 2)))
        return None

    def _compute(self, index: int, _read: None, _device: object) -> Outcome:
        try:
            shifts, matches, seconds = self.tried.pop(index) if index in self.tried else self._measure(index)
        except NoMatchError as error:
            limit = ", or try without --max-shift in another --out" * bool(self.settings.max_shift)
            advice = f"check the pairing, and that no frames are missing between them{limit}"
            raise NoMatchError(f"{' and '.join(_names(self.experiment, index))}: {error}; {advice}") from error
        field = shifts.per_second(self.experiment.file.timing.dt or 1)
        entry = {
            "tick": self.experiment.timeline.ticks[index],
            "seconds": round(seconds, 4),
            "median_shift_voxels": round(float(np.median(self._lengths(shifts))), 3),
            "vectors": {flag.name.lower(): int((field.flag == flag).sum()) for flag in Flag},
            **({} if matches is None else {"matches": len(matches)}),
            **content_of(self.frames, index),
        }

        def write(_is_first: bool) -> None:
            store_field(self.out, self.ledger.header, {"index": index, **entry}, field)
            if matches is not None:
                write_matches(matches_file(self.out, index), matches)

        return entry, write
