"""The first step of a particle that was seen once, guessed from its neighbours. Lengths are about pixels."""

import contextlib
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from aipr_jax.errors import NoMatchError
from aipr_jax.tracking.linking import Detections, Histories
from aipr_jax.tracking.motion import launched
from aipr_jax.velocimetry.matching import match_pair
from aipr_jax.velocimetry.pairs import FramePair, Matches, local_motion

_NEIGHBOURS = 16
_LIKELY = 0.3  # chance from which a detection takes part in the first matching
_SAME = 1.0  # pixels within which a known step is the particle's own
_OTHERWISE = 0.1  # chance that a particle does not move like its neighbours, as in a thin jet
_ANYWHERE = 0.35  # particle spacings: the standard deviation of its step then


class Steps(NamedTuple):
    """Known steps from one frame to the next."""

    start: np.ndarray  # (n, 3)
    end: np.ndarray  # (n, 3)

    @property
    def are_enough(self) -> bool:
        return len(self.start) > _NEIGHBOURS + 1


def foreseen_steps(histories: Histories) -> Steps:
    """Of the particles whose velocity is known."""
    mean = histories.motion.mean[(histories.chance > 0.7) & (histories.age > 1) & (histories.gap == 0)]
    return Steps(mean[..., 0], mean @ [1, 1, 0.5])


def _likely(found: Detections) -> np.ndarray:
    """(n, 3) positions; at least the better half."""
    return found.position[found.real >= min(_LIKELY, np.median(np.r_[found.real, 1]))]


def matched_steps(first: Detections, second: Detections, max_shift: float | None) -> Steps:
    """From two frames alone; none if they show no common pattern."""
    pair = FramePair(_likely(first), _likely(second))
    with contextlib.suppress(NoMatchError):
        matches = match_pair(pair, max_shift=max_shift)
        return Steps(pair.first[matches.first], pair.second[matches.second])
    return Steps(pair.first[:0], pair.second[:0])


def launch(histories: Histories, known: Steps, spacing: float) -> Histories:
    """Each new history becomes two: one that moves like its neighbours, and one that may go anywhere near."""
    new, wide = histories.take(histories.age == 1), (_ANYWHERE * spacing) ** 2
    step, variance = np.zeros((len(new.age), 3)), np.full((len(new.age), 3), wide / 16)
    if known.are_enough and len(new.age):
        count, at = len(known.start), new.motion.position
        distance, own = KDTree(known.start, balanced_tree=False).query(at, distance_upper_bound=_SAME)
        wanted = np.where(np.isfinite(distance), own, count + np.arange(len(at)))
        pair, matches = FramePair(np.r_[known.start, at], known.end), Matches(np.arange(count), np.arange(count))
        local = local_motion(pair, matches, wanted, _NEIGHBOURS)
        weight = local.closeness * np.sqrt(local.agreement)
        step, variance = local.shift, 2 * np.einsum("nk,nka->na", weight, local.misses**2) / weight.sum(1)[:, None]
    alike, otherwise = (
        new._replace(chance=share * new.chance, motion=launched(new.motion, step, spread))
        for share, spread in ((1 - _OTHERWISE, variance), (_OTHERWISE, variance + wide))
    )
    return histories.take(histories.age > 1).joined(alike, otherwise)
