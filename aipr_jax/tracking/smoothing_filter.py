"""Kalman's filter and its smoother for many one-dimensional paths at once.

The state is position, velocity, acceleration a and jerk j, in time steps. The acceleration is a stationary random
process (Matérn 3/2): j' = −2 ω j − ω² a + white noise, with ω = 1 / memory. Nothing is assumed of where a path starts,
or how fast. The backward pass is the one that inverts no matrix (Bryson and Frazier's, as modified by Bierman).

Arrays are (rows, paths), with the paths last so that each operation runs over all of them.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.linalg import expm

_STATE = 4
_VAGUE = 1e4  # the starting variance over that of a measurement: wide enough to say nothing, and safe in float64
_LEAST_NOISE = 1e-10  # variance, over that of the acceleration, below which rounding would take over
_HALVINGS = 12  # of a step, since the exponential that gives its noise overflows on long gaps


class Paths(NamedTuple):
    """Measurements along one axis each."""

    value: np.ndarray  # (rows, paths), less the line through a path's first two measurements
    noise: np.ndarray  # (rows, paths) variance; inf where there is no measurement
    step: np.ndarray  # (rows, paths) the time from the row before, as an index into `Motion`'s tables

    def only(self, paths: np.ndarray) -> "Paths":
        return Paths(*(np.take(values, paths, axis=1) for values in self))


class Motion(NamedTuple):
    """For an acceleration of variance 1. The first kind of step is the usual one."""

    transition: np.ndarray  # (kinds of step, 4, 4)
    disturbance: np.ndarray  # (kinds of step, 4, 4) covariance that a step adds
    start: np.ndarray  # (4, 4) covariance


class Smoothed(NamedTuple):
    state: np.ndarray  # (rows, 3, paths) position, velocity, acceleration
    variance: np.ndarray


class _Update(NamedTuple):
    state: np.ndarray  # (4, paths), with this row's measurement
    covariance: np.ndarray  # (4, 4, paths)
    gain: np.ndarray  # (4, paths)
    innovation: np.ndarray  # (paths,) the measurement less its prediction
    precision: np.ndarray  # (paths,) one over the innovation's variance


def motion_model(steps: np.ndarray, memory: float) -> Motion:
    """Van Loan's exponential for a small part of each step, doubled up to the whole."""
    rate = 1 / memory
    drift = np.eye(_STATE, k=1)
    drift[-1, -2:] = -(rate**2), -2 * rate
    forcing = np.diag([0, 0, 0, 4 * rate**3])
    both = expm(np.block([[drift, forcing], [0 * drift, -drift.T]]) * steps[:, None, None] / 2**_HALVINGS)
    transition = both[:, :_STATE, :_STATE]
    disturbance = both[:, :_STATE, _STATE:] @ transition.mT
    for _ in range(_HALVINGS):
        transition, disturbance = transition @ transition, disturbance + transition @ disturbance @ transition.mT
    return Motion(transition, disturbance, np.diag([0, 0, 1, rate**2]))


def log_likelihoods(paths: Paths, motion: Motion, power: np.ndarray) -> np.ndarray:
    """(rows, paths): of each measurement given the earlier ones, where the acceleration has the variance `power`.

    The first two measurements, which only place the path, count as 0. So do rows without one.
    """
    updates = [(update.innovation, update.precision) for update in _forward(paths, motion, power)]
    innovation, precision = map(np.array, zip(*updates, strict=True))
    measured = np.isfinite(paths.noise)
    counts = measured & (measured.cumsum(axis=0) > 2)
    return np.where(counts, np.log(np.where(counts, precision, 1)) - innovation**2 * precision, 0) / 2


def surprises(paths: Paths, motion: Motion, power: np.ndarray) -> np.ndarray:
    """(rows, paths): the squared distance of each measurement from what all others predict, in standard deviations."""
    squares = np.zeros(paths.value.shape)
    for row, _, _, _, residual, precision in _backward(paths, motion, power):
        np.divide(residual**2, precision, out=squares[row], where=precision > 0)
    return squares


