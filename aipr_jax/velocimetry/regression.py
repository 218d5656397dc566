"""Gaussian-process regression of vectors on a place's nearest ones. Places are in units of the length scale.

They are (..., 3), or (..., 4) with time as a further length. The covariance is a share `freedom` of one for three
independent components, and for the rest one without divergence: that of the curl of such components.

It is in NumPy: the systems are small, and jaxlib's batched solvers can deadlock when several threads call them.
"""

import itertools
from typing import NamedTuple

import numpy as np
from scipy.linalg.lapack import dpotrs

NEAREST = 40
CURL_LENGTH = 1.5  # times the length scale that a curl needs, to vary as slowly as independent components
_ABSENT = 1e8  # the noise of a neighbour that is not there
_CALM = 2.0  # the noise's share where there is nothing else
_SHARED = 0.25  # of a neighbourhood's variance that holds all over it; the rest follows the misfit around each target


class Noise(NamedTuple):
    """The error of each component of the values."""

    share: np.ndarray  # (3,) or (b, 3): its variance over the field's
    variance: np.ndarray  # (3,) at most


def falloff(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """(..., n, m) the rational quadratic 1 / (1 + r² / 2) between (..., n, d) and (..., m, d) places."""
    halves = [np.einsum("...a,...a->...", own, own) / 2 for own in (first, second)]
    return 1 / ((1 + halves[0])[..., None] + halves[1][..., None, :] - first @ second.mT)


def covariance(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """(b, n, m) of an independent component: `falloff` on top of a uniform flow and a uniform gradient."""
    return falloff(first, second) + _trend(first, second)


def _trend(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return 1 + first[..., :3] @ second[..., :3].mT


def _radial(first: np.ndarray, second: np.ndarray, freedom: float) -> tuple[np.ndarray, ...]:
    """(b, n, m) each: the falloff, and A and B of the covariance A d dᵀ + B I between places that are d apart."""
    q = falloff(first, second)
    along = (1 - freedom) * q * q * q
    across = 2 * along + q * (freedom - (1 - freedom) * q)
    if first.shape[-1] > 3:
        across += along * (first[..., 3:] - second[..., 3:].mT) ** 2
    return q, along, across


def _coupled(places: np.ndarray, freedom: float) -> np.ndarray:
    """(b, 3k, 3k) covariance of all components at (b, k, d) places."""
    (count, k, _), (_, along, across) = places.shape, _radial(places, places, freedom)
    axes = np.ascontiguousarray(np.moveaxis(places[..., :3], -1, 0))
    apart, swelling = axes[..., None] - axes[..., None, :], (1 - freedom) / 3 * axes[..., None]
    across += _trend(places, places)
    matrices = np.empty((count, 3, k, 3, k))
    for i, j in itertools.combinations_with_replacement(range(3), 2):
        block = along * apart[i] * apart[j] - swelling[i] * axes[j, :, None]
        matrices[:, j, :, i] = block.mT
        matrices[:, i, :, j] = block + across if i == j else block
    return matrices.reshape(count, 3 * k, 3 * k)


def with_noise(matrices: np.ndarray, noise: np.ndarray, real: np.ndarray) -> np.ndarray:
    """Adds to (b, k, k) covariances, in place, a (b, k) noise for the neighbours that are `real`."""
    np.einsum("bkk->bk", matrices)[...] += np.where(real, noise, _ABSENT)
    return matrices


class Regression:
    """The fields through b neighbourhoods of (b, k, d) places and (b, k, 3) values.

    `doubt` is (b, k): each value's noise variance over the usual one, and infinite where there is no neighbour.
    """

    def __init__(self, places: np.ndarray, values: np.ndarray, doubt: np.ndarray, noise: Noise, freedom: float) -> None:
        self._real, self._freedom = np.isfinite(doubt), freedom
        self._count, has = np.maximum(self._real.sum(1), 1)[:, None, None], self._real[..., None]
        self._middle, self._mean = ((own * has).sum(1, keepdims=True) / self._count for own in (places, values))
        self._places, left = (places - self._middle) * has, (values - self._mean) * has
        space = self._places[..., :3]
        spread = space.mT @ space
        slope = np.linalg.solve(spread + (1e-4 * _trace(spread) + 1e-12) * np.eye(3), space.mT @ left)
        slope = self._restrained(slope)
        self._left = left - space @ slope
        # Where the values vary by no more than their errors, as in still fluid, there is nothing to follow.
        calm = noise.variance * self._count[:, 0] / ((self._left**2).sum(1) + 1e-30)
        calm = calm if freedom == 1 else calm.min(1, keepdims=True).repeat(3, 1)
        shares = noise.share + _CALM * np.interp(calm, [0.6, 1.1], [0, 1]) ** 2
        self._doubt = np.where(self._real, doubt, 1)
        self._noise = shares[:, None] * self._doubt[..., None]  # (b, k, 3)
        if freedom == 1:
            self._weights = np.concatenate(
                [np.linalg.solve(among, self._left[..., own]) for own, among in self._apart(self._places)], -1
            )
        else:
            flat, rows = (own.mT.reshape(len(left), -1) for own in (self._noise, self._left))
            among = with_noise(_coupled(self._places, freedom), flat, np.tile(self._real, 3))
            solved = [dpotrs(lower.T, own)[0] for lower, own in zip(np.linalg.cholesky(among.mT), rows, strict=True)]
            self._weights = np.reshape(solved, (len(left), 3, -1)).mT
        # The covariance's own uniform flow and gradient join those that were taken out first.
        self._mean = self._mean + self._weights.sum(1, keepdims=True)
        self._slope = slope + self._restrained(space.mT @ self._weights)

    def _restrained(self, slope: np.ndarray) -> np.ndarray:
        return slope - (1 - self._freedom) * _trace(slope) / 3 * np.eye(3)

    def _apart(self, places: np.ndarray) -> list[tuple[slice, np.ndarray]]:
        """The covariances of independent components; those of one noise share theirs."""
        alike = self._freedom < 1 or (self._noise == self._noise[..., :1]).all()
        among, groups = covariance(places, places), [slice(3)] if alike else [slice(c, c + 1) for c in range(3)]
        return [(own, with_noise(among.copy(), self._noise[..., own].mean(-1), self._real)) for own in groups]

    def motion(self, targets: np.ndarray) -> np.ndarray:
        """(4, b, m, 3) the field at (b, m, d) targets, and its slopes along x, y and z. NaN from too few values."""
        targets, weights, freedom = targets - self._middle, self._weights, self._freedom
        x, p = targets[..., :3], self._places[..., :3]

        def moments(factor: np.ndarray, vectors: np.ndarray) -> np.ndarray:
            """(b, m, 3, 3) sums over the neighbours of factor × vector[i] × (target − place)[j]."""
            outer = (vectors[..., None] * p[..., None, :]).reshape(len(p), -1, 9)
            return (factor @ vectors)[..., None] * x[..., None, :] - (factor @ outer).reshape(*x.shape, 3)

        def offsets(factor: np.ndarray) -> np.ndarray:
            return factor.sum(2, keepdims=True) * x - factor @ p

        if freedom == 1:
            q = falloff(targets, self._places)
            mean, gradient = q @ weights, -moments(q * q, weights)
        else:
            q, along, across = _radial(targets, self._places, freedom)
            lengthwise = along * (x @ weights.mT - (p * weights).sum(-1)[:, None])
            mean, steep = offsets(lengthwise) + across @ weights, -3 * q * lengthwise
            gradient = x[..., None] * offsets(steep)[..., None, :] - moments(steep, p) + moments(along, weights).mT
            gradient += lengthwise.sum(2)[..., None, None] * np.eye(3)
            gradient -= moments(along + q * (3 * across - 2 * freedom * q), weights)
        found = [self._mean + x @ self._slope + mean, *np.moveaxis(gradient + self._slope.mT[:, None], -1, 0)]
        return np.where(self._count > 4, found, np.nan)

    def sigma(
        self, targets: np.ndarray, reach: float = np.inf, factor: float = 1, stated: np.ndarray | None = None
    ) -> np.ndarray:
        """(b, m, 3) of the field at the targets, times a `factor`, and at least what (b, k, 3) `stated` sigmas cause.

        The field's variance is found from the values, and most from those within `reach`.
        Coupled components are taken to err as independent ones do, which is 27 times less work.
        """
        targets, places, is_coupled = targets - self._middle, self._places, self._freedom < 1
        variance = (self._left * self._weights).sum(1, keepdims=True) / np.maximum(self._count - 4, 1)
        misfit = self._weights**2 * self._doubt[..., None]
        usual = misfit.sum(1, keepdims=True) / self._count + 1e-300
        if is_coupled:
            variance, usual = (own.mean(2, keepdims=True) for own in (variance, usual))
        if np.isfinite(reach):
            closeness = np.square(np.square(falloff(targets / (2 * reach), places / (2 * reach)))) ** 2
            closeness *= self._real[:, None]
            around = closeness @ misfit / (closeness.sum(2, keepdims=True) + 1e-300)
            variance = variance * (_SHARED + (1 - _SHARED) * around / usual)
        if is_coupled:
            targets, places = CURL_LENGTH * targets, CURL_LENGTH * places
        between, prior = covariance(places, targets), 2 + (targets[..., :3] ** 2).sum(-1)
        unknown, passed_on = np.zeros((2, *prior.shape, 3))
        for own, among in self._apart(places):
            shares = np.linalg.solve(among, between)
            unknown[..., own] = (prior - (between * shares).sum(1))[..., None]
            if stated is not None:
                passed_on[..., own] = (shares * shares).mT @ stated[..., own] ** 2
        return np.where(self._count > 4, np.sqrt(np.maximum(factor**2 * variance * unknown, passed_on)), np.nan)


def _trace(matrices: np.ndarray) -> np.ndarray:
    return np.trace(matrices, axis1=1, axis2=2)[:, None, None]
