"""Position, velocity and acceleration along tracks, with their uncertainties.

Each track is a Gaussian process, measured with noise. How violently a particle accelerates may differ from track to
track and change along one, so each row gets a level of its own from a hidden Markov chain over the recording's levels.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from aipr_jax.geometry.tracks import Tracks
from aipr_jax.tracking.smoothing_choice import choose_smoothing
from aipr_jax.tracking.smoothing_filter import Motion, Paths, Smoothed, smooth
from aipr_jax.tracking.smoothing_model import (
    OUTLIER,
    RARE,
    Batch,
    Smoothing,
    level_likelihoods,
    over_axes,
    power_at,
    prepare,
    side_by_side,
    without_outliers,
)
from aipr_jax.tracking.smoothing_runs import cut, measurements, whole_tracks, without_breaks

__all__ = ["Smoothing", "choose_smoothing", "smooth_tracks"]

_CORE, _MARGIN = 384, 64  # rows of the pieces into which a long track is cut, so that they run side by side
_BATCH_ROWS, _BATCH_PIECES = 2**17, 768  # at most, to bound memory and to stay in the processor's cache
_CHANGE = 0.01  # the chance at each row that a particle's level of acceleration is drawn anew
_PROMISING = 4.0  # gain in log likelihood from one level to the next, for a rare level beyond them to be tried
_LAG = 2  # rows by which the measurements betray a rise of that level late


def smooth_tracks(tracks: Tracks, smoothing: Smoothing | None = None) -> Tracks:
    """The same rows with smoothed position, velocity and acceleration, their sigmas, and the raw ones in `measured`.

    A row whose `position_sigma` is inf is a bridged gap: it gets smoothed values, and NaN in `measured`. Outliers are
    passed over, and the two sides of a jump are smoothed apart. A track of one measurement has NaN for its velocity,
    and one of two for its acceleration. The sigmas are None if the noise is unknown: double frames that state no
    `position_sigma`.

    Args:
        tracks: In any order. Their times may have gaps.
        smoothing: By default, `choose_smoothing` of these tracks.

    Example:
        >>> t = np.arange(9.0)
        >>> falling = Tracks(np.zeros(9, int), np.arange(9), t, np.c_[2 * t, 0 * t, -5 * t**2])
        >>> smooth_tracks(falling).acceleration[4].round(3) + 0
        array([  0.,   0., -10.])
    """
    runs = whole_tracks(tracks)
    if smoothing is None or (not smoothing.levels and runs.length.max(initial=0) > 2):
        smoothing = choose_smoothing(tracks)
    runs = without_breaks(tracks, runs, smoothing.step, float(np.linalg.norm(smoothing.noise)))
    pieces, begin, end = cut(runs, _CORE, _MARGIN)
    state, sigma = np.empty((2, 3, len(tracks), 3))
    for chosen in _batches(pieces.length):
        batch = side_by_side(tracks, pieces, chosen, smoothing.step)
        nth = np.arange(len(batch.row))[:, None]
        core = (nth >= begin[chosen]) & (nth < end[chosen])
        rows = batch.row[core]
        state[:, rows], sigma[:, rows] = (values[:, core] for values in _smooth_batch(batch, smoothing))
    unplaced = np.isnan(state[0])
    state[0][unplaced], sigma[0][unplaced] = tracks.position[unplaced], np.inf
    sigmas = list(sigma) if smoothing.noise_known else [None] * 3
    smoothed = replace(tracks, position=state[0], velocity=state[1], acceleration=state[2])
    smoothed = replace(smoothed, measured=measurements(tracks))
    return replace(smoothed, position_sigma=sigmas[0], velocity_sigma=sigmas[1], acceleration_sigma=sigmas[2])


def _batches(lengths: np.ndarray) -> Iterator[np.ndarray]:
    """Pieces of like length."""
    order = np.argsort(-lengths, kind="stable")
    while len(order):
        longest = lengths[order[0]]
        chosen = order[: min(_BATCH_PIECES, _BATCH_ROWS // longest)]
        chosen = chosen[2 * lengths[chosen] >= longest]
        yield chosen
        order = order[len(chosen) :]


def _smooth_batch(batch: Batch, smoothing: Smoothing) -> tuple[np.ndarray, np.ndarray]:
    """Position, velocity and acceleration as (3, rows, pieces, 3), and their sigmas."""
    paths, motion, trend = prepare(batch, smoothing)
    found = _robustly(paths, motion, smoothing) if smoothing.levels else smooth(paths, motion, 0 * paths.value)
    axes, per_time = np.array(smoothing.axes), smoothing.step ** -np.arange(3.0)[:, None, None, None]
    state = ((found.state.reshape(trend.shape) + trend) @ axes).swapaxes(0, 1) * per_time
    sigma = np.sqrt(found.variance.reshape(trend.shape) @ axes**2).swapaxes(0, 1) * per_time
    count = batch.measured.sum(axis=0)
    for derivative in (1, 2):
        state[derivative][:, count <= derivative] = sigma[derivative][:, count <= derivative] = np.nan
    state[0][(count < 2) & ~batch.measured] = np.nan
    return state, sigma


def _robustly(paths: Paths, motion: Motion, smoothing: Smoothing) -> Smoothed:
    """Without outliers, but for those that are none at their own stretch's level of acceleration."""

    def at_own_levels(own: Paths) -> Smoothed:
        return smooth(own, motion, power_at(_levels(own, motion, smoothing), smoothing))

    kept = without_outliers(paths, motion, smoothing)
    found = at_own_levels(kept)
    surprise = over_axes((paths.value - found.state[:, 0]) ** 2 / (paths.noise + found.variance[:, 0]))
    cleared = (kept.noise != paths.noise) & (surprise < OUTLIER).repeat(3, axis=1)
    if len(own := np.flatnonzero(cleared.any(axis=0))):
        again = at_own_levels(kept._replace(noise=np.where(cleared, paths.noise, kept.noise)).only(own))
        found.state[..., own], found.variance[..., own] = again
    return found


