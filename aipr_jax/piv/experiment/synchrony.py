"""Finds a camera that is out of step: its image of another instant suits the other cameras better than its own."""

import bisect
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from aipr_jax.calibration.one_camera import REACH, Showing, agreed_by_others, showing
from aipr_jax.errors import InputError, OutOfStepError
from aipr_jax.geometry.camera import Camera
from aipr_jax.geometry.epipolar import Spots, epipolar_pairs
from aipr_jax.geometry.grid import Grid
from aipr_jax.imaging.seeding import Seeding
from aipr_jax.imaging.spot_centres import find_spots
from aipr_jax.io.sequences import FrameNumbering, Offsets
from aipr_jax.piv.experiment.experiment import Experiment
from aipr_jax.reconstruction.cleaning import Cleaner

_LAGS = (-1, 1, -2, 2)  # frames
MOVED = 0.35  # pixels by which a camera must seem to have moved, for a slow flow to be the reason
_FRAMES_KEPT = 48  # of spots: those around one frame, and those that lead to where a camera slipped
_PAIRED = 2500  # brightest spots of each of two cameras
_MORE = 1.3  # times as many particles that another frame must show
_NEARER = 0.3  # or as many, at this share of the offset
_AROUND = 3  # frames on each side that show how far a camera shakes


@dataclass(frozen=True)
class SpotReader:
    """From a frame's place to each camera's (n, 2) spots, the brightest first. None if it is absent, bad or blank."""

    read: Callable[[int], Spots | None]
    timeline: FrameNumbering
    offsets: Sequence[Offsets | None]  # per camera, as the experiment file states them

    def __call__(self, index: int) -> Spots | None:
        return self.read(index) if 0 <= index < len(self.timeline.ticks) else None


def spot_reader(experiment: Experiment, cleaner: Cleaner, seeding: Seeding) -> SpotReader:
    """A function from a frame's index to its spots, or to None if it cannot be read."""

    def read(index: int) -> Spots | None:
        try:
            frame = cleaner(experiment.read_frame(index))
        except InputError:
            return None
        spots = find_spots(frame.above, cleaner.valid, frame.levels, seeding)
        return spots if min(map(len, spots)) else None

    offsets = [table.offsets for table in experiment.file.camera]
    return SpotReader(functools.lru_cache(_FRAMES_KEPT)(read), experiment.timeline, offsets)


def _shows_more(other: Showing, own: Showing) -> bool:
    return other.is_clear and other.shown > _MORE * own.shown + 2 * np.sqrt(other.shown) + 4 * other.error


def _lies_nearer(other: Showing, own: Showing, shaking: float) -> bool:
    """In a smooth flow a frame of another instant looks like a moved camera, and only the offset gives it away."""
    near = max(float(np.linalg.norm(other.offset)), shaking, _NEARER * MOVED)
    return bool(other.is_clear and other.shown > 0.9 * own.shown and near < _NEARER * np.linalg.norm(own.offset))


def _merit(seen: Showing) -> float:
    return float(seen.shown / (1 + np.linalg.norm(seen.offset)))


def _offset_to_state(stated: Offsets | None, since: int, lag: int) -> str:
    """A camera's `offset`, as TOML, once `lag` frames are added to it from the instant `since` on."""
    before = {0: 0, **(stated or {})}
    after = {**before, since: before[max(start for start in before if start <= since)]}
    spans = [(start, frames + lag * (start >= since)) for start, frames in sorted(after.items())]
    return str(spans[0][1]) if len(spans) == 1 else "{ " + ", ".join(f"{a} = {b}" for a, b in spans) + " }"


def _pair_showing(cameras: Sequence[Camera], spots: Spots, grid: Grid) -> Showing:
    """How many of two cameras' spots lie at one distance from each other's lines of sight."""
    misses = epipolar_pairs(cameras, [own[:_PAIRED] for own in spots], grid, REACH).miss
    counts, edges = np.histogram(misses, np.arange(-REACH, REACH + 0.1, 0.25))
    sums = np.convolve(counts, np.ones(4), "valid")
    near = misses[abs(misses - edges[sums.argmax() + 2]) <= 0.5]
    chance = float(np.median(sums))
    return Showing(len(near) - chance, np.sqrt(chance + 2), np.array([near.sum() / max(len(near), 1), 0]))


