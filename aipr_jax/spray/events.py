"""The files of `aipr spray predict`: a row for each frame, injection, change of class and recording."""

import csv
import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from aipr_jax.io.tables import write_table
from aipr_jax.parallel import Progress, quiet
from aipr_jax.spray.classifier import Classifier
from aipr_jax.spray.data.recordings import Recording, find_recordings
from aipr_jax.spray.outputs import Outputs
from aipr_jax.spray.predict import Predictions, predict_recordings
from aipr_jax.spray.timeline import Injection, Timeline, classes_meaning, doubt_of, doubt_of_injection, make_timeline

log = logging.getLogger(__name__)

_BEFORE, _AFTER = ("path", "frame", "label", "confidence"), ("doubtful", "novelty", "time")  # the classes' columns
_EVENTS = [f"{event}_{unit}" for unit in ("frame", "seconds") for event in Injection._fields]
_DOUBT = ["doubtful_share", "doubt"]
_SHORTEST_SEQUENCE = 8  # numbered files that count as a recording


class _Table(NamedTuple):
    header: list[str]
    rows: list[list[object]]


def predict_to_files(
    model: Classifier,
    source: Path | str,
    out: Path | str,
    *,
    bits: int | None = None,
    rate: float | None = None,
    idle: str | None = None,
    collapse: str | None = None,
    on_progress: Progress = quiet,
) -> tuple[Predictions, list[Timeline]]:
    """Writes the CSV `out` and, beside it, the recordings' events, changes and summary, and a timeline of each.

    `idle` and `collapse` name the classes without spray and of collapsed spray, where their names are unusual.
    `rate` is in frames per second.
    """
    roles = classes_meaning("idle", model.classes, idle), classes_meaning("collapse", model.classes, collapse)
    outputs, recordings = Outputs(Path(out), _released_files), find_recordings(Path(source), rate)
    sources = [recording.source for recording in recordings if _has_timeline(recording)]
    pictures = dict(zip(sources, outputs.one_each("timeline", sources, Path(source)), strict=True))
    tables = {outputs.beside("events.csv"): _events, outputs.beside("changes.csv"): _changes}
    tables[outputs.beside("summary.csv")] = _summary
    outputs.check([*tables, *pictures.values()])
    result = predict_recordings(model, Path(source), recordings, bits, on_progress)
    timelines = list(_timelines(result, *roles))
    with outputs.replacing([*tables, *pictures.values()]):
        columns = [f"p_{name}" if name in (*_BEFORE, *_AFTER) else name for name in model.classes]
        write_table(outputs.lead, [*_BEFORE, *columns, *_AFTER], _frames(result))
        for path, table in tables.items() if timelines else ():
            write_table(path, *table(timelines))
        for timeline in timelines:
            from aipr_jax.spray.plots import draw_timeline  # separate images need no matplotlib

            draw_timeline(pictures[timeline.source], timeline)
    if timelines and not roles[0]:
        log.info("no class is named as the one without spray, so no injections are marked; name it with --idle")
    return result, timelines


def _released_files(out: Path) -> list[Path]:
    """What release 0.1 wrote for this CSV, unless it is another table or a label in it was corrected."""
    with out.open(encoding="utf-8", errors="replace", newline="") as file:
        if not re.fullmatch(rf"{','.join(_BEFORE)},.*,doubtful\r\n", file.readline()):
            return []
        file.seek(0)
        if any(row["confidence"] != row.get(row["label"], "") for row in csv.DictReader(file)):
            return []
    companion = re.compile(rf"{re.escape(out.stem)}_(events\.csv|timeline(_\d+)?\.png)")
    return [out, *(path for path in out.parent.iterdir() if companion.fullmatch(path.name))]


def _has_timeline(recording: Recording) -> bool:
    return recording.continuous and (recording.source.is_file() or len(recording.pages) >= _SHORTEST_SEQUENCE)


def _timelines(result: Predictions, idle: list[int], collapse: list[int]) -> Iterator[Timeline]:
    start = 0
    for recording in result.recordings:
        rows, start = slice(start, start + len(recording.pages)), start + len(recording.pages)
        if _has_timeline(recording) and np.isfinite(result.novelty[rows]).any():
            frames = result.probabilities[rows], result.novelty[rows], result.flags[rows]
            yield make_timeline(recording, result.classes, *frames, idle, collapse)


def _frames(result: Predictions) -> Iterator[list[object]]:
    places = ((frame, one.seconds(frame)) for one in result.recordings for frame in one.frames)
    for page, (frame, time), own, novelty, flag in zip(
        result.pages, places, result.probabilities, result.novelty, result.flags, strict=True
    ):
        verdict = [
            result.classes[own.argmax()],
            *(f"{value:.5f}" for value in (own.max(), *own)),
            flag,
            f"{novelty:.3f}",
        ]
        if flag == "unreadable":
            verdict = [*[""] * (len(own) + 2), flag, ""]
        yield [str(page.path), frame, *verdict, time]


def _event_cells(timeline: Timeline, injection: Injection) -> list[object]:
    return [*injection, *map(timeline.recording.seconds, injection)]


def _events(timelines: Sequence[Timeline]) -> _Table:
    rows: list[list[object]] = [
        [str(one.source), *_event_cells(one, injection), *doubt_of_injection(injection, one.flags)]
        for one in timelines
        for injection in one.injections
    ]
    return _Table(["path", *_EVENTS, *_DOUBT], rows)


def _changes(timelines: Sequence[Timeline]) -> _Table:
    spans = [f"{name}_{unit}" for name in ("duration", "transition") for unit in ("frames", "seconds")]
    table = _Table(["path", "label", "previous", "first", "last", "start_seconds", *spans, "confidence", *_DOUBT], [])
    for one in timelines:
        seconds, previous = one.recording.seconds, ""
        for label, first, last, transition in one.stretches:
            frames, count = slice(first, last + 1), last + 1 - first
            lengths = count, seconds(count), transition, seconds(transition)
            sureness = f"{np.nanmean(one.probabilities[frames, label]):.3f}", *doubt_of(one.flags[frames])
            table.rows.append(
                [str(one.source), one.classes[label], previous, first, last, seconds(first), *lengths, *sureness]
            )
            previous = one.classes[label]
    return table


def _summary(timelines: Sequence[Timeline]) -> _Table:
    classes = [f"{unit}_{name}" for unit in ("frames", "seconds") for name in timelines[0].classes]
    table = _Table(
        ["path", "frames", "verdict", "doubtful_share", "novelty", "changes", "injections", *_EVENTS, *classes], []
    )
    for one in timelines:
        counts = [sum(s.last + 1 - s.first for s in one.stretches if s.label == c) for c in range(len(one.classes))]
        doubt = one.verdict, doubt_of(one.flags).share, f"{np.nanmedian(one.novelty):.3f}"
        first = _event_cells(one, one.injections[0] if one.injections else Injection(None, None, None))
        events = len(one.stretches) - 1, len(one.injections), *first
        table.rows.append(
            [str(one.source), len(one.flags), *doubt, *events, *counts, *map(one.recording.seconds, counts)]
        )
    return table
