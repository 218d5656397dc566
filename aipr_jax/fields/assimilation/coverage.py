"""Where there are particles, and fluid, for the equations to hold in. Lengths are cells."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from aipr_jax.geometry.grid import Grid
from aipr_jax.geometry.solids import Solid, parted, within
from aipr_jax.geometry.vectors import node_points

SPACING = 2.4  # cells between particles. The equations recover eddies of about half the size that particles resolve
ENOUGH = 0.25  # of the usual seeding. It is a half at a flat edge of the particles, and this 0.7 spacings beyond
_HOLLOW = 3.0, 0.4  # cells over which hollows are blurred, and what that leaves at a rounded surface
_THIN = 1.5 * SPACING  # a solid is thin if it parts fluid from fluid this near


class Fluid(NamedTuple):
    """On the (z, y, x) cells of a region."""

    region: Grid
    is_seeded: np.ndarray
    is_open: np.ndarray  # neither in a solid nor beside a thin one
    hollowness: np.ndarray  # of the cells that are both


def seeding(points: np.ndarray, grid: Grid, width: float = SPACING, weights: np.ndarray | None = None) -> np.ndarray:
    """(z, y, x) particles per cubic spacing, under a Gaussian of that width, on a grid of cells."""
    edges = [np.arange(count + 1) - 0.5 for count in grid.shape]
    counts = np.histogramdd(grid.to_voxels(points)[:, ::-1], edges, weights=weights)[0].astype(np.float32)
    return np.asarray(ndimage.gaussian_filter(counts, width, mode="constant", truncate=3) * SPACING**3)


def read(values: np.ndarray, grid: Grid, points: np.ndarray) -> np.ndarray:
    """(z, y, x) values on a grid, interpolated at (..., 3) points."""
    at = np.moveaxis(grid.to_voxels(points), -1, 0)[::-1]
    return np.asarray(ndimage.map_coordinates(values, at, order=1, mode="nearest"))


def hollowness(filled: np.ndarray) -> np.ndarray:
    """(z, y, x) a smooth function that is about one at the hollows among the `filled` cells, and dies away from them.

    The faces of the box around those cells are no hollows: the fluid may well go on there.
    """
    (box,) = ndimage.find_objects(filled.astype(int)) or [tuple(map(slice, 3 * [0], filled.shape))]
    around = [(own.start, count - own.stop) for own, count in zip(box, filled.shape, strict=True)]
    near = ndimage.gaussian_filter(np.pad(~filled[box], around, "edge").astype(np.float32), _HOLLOW[0], truncate=5)
    return np.asarray((near / _HOLLOW[1]) ** 3)


def beside_thin_solids(points: np.ndarray, solids: Sequence[Solid], seeded: np.ndarray, grid: Grid) -> np.ndarray:
    """(n,) which points have seeded fluid close behind a solid. A smooth field would mix the two sides there."""
    beside = np.zeros(len(points), bool)
    for step in _THIN * np.r_[np.eye(3), -np.eye(3)] if solids else ():
        rows = np.flatnonzero(parted(solids, points, points + step))
        ends = points[rows] + step
        beside[rows] |= ~within(solids, ends) & (read(seeded, grid, ends) > ENOUGH)
    return beside


def open_fluid(grid: Grid, solids: Sequence[Solid], seeded: np.ndarray, region: Grid) -> np.ndarray:
    """(z, y, x) the nodes that lie neither in a solid nor beside a thin one, by the `seeded` cells of a region."""
    points = node_points(grid).reshape(-1, 3)
    fluid = ~within(solids, points)
    fluid[fluid] = ~beside_thin_solids(points[fluid], solids, seeded, region)
    return fluid.reshape(grid.shape)
