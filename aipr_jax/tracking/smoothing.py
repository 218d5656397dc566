"""Position, velocity and acceleration along tracks, with their uncertainties.

Each track is a Gaussian process, measured with noise. How violently a particle accelerates may differ from track to
track and change along one, so each row gets a level of its own from a hidden Markov chain over the recording's levels.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from aipr_jax.geometry.tracks import Tracks
from aipr_jax.tracking.smoothing_choice import choose_smoothing
from aipr_jax.tracking.smoothing_filter import Motion, Paths, smooth
from aipr_jax.tracking.smoothing_model import (
    Batch,
    Smoothing,
    cut,
    level_likelihoods,
    power_at,
    prepare,
    side_by_side,
    whole_tracks,
    without_outliers,
)

__all__ = ["Smoothing", "choose_smoothing", "smooth_tracks"]

_CORE, _MARGIN = 384, 64  # rows of the pieces into which a long track is cut, so that they run side by side
_BATCH_ROWS, _BATCH_PIECES = 2**17, 768  # at most, to bound memory and to stay in the processor's cache
_CHANGE = 0.01  # the chance at each row that a particle's level of acceleration is drawn anew
_LAG = 2  # rows by which the measurements betray a rise of that level late


def smooth_tracks(tracks: Tracks, smoothing: Smoothing | None = None) -> Tracks:
    """The same rows with smoothed position, velocity and acceleration, their sigmas, and the raw ones in `measured`.

    A row whose `position_sigma` is inf is a bridged gap: it gets smoothed values, and NaN in `measured`. Outliers are
    passed over. A track of one measurement has NaN for its velocity, and one of two for its acceleration. The sigmas
    are None if the noise is unknown: double frames that state no `position_sigma`.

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
    pieces, begin, end = cut(runs, _CORE, _MARGIN)
    state, sigma = np.empty((2, 3, len(tracks), 3))
    measured = np.empty((len(tracks), 3))
    for chosen in _batches(pieces.length):
        batch = side_by_side(tracks, pieces, chosen, smoothing.step)
        nth = np.arange(len(batch.row))[:, None]
        core = (nth >= begin[chosen]) & (nth < end[chosen])
        rows = batch.row[core]
        state[:, rows], sigma[:, rows] = (values[:, core] for values in _smooth_batch(batch, smoothing))
        measured[rows] = np.where(batch.measured[..., None], batch.position, np.nan)[core]
    sigmas = sigma if smoothing.noise_known else (None, None, None)
    return replace(
        tracks,
        measured=measured,
        **dict(zip(("position", "velocity", "acceleration"), state, strict=True)),
        **dict(zip(("position_sigma", "velocity_sigma", "acceleration_sigma"), sigmas, strict=True)),
    )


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
    level = np.zeros(batch.row.shape)
    if smoothing.levels:
        paths = without_outliers(paths, motion, smoothing)
        level = _levels(paths, motion, smoothing)
    found = smooth(paths, motion, power_at(level, smoothing))
    axes, per_time = np.array(smoothing.axes), smoothing.step ** -np.arange(3.0)[:, None, None, None]
    state = ((found.state.reshape(trend.shape) + trend) @ axes).swapaxes(0, 1) * per_time
    sigma = np.sqrt(found.variance.reshape(trend.shape) @ axes**2).swapaxes(0, 1) * per_time
    count = batch.measured.sum(axis=0)
    for derivative in (1, 2):
        state[derivative][:, count <= derivative] = sigma[derivative][:, count <= derivative] = np.nan
    unplaced = (count < 2) & ~batch.measured
    state[0][unplaced], sigma[0][unplaced] = batch.position[unplaced], np.inf
    return state, sigma


def _levels(paths: Paths, motion: Motion, smoothing: Smoothing) -> np.ndarray:
    """(rows, pieces): the expected level of acceleration, given the whole piece."""
    logs = np.stack(list(level_likelihoods(paths, motion, smoothing)), axis=1)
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
    level = np.array(smoothing.levels) @ chances / chances.sum(axis=1)
    later = np.minimum(np.arange(len(level)) + _LAG, len(level) - 1)
    return np.maximum(level, level[later])
