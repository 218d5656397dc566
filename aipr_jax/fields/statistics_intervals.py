"""The uncertainty of an average over samples that are not independent.

Each sample has a share in the average's error. Summed over stretches of time, the shares show what eddies add; summed
over groups of whole tracks, what the likeness of one particle's samples adds.
"""

import numpy as np
from scipy.fft import dct
from scipy.special import stdtrit

_COSINES = 8  # slow waves that measure the variance; more are steadier, and need a longer recording
_MOST_CORRELATED = 0.97  # from one stretch to the next


def by_groups(shares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The average's variance and its degrees of freedom, from (bins, groups, ...) sums that are independent."""
    groups = np.maximum((shares != 0).sum(axis=1), 2)
    return (shares**2).sum(axis=1) * groups / (groups - 1), groups - 1.0


def by_time(shares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The same from (bins, stretches, ...) sums in order of time.

    The variance is their spectrum at zero frequency. It is taken from the slowest cosines (Müller's estimator), each
    divided by what a first-order autoregression of the same correlation would give it.
    """
    count, power = shares.shape[1], (shares**2).sum(axis=1)
    if count < 3:
        return np.zeros_like(power), np.ones_like(power)
    rho = (shares[:, 1:] * shares[:, :-1]).sum(axis=1) / np.where(power > 0, power, 1)
    rho = (rho + (1 + 3 * rho) / count).clip(0, _MOST_CORRELATED)  # taking out the mean lowers it by so much
    waves = min(_COSINES, count - 1)
    cosine = np.cos(np.pi * np.arange(1, waves + 1) / count).reshape(-1, *[1] * (shares.ndim - 2))
    falloff = 1 + 2 * rho[:, None] * (1 - cosine) / (1 - rho[:, None]) ** 2
    spectrum = dct(shares, axis=1, norm="ortho")[:, 1 : waves + 1] ** 2
    independent = count * (1 - rho) / (1 + rho)
    return count * (spectrum * falloff).mean(axis=1), independent.clip(2, waves)


def interval(over_time: np.ndarray, over_groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The larger of the two variances, and half the width of the wider 95 % interval."""
    both = by_time(over_time), by_groups(over_groups)
    widths = [np.sqrt(variance) * _student(freedom) for variance, freedom in both]
    return np.maximum(both[0][0], both[1][0]), np.maximum(*widths)


def _student(freedom: np.ndarray) -> np.ndarray:
    known = np.arange(1, 100, 0.25)
    return np.interp(freedom, known, stdtrit(known, 0.975))
