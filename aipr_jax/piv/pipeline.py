"""From an experiment file to a folder of results."""

import logging
import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from aipr_jax.errors import InputError, NoParticlesError, ReconstructionError
from aipr_jax.io.atomic import write_json
from aipr_jax.io.results import write_particles, write_volume
from aipr_jax.piv.methods import Reconstruction, check_memory
from aipr_jax.piv.plots import draw_overview
from aipr_jax.piv.reconstructor import Reconstructor, prepare
from aipr_jax.piv.recording import Experiment, load_experiment
from aipr_jax.piv.run_record import (
    RECORD_FILE,
    Record,
    frame_sources,
    new_record,
    resolved_settings,
    result_files,
    resume_record,
)
from aipr_jax.piv.settings import Settings
from aipr_jax.piv.survey import check_coverage

log = logging.getLogger(__name__)

_SURVEY_ATTEMPTS = 20
_RECORD_INTERVAL = 2.0  # seconds; rewriting the record after every quick frame would take quadratic time
_HOPELESS = 5  # failures in a row, with no success before them, after which a run stops


def reconstruct(
    experiment: Experiment | Path | str,
    out: Path | str,
    *,
    frames: slice = slice(None),
    overwrite: bool = False,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
    **settings: Any,
) -> Record:
    """Reconstructs an experiment's frames into the folder `out`, and returns the content of its run.json.

    Frames that an earlier run with the same settings finished are kept. A bad frame does not stop the others; an
    `InputError` names it at the end.

    Args:
        experiment: an experiment file, or the result of `load_experiment`.
        out: the result folder.
        frames: places in the sequence, from 0.
        overwrite: whether to replace all results in `out`.
        on_progress: called with the frames done and their total.
        settings: the fields of `Settings`: method, iterations, model, volume, check_cameras.
    """
    chosen, out = Settings(**settings), Path(out)
    experiment = experiment if isinstance(experiment, Experiment) else load_experiment(experiment)
    selected = experiment.select(frames)
    try:
        check_memory(experiment.grid, chosen)
        coverage = check_coverage(experiment.cameras, experiment.grid, experiment.valid)
    except InputError as error:
        raise InputError(f"{experiment.path}: {error}") from error
    log.info("%s voxels (z, y, x) of %g %s; all cameras see %.0f %% of them", experiment.grid.shape,
             experiment.grid.voxel_size, experiment.file.volume.unit, 100 * coverage["all_cameras"])  # fmt: skip
    resolved = resolved_settings(experiment, chosen)
    record = new_record(resolved, experiment) if overwrite else resume_record(out, resolved, experiment)
    record["frames"] = [
        frame for frame in record["frames"] if all(p.exists() for p in _files(out, frame["index"], chosen))
    ]
    pending = sorted(set(selected) - {frame["index"] for frame in record["frames"]})
    if len(pending) < len(selected):
        log.info("%d of %d frames are already in %s", len(selected) - len(pending), len(selected), out)
    if not pending:
        return record

    out.mkdir(parents=True, exist_ok=True)
    on_progress(0, len(pending))
    surveyed, reconstructor = prepare_experiment(experiment, chosen, record.get("survey", {}).get("frame", 0))
    record["survey"] = {"frame": surveyed, "coverage": coverage, **_describe(reconstructor)}
    _run(experiment, reconstructor, chosen, pending, out, record, overwrite, on_progress)
    if failed := [failure for failure in record["failed"] if failure["index"] in pending]:
        more = f" (and {len(failed) - 1} more frames: see {out / RECORD_FILE})" if len(failed) > 1 else ""
        kept = f". {len(record['frames'])} finished frames are in {out}" if record["frames"] else ""
        raise InputError(f"frame {failed[0]['index']}: {failed[0]['error']}{more}{kept}")
    return record


def _files(out: Path, index: int, settings: Settings) -> list[Path]:
    return [out / f"particles_{index:06d}.csv", *([out / f"volume_{index:06d}.nc"] if settings.volume else [])]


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
        "noise_counts": survey.levels.noise.tolist(),
        "peak_counts": survey.levels.peak.tolist(),
        "ceiling_counts": [level if np.isfinite(level) else None for level in survey.levels.ceiling.tolist()],
        "offsets_pixels": {f"{pair.cameras[0] + 1}-{pair.cameras[1] + 1}": pair.offset for pair in survey.agreement},
        "lit_depth_voxels": survey.lit_depth.tolist(),
        "lit_sides": survey.lit_sides.tolist(),
    }


def _reconstruct_frame(experiment: Experiment, reconstructor: Reconstructor, index: int) -> Reconstruction:
    images = experiment.read_frame(index)
    try:
        return reconstructor(images)
    except InputError as error:
        raise _naming_files(error, experiment, index) from error


def _run(
    experiment: Experiment,
    reconstructor: Reconstructor,
    settings: Settings,
    pending: list[int],
    out: Path,
    record: Record,
    overwrite: bool,
    on_progress: Callable[[int, int], None],
) -> None:
    record["failed"] = [failure for failure in record["failed"] if failure["index"] not in pending]
    saved = -np.inf

    def save() -> float:
        record["frames"].sort(key=lambda frame: frame["index"])
        write_json(out / RECORD_FILE, record)
        return time.monotonic()

    def finish(index: int) -> None:  # a function, so that one volume is freed before the next is made
        nonlocal saved
        result = _reconstruct_frame(experiment, reconstructor, index)
        if first := not record["frames"]:
            for stale in result_files(out) if overwrite else []:  # only now that there is something to replace them
                stale.unlink()
            saved = save()
        _write(result, experiment, settings, out, index, draw=first)
        summary = {"index": index, "seconds": round(result.seconds, 4), "particles": len(result.particles)}
        record["frames"].append(summary | result.report | frame_sources(experiment, index))

    try:
        for done, index in enumerate(pending, 1):
            try:
                finish(index)
            except InputError as error:
                record["failed"].append({"index": index, "error": str(error)})
                if done >= _HOPELESS and not record["frames"] and isinstance(error, ReconstructionError):
                    break
            if record["frames"] and time.monotonic() - saved > _RECORD_INTERVAL:
                saved = save()
            on_progress(done, len(pending))
    finally:
        if record["frames"] or not result_files(out):
            save()


def _write(
    result: Reconstruction, experiment: Experiment, settings: Settings, out: Path, index: int, *, draw: bool
) -> None:
    unit = experiment.file.volume.unit
    particles_file, *volume_file = _files(out, index, settings)
    write_particles(particles_file, result.particles)
    if result.volume is not None:
        write_volume(volume_file[0], result.volume, experiment.grid, unit, settings.method)
    if draw:
        title = f"{settings.method}, frame {index}"
        draw_overview(
            out / f"overview_{index:06d}.png", result.particles, *result.residual(), experiment.grid, unit, title
        )
