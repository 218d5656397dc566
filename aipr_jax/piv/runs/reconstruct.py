"""From an experiment file to a folder of results."""

import functools
import itertools
import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np

from aipr_jax.errors import InputError, NoParticlesError, OutOfStepError, ReconstructionError, naming
from aipr_jax.io.atomic import check_writable
from aipr_jax.io.ledger import Ledger
from aipr_jax.io.records import Record
from aipr_jax.io.results import write_particles, write_volume
from aipr_jax.parallel import quiet
from aipr_jax.piv.experiment.experiment import Experiment, Sample, load_experiment
from aipr_jax.piv.experiment.synchrony import MOVED, SpotReader, check_synchrony, spot_reader
from aipr_jax.piv.results.findings import findings
from aipr_jax.piv.results.frame_plots import draw_overview
from aipr_jax.piv.results.recognition import digest
from aipr_jax.piv.results.run_record import keep_model, open_record, particles_file, refusal_picture, volume_file
from aipr_jax.piv.results.series import VELOCITY_RECORD
from aipr_jax.piv.runs.scheduler import Outcome, Progress, own_share, raise_failures, run_campaign
from aipr_jax.reconstruction.memory import frames_at_once
from aipr_jax.reconstruction.reconstructor import Reconstructor, set_up, survey_frames
from aipr_jax.reconstruction.settings import Settings
from aipr_jax.reconstruction.survey import Survey, worst_offset
from aipr_jax.reconstruction.volume_methods import Reconstruction

log = logging.getLogger(__name__)

_MOST_PICTURES = 10  # of refused frames, in one run
_BEYOND_SHAKING = 2.5  # times as far as the next camera, which one must have moved to be suspected
_NOTABLE = 0.1  # pixels by which a camera has moved


def reconstruct(
    experiment: Experiment | Path | str,
    out: Path | str,
    *,
    frames: slice = slice(None),
    overwrite: bool = False,
    jobs: int | None = None,
    on_progress: Progress = quiet,
    **settings: Any,
) -> Record:
    """Reconstructs an experiment's frames into the folder `out`, and returns the content of its run.json.

    Frames that an earlier run with the same settings finished are kept. A bad frame does not stop the others; an
    `InputError` names it at the end. Several runs may share the folder; under `jax.distributed`, each takes a share.

    Args:
        experiment: an experiment file, or the result of `load_experiment`.
        out: the result folder.
        frames: places in the sequence, from 0.
        overwrite: whether to replace the results in `out`: all of them, or only those of the `frames` given.
        jobs: frames at once on each device; by default as many as cores and memory allow.
        on_progress: called with the frames done and their total.
        settings: the fields of `Settings`: method, iterations, model, volume, check_cameras, keep_doubtful.
    """
    chosen, out = Settings(**settings), Path(out)
    experiment = load_experiment(experiment)
    selected = experiment.select(frames)
    ledger = open_record(experiment, out, chosen, overwrite, selected if frames != slice(None) else None)
    replaces, own = ledger.is_replacing, own_share(selected)
    reconstruct_frames(experiment, ledger, chosen, own, jobs, on_progress)
    if replaces and not ledger.is_replacing and (out / VELOCITY_RECORD).exists():
        log.warning("the velocities in %s are of the earlier frames, until `aipr velocity --overwrite` is run", out)
    raise_failures(ledger, own)
    return ledger.record


def reconstruct_frames(
    experiment: Experiment,
    ledger: Ledger,
    settings: Settings,
    selected: Sequence[int],
    jobs: int | None,
    on_progress: Progress,
) -> None:
    """`reconstruct` for any frames, with its failures only listed."""
    jobs, out = frames_at_once(experiment.grid, experiment.valid.size, settings.work, jobs), ledger.kind.path.parent
    pending = ledger.pending(selected)
    if len(pending) < len(selected):
        log.info("%d of %d frames are already in %s", len(selected) - len(pending), len(selected), out)
    if not pending:
        if ledger.is_replacing:  # frames that the recording no longer has
            with ledger:
                ledger.clear()
        return
    check_writable(ledger.kind.path)
    surveyed, first = prepare_experiment(experiment, settings, ledger.notes.get("survey", {}).get("frames"))
    ledger.notes["survey"], on_device = _describe(surveyed, first.survey), {jax.local_devices()[0]: first}
    spots_of = spot_reader(experiment, first.survey.cleaner, first.survey.seeding)
    pictures = itertools.count()
    log.info("%s voxels (z, y, x) of %g %s; all cameras see %.0f %% of them", experiment.grid.shape,
             experiment.grid.voxel_size, experiment.file.volume.unit, 100 * first.coverage["all_cameras"])  # fmt: skip

    def compute(index: int, images: np.ndarray, device: object) -> Outcome:
        if device not in on_device:
            on_device[device] = prepare_experiment(experiment, settings, surveyed)[1]
        try:
            result = on_device[device].attempt(images)
        except InputError as error:
            raise _naming_files(error, experiment, index) from error
        result = _with_synchrony(result, index, spots_of, first)
        if result.doubt and not settings.keep_doubtful:
            advice = ". --keep-doubtful keeps the result, marked"
            if next(pictures) < _MOST_PICTURES:
                _draw(picture := refusal_picture(out, index), result, experiment, f"frame {index}, refused")
                advice = f". See {picture}{advice}"
            raise _naming_files(ReconstructionError(result.doubt + advice), experiment, index)
        entry = {"seconds": round(result.seconds, 4), "particles": len(result.particles), **result.report}
        entry["shifts_pixels"] = (result.shifts.astype(float).round(2) + 0).tolist()
        entry["images"] = [page.path.name for page in experiment.frames[index]]
        entry["content"] = digest(images)
        if result.doubt:
            entry["doubtful"] = result.doubt
        return entry, functools.partial(_write, result, experiment, settings, out, index)

    on_progress(0, len(pending))
    with ledger:
        run_campaign(ledger, pending, experiment.read_frame, compute, on_progress, jobs)
    _sum_up([ledger.done[index] for index in selected if index in ledger.done])
    for finding in findings(ledger.record, "frames"):
        log.warning("%s", finding)


