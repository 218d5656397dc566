"""A Kalman filter of position, velocity and acceleration along each axis. Lengths are about pixels, and times frames.

The acceleration fades and is renewed at random (Singer 1970). Each particle also learns a factor on all its variances
from its own misses, so that calm and violent particles, and sharp and faint ones, are followed side by side.
"""

from typing import Any, NamedTuple

import numpy as np

_FADING = 0.9  # share of the acceleration that is left after a frame; the rest were set by trial as well
_STEP = np.array([[1, 1, 0.5], [0, 1, 1], [0, 0, _FADING]], np.float32)
_KICK = np.outer([1 / 6, 1 / 2, 1], [1 / 6, 1 / 2, 1]).astype(np.float32)  # of a unit change of acceleration
_JERK = 0.02, 0.015, 0.25  # that change along an axis in a frame: pixels, and shares of the speed and the acceleration
_TAILS = 4.0  # degrees of freedom of Student's t, as turbulence and overlapping spots make large misses common
_STUDENT_PEAK = 0.0746  # its density at the centre, in three dimensions
_MEMORY = 5  # frames over which the factor is learned
_FACTOR = 0.3, 20.0  # its bounds


class Motion(NamedTuple):
    mean: np.ndarray  # (n, 3 axes, 3) position, velocity and acceleration
    covariance: np.ndarray  # (n, 3 axes, 3, 3) of those, to be multiplied by `factor`
    factor: np.ndarray  # (n,)

    def take(self, which: Any) -> "Motion":
        return Motion(*(array[which] for array in self))

    @property
    def position(self) -> np.ndarray:
        return self.mean[..., 0]

    @property
    def velocity(self) -> np.ndarray:
        return self.mean[..., 1]

    def variance(self, measurement: np.ndarray | float = 0.0) -> np.ndarray:
        """(n, 3) of the position, or of a measurement of it with that variance."""
        return self.factor[:, None] * (self.covariance[..., 0, 0] + measurement)


def _jerk_variance(mean: np.ndarray) -> np.ndarray:
    """(n, 1)"""
    return _JERK[0] ** 2 + (mean[..., 1:] ** 2).sum(1) @ np.array(_JERK[1:], np.float32)[:, None] ** 2


def at_first_sight(position: np.ndarray, variance: np.ndarray) -> Motion:
    """From (n, 3) measurements. It has yet to be `launched`."""
    mean, covariance = np.zeros((len(position), 3, 3), np.float32), np.zeros((len(position), 3, 3, 3), np.float32)
    mean[..., 0], covariance[..., 0, 0] = position, variance
    return Motion(mean, covariance, np.ones(len(position), np.float32))


def launched(motion: Motion, step: np.ndarray, variance: np.ndarray) -> Motion:
    """With an (n, 3) guess at the next step, and its variance."""
    mean, covariance = motion.mean.copy(), motion.covariance.copy()
    mean[..., 1], covariance[..., 1, 1] = step, variance
    return Motion(mean, covariance, motion.factor)


def advanced(motion: Motion) -> Motion:
    """A frame later."""
    covariance = (motion.covariance.reshape(-1, 9) @ np.kron(_STEP, _STEP).T).reshape(-1, 3, 3, 3)
    covariance += _jerk_variance(motion.mean)[..., None, None] * _KICK
    return Motion((motion.mean.reshape(-1, 3) @ _STEP.T).reshape(-1, 3, 3), covariance, motion.factor)


def density(miss: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """(n,) per cubic pixel, of (n, 3) misses."""
    squares = np.einsum("na,na->n", miss, miss / variance)
    volume = np.sqrt(variance[:, 0] * variance[:, 1] * variance[:, 2], dtype=float)
    return _STUDENT_PEAK * (1 + squares / _TAILS) ** (-(_TAILS + 3) / 2) / volume


def updated(motion: Motion, position: np.ndarray, variance: np.ndarray, age: np.ndarray) -> Motion:
    """With (n, 3) measurements and their variance, after (n,) earlier ones."""
    miss, spread = position - motion.position, motion.covariance[..., 0, 0] + variance
    squares = np.einsum("na,na->n", miss, miss / spread)
    trust = (_TAILS + 3) / (_TAILS + squares / motion.factor)
    gain = motion.covariance[..., 0] / spread[..., None]
    mean = motion.mean + gain * miss[..., None]
    covariance = motion.covariance - gain[..., None] * motion.covariance[..., None, 0, :]
    # Only the second measurement tells the speed, and so what acceleration there may be.
    second = age == 1
    covariance[second] += _jerk_variance(mean[second])[..., None, None] / (1 - _FADING**2) * np.diag([0, 0.25, 1])
    factor = motion.factor + ~second * (trust * squares / 3 - motion.factor) / np.minimum(age, _MEMORY)
    return Motion(mean, covariance, factor.clip(*_FACTOR).astype(np.float32))
