"""Where the particles of both frames found no partner, far more often than elsewhere: a binomial test."""

import numpy as np
from scipy.spatial import KDTree
from scipy.special import bdtrc

from aipr_jax.velocimetry.neighbours import sample_of
from aipr_jax.velocimetry.pairs import FramePair, Matches

_COUNTS = np.array([4, 8, 16, 32])  # neighbours, for holes of several sizes
_LEAST_SHARE = 0.02  # of unmatched particles, that is taken as usual
_UNLIKELY = 0.05, 1e-4  # chance of so many unmatched neighbours: in each frame, and in both


def in_holes(pair: FramePair, matches: Matches, unmatched: list[np.ndarray]) -> list[np.ndarray]:
    """For each frame, a mask over those of its particles that `missed` gives as `unmatched`."""
    counts = _COUNTS[min(len(pair.first), len(pair.second)) > _COUNTS]
    places = np.concatenate([tree.data[own] for tree, own in zip(pair.trees, unmatched, strict=True)])
    chances = []
    for frame, (tree, own, matched) in enumerate(zip(pair.trees, unmatched, matches, strict=True)):
        sample = tree.data[sample_of(matched)]
        usual = np.median(own[tree.query(sample, range(2, counts[-1] + 2))[1]].mean(1))
        near = tree.query(places, counts[-1] + 1, workers=-1)[1]
        is_own = np.repeat([frame == 0, frame == 1], [own.sum() for own in unmatched])
        lost = np.where(is_own[:, None], own[near[:, 1:]], own[near[:, :-1]]).cumsum(1)[:, counts - 1]
        table = bdtrc(np.minimum(np.arange(-1, counts[-1])[:, None], counts), counts, min(usual + _LEAST_SHARE, 1))
        chances.append(table[lost, np.arange(len(counts))])
    in_hole = ((np.maximum(*chances) < _UNLIKELY[0]) & (chances[0] * chances[1] < _UNLIKELY[1])).any(1)
    return np.split(in_hole, [unmatched[0].sum()])


def missed(pair: FramePair, matches: Matches) -> list[np.ndarray]:
    """The unmatched particles of each frame, but for those that a motion nearby takes into or out of the volume."""
    masks, shifts = pair.unmatched(matches), pair.shifts(matches)
    for mask, own, other, matched, way in zip(masks, pair.trees, pair.trees[::-1], matches, (1, -1), strict=True):
        near = KDTree(own.data[matched]).query(own.data[mask], _COUNTS[0], workers=-1)[1]
        ends = own.data[mask, None] + way * shifts[near]
        mask[mask] = ((ends > other.mins) & (ends < other.maxes)).all((1, 2))
    return masks
