"""Overlapping tiles of one size, and the weights that join them smoothly. Lengths are cells."""

import itertools
from dataclasses import dataclass

import numpy as np

from aipr_jax.geometry.grid import Grid

OVERLAP = 10  # four particle spacings; a fit is as good as elsewhere from one spacing inside its faces
_FACE = 2  # of the overlap at each face, in which a tile has no weight
_MARGIN = 1  # around a tile's particles, so that no equation rests on the outermost nodes' one-sided derivatives
_LONGEST = 52  # side of a tile. It bounds the memory; larger ones leave the processor's cache


@dataclass(frozen=True)
class Tile:
    bounds: np.ndarray  # (3, 2) of its particles, along x, y, z
    is_shared: np.ndarray  # (3, 2) which faces lie in other tiles
    box: Grid  # the nodes of its fit at the first frame. They drift, and span the tile at every frame
    drift: np.ndarray  # (3,) cells a frame

    def holds(self, points: np.ndarray) -> np.ndarray:
        return np.asarray(((points >= self.bounds[:, 0]) & (points <= self.bounds[:, 1])).all(-1))

    def in_box(self, points: np.ndarray, time: np.ndarray | float) -> np.ndarray:
        """(..., 3) points at those times, as fractional indices of the nodes."""
        return self.box.to_voxels(points - np.multiply.outer(time, self.drift))

    def weight(self, axis: int, coordinates: np.ndarray) -> np.ndarray:
        """Its weight in the joined field is the product of these along the three axes."""
        depth = (coordinates[:, None] - self.bounds[axis]) * [1, -1]
        rise = ((depth - _FACE) / (OVERLAP - 2 * _FACE)).clip(0, 1)
        return np.asarray(np.where(self.is_shared[axis], rise**2 * (3 - 2 * rise), 1).prod(1), np.float32)

    def weight_at(self, points: np.ndarray) -> np.ndarray:
        return np.asarray(np.prod([self.weight(axis, points[:, axis]) for axis in range(3)], 0))


def lay_tiles(bounds: np.ndarray, drift: np.ndarray, frames: int) -> list[Tile]:
    """Tiles that cover (3, 2) bounds, and whose weights sum to one everywhere."""
    inner = bounds[:, 1] - bounds[:, 0] - OVERLAP
    counts = np.ceil(inner / (_LONGEST - OVERLAP)).clip(1).astype(int)
    sides = inner / counts + OVERLAP
    travel = drift * (frames - 1)
    nodes = 2 * np.ceil((sides + abs(travel) + 2 * _MARGIN + 1) / 2).astype(int).clip(4)  # even, so fewer shapes arise
    tiles = []
    for index in map(np.array, itertools.product(*map(range, counts))):
        low = bounds[:, 0] + index * (sides - OVERLAP)
        box = Grid(tuple(nodes[::-1].tolist()), tuple((low + (sides - travel - nodes + 1) / 2).tolist()))
        tiles.append(Tile(np.c_[low, low + sides], np.c_[index > 0, index < counts - 1], box, drift))
    return tiles
