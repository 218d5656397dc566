"""From an experiment file to a folder of results."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from aipr_jax.io.ledger import Ledger
from aipr_jax.io.records import Record
from aipr_jax.parallel import quiet
from aipr_jax.piv.experiment.experiment import Experiment, load_experiment
from aipr_jax.piv.results.recognition import digest
from aipr_jax.piv.results.run_record import open_record
from aipr_jax.piv.runs.frame_work import FrameWork, sum_up, warn_of_earlier
from aipr_jax.piv.runs.scheduler import Outcome, Progress, own_share, raise_failures, run_campaign
from aipr_jax.reconstruction.memory import frames_at_once
from aipr_jax.reconstruction.settings import Settings

log = logging.getLogger(__name__)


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
    if replaces and not ledger.is_replacing:
        warn_of_earlier(out, "tracks", "velocities")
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
    work = FrameWork(experiment, ledger, settings)

    def compute(index: int, images: np.ndarray, device: object) -> Outcome:
        return work.outcome(index, work.attempt(index, images, device), digest(images))

    on_progress(0, len(pending))
    with ledger:
        run_campaign(ledger, pending, experiment.read_frame, compute, on_progress, jobs)
    sum_up(ledger, selected)
