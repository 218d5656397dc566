"""From two frames' particles to the displacement between them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from aipr_jax.errors import NoMatchError
from aipr_jax.geometry.grid import Grid
from aipr_jax.geometry.solids import Solid, parted, within
from aipr_jax.geometry.vectors import VectorField, vector_grid
from aipr_jax.velocimetry.derived import gradient
from aipr_jax.velocimetry.holes import in_holes, missed
from aipr_jax.velocimetry.kriging import regress
from aipr_jax.velocimetry.matching import match_pair
from aipr_jax.velocimetry.neighbours import NEIGHBOURS, particle_spacing
from aipr_jax.velocimetry.pairs import FramePair, Matches
from aipr_jax.velocimetry.specks import find_specks
from aipr_jax.velocimetry.support import flag_nodes

_SPACINGS = (4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128)


def default_spacing(points: np.ndarray, grid: Grid) -> int:
    """Voxels between vectors, somewhat fewer than between these (n, 3) particles, so that the grid loses nothing."""
    most = min(0.8 * particle_spacing(grid.to_voxels(points)) if len(points) > 1 else 8, min(grid.shape) / 2)
    return max((spacing for spacing in _SPACINGS if spacing <= most), default=min(4, *grid.shape))


class Followed(NamedTuple):
    """What became of two frames' particles. Points are (n, 3), in world units."""

    matches: Matches  # of the particles that the fluid carries
    paths: np.ndarray  # (3, n, 3) their middles, starts and ends
    specks: np.ndarray
    strays: np.ndarray  # the particles of either frame that found no partner
    lost: np.ndarray  # those of them that lie in holes


def follow(
    first: np.ndarray, second: np.ndarray, grid: Grid, max_shift: float | None, solids: Sequence[Solid]
) -> Followed:
    """With the arguments of `track_particles`."""
    in_fluid = [np.flatnonzero(~within(solids, points)) for points in (first, second)]
    first, second = first[in_fluid[0]], second[in_fluid[1]]
    pair = FramePair(grid.to_voxels(first), grid.to_voxels(second), [solid.in_voxels(grid) for solid in solids])
    matches = match_pair(pair, max_shift=max_shift)
    matches = matches.take(~parted(solids, first[matches.first], second[matches.second]))
    if len(matches.first) <= NEIGHBOURS:
        raise NoMatchError(f"{len(matches.first)} matched particles are too few for a field")
    unmatched = missed(pair, matches)
    strays = np.r_[first[unmatched[0]], second[unmatched[1]]]
    lost = strays[np.concatenate(in_holes(pair, matches, unmatched))]
    fixed = find_specks(pair, matches)
    carried, specks = matches.take(~fixed), first[matches.first[fixed]]
    start, end = first[carried.first], second[carried.second]
    indices = Matches(in_fluid[0][carried.first], in_fluid[1][carried.second])
    return Followed(indices, np.stack([(start + end) / 2, start, end]), specks, strays, lost)


def field_of(
    followed: Followed, nodes: Grid, flag: np.ndarray, divergence_free: bool, solids: Sequence[Solid]
) -> VectorField:
    """At the nodes whose (z, y, x) `flag` calls for a vector.

    `sigma` includes that a curved path is taken as straight, which in a steady flow errs by (∇u)² u / 12. Differences
    between nodes understate that where it matters, so it counts twice, and once more at the nodes next to it.
    """
    middle, start, end = followed.paths
    field = regress(middle, end - start, nodes, flag, divergence_free, solids)
    slopes = np.nan_to_num(gradient(field))
    bend = abs(slopes @ (slopes @ np.nan_to_num(field.vectors)[..., None]))[..., 0] / 12
    bend = np.maximum(2 * bend, ndimage.maximum_filter(bend, 3, axes=(0, 1, 2)))
    return replace(field, sigma=np.hypot(field.sigma, bend))


def track_particles(
    first: np.ndarray,
    second: np.ndarray,
    grid: Grid,
    *,
    spacing: int | None = None,
    max_shift: float | None = None,
    divergence_free: bool = False,
    solids: Sequence[Solid] = (),
) -> tuple[VectorField, Matches]:
    """The displacement from (n, 3) to (m, 3) world points, halfway between the frames, and the pairs behind it.

    `spacing`, between vectors, and `max_shift` are in the voxels of `grid`. Nothing is matched or smoothed across
    `solids`.
    """
    followed = follow(first, second, grid, max_shift, solids)
    nodes = vector_grid(grid, spacing or default_spacing(first, grid))
    flag = flag_nodes(followed.paths, followed.strays, followed.lost, nodes, solids)
    return field_of(followed, nodes, flag, divergence_free, solids), followed.matches
