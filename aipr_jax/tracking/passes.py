"""Tracks a stretch of frames by passing to and fro, until another pass would gain next to nothing.

In each frame, the detector is told where the frames on both sides expect particles. This is the idea of Shake-The-Box
(Schanz, Gesemann and Schröder 2016), and of its multi-pass and two-pulse forms.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from aipr_jax.tracking.breaks import Verdict, judge_step
from aipr_jax.tracking.detectors import Detector
from aipr_jax.tracking.hindsight import Linked, Trace, decide
from aipr_jax.tracking.launching import Steps, foreseen_steps, launch, matched_steps
from aipr_jax.tracking.linking import (
    Detections,
    Expected,
    Histories,
    continued,
    expected_of,
    first_histories,
    in_step,
    predicted,
)
from aipr_jax.velocimetry.neighbours import particle_spacing

log = logging.getLogger(__name__)

_MOST_VISITS = 24, 6  # of frames in all, and passes; whichever allows more
_FALL = 0.3  # a visit gains at least about this share of what the last one did


@dataclass
class Stretch:
    """What is known of each frame so far."""

    found: dict[int, Detections] = field(default_factory=dict)
    linked: dict[int, Linked] = field(default_factory=dict)
    expected: dict[tuple[int, int], Expected] = field(default_factory=dict)  # by frame and direction
    final: set[int] = field(default_factory=set)
    breaks: set[int] = field(default_factory=set)  # frames that the particles' paths do not go on from
    sure: set[int] = field(default_factory=set)  # frames of which that is settled, one way or the other

    def shared(self, start: int, end: int) -> np.ndarray:
        """The numbers of the tracks in both frames, in the order of `steps`."""
        return np.intersect1d(self.linked[start].track, self.linked[end].track)

    def steps(self, start: int, end: int) -> Steps:
        """Between two frames, as the last pass linked them."""
        if not self.linked:
            return Steps(np.zeros((0, 3)), np.zeros((0, 3)))
        _, first, second = np.intersect1d(self.linked[start].track, self.linked[end].track, return_indices=True)
        return Steps(self.found[start].position[first], self.found[end].position[second])


def _spacing(found: Detections) -> float:
    """Of the real particles."""
    return particle_spacing(found.position) / np.cbrt(found.real.mean())


def _one_pass(
    stretch: Stretch, detector: Detector, order: range, wanted: Sequence[int], max_shift: float | None
) -> Iterator[int]:
    """Yields each frame when it is done."""
    known, traces = {frame: stretch.steps(frame - order.step, frame) for frame in order[1:]}, []
    histories: Histories | None = None
    verdict = Verdict(True, False, 0.0)
    spacing = float(np.ptp(detector.box, axis=1).max())
    detector.plan(wanted)

    def visit(frame: int) -> Detections:
        if frame in wanted:
            expected = [stretch.expected[key] for key in ((frame, 1), (frame, -1)) if key in stretch.expected]
            stretch.found[frame], is_final = detector.detect(frame, expected, stretch.found.get(frame))
            stretch.final = stretch.final | {frame} if is_final else stretch.final - {frame}
        return stretch.found[frame]

    for frame in order:
        if histories is None:
            histories = first_histories(visit(frame))
            yield frame
            continue
        before = stretch.found[frame - order.step]
        spacing = _spacing(before) if len(before.real) > 2 else spacing
        steps = max(foreseen_steps(histories), known[frame], key=lambda own: len(own.start))
        if is_blind := not steps.are_enough:  # with nothing known of the flow, the frame must be seen first
            steps = matched_steps(before, visit(frame), max_shift)
        ahead, pair = predicted(histories := launch(histories, steps, spacing)), min(frame, frame - order.step)
        if pair not in stretch.sure or pair not in stretch.breaks:
            stretch.expected[frame, order.step] = expected_of(ahead, spacing)
        found = stretch.found[frame] if is_blind else visit(frame)
        now, ended = continued(in_step(ahead, found), found, spacing, detector.box)
        verdict = judge_step(ahead, now, verdict.pace)
        if len(found.real) and pair not in stretch.sure:
            stretch.breaks = stretch.breaks - {pair} if verdict.goes_on else stretch.breaks | {pair}
            stretch.sure |= {pair} if verdict.is_sure else set()
        if pair in stretch.breaks:
            if stretch.expected.pop((frame, order.step), None) and not is_blind and frame in wanted:
                del stretch.found[frame]  # it was misled
                found = visit(frame)
            now, ended = first_histories(found), histories.chance
        traces.append(Trace.of(histories, ended))
        histories = now
        yield frame
    assert histories is not None
    traces.append(Trace.of(histories, histories.chance))
    stretch.linked = dict(zip(order, decide(traces, [len(stretch.found[frame].real) for frame in order]), strict=True))


def lengths(stretch: Stretch) -> np.ndarray:
    """The number of detections, by track number."""
    return np.bincount(np.concatenate([own.track for own in stretch.linked.values()]))


def _tracked(stretch: Stretch) -> np.ndarray:
    """(frames,) the particles in tracks."""
    length, count = lengths(stretch), len(stretch.linked)
    return np.array([(length[stretch.linked[frame].track] >= min(3, count)).sum() for frame in range(count)])


def pass_to_and_fro(
    detector: Detector, count: int, max_shift: float | None, on_progress: Callable[[float], None]
) -> Stretch:
    """Tracks `count` evenly spaced frames. `on_progress` is told about the share of the work that is done."""
    stretch, tracked, gain, gaining = Stretch(), np.zeros(count), np.ones(count), np.ones(count, bool)
    for number in range(max(_MOST_VISITS[0] // count, _MOST_VISITS[1])):
        order = range(count)[:: -1 if number % 2 else 1]
        # The frame at which a pass turns has just been visited.
        wanted = [frame for frame in order[bool(number) :] if gaining[frame] and frame not in stretch.final]
        if not wanted or (number and not tracked.any()):
            break
        for done, _ in enumerate(_one_pass(stretch, detector, order, wanted, max_shift), 1):
            on_progress(1 - 0.5**number * (1 - done / count / 2))
        before, tracked = tracked, _tracked(stretch)
        earlier, gain = gain, np.convolve(np.pad(tracked - before, 1, "edge"), np.ones(3) / 3, "valid")
        fall = np.clip(gain.sum() / max(earlier.sum(), 1), _FALL, 1)
        promised = fall * gain * count / max(count - 1, 1)  # a visit's; of double frames, one visit serves both
        gaining = (promised > detector.least_gain * tracked) | (number == 0)
        log.debug("pass %d: visited %d frames; tracked %s", number, len(wanted), tracked.tolist())
    return stretch
