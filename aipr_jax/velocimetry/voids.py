"""Regions without particles that are too large for chance, such as the inside of a body. Points are (n, 3)."""

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from aipr_jax.geometry.grid import Grid
from aipr_jax.geometry.vectors import node_points
from aipr_jax.velocimetry.neighbours import NEIGHBOURS, UNIT_BALL, nearest, particle_spacing

_LATTICE = 0.4  # particle spacings between the places at which a void is sought
# Particles that an empty ball should hold, for it to be part of a void; and those that a whole void should hold.
# Evenly seeded fluid then has voids in under 0.5 % of its volume.
_EMPTY_BALL, _VOID = 6.0, 19.0
_CANDIDATE = 5 * _VOID  # summed over its balls, which overlap; less is not worth measuring
_STRAYS = 0.25  # of what a ball should hold: with more unmatched particles than that, it is not empty
_BESIDE_A_VOID = 0.6  # of the true seeding, as the particles at its edge show it
_CORE = 0.5  # of a ball's radius, within which no track may pass
_TOO_CLOSE = 2.3  # lattice steps from a particle's cell; the smallest empty ball has a radius of 2.8
_RIM = 0.75  # of the widest ball's radius: how far around the centres a void's volume is counted


def in_voids(places: np.ndarray, strays: np.ndarray, grid: Grid, passed: KDTree | None = None) -> np.ndarray:
    """(z, y, x) which nodes lie in a void between the `places` of matched particles.

    `strays` are the unmatched ones of both frames, some of which are ghosts and may lie anywhere. Where tracks
    have `passed` in other frames, there is fluid, however thinly it is seeded.
    """
    tree, spacing, (x, y, z) = KDTree(places), particle_spacing(places), grid.bounds
    lattice = Grid.from_bounds(x, y, z, min(_LATTICE * spacing, np.ptp(grid.bounds, axis=1).min()))
    widest = 2 * spacing * (_EMPTY_BALL / UNIT_BALL) ** (1 / 3)
    taken = np.zeros(lattice.shape, bool)
    taken[*np.rint(lattice.to_voxels(places)).astype(int).clip(0, lattice.counts - 1).T[::-1]] = True
    # The lattice rules most centres out cheaply, and the tree measures the rest.
    is_centre = ~ndimage.binary_dilation(taken, np.linalg.norm(np.indices((5, 5, 5)) - 2, axis=0) < _TOO_CLOSE)
    centres = lattice.to_world(np.argwhere(is_centre)[:, ::-1])
    room, closest = tree.query(centres, distance_upper_bound=2 * widest, workers=-1)
    room, seeding = room.clip(max=widest), np.r_[_seeding(tree, spacing), spacing**-3][closest]
    to_faces = np.minimum(abs(centres[..., None] - grid.bounds) / room[:, None, None], 1)
    # The share of a ball between its centre and a plane at t radii is (3t − t³) / 4.
    expected = seeding * UNIT_BALL * room**3 * (0.75 * to_faces - 0.25 * to_faces**3).sum(-1).prod(-1)
    empty = expected > _EMPTY_BALL
    held = KDTree(strays).query_ball_point(centres[empty], room[empty], return_length=True, workers=-1)
    empty[empty] = held / 2 < _STRAYS * expected[empty]
    if passed is not None:
        empty[empty] = passed.query(centres[empty], distance_upper_bound=widest, workers=-1)[0] > _CORE * room[empty]
    is_centre[is_centre] = empty
    labels = ndimage.label(is_centre, np.ones((3, 3, 3)))[0][is_centre]
    if not (large := np.bincount(labels, expected[empty])[labels] > _CANDIDATE).any():
        return np.zeros(grid.shape, bool)
    is_centre[is_centre] = empty[empty] = large
    balls, room, seeding, labels = KDTree(centres[empty]), room[empty], seeding[empty], labels[large]

    def ball_around(points: np.ndarray) -> np.ndarray:
        """The index of one that holds each point, or −1."""
        found = np.full(len(points), -1)
        close = np.flatnonzero(np.isfinite(balls.query(points, distance_upper_bound=widest, workers=-1)[0]))
        distance, near = nearest(balls, points[close], NEIGHBOURS)
        found[close] = np.where(distance < room[near], near, -1).max(1)
        return found

    rim = ndimage.maximum_filter(is_centre, 2 * int(_RIM * widest / lattice.voxel_size) + 1) & ~is_centre
    cells = np.r_[np.arange(balls.n), ball_around(lattice.to_world(np.argwhere(rim)[:, ::-1]))]
    sizes = np.bincount(labels[cells[cells >= 0]], seeding[cells[cells >= 0]] * lattice.voxel_size**3)
    return np.r_[sizes[labels] > _VOID, False][ball_around(node_points(grid).reshape(-1, 3))].reshape(grid.shape)


def _seeding(tree: KDTree, spacing: float) -> np.ndarray:
    """(n,) particles per volume around each one; the usual, unless they are clearly fewer there, as in dim light."""
    count = min(2 * NEIGHBOURS, tree.n - 1)
    distance, near = nearest(tree, tree.data, count, skip=1)
    around = count / (UNIT_BALL * distance[:, -1] ** 3)
    return np.minimum(around[near].mean(1) / _BESIDE_A_VOID, spacing**-3)
