"""Matches particles from one frame to the next. A particle without a partner, as most ghosts are, is dropped.

Lengths are voxels. The constants were set by trial on synthetic turbulence, jets, walls and vortices.
"""

import numpy as np
from scipy.spatial import KDTree

from aipr_jax.errors import NoMatchError
from aipr_jax.velocimetry.holes import in_holes, missed
from aipr_jax.velocimetry.neighbours import NEIGHBOURS
from aipr_jax.velocimetry.pairs import FramePair, Matches, consistent, local_motion
from aipr_jax.velocimetry.specks import AT_REST
from aipr_jax.velocimetry.voting import LENIENT, STRICT, vote, widest_reach
from aipr_jax.velocimetry.weighing import weigh_matches

_ROUNDS = 12  # of spreading
_SEARCHES = 3  # for further motions among the particles that are left
_FEWEST = 2 * NEIGHBOURS + 1  # particles in a frame
_LEAST_MATCHED = 0.1  # share of the particles, for two frames to be related
_PREDICTORS = NEIGHBOURS + 4  # matches that an affine motion is fitted to
_LEAD = 1.5  # times as far from the prediction as the partner, the next particle must be
_GROWTH, _FEWEST_ROUNDS = 1.003, 3  # spreading ends when a round gains less than this factor
_BEYOND_DOUBT = 3  # scatters from the prediction
_LEAST_SURE = 0.08  # share of the voters; unrelated frames give a quarter of that
_GATE = 0.4, 5, 0.3  # a partner lies within so many voxels plus so many scatters, and at most so many spacings
_SMOOTH = 0.06  # spacings of scatter, below which a stranger lies within three scatters of 2 % of the places
_COMPANY = 0.33  # share of its neighbours that are matched too. Where the flow is lost, a tenth are by chance


def match_pair(pair: FramePair, *, max_shift: float | None = None) -> Matches:
    """Pairs the particles one to one.

    A vote finds the main motion, within a reach that grows up to `max_shift` voxels, and the matches spread along it.
    Where it is not smooth, each pairing is weighed. The particles that are left vote again, for other motions.
    """
    if min(len(pair.first), len(pair.second)) < _FEWEST:
        raise NoMatchError(f"{len(pair.first)} and {len(pair.second)} particles are too few for a field")
    widest = widest_reach(pair, max_shift)
    matches, share = vote(pair, np.arange(len(pair.first)), pair.spacing, widest, LENIENT)
    matches, smooth = _spread(pair, matches) if share > _LEAST_SURE else (matches.take(np.zeros(0, int)), None)
    if smooth is None or len(matches.first) <= max(NEIGHBOURS + 1, _LEAST_MATCHED * len(pair.first)):
        raise NoMatchError(f"the two frames show no common pattern of particles within {widest:.0f} voxels")
    settled = matches.first[smooth]
    for search in range(_SEARCHES + 1):
        matches = weigh_matches(pair, matches, np.isin(matches.first, settled))
        if search == _SEARCHES or not len((more := _other_motions(pair, matches, widest)).first):
            break
        matches = matches.joined(more)
    return matches


def _spread(pair: FramePair, matches: Matches) -> tuple[Matches, np.ndarray | None]:
    """Each particle takes the partner that its neighbours predict. Also gives a mask of the matches beyond doubt."""
    everyone, counts = np.arange(len(pair.first)), [0]
    for _ in range(_ROUNDS):
        if len(matches.first) <= NEIGHBOURS + 1 or (keep := consistent(pair, matches)).sum() <= NEIGHBOURS + 1:
            return matches, None
        shift, scatter = local_motion(pair, matches.take(keep), everyone, _PREDICTORS)[:2]
        (miss, runner_up), (partner, _) = (own.T for own in pair.trees[1].query(pair.first + shift, 2, workers=-1))
        gate = np.minimum(_GATE[0] + _GATE[1] * scatter, _GATE[2] * pair.spacing)
        found = np.flatnonzero((miss < gate) & (runner_up > _LEAD * miss))
        found = found[np.argsort(miss[found])]
        found = np.sort(found[np.unique(partner[found], return_index=True)[1]])
        matches = Matches(found, partner[found])
        counts.append(len(found))
        if len(counts) > _FEWEST_ROUNDS and counts[-1] < _GROWTH * counts[-2]:
            break
    around = pair.trees[0].query(pair.first[found], range(2, _FEWEST), workers=-1)[1]
    matches = matches.take((~pair.unmatched(matches)[0])[around].mean(1) > _COMPANY)
    return matches, ((scatter < _SMOOTH * pair.spacing) & (miss < _BEYOND_DOUBT * scatter))[matches.first]


def _other_motions(pair: FramePair, matches: Matches, widest: float) -> Matches:
    """Among the unmatched particles: in holes, and amid matches at rest, which may be specks."""
    unmatched = missed(pair, matches)
    first, second = map(np.flatnonzero, unmatched)
    if min(len(first), len(second)) <= NEIGHBOURS + 1:
        return matches.take(first[:0])
    closest = KDTree(pair.first[matches.first]).query(pair.first[first], workers=-1)[1]
    resting = np.linalg.norm(pair.shifts(matches.take(closest)), axis=1) < AT_REST
    if not len(voters := np.flatnonzero(in_holes(pair, matches, unmatched)[0] | resting)):
        return matches.take(voters)
    found = vote(FramePair(pair.first[first], pair.second[second]), voters, pair.spacing, widest, STRICT)[0]
    found = found.take(np.unique(found.second, return_index=True)[1])
    return Matches(first[found.first], second[found.second])
