"""Matches where the motion is not smooth, by the chance of each pairing. Lengths are voxels.

A particle's displacement is expected near the affine motion of its neighbours; or near that of a neighbour that moves
otherwise; or anywhere along the direction in which they differ, as across a shear layer. The odds of a pairing are that
density over the density of particles without a partner. Belief propagation (Williams and Lau 2014) turns the odds into
chances, given that no two particles share a partner. The constants were set by trial on synthetic flows.
"""

import numpy as np
from scipy.spatial import KDTree
from scipy.special import beta

from aipr_jax.geometry.solids import parted
from aipr_jax.velocimetry.neighbours import UNIT_BALL
from aipr_jax.velocimetry.pairs import LEAST_SCATTER, FramePair, LocalMotion, Matches, local_motion

_NEIGHBOURS, _CANDIDATES = 24, 32  # matches that predict a particle's motion, and partners that are weighed
_AT_ONCE = 2000  # particles, which bounds the memory
_ROUNDS, _LAST_ROUNDS = 16, 3
_EXCHANGES = 25  # of belief propagation's messages
_SURE = 0.8  # chance from which a pairing is taken
_STRANGERS = 0.12, 0.3  # bounds on the share of the particles around that is taken to have no partner
_SHEARED = 0.25  # prior chance that a displacement lies far along the direction of shear
_OTHER_SPREAD = 0.1  # of another motion, as a share of how much it differs
_FURTHEST = 3.5, 1.0  # particle spacings from the prediction, if that lies inside the volume and if not
_AFFECTED = 2.5  # particle spacings from a changed match, within which others are weighed again
_LEAST_SIGMA = LEAST_SCATTER / 2  # along one axis
_UNDERSTATED = 1.5  # the variance of a new miss over that of the misses that were fitted
_USUAL_FREEDOM, _SHEARED_FREEDOM = [5, 5, 5], [5, 5, 1]  # of Student's density, from the narrowest axis to the widest


def weigh_matches(pair: FramePair, matches: Matches, settled: np.ndarray) -> Matches:
    """Finds a partner for each particle anew, other than for a mask of the `settled` matches."""
    partner = np.full(len(pair.first), -1)
    partner[matches.first] = matches.second
    asked = open_ = np.setdiff1d(np.arange(len(partner)), matches.first[settled])
    for number in range(_ROUNDS):
        if not len(asked) or len(matches.first) <= _NEIGHBOURS:
            break
        before, partner[asked] = partner[asked], -1
        if not len(free := np.setdiff1d(np.arange(len(pair.second)), partner)):
            break
        tree = KDTree(pair.second[free])
        each = [_odds(pair, matches, own, tree) for own in np.array_split(asked, 1 + len(asked) // _AT_ONCE)]
        candidates, odds = map(np.concatenate, zip(*each, strict=True))
        chance = _chances(odds, candidates)
        found = np.where(chance.max(1) > _SURE, free[candidates[np.arange(len(asked)), chance.argmax(1)]], -1)
        # Two matches that each speak against the other would take turns for ever, so the last rounds only drop.
        partner[asked] = found if number < _ROUNDS - _LAST_ROUNDS else np.where(found == before, found, -1)
        matches = Matches(np.flatnonzero(partner >= 0), partner[partner >= 0])
        changed = KDTree(pair.first[asked[partner[asked] != before]])
        asked = open_[np.isfinite(changed.query(pair.first[open_], distance_upper_bound=_AFFECTED * pair.spacing)[0])]
    return matches


def _odds(pair: FramePair, matches: Matches, asked: np.ndarray, free: KDTree) -> tuple[np.ndarray, np.ndarray]:
    """(n, candidates) places in the tree of `free` particles, and the odds of each against there being no partner."""
    motion, starts = local_motion(pair, matches, asked, _NEIGHBOURS), pair.first[asked]
    miss, candidates = free.query(starts + motion.shift, range(1, min(_CANDIDATES, free.n) + 1))
    # A particle that the flow takes out of the volume has no partner far away, however well one seems to suit it.
    stays = ((starts + motion.shift > pair.trees[1].mins) & (starts + motion.shift < pair.trees[1].maxes)).all(1)
    possible = miss < np.where(stays, *_FURTHEST)[:, None] * pair.spacing
    distance, around = pair.trees[0].query(starts, range(2, _NEIGHBOURS + 2))
    strangers = pair.unmatched(matches)[0][around].mean(1).clip(*_STRANGERS)
    crowd = np.maximum(_NEIGHBOURS / (UNIT_BALL * distance[:, -1] ** 3), pair.spacing**-3)
    odds = _density(free.data[candidates] - starts[:, None], motion) * ((1 - strangers) / strangers**2 / crowd)[:, None]
    return candidates, odds * possible * ~parted(pair.solids, starts[:, None], free.data[candidates])


def _density(shifts: np.ndarray, motion: LocalMotion) -> np.ndarray:
    """(n, m) per cubic voxel, of (n, m, 3) displacements."""

    def along_axes(weight: np.ndarray, freedom: list[int]) -> np.ndarray:
        spread = (motion.misses.mT * weight[:, None]) @ motion.misses / weight.sum(1)[:, None, None]
        variance, axes = np.linalg.eigh(spread)
        sigma = np.sqrt(_UNDERSTATED * variance.clip(0) + _LEAST_SIGMA**2)[:, None]
        return (_student((shifts - motion.shift[:, None]) @ axes / sigma, np.array(freedom)) / sigma).prod(-1)

    usual = along_axes(motion.closeness * motion.agreement, _USUAL_FREEDOM)
    sheared = along_axes(motion.closeness, _SHEARED_FREEDOM)
    share = motion.closeness * (1 - motion.agreement) ** 2 / motion.closeness.sum(1, keepdims=True)
    variance = _OTHER_SPREAD**2 * (motion.misses**2).sum(-1) + 4 * _LEAST_SIGMA**2
    apart = (shifts**2).sum(-1)[..., None] + (motion.shifts**2).sum(-1)[:, None] - 2 * shifts @ motion.shifts.mT
    other = np.exp(-apart / 2 / variance[:, None]) @ (share / (2 * np.pi * variance) ** 1.5)[..., None]
    return (1 - share.sum(1, keepdims=True)) * ((1 - _SHEARED) * usual + _SHEARED * sheared) + other[..., 0]


def _student(t: np.ndarray, freedom: np.ndarray) -> np.ndarray:
    """Student's density, for odd degrees of freedom. scipy.stats takes a second to import."""
    return (1 + t * t / freedom) ** -((freedom + 1) // 2) / (np.sqrt(freedom) * beta(0.5, freedom / 2))


def _chances(odds: np.ndarray, candidates: np.ndarray) -> np.ndarray:
    """(n, m) chances from the odds, where no two rows may take one candidate."""
    available = np.ones(odds.shape)
    for _ in range(_EXCHANGES):
        weight = odds * available
        claim = odds / (1 + weight.sum(1, keepdims=True) - weight)
        available = 1 / (1 + np.bincount(candidates.ravel(), claim.ravel())[candidates] - claim)
    weight = odds * available
    return weight / (1 + weight.sum(1, keepdims=True))