def _with_synchrony(result: Reconstruction, index: int, spots_of: SpotReader, method: Reconstructor) -> Reconstruction:
    """A frame that fails, or in which a camera seems to have moved, may be one in which a camera is out of step."""
    *_, shaking, moved = np.sort(np.linalg.norm(result.shifts, axis=1))
    if method.settings.check_cameras and (result.doubt or moved > max(MOVED, _BEYOND_SHAKING * shaking)):
        try:
            check_synchrony(index, spots_of, method.cameras, method.grid, shaking)
        except OutOfStepError as error:
            return replace(result, doubt=str(error))
    return result


def _sum_up(frames: Sequence[Record]) -> None:
    """Says what a user must know of the finished frames."""
    if doubtful := [frame for frame in frames if "doubtful" in frame]:
        log.warning("%d doubtful frames are kept, and marked in run.json. Frame %d: %s", len(doubtful),
                    doubtful[0]["index"], doubtful[0]["doubtful"])  # fmt: skip
    if cut := [frame["index"] for frame in frames if frame.get("status") == "round limit"]:
        log.warning("the fit of frames %s was still improving when its rounds ran out", cut)
    if frames := [frame for frame in frames if "shifts_pixels" in frame]:
        for j, moved in enumerate(np.linalg.norm([frame["shifts_pixels"] for frame in frames], axis=2).T, 1):
            if moved.max() > _NOTABLE:
                log.info("camera %d moved: by %.2f pixels rms, and by %.2f in frame %d. That is corrected", j,
                         np.sqrt((moved**2).mean()), moved.max(), frames[moved.argmax()]["index"])  # fmt: skip


def _naming_files(error: InputError, experiment: Experiment, index: int) -> InputError:
    return type(error)(f"{', '.join(map(str, dict.fromkeys(experiment.frames[index])))}: {error}")


def survey_experiment(
    experiment: Experiment, settings: Settings, places: Sequence[int] | None = None
) -> tuple[Sample, Survey]:
    """On frames from the whole recording, whichever are asked for, so that all runs share one survey.

    A run that goes on gives the `places` that it surveyed before, since the recording may have grown.
    """
    sample = experiment.sample([index for index in places or () if index < len(experiment.frames)])
    try:
        survey = survey_frames(
            sample.frames, experiment.cameras, experiment.grid, experiment.valid, settings, experiment.solids
        )
    except NoParticlesError as error:
        raise _naming_files(error, experiment, sample.places[0]) from error
    except InputError as error:
        raise type(error)(f"{experiment.path}: {error}") from error
    return sample, survey


def prepare_experiment(
    experiment: Experiment, settings: Settings, places: Sequence[int] | None = None
) -> tuple[list[int], Reconstructor]:
    """The places of the frames that were surveyed, as `survey_experiment` takes them, and the method."""
    (sample, survey), cameras, grid = (
        survey_experiment(experiment, settings, places),
        experiment.cameras,
        experiment.grid,
    )
    with naming(experiment.path):
        if settings.check_cameras and worst_offset(survey.agreement) > MOVED:
            spots_of = spot_reader(experiment, survey.cleaner, survey.seeding)
            check_synchrony(sample.places[survey.typical[0]], spots_of, cameras, grid)
        return sample.places, set_up(sample.frames, cameras, grid, survey, settings)


def _describe(places: Sequence[int], survey: Survey) -> Record:
    cleaner = survey.cleaner
    return {
        "frame": places[survey.typical[0]],
        "frames": list(places),
        "coverage": survey.coverage,
        "ppp": round(float(survey.spots.ppp.mean()), 5),
        "spot_sigma_pixels": round(float(survey.spots.sigma.mean()), 2),
        "noise_counts": survey.levels.noise.tolist(),
        "peak_counts": survey.levels.peak.tolist(),
        "ceiling_counts": [level if np.isfinite(level) else None for level in survey.levels.ceiling.tolist()],
        "dark_particles": cleaner.sensor.dark_particles.tolist(),
        "mosaic": cleaner.sensor.mosaic.tolist(),
        "fixed_light_share": cleaner.fixed_share.round(4).tolist(),
        "offsets_pixels": {f"{pair.cameras[0] + 1}-{pair.cameras[1] + 1}": pair.offset for pair in survey.agreement},
        "lit_depth_voxels": survey.lit_depth.tolist(),
        "lit_sides": survey.lit_sides.tolist(),
    }


def _draw(path: Path, result: Reconstruction, experiment: Experiment, title: str) -> None:
    draw_overview(path, result.particles, *result.residual(), experiment.grid, experiment.file.volume.unit, title)


def _write(
    result: Reconstruction, experiment: Experiment, settings: Settings, out: Path, index: int, is_first: bool
) -> None:
    unit = experiment.file.volume.unit
    write_particles(particles_file(out, index), result.particles, with_chances=bool(result.doubt))
    if result.volume is not None:
        write_volume(volume_file(out, index), result.volume, experiment.grid, unit, settings.method)
    if is_first:
        keep_model(out, settings)
        _draw(out / f"overview_{index:06d}.png", result, experiment, f"{settings.method}, frame {index}")
    refusal_picture(out, index).unlink(missing_ok=True)
