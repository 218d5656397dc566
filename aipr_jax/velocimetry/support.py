"""Which nodes have particles to speak for them. Points are (n, 3)."""

from collections.abc import Sequence

import numpy as np
from scipy.spatial import KDTree

from aipr_jax.geometry.grid import Grid
from aipr_jax.geometry.solids import Solid, parted, within
from aipr_jax.geometry.vectors import Flag, node_points
from aipr_jax.velocimetry.neighbours import NEIGHBOURS, nearest, particle_spacing
from aipr_jax.velocimetry.voids import in_voids

# In particle spacings: a node this close to a particle is measured; and the furthest that it is measured, and filled.
_ON_ONE, _NEAR, _FURTHEST = 0.35, 1.1, 1.5
_ONE_SIDED = 0.5, 0.62  # how far off centre its neighbours may lie, likewise; 0.5 at a flat edge of the cloud
_LOST = 0.7  # particle spacings within which an unmatched particle counts as at a node


def _among(places: np.ndarray, nodes: np.ndarray, spacing: float, solids: Sequence[Solid]) -> np.ndarray:
    """(n,) flags by the particles around each node alone."""
    tree, flag = KDTree(places), np.full(len(nodes), Flag.MASKED)
    close = np.flatnonzero(np.isfinite(tree.query(nodes, distance_upper_bound=_FURTHEST * spacing, workers=-1)[0]))
    for chunk in np.array_split(close, 1 + len(close) // 100_000):
        distance, near = nearest(tree, nodes[chunk], NEIGHBOURS, solids)
        off_centre = (places[near].mean(1) - nodes[chunk]) / distance.mean(1, keepdims=True)
        to_faces = np.minimum(nodes[chunk] - tree.mins, tree.maxes - nodes[chunk]) / spacing
        at_face = (to_faces > 0) & (to_faces < _NEAR)  # there, the particles lie to one side as a matter of course
        one_sided = np.linalg.norm(off_centre * ~at_face, axis=1)
        closest = distance.min(1) / spacing
        measured = (closest < _ON_ONE) | ((one_sided < _ONE_SIDED[0]) & (closest < _NEAR))
        filled = (one_sided < _ONE_SIDED[1]) & (closest < _FURTHEST)
        flag[chunk] = np.select([measured, filled], [Flag.MEASURED, Flag.FILLED], Flag.MASKED)
    return flag


def in_solids(solids: Sequence[Solid], grid: Grid) -> np.ndarray:
    """(z, y, x) the nodes in solids, and one of any two that a thin solid parts, so that no difference spans it."""
    nodes = node_points(grid)
    inside = within(solids, nodes.reshape(-1, 3)).reshape(grid.shape)
    for axis in range(3 * bool(solids)):
        own, points = np.moveaxis(inside, axis, 0), np.moveaxis(nodes, axis, 0)
        cut = ~own[:-1] & ~own[1:]
        cut[cut] = parted(solids, points[:-1][cut], points[1:][cut])
        lower = cut.copy()
        lower[cut] = parted(solids, points[:-1][cut], (points[:-1][cut] + points[1:][cut]) / 2)
        own[:-1] |= lower
        own[1:] |= cut & ~lower
    return inside


def _filling(solids: Sequence[Solid], grid: Grid, spacing: float) -> np.ndarray:
    """Points in the solids, as dense as the particles, so that the fluid beside one does not seem part of a void."""
    if not solids:
        return np.zeros((0, 3))
    axes = [np.arange(low + spacing / 2, high, spacing) for low, high in grid.bounds]
    points = np.stack(np.meshgrid(*axes), -1).reshape(-1, 3)
    return points[within(solids, points)]


def flag_nodes(
    paths: np.ndarray,
    strays: np.ndarray,
    lost: np.ndarray,
    grid: Grid,
    solids: Sequence[Solid],
    passed: KDTree | None = None,
) -> np.ndarray:
    """(z, y, x) flags, from (k, n, 3) places that the matched particles pass, and the unmatched `strays`.

    Those of them that are `lost` lie in holes, and outweigh the matches around. `passed` is for `in_voids`.
    """
    nodes, spacing = node_points(grid).reshape(-1, 3), particle_spacing(paths[0])
    flag = _among(paths[0], nodes, spacing, solids)
    for places in paths[1:]:  # near a face that the flow crosses, the middles of the paths end before the particles do
        doubtful = flag != Flag.MEASURED
        flag[doubtful] = np.minimum(flag[doubtful], _among(places, nodes[doubtful], spacing, solids))
    bare = np.flatnonzero(flag == Flag.MASKED)
    flag[bare[KDTree(strays).query(nodes[bare], distance_upper_bound=_LOST * spacing)[0] < np.inf]] = Flag.REJECTED
    empty = np.ones(grid.shape, bool)
    filling = _filling(solids, grid, spacing)
    for places in paths:
        empty &= empty.any() and in_voids(np.r_[places, filling], strays, grid, passed)
    flag[empty.ravel()] = Flag.MASKED
    if len(lost):
        to_lost = KDTree(lost).query(nodes, distance_upper_bound=_FURTHEST * spacing, workers=-1)[0]
        close = np.flatnonzero(np.isfinite(to_lost))
        to_matched = KDTree(paths[0]).query(nodes[close], [2], workers=-1)[0][:, 0]
        flag[close[to_lost[close] < np.maximum(to_matched, _LOST * spacing)]] = Flag.REJECTED
    return np.where(in_solids(solids, grid), Flag.MASKED, flag.reshape(grid.shape)).astype(np.int8)
