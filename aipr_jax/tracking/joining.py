"""Joins the tracks of stretches that were tracked apart, by the frames in which they overlap."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
from scipy.spatial import KDTree

from aipr_jax.geometry.tracks import Tracks
from aipr_jax.io.links import FrameLinks

NUMBERS_PER_FRAME = 10**7  # a track's number is this times its first frame, plus its rank there
_SAME = 1.5  # voxels within which two stretches mean one particle


def _continuations(before: FrameLinks, after: FrameLinks, voxel: float) -> tuple[np.ndarray, np.ndarray]:
    """The numbers of the same tracks in two successive frames."""
    if before.numbering == after.numbering:
        return before.rows.track, before.rows.track
    for frame in (before.frame, after.frame) if after.frame == before.frame + 1 else ():
        first, second = (own.rows[own.rows.frame == frame] for own in (before, after))
        if len(first) and len(second):
            distance, near = KDTree(second.position).query(first.position)
            mutual = KDTree(first.position).query(second.position[near])[1] == np.arange(len(first))
            same = mutual & (distance < _SAME * voxel)
            return first.track[same], second.track[near[same]]
    return before.rows.track[:0], before.rows.track[:0]


def _look_up(wanted: np.ndarray, keys: np.ndarray, values: np.ndarray) -> np.ndarray:
    """−1 for what is not among the keys."""
    table = np.full(max(wanted.max(initial=0), keys.max(initial=0)) + 1, -1)
    table[keys] = values
    return table[wanted]


def numbered(frames: Iterable[FrameLinks], voxel: float) -> Iterator[Tracks]:
    """Each frame's own rows, in which a track has one number throughout. `voxel` is in world units."""
    before, own, numbers = None, np.zeros(0, int), np.zeros(0, int)
    for links in frames:
        rows, known = links.rows[links.rows.frame == links.frame], (own, numbers)
        if before and links.frame == before.frame + 1:
            earlier, later = _continuations(before, links, voxel)
            numbers = _look_up(rows.track, later, _look_up(earlier, *known))
        else:
            numbers = np.full(len(rows), -1)
        numbers[numbers < 0] = NUMBERS_PER_FRAME * links.frame + np.arange((numbers < 0).sum())
        before, own = links, rows.track
        yield replace(rows, track=numbers)
