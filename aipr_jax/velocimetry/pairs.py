"""Two frames' particles, the matches between them, and the motion that those suggest at a place. All in voxels."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from aipr_jax.geometry.solids import Solid
from aipr_jax.velocimetry.neighbours import NEIGHBOURS, nearest, particle_spacing
from aipr_jax.velocimetry.outliers import MEDIAN_TEST, normalised_residual

_RIDGE = np.diag([1e-9, 0.01, 0.01, 0.01])  # keeps a gradient finite among neighbours that lie in one plane
LEAST_SCATTER = 0.05  # voxels, about what the best reconstructions leave
_FALL = 2  # the furthest neighbour weighs exp(−2) of one at the place itself
_DISAGREEING = 2  # scatters of miss, at which a neighbour keeps a quarter of its weight (Geman-McClure)


class Matches(NamedTuple):
    """Which particle of the first frame is which of the second."""

    first: np.ndarray  # (n,) indices
    second: np.ndarray

    def take(self, which: np.ndarray) -> "Matches":
        return Matches(self.first[which], self.second[which])

    def joined(self, other: "Matches") -> "Matches":
        return Matches(np.r_[self.first, other.first], np.r_[self.second, other.second])


@dataclass(frozen=True)
class FramePair:
    """Two frames' particles, and the solids that none of them crosses."""

    first: np.ndarray  # (n, 3)
    second: np.ndarray  # (m, 3)
    solids: Sequence[Solid] = ()

    @cached_property
    def spacing(self) -> float:
        """The usual distance between particles."""
        return particle_spacing(self.second)

    @cached_property
    def trees(self) -> tuple[KDTree, KDTree]:
        return KDTree(self.first), KDTree(self.second)

    def shifts(self, matches: Matches) -> np.ndarray:
        """(n, 3) the matches' displacements."""
        return self.second[matches.second] - self.first[matches.first]

    def unmatched(self, matches: Matches) -> list[np.ndarray]:
        """A mask for each frame."""
        return [np.bincount(own, minlength=tree.n) == 0 for own, tree in zip(matches, self.trees, strict=True)]


class LocalMotion(NamedTuple):
    """An affine motion for each of n particles, fitted to k matched neighbours."""

    shift: np.ndarray  # (n, 3)
    scatter: np.ndarray  # (n,) the median length of the misses
    shifts: np.ndarray  # (n, k, 3) the neighbours' own
    misses: np.ndarray  # (n, k, 3) those less the fit
    closeness: np.ndarray  # (n, k) weights that fall with distance
    agreement: np.ndarray  # (n, k) from 1 for a neighbour that follows the fit to 0 for one that moves otherwise


def local_motion(pair: FramePair, matches: Matches, wanted: np.ndarray, count: int) -> LocalMotion:
    """For the `wanted` particles of the first frame, from `count` neighbours and never from their own match."""
    places, at = pair.first[matches.first], pair.first[wanted]
    distance, near = nearest(KDTree(places), at, count, pair.solids)
    scale = np.where(np.isfinite(distance), distance, 0).max(1, keepdims=True) + 1e-9
    design = np.concatenate([np.ones((*near.shape, 1)), (places[near] - at[:, None]) / scale[..., None]], -1)
    closeness = np.exp(-_FALL * (distance / scale) ** 2) * (matches.first[near] != wanted[:, None]) + 1e-12
    agreement, shifts = np.ones(near.shape), pair.shifts(matches)[near]
    for _ in range(2):  # the second time with little weight on the neighbours that the first fit misses
        weight = closeness * agreement
        weighted = design.mT * weight[:, None]
        fit = np.linalg.solve(weighted @ design + _RIDGE * weight.sum(1)[:, None, None], weighted @ shifts)
        misses = shifts - design @ fit
        miss = np.sqrt(np.einsum("nka,nka->nk", misses, misses))
        scatter = np.median(miss, 1) + LEAST_SCATTER
        agreement = 1 / (1 + (miss / (_DISAGREEING * scatter[:, None])) ** 2) ** 2
    return LocalMotion(fit[:, 0], scatter, shifts, misses, closeness, agreement)


def consistent(pair: FramePair, matches: Matches) -> np.ndarray:
    """(n,) which matches pass the normalised median test."""
    places, shifts = pair.first[matches.first], pair.shifts(matches)
    near = nearest(KDTree(places), places, NEIGHBOURS, pair.solids, skip=1)[1]
    return normalised_residual(shifts, shifts[near.T]) < MEDIAN_TEST
