"""The velocities that smoothed tracks have halfway between two frames, and around that instant."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from aipr_jax.geometry.solids import Solid, within
from aipr_jax.geometry.tracks import Tracks
from aipr_jax.velocimetry.outliers import moving_alone
from aipr_jax.velocimetry.pairs import Matches
from aipr_jax.velocimetry.samples import Samples, joined

REACH = 12  # frames before and after a pair that may serve its field
_JERK = 1.3  # times as far as in the pair before or after; a dropped frame makes it 2
_SMEARED = 4  # frames over which smoothing spreads such a jerk
_BROKEN = 0.3  # share of a frame's particles; if fewer tracks pass through it, its timing is not known
_STRIDE, _NEW = 0.6, 0.3  # particle spacings: that fast particles move between the instants used, and any must move
_FAST = 0.9  # the quantile of speed that stands for them
_PACES = 0.25, 1.0  # how fast the flow may change, over how fast the particles move through it


def links_of(first: Tracks, second: Tracks) -> Matches:
    """The rows of two frames that are of one track."""
    return Matches(*np.intersect1d(first.track, second.track, return_indices=True)[1:])


def between(first: Tracks, second: Tracks) -> Samples:
    """Halfway along the cubics from the rows of one frame to the same rows of the next; straight without velocities."""
    dt, shift = (second.t - first.t)[:, None], second.position - first.position
    places, values, sigma = first.position + shift / 2, shift / dt, None
    if first.velocity is not None and second.velocity is not None:
        places = places + np.nan_to_num(dt * (first.velocity - second.velocity) / 8)
        values = values + np.nan_to_num(values / 2 - (first.velocity + second.velocity) / 4)
    if first.velocity_sigma is not None and second.velocity_sigma is not None:
        sigma = (first.velocity_sigma + second.velocity_sigma) / 2
    return Samples(places, values, sigma, first.track)


def halfway(tracks: Tracks, frame: int) -> Samples:
    """Places, velocities, their sigmas and the numbers of the tracks that go from `frame` to the next."""
    first, second = (tracks[tracks.frame == frame + later] for later in (0, 1))
    links = links_of(first, second)
    return between(first[links.first], second[links.second])


def time_between(tracks: Tracks, frame: int) -> float:
    """From `frame` to the next."""
    return float(np.median(tracks.t[tracks.frame == frame + 1]) - np.median(tracks.t[tracks.frame == frame]))


def as_measured(tracks: Tracks) -> Tracks:
    """Without smoothing, and without the rows that bridge gaps."""
    position = tracks.position if tracks.measured is None else tracks.measured
    return Tracks(tracks.track, tracks.frame, tracks.t, position, measured=position)[np.isfinite(position).all(1)]


def evenly_timed(tracks: Tracks, frame: int) -> tuple[range, bool]:
    """The pairs around that of `frame`, by their first frames, which follow it evenly; and whether a jerk is near.

    A repeated or a dropped frame makes all particles jerk at once, and smoothing would spread that over its neighbours.
    """
    raw, ends, is_smeared = as_measured(tracks[abs(tracks.frame - frame - 0.5) < REACH + 1]), [], False
    raw = raw[np.lexsort((raw.frame, raw.track))]
    linked = (np.diff(raw.track) == 0) & (np.diff(raw.frame) == 1)
    through, steps = linked[:-1] & linked[1:], np.linalg.norm(np.diff(raw.position, axis=0), axis=1)
    steps /= np.where(linked, np.diff(raw.t), 1)
    frames, before, after = raw.frame[1:-1][through], steps[:-1][through], steps[1:][through]
    for way, start in ((-1, frame), (1, frame + 1)):
        for joint in range(start, start + way * (REACH + 1), way):
            if (own := frames == joint).sum() <= _BROKEN * (raw.frame == joint).sum():
                break
            shorter, longer = sorted([before[own].sum(), after[own].sum()])
            if longer > _JERK * shorter:
                is_smeared |= abs(joint - start) < _SMEARED
                break
        ends.append(joint)
    return range(*ends), is_smeared


def with_other_frames(
    instant: Samples,
    tracks: Tracks,
    frame: int,
    pairs: range,
    strangers: np.ndarray,
    voxel: float,
    solids: Sequence[Solid],
) -> Iterator[Samples]:
    """The instant's samples and those of some other `pairs`, in each way in which the flow may last.

    Its pattern may stand still or drift with the stream, and change slowly or fast. The tracks numbered `strangers` are
    left out. `voxel` is the length of one.
    """
    if len(pairs) == 1:
        return
    dt, stream = time_between(tracks, frame), instant.values.mean(0)
    is_carried = not solids and np.linalg.norm(stream) > np.linalg.norm(instant.values.std(0)) / 2
    for drift in [0 * stream, *[stream] * bool(is_carried)]:
        step = dt * np.quantile(np.linalg.norm(instant.values - drift, axis=1), _FAST)
        stride = int(np.clip(np.rint(_STRIDE * instant.spacing / (step + 1e-300)), 1, REACH // 2))
        parts = [replace(instant, age=np.zeros(len(instant)))]
        for way, most in ((-1, frame - pairs.start), (1, pairs.stop - 1 - frame)):
            last = parts[0]
            for lag in sorted({min(stride, most), min(2 * stride, most)} - {0}):
                own = halfway(tracks, frame + way * lag)
                own = own[~np.isin(own.numbers, strangers) & ~within(solids, own.places)]
                own = own[~moving_alone(own.places, own.values * dt / voxel, solids)]
                own = replace(own, places=own.places - way * lag * dt * drift, age=np.full(len(own), way * lag * step))
                parts.append(own[_elsewhere(own, last, _NEW * instant.spacing)])
                last = joined([parts[-1], last])
        if len(together := joined(parts)) > (1 + _NEW) * len(instant) and together.age is not None:
            yield from (replace(together, age=pace * together.age) for pace in _PACES)


def _elsewhere(samples: Samples, earlier: Samples, distance: float) -> np.ndarray:
    """(n,) which samples lie at least that far from the first of the `earlier` ones of their track."""
    _, own, theirs = np.intersect1d(samples.numbers, earlier.numbers, return_indices=True)
    moved = np.ones(len(samples), bool)
    moved[own] = np.linalg.norm(samples.places[own] - earlier.places[theirs], axis=1) > distance
    return moved
