"""From an experiment file to a folder of results."""

import functools
import logging
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import jax
import numpy as np

from aipr_jax.errors import InputError, NoParticlesError
from aipr_jax.io.atomic import check_writable
from aipr_jax.io.ledger import Ledger, Record
from aipr_jax.io.results import write_particles, write_volume
from aipr_jax.parallel import quiet
from aipr_jax.piv.campaign import Outcome, Progress, own_share, raise_failures, run_campaign
from aipr_jax.piv.capacity import frames_at_once
from aipr_jax.piv.methods import Reconstruction
from aipr_jax.piv.plots import draw_overview
from aipr_jax.piv.reconstructor import Reconstructor, prepare
from aipr_jax.piv.recording import Experiment, load_experiment
from aipr_jax.piv.run_record import open_record, particles_file, volume_file
from aipr_jax.piv.settings import Settings

log = logging.getLogger(__name__)

_SURVEY_ATTEMPTS = 20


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
        overwrite: whether to replace all results in `out`.
        jobs: frames at once on each device; by default as many as cores and memory allow.
        on_progress: called with the frames done and their total.
        settings: the fields of `Settings`: method, iterations, model, volume, check_cameras.
    """
    chosen, out = Settings(**settings), Path(out)
    experiment = load_experiment(experiment)
    selected = own_share(experiment.select(frames))
    ledger = reconstruct_frames(experiment, out, chosen, selected, overwrite, jobs, on_progress)
    raise_failures(ledger, selected)
    return ledger.record


def reconstruct_frames(
    experiment: Experiment,
    out: Path,
    settings: Settings,
    selected: Sequence[int],
    overwrite: bool,
    jobs: int | None,
    on_progress: Progress,
) -> Ledger:
    """`reconstruct` for any frames, with its failures only listed."""
    jobs = frames_at_once(experiment.grid, experiment.valid.size, settings.work, jobs)
    ledger = open_record(experiment, out, settings, overwrite)
    pending = ledger.pending(selected)
    if len(pending) < len(selected):
        log.info("%d of %d frames are already in %s", len(selected) - len(pending), len(selected), out)
    if not pending:
        return ledger
    check_writable(ledger.kind.path)
    surveyed, first = prepare_experiment(experiment, settings, ledger.notes.get("survey", {}).get("frame", 0))
    ledger.notes["survey"], on_device = {"frame": surveyed, **_describe(first)}, {jax.local_devices()[0]: first}
    log.info("%s voxels (z, y, x) of %g %s; all cameras see %.0f %% of them", experiment.grid.shape,
             experiment.grid.voxel_size, experiment.file.volume.unit, 100 * first.coverage["all_cameras"])  # fmt: skip

    def compute(index: int, images: np.ndarray, device: object) -> Outcome:
        if device not in on_device:
            on_device[device] = prepare_experiment(experiment, settings, surveyed)[1]
        try:
            result = on_device[device](images)
        except InputError as error:
            raise _naming_files(error, experiment, index) from error
        entry = {"seconds": round(result.seconds, 4), "particles": len(result.particles), **result.report}
        entry["images"] = [page.path.name for page in experiment.frames[index]]
        return entry, functools.partial(_write, result, experiment, settings, out, index)

    on_progress(0, len(pending))
    with ledger:
        run_campaign(ledger, pending, experiment.read_frame, compute, on_progress, jobs)
    return ledger


def _naming_files(error: InputError, experiment: Experiment, index: int) -> InputError:
    return type(error)(f"{', '.join(map(str, dict.fromkeys(experiment.frames[index])))}: {error}")


def prepare_experiment(experiment: Experiment, settings: Settings, preferred: int = 0) -> tuple[int, Reconstructor]:
    """Surveys the first frame that shows particles, whichever are asked for, so that all runs share one scale."""
    count, errors = len(experiment.frames), []
    spread = np.geomspace(1, count, _SURVEY_ATTEMPTS).round().astype(int) - 1
    for index in dict.fromkeys([min(preferred, count - 1), *spread.tolist()]):
        try:
            images = experiment.read_frame(index)
        except InputError as error:
            errors.append(error)
            continue
        try:
            return index, prepare(
                images, experiment.cameras, experiment.grid, valid=experiment.valid, **asdict(settings)
            )
        except NoParticlesError as error:
            errors.append(_naming_files(error, experiment, index))
        except InputError as error:
            raise type(error)(f"{experiment.path}: {error}") from error
    raise errors[0]


def _describe(reconstructor: Reconstructor) -> Record:
    survey = reconstructor.survey
    return {
        "coverage": reconstructor.coverage,
        "noise_counts": survey.levels.noise.tolist(),
        "peak_counts": survey.levels.peak.tolist(),
        "ceiling_counts": [level if np.isfinite(level) else None for level in survey.levels.ceiling.tolist()],
        "offsets_pixels": {f"{pair.cameras[0] + 1}-{pair.cameras[1] + 1}": pair.offset for pair in survey.agreement},
        "lit_depth_voxels": survey.lit_depth.tolist(),
        "lit_sides": survey.lit_sides.tolist(),
    }


def _write(
    result: Reconstruction, experiment: Experiment, settings: Settings, out: Path, index: int, draw: bool
) -> None:
    unit = experiment.file.volume.unit
    write_particles(particles_file(out, index), result.particles)
    if result.volume is not None:
        write_volume(volume_file(out, index), result.volume, experiment.grid, unit, settings.method)
    if draw:
        title = f"{settings.method}, frame {index}"
        draw_overview(
            out / f"overview_{index:06d}.png", result.particles, *result.residual(), experiment.grid, unit, title
        )
