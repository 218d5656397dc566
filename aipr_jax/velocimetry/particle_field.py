"""From two frames' particles to the displacement between them."""

import contextlib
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
from aipr_jax.velocimetry.kriging import check_enough, field_through
from aipr_jax.velocimetry.matching import match_pair
from aipr_jax.velocimetry.neighbours import NEIGHBOURS, particle_spacing
from aipr_jax.velocimetry.outliers import moving_alone
from aipr_jax.velocimetry.pairs import FramePair, Matches
from aipr_jax.velocimetry.specks import find_specks
from aipr_jax.velocimetry.support import flag_nodes

_SPACINGS = (4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128)
_FEW_LINKS = 0.1  # of the particles; chance alone can link so many


def default_spacing(points: np.ndarray, grid: Grid, share: float = 0.8, choices: Sequence[int] = _SPACINGS) -> int:
    """Voxels between vectors, at most a `share` of those between these (n, 3) particles."""
    most = min(share * particle_spacing(grid.to_voxels(points)) if len(points) > 1 else 8, min(grid.shape) / 2)
    return max((spacing for spacing in choices if spacing <= most), default=min(4, *grid.shape))


class Followed(NamedTuple):
    """What became of two frames' particles. Points are (n, 3), in world units."""

    matches: Matches  # of the particles that the fluid carries
    paths: np.ndarray  # (3, n, 3) their middles, starts and ends
    specks: np.ndarray
    strays: np.ndarray  # the particles of either frame that found no partner
    lost: np.ndarray  # those of them that lie in holes


def _completed(pair: FramePair, links: Matches, max_shift: float | None) -> Matches:
    """With pairs matched where tracks were lost: in holes, or everywhere, as at a dropped frame."""
    if len(links.first) <= max(NEIGHBOURS, _FEW_LINKS * min(len(pair.first), len(pair.second))):
        return match_pair(pair, max_shift=max_shift)
    lost = missed(pair, links)
    lost[0][lost[0]] = in_holes(pair, links, lost)[0]
    if lost[0].any():
        with contextlib.suppress(NoMatchError):
            more = match_pair(pair, max_shift=max_shift)
            return links.joined(more.take(lost[0][more.first] & pair.unmatched(links)[1][more.second]))
    return links


def follow(
    first: np.ndarray,
    second: np.ndarray,
    grid: Grid,
    max_shift: float | None,
    solids: Sequence[Solid],
    links: Matches | None = None,
    *,
    complete: bool = True,
) -> Followed:
    """With the arguments of `track_particles`, and the `links` that tracks make, to which `complete` adds matches."""
    is_fluid = [~within(solids, points) for points in (first, second)]
    in_fluid = [np.flatnonzero(own) for own in is_fluid]
    first, second = first[in_fluid[0]], second[in_fluid[1]]
    pair = FramePair(grid.to_voxels(first), grid.to_voxels(second), [solid.in_voxels(grid) for solid in solids])
    if links is None:
        matches = match_pair(pair, max_shift=max_shift)
    else:
        links = links.take(is_fluid[0][links.first] & is_fluid[1][links.second])
        links = Matches(*map(np.searchsorted, in_fluid, links))
        matches = _completed(pair, links, max_shift) if complete else links
    matches = matches.take(~parted(solids, first[matches.first], second[matches.second]))
    check_enough(len(matches.first))
    unmatched = missed(pair, matches)
    strays = np.r_[first[unmatched[0]], second[unmatched[1]]]
    lost = strays[np.concatenate(in_holes(pair, matches, unmatched))]
    fixed = find_specks(pair, matches)
    carried, specks = matches.take(~fixed), first[matches.first[fixed]]
    carried = carried.take(~moving_alone(pair.first[carried.first], pair.shifts(carried), pair.solids))
    check_enough(len(carried.first))
    start, end = first[carried.first], second[carried.second]
    indices = Matches(in_fluid[0][carried.first], in_fluid[1][carried.second])
    return Followed(indices, np.stack([(start + end) / 2, start, end]), specks, strays, lost)


def field_of(
    followed: Followed, nodes: Grid, flag: np.ndarray, divergence_free: bool, solids: Sequence[Solid]
) -> VectorField:
    """At the nodes whose (z, y, x) `flag` calls for a vector."""
    middle, start, end = followed.paths
    return with_bends(field_through(middle, end - start, nodes, flag, divergence_free, solids))


def with_bends(field: VectorField) -> VectorField:
    """Displacements whose `sigma` includes that a curved path was taken as straight.

    In a steady flow, that errs by (∇u)² u / 12. The field understates it where it matters, so it counts twice, and once
    more at the nodes next to it.
    """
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
