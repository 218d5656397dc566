"""From an experiment file to particle tracks."""

import logging
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from aipr_jax.errors import InputError, NoMatchError
from aipr_jax.io.guard import refuse_to_replace
from aipr_jax.io.ledger import Ledger
from aipr_jax.io.records import Record
from aipr_jax.parallel import quiet
from aipr_jax.piv.experiment.experiment import Experiment, load_experiment
from aipr_jax.piv.experiment.pairing import HOW_TO_STATE, choose_pairing, find_pairs
from aipr_jax.piv.results.report import REPORT_FILE, REPORT_MARK, write_report
from aipr_jax.piv.results.run_record import following, open_record
from aipr_jax.piv.results.track_parts import gather_tracks
from aipr_jax.piv.results.track_record import open_tracks, tracked_frames
from aipr_jax.piv.runs.frame_work import FrameWork, sum_up, warn_of_earlier
from aipr_jax.piv.runs.scheduler import Progress, own_share, raise_failures, run_campaign
from aipr_jax.piv.runs.spans import spans_of
from aipr_jax.piv.runs.track_work import TrackWork
from aipr_jax.reconstruction.memory import frames_at_once
from aipr_jax.reconstruction.settings import Pairing, Settings, VelocitySettings

log = logging.getLogger(__name__)

_MOST_NAMED = 5  # frames in a warning


def track(
    experiment: Experiment | Path | str,
    out: Path | str,
    *,
    frames: slice = slice(None),
    pairing: Pairing | None = None,
    max_shift: float | None = None,
    overwrite: bool = False,
    jobs: int | None = None,
    on_progress: Progress = quiet,
    **settings: Any,
) -> Record:
    """Tracks an experiment's particles into the folder `out`, and returns the content of its tracks.json.

    `pandas.read_parquet(out / "tracks")` reads the result. What an earlier run finished is kept, and so are particle
    lists from `reconstruct`. A bad frame does not stop the others; an `InputError` names it at the end.

    Args:
        experiment: an experiment file, or the result of `load_experiment`.
        out: the result folder, which several runs may share.
        frames: places in the sequence, from 0.
        pairing: "time-resolved" or "double-frame", in place of the experiment file's.
        max_shift: a limit on the first search for the flow, in voxels a frame.
        overwrite: whether to replace the tracks and frames in `out`: all of them, or only those of the `frames` given.
        jobs: stretches of frames at once on each device; by default as many as cores and memory allow.
        on_progress: called with the work done and its total.
        settings: volume, check_cameras and keep_doubtful, as for `reconstruct`.
    """
    experiment, out = load_experiment(experiment), Path(out)
    VelocitySettings(pairing=pairing, max_shift=max_shift)  # which checks them
    chosen, _ = following(out, settings | {"method": "fit"}, Settings(volume=False))
    pairing, _ = choose_pairing(experiment, pairing)
    pairs, wanted = find_pairs(experiment, pairing), experiment.select(frames)
    if pairing == "double-frame":
        selected = [index + later for index in pairs if index in wanted for later in (0, 1)]
    else:
        selected = sorted({index + later for index in pairs for later in (0, 1)}.intersection(wanted))
    if not selected:
        raise InputError(f"{experiment.path}: none of the frames asked for begins a {pairing} pair")
    if not overwrite:
        refuse_to_replace([out / REPORT_FILE], REPORT_MARK)
    asked = None if frames == slice(None) else selected
    ledger = open_record(experiment, out, chosen, overwrite, asked)
    own = [index for span in own_share(spans_of(selected, pairs)) for index in span.own]
    replaces = ledger.is_replacing
    options: dict[str, Any] = dict(pairing=pairing, max_shift=max_shift, overwrite=overwrite, asked=asked, pairs=pairs)
    tracks = track_frames(experiment, ledger, chosen, own, jobs, on_progress, **options)
    if replaces and not ledger.is_replacing:
        warn_of_earlier(out, "velocities")
    lost = [index for index in own if index in tracks.done and not tracks.done[index]["particles"]]
    advice = f"the frames are too far apart in time, out of order, or not {pairing}; {HOW_TO_STATE}"
    if len(lost) < len(own) and tracks.notes.get("parts"):
        with tracks.last_to_leave() as is_last:
            if is_last:
                write_report(out, overwrite=True)
    raise_failures(ledger, own)
    if lost and len(lost) == len(own):
        raise NoMatchError(f"{experiment.path}: no particles could be followed: {advice}")
    if lost:
        log.warning("%d frames have no tracks, from frame %d on: %s", len(lost), lost[0], advice)
    if breaks := [index for index in own if tracks.done.get(index, {}).get("all_tracks_end") and index not in lost]:
        names = ", ".join(str(experiment.frames[index][0]) for index in breaks[:_MOST_NAMED])
        log.warning(
            "all tracks end at %d frames, after which one is missing, repeated or out of order: %s", len(breaks), names
        )
    return tracks.record


def track_frames(
    experiment: Experiment,
    ledger: Ledger,
    settings: Settings,
    selected: Sequence[int],
    jobs: int | None,
    on_progress: Progress,
    *,
    pairing: Pairing,
    max_shift: float | None = None,
    overwrite: bool = False,
    asked: Collection[int] | None = None,
    pairs: Collection[int] | None = None,
) -> Ledger:
    """`track` for any frames of the run.json in `ledger`, with its failures only listed. It returns tracks.json.

    `overwrite` allows tracks of other settings to be replaced, within the frames `asked` for. `pairs` are the result of
    `find_pairs`, if that is at hand.
    """
    tracks = open_tracks(ledger, pairing, max_shift, overwrite, asked)
    pending = set(ledger.pending(selected)) | set(selected) - set(tracked_frames(tracks, ledger))
    if len(pending) < len(selected):
        log.info("%d of %d frames are already tracked", len(selected) - len(pending), len(selected))
    spans = [span for span in spans_of(selected, pairs or find_pairs(experiment, pairing)) if pending & {*span.own}]
    if spans:
        if held := len(pending) - len(ledger.pending(pending)):
            log.info("the particle lists of %d frames stay as they are; `aipr track --overwrite` replaces them", held)
        jobs = frames_at_once(experiment.grid, experiment.valid.size, settings.work, jobs)
        work = TrackWork(
            FrameWork(experiment, ledger, settings), ledger, tracks, spans, pending, max_shift, on_progress
        )
        with ledger, tracks:
            run_campaign(tracks, list(work.spans), lambda _: None, work.compute, quiet, jobs)
        sum_up(ledger, selected)
    elif ledger.is_replacing:  # frames that the recording no longer has
        with ledger:
            ledger.clear()
    if tracks.done and not (tracks.is_replacing or ledger.is_replacing):
        with tracks.last_to_leave():
            ledger.save()  # which takes in other runs' frames
            gather_tracks(experiment, tracks, ledger)
    return tracks
