"""The stretches of a table's tracks that are smoothed as one."""

from typing import NamedTuple

import numpy as np

from aipr_jax.errors import InputError
from aipr_jax.geometry.tracks import Tracks

_JUMP = 8.0  # times the changes of velocity around a step, and those that noise makes
_LONGEST_GAP = 100  # steps without a row, beyond which the two sides say nothing of each other


class Runs(NamedTuple):
    """A table's rows in order of track and time, and stretches of them."""

    order: np.ndarray
    start: np.ndarray  # (stretches,) in `order`
    length: np.ndarray


def measurements(tracks: Tracks) -> np.ndarray:
    """(n, 3) positions before smoothing; NaN in a bridged gap."""
    position = tracks.position if tracks.measured is None else tracks.measured
    known = np.isfinite(position)
    if tracks.position_sigma is not None:
        known &= ~np.isinf(tracks.position_sigma)
    return np.where(known.all(axis=1, keepdims=True), position, np.nan).astype(float, copy=False)


def whole_tracks(tracks: Tracks) -> Runs:
    order = np.lexsort((tracks.t, tracks.track))
    track = tracks.track[order]
    same = track[1:] == track[:-1]
    if (twice := np.flatnonzero(same & ~(np.diff(tracks.t[order]) > 0))).size:
        raise InputError(f"track {track[twice[0]]} has two rows at one time, in frame {tracks.frame[order[twice[0]]]}")
    start = np.flatnonzero(np.r_[True, ~same][: len(track)])
    return Runs(order, start, np.diff(start, append=len(track)))


def without_breaks(tracks: Tracks, runs: Runs, step: float, noise: float | None = None) -> Runs:
    """Tracks divided at long gaps, and where they jump and go on, as after a wrong link or with a number used again.

    `noise` is that of a position, as a distance. Without it, the usual change of velocity stands in.
    """
    position, t = measurements(tracks)[runs.order], tracks.t[runs.order] / step
    seen = np.flatnonzero(np.isfinite(position[:, 0]))
    elapsed = np.where(np.diff(tracks.track[runs.order[seen]]) == 0, np.diff(t[seen]), np.nan)
    velocity = np.pad(np.diff(position[seen], axis=0) / elapsed[:, None], ((2, 2), (0, 0)), constant_values=np.nan)
    change = np.linalg.norm(np.diff(velocity, axis=0), axis=1)
    across = np.linalg.norm(velocity[3:-1] - velocity[1:-3], axis=1)  # as large as the change, beside a mere outlier
    usual = change[change > 0]
    least = np.sqrt(6) * noise if noise is not None else np.median(usual) if len(usual) else 0
    around = np.fmax(np.fmax(change[:-3], change[3:]), np.fmax(across, least))
    jumps = seen[1:][np.minimum(change[1:-2], change[2:-1]) > _JUMP * around]
    start = np.unique(np.r_[runs.start, jumps, np.flatnonzero(np.diff(t) > _LONGEST_GAP) + 1])
    return Runs(runs.order, start, np.diff(start, append=len(t)))


def cut(runs: Runs, core: int, margin: int) -> tuple[Runs, np.ndarray, np.ndarray]:
    """Pieces of at most `core` rows with a margin on either side, and where in each its core begins and ends."""
    counts = np.where(runs.length <= core + 2 * margin, 1, -(-runs.length // core))
    run = np.repeat(np.arange(len(counts)), counts)
    nth, length = np.arange(len(run)) - (counts.cumsum() - counts)[run], runs.length[run]
    begin, end = nth * length // counts[run], (nth + 1) * length // counts[run]
    first, last = np.maximum(begin - margin, 0), np.minimum(end + margin, length)
    return Runs(runs.order, runs.start[run] + first, last - first), begin - first, end - first
