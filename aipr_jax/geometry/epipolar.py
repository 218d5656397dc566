"""Which spots of several cameras may be one particle. Spots are (n, 2) pixels, per frame and camera."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from aipr_jax.geometry.camera import Camera
from aipr_jax.geometry.grid import Grid
from aipr_jax.geometry.sightlines import cross_box, lines_in_grid

Spots = Sequence[np.ndarray]  # one frame's, per camera
_LONGEST_PIECE = 64  # pixels over which the image of a line of sight is taken as straight


class Pairs(NamedTuple):
    """Spots of two cameras whose lines of sight nearly meet."""

    points: np.ndarray  # (n, 3) on the first spot's line of sight, as near to the second's as it comes
    spots: np.ndarray  # (n, 2) indices
    miss: np.ndarray  # (n,) pixels by which the second spot lies beside the first one's line
    normal: np.ndarray  # (n, 2) the direction in which that is measured


def within(pixels: np.ndarray, spots: np.ndarray, reach: float) -> tuple[np.ndarray, np.ndarray]:
    """Indices of all pairs of a pixel and a spot within a square of that reach."""
    first, second = (KDTree(own, balanced_tree=False, compact_nodes=False) for own in (pixels, spots))
    pairs = first.sparse_distance_matrix(second, reach, p=np.inf, output_type="ndarray")
    return pairs["i"], pairs["j"]


def epipolar_pairs(cameras: Sequence[Camera], spots: Spots, grid: Grid, reach: float) -> Pairs:
    """For two cameras: every second spot within `reach` pixels of a first spot's line through the grid."""
    lines = lines_in_grid(cameras[0], spots[0], grid)
    near, far, hits = (np.asarray(part)[..., : len(spots[0])] for part in cross_box(*lines, grid.voxel_bounds))
    owners = np.flatnonzero(hits)
    near, far = grid.to_world(near.T[owners]), grid.to_world(far.T[owners])
    spacing = np.sqrt(np.ptp(spots[1], axis=0).prod() / len(spots[1])) if len(spots[1]) else 0
    step = np.clip(1.5 * spacing, max(2 * reach, 16), _LONGEST_PIECE)
    pieces = np.linalg.norm(cameras[1].project(far) - cameras[1].project(near), axis=1) // step + 1
    pieces = pieces.clip(1, 1000).astype(int)
    line = np.repeat(np.arange(len(owners)), pieces)
    stride = ((far - near) / pieces[:, None])[line]
    starts = near[line] + stride * (np.arange(len(line)) - np.repeat(np.cumsum(pieces) - pieces, pieces))[:, None]
    first = cameras[1].project(starts)
    along = cameras[1].project(starts + stride) - first
    length = np.maximum(np.linalg.norm(along, axis=1), 1e-9)
    piece, partner = within(first + along / 2, spots[1], np.hypot(step / 2, reach))
    offset, direction = spots[1][partner] - first[piece], (along / length[:, None])[piece]
    normal = direction[:, ::-1] * [-1, 1]
    share, miss = (offset * direction).sum(1) / length[piece], (offset * normal).sum(1)
    keep = (share >= 0) & (share < 1) & (abs(miss) < reach)
    piece = piece[keep]
    points = starts[piece] + share[keep, None] * stride[piece]
    return Pairs(points, np.c_[owners[line[piece]], partner[keep]], miss[keep], normal[keep])


def triangulate(cameras: Sequence[Camera], pixels: np.ndarray, start: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For (n, cameras, 2) pixels and nearby (n, 3) points: the best points, and the pixels minus their projections."""
    inverse = np.linalg.pinv(np.concatenate([camera.jacobian(start) for camera in cameras], 1))
    points, left = start, pixels - np.stack([camera.project(start) for camera in cameras], 1)
    for _ in range(2):
        points = points + (inverse @ left.reshape(len(points), 2 * len(cameras), 1))[..., 0]
        left = pixels - np.stack([camera.project(points) for camera in cameras], 1)
    return points, left


def match_spots(cameras: Sequence[Camera], spots: Spots, grid: Grid, tolerance: float) -> tuple[np.ndarray, np.ndarray]:
    """(n, 3) points with a spot within about `tolerance` in every camera, and those (n, cameras, 2) spots.

    The first two cameras should see the volume from well apart.
    """
    points, chosen, *_ = epipolar_pairs(cameras[:2], spots[:2], grid, tolerance)
    for camera, own in zip(cameras[2:], spots[2:], strict=True):
        distance, nearest = KDTree(own).query(camera.project(points), distance_upper_bound=1.5 * tolerance)
        points, chosen = points[np.isfinite(distance)], np.c_[chosen, nearest][np.isfinite(distance)]
    return points, np.stack([own[index] for own, index in zip(spots, chosen.T, strict=True)], 1)
