"""Gaussian-process regression of vectors on a place's nearest ones. Places are in units of the length scale.

It is in NumPy: the systems are small, and jaxlib's batched solvers can deadlock when several threads call them.
"""

from typing import NamedTuple

import numpy as np

NEAREST = 40
_ABSENT = 1e8  # the noise of a neighbour that is not there
_CALM = 2.0  # the noise's share where there is nothing else


class Noise(NamedTuple):
    """The error of each component of the values."""

    share: np.ndarray  # (3,) or (b, 3): its variance over the field's
    variance: np.ndarray  # (3,) at most


def falloff(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """(..., n, m) the rational quadratic 1 / (1 + r² / 2) between (..., n, 3) and (..., m, 3) places."""
    halves = [np.einsum("...a,...a->...", own, own) / 2 for own in (first, second)]
    return 1 / (1 + halves[0][..., None] + halves[1][..., None, :] - first @ second.mT)


def covariance(first: np.ndarray, second: np.ndarray, solenoidal: bool = False) -> np.ndarray:
    """Between (b, n, 3) and (b, m, 3) places: `falloff` on top of a uniform flow and a uniform gradient.

    (b, n, m) for each component alike, or (b, 3n, 3m) for the same without divergence.
    """
    q, trend = falloff(first, second), 1 + first @ second.mT
    if not solenoidal:
        return q + trend
    a, b = first.mT[..., None], second.mT[:, :, None]
    apart, across, along = a - b, q * q * (2 * q - 1) + trend, q**3
    blocks = [[along * apart[:, i] * apart[:, j] - a[:, i] * b[:, j] / 3 + (i == j) * across for j in range(3)]
              for i in range(3)]  # fmt: skip
    return np.block(blocks)


def with_noise(matrices: np.ndarray, noise: np.ndarray, real: np.ndarray) -> np.ndarray:
    """(b, k, k) covariances, with a (b, k) noise for the neighbours that are `real`."""
    return matrices + np.where(real, noise, _ABSENT)[..., None] * np.eye(real.shape[1])


def estimate(
    places: np.ndarray, values: np.ndarray, real: np.ndarray, targets: np.ndarray, noise: Noise, solenoidal: bool
) -> np.ndarray:
    """(2, b, m, 3) mean and sigma at (b, m, 3) targets, from the (b, k, 3) places and values that are (b, k) `real`.

    The field's variance is found for each neighbourhood and component.
    """
    count, has = np.maximum(real.sum(1), 1)[:, None, None], real[..., None]
    middle, mean = ((own * has).sum(1, keepdims=True) / count for own in (places, values))
    places, targets, left = (places - middle) * has, targets - middle, (values - mean) * has
    spread = places.mT @ places
    gradient = np.linalg.solve(spread + (1e-4 * _trace(spread) + 1e-12) * np.eye(3), places.mT @ left)
    gradient -= solenoidal * _trace(gradient) / 3 * np.eye(3)
    left -= places @ gradient
    # Where the values vary by no more than their errors, as in still fluid, there is nothing to follow.
    calm = noise.variance * count[:, 0] / ((left**2).sum(1) + 1e-30)
    shares = noise.share + _CALM * np.interp(calm, [0.6, 1.1], [0, 1]) ** 2
    among, between = covariance(places, places, solenoidal), covariance(places, targets, solenoidal)
    prior = np.diagonal(covariance(targets, targets, solenoidal), axis1=1, axis2=2)

    def solve(left: np.ndarray, noise: np.ndarray, real: np.ndarray) -> np.ndarray:
        solved = np.linalg.solve(with_noise(among, noise, real), np.concatenate([left[..., None], between], -1))
        variance = (left * solved[..., 0]).sum(1, keepdims=True) / np.maximum(real.sum(1, keepdims=True) - 4, 1)
        unknown = prior - (between * solved[..., 1:]).sum(1)
        return np.stack([(between * solved[..., :1]).sum(1), np.sqrt(np.maximum(variance * unknown, 0))])

    if solenoidal:
        found = solve(left.mT.reshape(len(left), -1), shares.repeat(real.shape[1], 1), np.tile(real, 3))
        change, sigma = found.reshape(2, len(left), 3, -1).mT
    else:
        change, sigma = np.stack([solve(left[..., c], shares[:, c, None], real) for c in range(3)], -1)
    return np.where(count > 4, [mean + targets @ gradient + change, sigma], np.nan)


def _trace(matrices: np.ndarray) -> np.ndarray:
    return np.trace(matrices, axis1=1, axis2=2)[:, None, None]
