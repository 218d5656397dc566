"""Finds particles that are only pieces of one: a streak may break up alike in every image."""

import itertools

import numpy as np
from scipy.spatial import KDTree

_NEIGHBOURS = 10  # that tell the density around a particle
_MARGIN = 1.5  # times what chance gives, as the density is underrated near the faces of a volume
_SHELLS = (0, 0.8, 1.4, 2.0, 2.8)  # distances between particles, over the sum of their spots' lengths


def doubles(points: np.ndarray, lengths: np.ndarray, *, spare_first: bool) -> np.ndarray:
    """(n,) the chance that each of (n, 3) points is such a piece; with `spare_first`, a piece of an earlier one.

    Pieces lie within a few of their spots' (n,) `lengths` of one another, far more often than the seeding explains.
    """
    chance = np.zeros(len(points))
    if len(points) <= _NEIGHBOURS:
        return chance
    distance, near = KDTree(points).query(points, range(2, _NEIGHBOURS + 2))
    density, reach = (_NEIGHBOURS - 1) / distance[:, -1] ** 3, lengths[:, None] + lengths[near]  # without 4π / 3
    counts = near < np.arange(len(points))[:, None] if spare_first else True
    apart = np.where(counts, distance / reach, np.inf).min(1)
    within = density * (2 * lengths) ** 3 / (2 if spare_first else 1)  # neighbours by chance, at a distance of 1
    for inner, outer in itertools.pairwise(_SHELLS):
        close = (apart >= inner) & (apart < outer)
        expected = (np.exp(-within * inner**3) - np.exp(-within * outer**3)).sum()
        chance[close] = max(0, 1 - (_MARGIN * expected + np.sqrt(expected)) / max(close.sum(), 1))
    return chance
