"""The events in a recording's sequence of regimes."""

import collections
import itertools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.ndimage import binary_closing, binary_opening, find_objects, label

from aipr_jax.errors import InputError
from aipr_jax.spray.data.recordings import Recording

_USUAL_NAMES = {
    "idle": r"(prepost|preorpost|preandpost|pre|post)(injection)?|idle|empty|background|blank|no(spray|injection)",
    "collapse": r"(full|fully)?collapsed?",
}
_SHORTEST = 3  # frames that a state must last to count
_SETTLED = 0.9  # of a stretch's plateau of probability, below which its ends belong to the transitions
_MANY = 0.25  # of some frames that must be flagged for them to be in doubt together


class Injection(NamedTuple):
    """Frames from 0. `start` and `end` are None where the recording cuts them off."""

    start: int | None  # the first with spray
    end: int | None  # the last with spray
    collapse: int | None  # the first that is collapsed, if any is


def classes_meaning(role: str, classes: Sequence[str], given: str | None = None) -> list[int]:
    """The classes that mean "idle" or "collapse": the `given` one, or those with a usual name for it."""
    if given is None:
        return [i for i, n in enumerate(classes) if re.fullmatch(_USUAL_NAMES[role], re.sub("[^a-z]", "", n.lower()))]
    if not (found := [i for i, name in enumerate(classes) if name.casefold() == given.casefold()]):
        raise InputError(f"--{role} {given}: the model's classes are {', '.join(classes)}")
    return found


def _steady(state: np.ndarray) -> np.ndarray:
    """A (frames,) mask without its short gaps, and then without its short runs."""
    padded, run = np.pad(state, 2 * _SHORTEST, "reflect"), np.ones(_SHORTEST)
    return binary_opening(binary_closing(padded, run), run)[2 * _SHORTEST : -2 * _SHORTEST]


def _filled(probabilities: np.ndarray) -> np.ndarray:
    known = np.isfinite(probabilities).all(1)
    return probabilities[np.maximum.accumulate(np.where(known, np.arange(len(known)), known.argmax()))]


def find_injections(probabilities: np.ndarray, idle: Sequence[int], collapse: Sequence[int]) -> list[Injection]:
    """From (frames, classes) probabilities. A frame without any, all NaN, takes after the one before it."""
    filled = _filled(probabilities)
    spraying, collapsed = _steady(filled[:, list(idle)].sum(1) < 0.5), _steady(np.isin(filled.argmax(1), collapse))
    return [
        Injection(
            run.start or None,
            run.stop - 1 if run.stop < len(filled) else None,
            run.start + int(collapsed[run].argmax()) if collapsed[run].any() else None,
        )
        for (run,) in find_objects(label(spraying)[0])
    ]


class Stretch(NamedTuple):
    """Successive frames of one class, counted from 0."""

    label: int
    first: int
    last: int
    transition: int | None  # frames that the change from the stretch before took; None for the first


def find_stretches(probabilities: np.ndarray) -> list[Stretch]:
    """From (frames, classes) probabilities, as `find_injections` takes them. Together they cover every frame."""
    filled = _filled(probabilities)
    edges = [0, *np.flatnonzero(np.diff(labels := filled.argmax(1))) + 1, len(filled)]
    runs = [
        (labels[start], start, stop)
        for start, stop in itertools.pairwise(edges)
        if stop - start + (start == 0 or stop == len(filled)) >= _SHORTEST  # the recording's ends cut a run short
    ]
    starts = [(int(runs[0][0] if runs else filled.sum(0).argmax()), 0)]
    for (old, _, end), (new, start, _) in itertools.pairwise(runs):
        if new != old:  # the flicker between them is cut where most of it falls on its own side
            lead = np.cumsum([0, *(filled[end:start, old] - filled[end:start, new])])
            starts.append((int(new), int(end + lead.argmax())))
    stops = [start for _, start in starts[1:]] + [len(filled)]
    stretches = [Stretch(starts[0][0], 0, stops[0] - 1, None)]
    for (new, start), stop in zip(starts[1:], stops[1:], strict=True):
        old, since = stretches[-1][:2]
        before, after = filled[since:start, old][::-1], filled[start:stop, new]
        unsettled = (np.cumprod(own < _SETTLED * np.quantile(own, 0.75)).sum() for own in (before, after))
        stretches.append(Stretch(new, start, stop - 1, int(sum(unsettled))))
    return stretches


class Doubt(NamedTuple):
    """Of some frames together."""

    share: float  # that are flagged
    reason: str  # the commonest flag, if many are; else ""


def doubt_of(flags: Sequence[str]) -> Doubt:
    """The share of the frames that are flagged, and the commonest flag if they are many."""
    counts = collections.Counter(filter(None, flags))
    share = counts.total() / len(flags)
    return Doubt(round(share, 3), counts.most_common(1)[0][0] if share >= _MANY else "")


def doubt_of_injection(injection: Injection, flags: Sequence[str]) -> Doubt:
    """That of all its frames; or else that of unfamiliar or lost frames about its events."""
    whole = doubt_of(flags[injection.start : None if injection.end is None else injection.end + 1])
    near = (flags[max(frame - _SHORTEST, 0) : frame + _SHORTEST] for frame in injection if frame is not None)
    # At an event some frames are always uncertain.
    at_events = (doubt_of([flag * (flag != "uncertain") for flag in own]).reason for own in near)
    return whole._replace(reason=whole.reason or next(filter(None, at_events), ""))


class Timeline(NamedTuple):
    """A recording's classes. Its arrays have a row for each frame number, all NaN where the frame is lost."""

    recording: Recording
    classes: tuple[str, ...]
    probabilities: np.ndarray  # (frames, classes)
    novelty: np.ndarray
    flags: list[str]  # as in the predictions, or "missing"
    injections: list[Injection]
    stretches: list[Stretch]

    @property
    def source(self) -> Path:
        return self.recording.source

    @property
    def verdict(self) -> str:
        return doubt_of(self.flags).reason or "sound"

    def __str__(self) -> str:
        lines = [f"{self.source}: {self.verdict}, {doubt_of(self.flags).share:.0%} of its frames doubtful"]
        for injection in self.injections[:20]:
            events = [f"{name} at frame {frame}" for name, frame in injection._asdict().items() if frame is not None]
            reason = doubt_of_injection(injection, self.flags).reason
            lines.append(f"  injection {', '.join(events) or 'throughout'}{f' (IN DOUBT: {reason})' * bool(reason)}")
        return "\n".join(lines)


def make_timeline(
    recording: Recording,
    classes: tuple[str, ...],
    probabilities: np.ndarray,
    novelty: np.ndarray,
    flags: Sequence[str],
    idle: Sequence[int],
    collapse: Sequence[int],
) -> Timeline:
    """From a row for each of the recording's pages."""
    count, flag_of = recording.frames[-1] + 1, dict(zip(recording.frames, flags, strict=True))
    every, scores = np.full((count, len(classes)), np.nan), np.full(count, np.nan)
    every[recording.frames], scores[recording.frames] = probabilities, novelty
    all_flags = [flag_of.get(frame, "missing") for frame in range(count)]
    injections = find_injections(every, idle, collapse) if idle else []
    return Timeline(recording, classes, every, scores, all_flags, injections, find_stretches(every))