def _check_counters(spots_of: SpotReader, cameras: Sequence[Camera], grid: Grid) -> None:
    """Frames that were matched by place must not suit one another better by number."""
    lags, count = spots_of.timeline.by_number, len(spots_of.timeline.ticks)
    overlapping = {j: lag for j, lag in enumerate(lags) if 0 < abs(lag) < count}
    for j, lag in overlapping.items():
        i, frame = lags.index(0), (count - 1 - lag) // 2
        if (theirs := spots_of(frame)) and (its := spots_of(frame + lag)):
            own, other = (_pair_showing([cameras[i], cameras[j]], [theirs[i], at[j]], grid) for at in (theirs, its))
            if _shows_more(other, own) or _lies_nearer(other, own, 0):
                keys = " and ".join(f"offset = {frames} in camera {k + 1}'s" for k, frames in overlapping.items())
                raise OutOfStepError(
                    f"camera {j + 1} is out of step: the particles show that frames of one number are of one instant, "
                    f"though the cameras start at different numbers. State {keys} [[camera]] block"
                )


def check_synchrony(
    index: int, spots_of: SpotReader, cameras: Sequence[Camera], grid: Grid, shaking: float = 0.0
) -> None:
    """Raises `OutOfStepError` if a camera is up to two frames out of step at frame `index`. It takes three cameras.

    Two are enough to tell whether counters that start apart should have been matched by number.

    Args:
        index: the frame's place in the sequence.
        spots_of: from `spot_reader`.
        cameras: of which all others than the one at fault must agree.
        grid: where the particles are.
        shaking: pixels by which the cameras move from frame to frame anyway.
    """
    _check_counters(spots_of, cameras, grid)
    if len(cameras) < 3 or spots_of(index) is None:
        return

    @functools.cache
    def points(frame: int, j: int) -> np.ndarray:
        return agreed_by_others(cameras, spots_of(frame) or (), grid, j)

    @functools.cache
    def show(j: int, theirs: int, its: int) -> Showing | None:
        spots = spots_of(its)
        return showing(cameras[j], spots[j], points(theirs, j)) if spots and spots_of(theirs) else None

    def tests(j: int, frame: int, lag: int) -> Iterator[tuple[int, Showing, list[Showing]]]:
        """The others' frame; camera `j` at that lag from it; and without the lag, at each instant in question.

        At a recording's ends, and where a frame was dropped, only one of the two tests can be made.
        """
        for theirs in (frame - lag, frame):
            own, then, other = show(j, frame, frame), show(j, theirs, theirs), show(j, theirs, theirs + lag)
            if own and then and other:
                yield theirs, other, [own, then]

    def is_nearer(j: int, frame: int, lag: int, shaking: float) -> bool:
        # In a still fluid, a camera's last two images from before a bump would pass.
        each = (test for test in tests(j, frame, lag) if abs(lag) == 1 or test[0] != frame)
        return any(all(_lies_nearer(other, own, shaking) for own in plain) for _, other, plain in each)

    def stays_nearer(j: int, lag: int) -> bool:
        """A shaking camera lies nearer now and then, but in the frames around it lies off with or without the lag."""
        if not is_nearer(j, index, lag, shaking):
            return False
        around = ([show(j, t, t), show(j, t, t + lag)] for t in range(index - _AROUND, index + _AROUND + 1))
        offsets = [min(float(np.linalg.norm(own.offset)) for own in both if own) for both in around if all(both)]
        left = np.quantile(offsets, 0.85, method="lower")  # never the largest, as the frame of a slip suits neither
        here, *beside = (is_nearer(j, index + step, lag, max(shaking, float(left))) for step in (0, -1, 1))
        return here and any(beside)

    found = [
        (_merit(other), j, theirs, lag)
        for j, lag in itertools.product(range(len(cameras)), _LAGS)
        for theirs, other, plain in tests(j, index, lag)
        if all(_shows_more(other, own) for own in plain) or stays_nearer(j, lag)
    ]
    if not found:
        return
    _, j, theirs, lag = max(found)

    def has_slipped(frame: int) -> bool:
        own, other = show(j, frame, frame), show(j, frame, frame + lag)
        return not (own and other) or _merit(other) > _merit(own)

    earliest, ticks = max(0, -lag), spots_of.timeline.ticks
    first = bisect.bisect_left(range(len(ticks)), True, earliest, key=lambda t: t >= theirs or has_slipped(t))
    since, frames = ticks[first] if first > earliest else 0, ticks[theirs + lag] - ticks[theirs]
    raise OutOfStepError(
        f"camera {j + 1} is {abs(lag)} frame{'s' * (abs(lag) > 1)} {'ahead of' if lag < 0 else 'behind'} the others: "
        f"what they show in frame {theirs}, it shows in frame {theirs + lag}. State "
        f"offset = {_offset_to_state(spots_of.offsets[j], since, frames)} in its [[camera]] block; "
        "a calibration cannot correct this"
    )
