"""Tells specks that are fixed on a wall or a window from particles in still fluid. Lengths are voxels.

The constants were set by trial on synthetic particle lists.
"""

import numpy as np
from scipy.spatial import KDTree

from aipr_jax.velocimetry.neighbours import NEIGHBOURS, nearest, sample_of
from aipr_jax.velocimetry.pairs import FramePair, Matches, consistent, local_motion

AT_REST = 0.35  # a few times the error of a position
_MOVING = 3 * AT_REST  # a flow so fast cannot seem to rest by noise, nor a speck move so far
_SURELY = 8  # times what the flow's fit misses its own particles by, for it to rule rest out
_BY_CHANCE = 1e-5  # that a speck has as many resting neighbours as a particle in still fluid must have
_MOST_COMPANY = 100  # that is asked of one
_FLAT = 0.15  # thickness over width, below which resting particles lie on a surface
_MINGLING = 5.0  # the distance within which two spots disturb each other
_MANY = 0.03  # specks for each moving particle, from which no slow particle beside those is trusted
_MISS_QUANTILE = 0.75  # of the neighbours' misses, which stands for them in `_SURELY`
_CLOSEST = 3  # neighbours of moving particles, among which the share of slow ones is counted
_MOST_CENTRES = 50_000  # of balls that are tried, which bounds the time


def find_specks(pair: FramePair, matches: Matches) -> np.ndarray:
    """(n,) which of the matches rest among moving ones, or on a surface beside them.

    One place has one velocity, so fluid is still only where resting particles fill some room by themselves.
    """
    places, lengths = pair.first[matches.first], np.linalg.norm(pair.shifts(matches), axis=1)
    resting, slow, specks = lengths < AT_REST, lengths < _MOVING, np.zeros(len(places), bool)
    if (~slow).sum() <= NEIGHBOURS + 1 or not resting.any():
        return specks
    tree, few = KDTree(places), NEIGHBOURS // 2
    specks[resting] = ~_in_still_fluid(tree, slow, resting)
    flow = local_motion(pair, matches.take(~slow), matches.first[specks], NEIGHBOURS)
    doubt = _SURELY * np.quantile(np.linalg.norm(flow.misses, axis=-1), _MISS_QUANTILE, axis=1)
    specks[specks] = np.linalg.norm(flow.shift, axis=1) > np.maximum(doubt, _MOVING)
    if specks.sum() > max(_MANY * (~slow).sum(), few):
        near = nearest(tree, places[slow], NEIGHBOURS, skip=1)[1]
        specks[slow] |= specks[near].any(1) | (~slow)[near[:, :few]].any(1)
        # Specks also mingle with the particles that pass them, which makes for wrong matches.
        fast, fixed = matches.take(~slow), KDTree(places[specks])
        passing = np.minimum(*(fixed.query(own)[0] for own in (places[~slow], pair.second[fast.second]))) < _MINGLING
        specks[~slow] = passing & ~consistent(pair, fast)
    return specks


def _in_still_fluid(tree: KDTree, slow: np.ndarray, resting: np.ndarray) -> np.ndarray:
    """For the `resting` points: whether a ball holds them that is full of `slow` ones, and has no other."""
    moving, still = tree.data[~slow], tree.data[resting]
    share = slow[nearest(tree, sample_of(moving), _CLOSEST, skip=1)[1]].mean()
    needed = int(np.clip(np.log(_BY_CHANCE) / np.log(np.clip(share, 1e-3, 0.99)), NEIGHBOURS, _MOST_COMPANY))
    centres = sample_of(still, _MOST_CENTRES)
    room, (distance, company) = KDTree(moving).query(centres, workers=-1)[0], nearest(tree, centres, needed)
    offsets = tree.data[company[:, :NEIGHBOURS]] - tree.data[company[:, :NEIGHBOURS]].mean(1, keepdims=True)
    thickness, _, width = np.linalg.eigvalsh(offsets.mT @ offsets).T
    if not (clear := (distance[:, -1] < room) & (thickness > _FLAT**2 * width)).any():
        return np.zeros(len(still), bool)
    distance, near = nearest(KDTree(centres[clear]), still, 2 * NEIGHBOURS)
    return (distance < room[clear][near]).any(1)
