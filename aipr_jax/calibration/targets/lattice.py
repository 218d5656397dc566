"""Finds the blobs that form a regular grid, and counts them along its rows and columns."""

from collections import deque

import numpy as np
from scipy.spatial import KDTree

from aipr_jax.calibration.targets.dots import FEWEST, DotCandidates, find_dot_candidates
from aipr_jax.errors import InputError

_TOLERANCE = 0.15  # of the spacing, between a dot and where its neighbours put it

Lattice = dict[tuple[int, int], int]  # from steps along its two directions to a blob's index


def find_lattice(image: np.ndarray) -> tuple[DotCandidates, Lattice]:
    """The largest and plainest one in a (rows, columns) image, and the blobs among which it is."""
    best, found, kinds = 0.0, None, sorted(find_dot_candidates(image), key=lambda own: -own.strength[:50].sum())
    for blobs in kinds:
        if blobs.strength.sum() > best and len(lattice := _largest_lattice(blobs.pixels)) >= FEWEST:
            score = len(lattice) * np.median(blobs.strength[list(lattice.values())])
            if score > best:
                best, found = score, (blobs, lattice)
    if found is None:
        raise InputError(f"found no regular grid of {FEWEST} dots or more")
    dots = found[0].pixels[list(found[1].values())]

    def answer(blobs: DotCandidates) -> float:
        distance, nearest = KDTree(blobs.pixels).query(dots)
        return float(np.median(blobs.strength[nearest] * (distance < 2 * blobs.sigma))) * (blobs.sign == sign)

    sign = found[0].sign
    blobs = max(kinds, key=answer)  # the filter of the dots' own size, though another may have led further by luck
    lattice = found[1] if blobs is found[0] else _largest_lattice(blobs.pixels)
    return (blobs, lattice) if len(lattice) >= max(FEWEST, 0.4 * len(dots)) else found


def _largest_lattice(blobs: np.ndarray) -> Lattice:
    """Indices to blobs, grown from the best of a few seeds."""
    largest: Lattice = {}
    tree = KDTree(blobs)
    for seed in range(0, len(blobs) * (len(blobs) >= FEWEST), 1 + len(blobs) // 30):
        if seed in largest.values():
            continue
        offsets = blobs[tree.query(blobs[seed], FEWEST)[1][1:]] - blobs[seed]
        lengths = np.linalg.norm(offsets, axis=1)
        mirrored = tree.query(blobs[seed] - offsets)[0] < _TOLERANCE * lengths
        steps, units = offsets[mirrored], (offsets / lengths[:, None])[mirrored]
        if len(steps) and (across := abs(units @ units[0]) < 0.7).any():
            largest = max(largest, grow(blobs, tree, seed, np.stack([steps[0], steps[across.argmax()]])), key=len)
    return largest


def grow(blobs: np.ndarray, tree: KDTree, seed: int, basis: np.ndarray) -> Lattice:
    """Outwards from the seed, each dot handing its own two steps on, so that perspective is followed."""
    lattice, used, queue = {(0, 0): seed}, {seed}, deque([((0, 0), basis)])
    while queue:
        place, basis = queue.popleft()
        for axis, way in ((0, 1), (0, -1), (1, 1), (1, -1)):
            beside = (place[0] + way * (axis == 0), place[1] + way * (axis == 1))
            if beside in lattice:
                continue
            miss, blob = tree.query(blobs[lattice[place]] + way * basis[axis])
            if miss < _TOLERANCE * np.linalg.norm(basis, axis=1).min() + 1 and blob not in used:
                own = basis.copy()
                own[axis] = (own[axis] + way * (blobs[blob] - blobs[lattice[place]])) / 2
                lattice[beside] = blob
                used.add(blob)
                queue.append((beside, own))
    return lattice


def lattice_steps(pixels: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """(2, 2): the mean pixel step along each index."""
    return np.linalg.lstsq(np.c_[indices, np.ones(len(indices))], pixels, rcond=None)[0][:2]