def _likelihoods(paths: Paths, motion: Motion, smoothing: Smoothing) -> np.ndarray:
    """(rows, levels, pieces) logs, from the commonest level outwards. One that is not tried counts as the last."""
    count, commonest = len(smoothing.levels), int(np.argmax(smoothing.shares))
    logs = level_likelihoods(paths, motion, smoothing, smoothing.levels[commonest]).repeat(count, axis=1)
    for way, end in ((1, count), (-1, -1)):
        for nth in range(commonest + way, end, way):
            logs[:, nth], tried = logs[:, nth - way], np.ones(logs.shape[2], bool)
            if smoothing.shares[nth] < RARE and nth - way != commonest:
                gain = (logs[:, nth - way] - logs[:, nth - 2 * way]).cumsum(axis=0)
                tried = (gain - np.minimum.accumulate(gain)).max(axis=0) > _PROMISING  # over its best stretch
            if tried.any():
                own = paths.only(np.flatnonzero(tried.repeat(3)))
                logs[:, nth, tried] = level_likelihoods(own, motion, smoothing, smoothing.levels[nth])[:, 0]
    return logs


def _levels(paths: Paths, motion: Motion, smoothing: Smoothing) -> np.ndarray:
    """(rows, pieces): the root mean square level of acceleration, given the whole piece."""
    logs = _likelihoods(paths, motion, smoothing)
    likelihood, shares = np.exp(logs - logs.max(axis=1, keepdims=True)), np.array(smoothing.shares)[:, None]
    chances, before = np.empty_like(likelihood), shares
    for row, own in enumerate(likelihood):
        chances[row] = before * own / (before * own).sum(axis=0)
        before = (1 - _CHANGE) * chances[row] + _CHANGE * shares
    after = np.ones_like(likelihood[0])
    for row in reversed(range(len(likelihood))):
        chances[row] *= after
        after = after * likelihood[row]
        after = (1 - _CHANGE) * after / (shares * after).sum(axis=0) + _CHANGE
    level = np.sqrt(np.square(smoothing.levels) @ chances / chances.sum(axis=1))
    later = np.minimum(np.arange(len(level)) + _LAG, len(level) - 1)
    return np.maximum(level, level[later])
