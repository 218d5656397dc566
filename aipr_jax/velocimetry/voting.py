"""First matches, with nothing known of the flow: a displacement that suits a particle's neighbours too. In voxels.

A displacement's support is Σ max(1 − (miss / room)², 0) over the neighbours, each moved by it and missing its nearest
particle in the second frame. The constants were set by trial on synthetic flows.
"""

from typing import NamedTuple

import numpy as np

from aipr_jax.velocimetry.neighbours import NEIGHBOURS
from aipr_jax.velocimetry.pairs import FramePair, Matches

_REACHES = np.array([1.3, 2.6, 5.2])  # particle spacings, tried in turn
_VOTERS = 200, 3000  # fewest and most; a wider search asks fewer
_NOISE = 0.7  # voxels by which the closest neighbours' displacements may differ
_STRAIN = 0.12  # and so much more, per distance between them
_PLAIN = 0.35  # share of the voters that must be sure, for the search to widen no further
_LEAD = 1.5  # times the support of the next best displacement
_WORK = 9000  # voters times the cube of their reach in spacings, which sets the time
_CANDIDATES = 6, 4  # per cubed reach in spacings, where 4.2 are expected; and so many more


class Quorum(NamedTuple):
    """What makes a voter sure."""

    room: float  # particle spacings within which a neighbour must find a partner
    support: float  # neighbours that do, each counted by how closely


# Among unrelated particles, the first lets about one voter in fifty be sure, and the second hardly any.
LENIENT, STRICT = Quorum(0.3, 3.2), Quorum(0.2, 3.2)


def widest_reach(pair: FramePair, max_shift: float | None) -> float:
    """The longest displacement that is looked for."""
    return max_shift or float(_REACHES[-1] * pair.spacing)


def vote(pair: FramePair, voters: np.ndarray, spacing: float, widest: float, quorum: Quorum) -> tuple[Matches, float]:
    """Matches for some of the first frame's `voters`, within `widest` voxels; and the share that were sure of one."""
    voters, tries = np.random.default_rng(0).permutation(voters), []
    for reach in [*(own for own in spacing * _REACHES if own < widest), widest]:
        count = int(np.clip(_WORK * (spacing / reach) ** 3, *_VOTERS))
        tries.append(_vote_within(pair, voters[:count], reach, spacing, quorum))
        if tries[-1][1] > _PLAIN:
            break
    return max(tries, key=lambda attempt: attempt[1])


def _vote_within(
    pair: FramePair, voters: np.ndarray, reach: float, spacing: float, quorum: Quorum
) -> tuple[Matches, float]:
    (first, second), (own_tree, tree) = (pair.first, pair.second), pair.trees
    most = min(len(second), int(_CANDIDATES[0] * (reach / spacing) ** 3) + _CANDIDATES[1])
    distance, candidates = tree.query(first[voters], most, distance_upper_bound=reach)
    candidates = np.minimum(candidates, len(second) - 1)
    apart, neighbours = own_tree.query(first[voters], range(2, NEIGHBOURS + 2))
    voter, candidate = np.nonzero(np.isfinite(distance))
    shifts, support = second[candidates[voter, candidate]] - first[voters[voter]], np.zeros(distance.shape)
    for k in range(NEIGHBOURS):
        room = np.minimum(_NOISE + _STRAIN * apart[voter, k], quorum.room * spacing)
        miss = tree.query(first[neighbours[voter, k]] + shifts, distance_upper_bound=quorum.room * spacing, workers=-1)
        support[voter, candidate] += np.maximum(1 - (miss[0] / room) ** 2, 0)
    rival, best = np.sort(support, 1)[:, -2:].T
    sure = best > np.maximum(quorum.support, _LEAD * rival)
    return Matches(voters[sure], candidates[sure, support[sure].argmax(1)]), float(sure.mean())
