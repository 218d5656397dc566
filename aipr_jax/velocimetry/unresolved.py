"""Checks a correlated field against single particles, and takes their word where the windows are too coarse.

A window gives the motion of most of its particles, so it can pass over a thin jet or a wall's layer without a sign.
This is super-resolution PIV (Keane, Adrian and Zhang 1995), used only where it is needed.
"""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from aipr_jax.geometry.solids import Solid, parted
from aipr_jax.geometry.vectors import Flag, VectorField, node_points
from aipr_jax.velocimetry.neighbours import nearest
from aipr_jax.velocimetry.particle_field import Followed, field_of
from aipr_jax.velocimetry.support import flag_nodes, in_solids

_WITNESSES = 10  # matches around a node. Two must disagree with the field, since one may be a wrong match
_DISAGREES = 2.5  # times the usual difference between a particle's displacement and its neighbour's
_HARMLESS = 1 / 600  # of a window: the least that this difference is taken to be, 0.05 voxel by default


def checked(
    field: VectorField, weak: np.ndarray, followed: Followed | None, window: float, solids: Sequence[Solid]
) -> VectorField:
    """`weak` is a (z, y, x) mask of the windows that correlate less well than most; `window` is in world units."""
    nodes = node_points(field.grid)
    steps = window / 2 * np.r_[np.eye(3), -np.eye(3)]
    doubtful = np.any([parted(solids, nodes, nodes + step) for step in steps], 0)
    if followed is None:
        return field.flagged(doubtful, Flag.REJECTED).flagged(in_solids(solids, field.grid), Flag.MASKED)
    flag = flag_nodes(followed.paths, followed.strays, followed.lost, field.grid, solids)
    # Among many ghosts, windows may do well where single particles cannot be told apart.
    doubtful |= _disagreeing(field, followed, window) | (weak & (flag == Flag.REJECTED))
    doubtful |= (flag == Flag.MASKED) | (field.flag == Flag.MASKED) | (field.flag == Flag.REJECTED)
    doubtful |= KDTree(followed.specks).query(nodes, distance_upper_bound=0.7 * window)[0] < np.inf
    if not doubtful.any():
        return field
    particles = field_of(followed, field.grid, np.where(doubtful, flag, Flag.MASKED).astype(np.int8), False, solids)
    return VectorField(
        field.grid,
        np.where(doubtful[..., None], particles.vectors, field.vectors),
        np.where(doubtful[..., None], particles.sigma, field.sigma),
        np.where(doubtful, particles.flag, field.flag),
    )


def _disagreeing(field: VectorField, followed: Followed, window: float) -> np.ndarray:
    """(z, y, x) the nodes near particles that move otherwise than the field says."""
    middle, start, end = followed.paths
    if (missing := np.isnan(field.vectors[..., 0])).all():
        return missing
    whole = field.vectors[tuple(ndimage.distance_transform_edt(missing, return_distances=False, return_indices=True))]
    whole = np.pad(whole, [(1, 1)] * 3 + [(0, 0)], "reflect", reflect_type="odd")
    at = field.grid.to_voxels(middle).T[::-1] + 1
    misses = end - start - np.stack([ndimage.map_coordinates(whole[..., c], at, order=1) for c in range(3)], 1)
    tree = KDTree(middle)
    # Neighbours share the field's error, so their differences show the particles' own.
    sample = np.arange(0, len(middle), 1 + len(middle) // 2000)
    beside = nearest(tree, middle[sample], 1, skip=1)[1][:, 0]
    usual = np.min([np.median(abs(own[sample] - own[beside]), 0) for own in (misses, end - start)], 0)
    disagrees = np.linalg.norm(misses / np.maximum(usual, _HARMLESS * window), axis=1) > _DISAGREES * np.sqrt(3)
    planes = [disagrees[nearest(tree, own.reshape(-1, 3), _WITNESSES)[1]].sum(1) > 1 for own in node_points(field.grid)]
    return ndimage.maximum_filter(np.reshape(planes, field.grid.shape), 3)  # overlapping windows share the error