def smooth(paths: Paths, motion: Motion, power: np.ndarray) -> Smoothed:
    state, variance = np.empty((2, len(paths.value), 3, paths.value.shape[1]))
    for row, update, pull, information, _, _ in _backward(paths, motion, power):
        covariance = update.covariance[:3]
        state[row] = update.state[:3] + np.einsum("ijn,jn->in", covariance, pull)
        learnt = np.einsum("ikn,ikn->in", np.einsum("ijn,jkn->ikn", covariance, information), covariance)
        variance[row] = np.einsum("iin->in", covariance[:, :3]) - learnt
    # With next to no noise, rounding spoils the difference above, most of all at the vague start.
    variance[0, 1] = variance[:2, 1].max(axis=0)
    return Smoothed(state, np.maximum(variance, _LEAST_NOISE**2 * power[:, None]))


def _carry(
    matrices: np.ndarray, step: np.ndarray, vector: np.ndarray, square: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """M v and M S Mᵀ, with each path's own M. The usual M, which most share, takes plain matrix products."""
    usual = matrices[0]
    moved, spread = usual @ vector, usual @ (usual @ square.reshape(_STATE, -1)).reshape(square.shape)
    if len(matrices) > 1 and len(odd := np.flatnonzero(step)):
        own = matrices[step[odd]]
        moved[:, odd] = np.einsum("nij,jn->in", own, vector[:, odd])
        spread[..., odd] = (own @ square[..., odd].transpose(2, 0, 1) @ own.mT).transpose(1, 2, 0)
    return moved, spread


def _forward(paths: Paths, motion: Motion, power: np.ndarray) -> Iterator[_Update]:
    power = np.broadcast_to(power, paths.value.shape)
    noise = paths.noise + _LEAST_NOISE * power
    state, covariance = np.zeros((_STATE, power.shape[1])), motion.start[..., None] * power[0]
    first_noise = np.where(np.isfinite(noise[:3]), noise[:3], 0).max(axis=0)
    least_noise = np.nan_to_num(noise.min(axis=0), posinf=0)
    covariance[0, 0] = covariance[1, 1] = _VAGUE * (np.maximum(first_noise, least_noise) + power[0])
    disturbances = motion.disturbance.transpose(1, 2, 0)
    for row, step in enumerate(paths.step):
        if row:
            state, covariance = _carry(motion.transition, step, state, covariance)
            covariance += (disturbances[..., step] if step.any() else disturbances[..., :1]) * power[row]
        precision, innovation = 1 / (covariance[0, 0] + noise[row]), paths.value[row] - state[0]
        gain = covariance[0] * precision
        state += gain * innovation
        covariance -= gain[:, None] * covariance[0]
        yield _Update(state, covariance, gain, innovation, precision)


def _backward(
    paths: Paths, motion: Motion, power: np.ndarray
) -> Iterator[tuple[int, _Update, np.ndarray, np.ndarray, np.ndarray, np.ndarray]]:
    """From the last row on: its update; the gradient and curvature that later rows give its state; and its
    measurement's distance from what all other rows predict, times the precision of that distance, and that precision.
    """
    updates = list(_forward(paths, motion, power))
    pull, information = np.zeros_like(updates[0].state), np.zeros_like(updates[0].covariance)
    for row, update in reversed(list(enumerate(updates))):
        through_gain = np.einsum("ijn,jn->in", information, update.gain)
        residual = update.innovation * update.precision - np.einsum("in,in->n", update.gain, pull)
        precision = update.precision + np.einsum("in,in->n", update.gain, through_gain)
        yield row, update, pull, information, residual, precision
        pull[0] += residual
        information[0] -= through_gain
        information[:, 0] -= through_gain
        information[0, 0] += precision
        pull, information = _carry(motion.transition.mT, paths.step[row], pull, information)
