"""Multi-pass cross-correlation with volume deformation.

A Fourier pass at half the resolution finds the displacement roughly. Every later pass deforms both volumes by the field
so far, and needs the correlation only at shifts of one voxel, from sums that overlapping windows share
(after Discetti and Astarita 2012).
"""

from typing import NamedTuple

import numpy as np
from jax import Array
from scipy import ndimage

from aipr_jax.errors import InputError, NoMatchError
from aipr_jax.geometry.grid import Grid, check_indices
from aipr_jax.geometry.vectors import Flag, VectorField, node_points, vector_grid
from aipr_jax.imaging.vertex import vertex
from aipr_jax.velocimetry.outliers import grid_neighbours, median_of, median_test
from aipr_jax.velocimetry.windows import block_sums, compact, correlate, halve

_COARSE_PASSES, _FINE_PASSES = 6, 3
_EMPTY = 0.05  # of the usual variance in a window
_LEAST_COEFFICIENT = 0.25


class _Pass(NamedTuple):
    step: np.ndarray  # (z, y, x, 3) from the field so far to the correlation's peak
    sigma: np.ndarray
    coefficient: np.ndarray  # (z, y, x)
    empty: np.ndarray


def _measure(first: Array, second: Array, field: np.ndarray, spacing: int, width: float) -> _Pass:
    """In Gaussian windows of `width` nodes."""
    blocks = np.asarray(block_sums(first, second, field.astype(np.float32), spacing), float)

    def window(values: np.ndarray, width: float = width) -> np.ndarray:
        return ndimage.gaussian_filter(values, width, mode="reflect", axes=(-3, -2, -1))

    a, b, aa, bb, *products = window(blocks)
    energy = np.sqrt(np.maximum(aa - a * a, 0) * np.maximum(bb - b * b, 0)) + 1e-30
    top, *sides = np.maximum((np.array(products) - a * b) / energy, 1e-3)
    before, after = np.array(sides[::2]), np.array(sides[1::2])
    step = vertex(*np.log([before, np.maximum(top, np.maximum(before, after)), after]))
    # How much the blocks of a window disagree about the peak's asymmetry (after Wieneke 2015).
    lopsided = blocks[6::2] - blocks[5::2] - (after - before) / top * (blocks[4] - a * b)
    scatter = np.sqrt(window(lopsided**2, width / np.sqrt(2)) / max((2 * np.sqrt(np.pi) * width) ** 3, 1)) / energy
    sigma = scatter / np.maximum((before + after) * np.log(top**2 / (before * after)), 1e-3 * top)
    empty = energy <= _EMPTY * np.quantile(energy[energy >= 1e-6 * energy.max()], 0.75) + 1e-30
    return _Pass(np.moveaxis(step, 0, -1), np.moveaxis(sigma, 0, -1), top, empty)


def _mend(field: np.ndarray, bad: np.ndarray) -> np.ndarray:
    """A field to deform by, with the `bad` vectors and the outliers replaced from their surroundings."""
    bad = bad | median_test(np.where(bad[..., None], np.nan, field))
    if bad.all():
        raise NoMatchError("the two volumes do not correlate anywhere")
    nearest = field[tuple(ndimage.distance_transform_edt(bad, return_distances=False, return_indices=True))]
    return np.where(bad[..., None], ndimage.uniform_filter(nearest, 3, axes=(0, 1, 2)), nearest)


def _unresolved(field: np.ndarray, width: float) -> np.ndarray:
    """The error from motion within a window, judged by how much the field bends over one; the factor is empirical."""
    reach = int(3 * width) + 1
    extended = np.pad(field, [(reach, reach)] * 3 + [(0, 0)], "reflect", reflect_type="odd")
    bend = (extended - ndimage.gaussian_filter(extended, width, axes=(0, 1, 2)))[(slice(reach, -reach),) * 3]
    return 0.7 * np.sqrt(ndimage.gaussian_filter(bend**2, 1.5 * width, axes=(0, 1, 2)))


def _rough_field(first: Array, second: Array, nodes: np.ndarray, window: int) -> np.ndarray:
    """At (z, y, x, 3) `nodes`, in the voxels of these volumes."""
    sides = tuple(min(window, side) for side in first.shape)
    peaks = correlate(first, second, window=sides, step=tuple(max(1, side // 2) for side in sides))
    found, height = np.asarray(peaks.displacement), np.asarray(peaks.coefficient)
    field = _mend(found, np.isnan(found).any(-1) | (height < 4.5 / np.sqrt(np.prod(sides))))
    at = [np.interp(nodes[..., 2 - axis], own, np.arange(len(own))) for axis, own in enumerate(peaks.centres)]
    return np.stack([ndimage.map_coordinates(field[..., c], at, order=1, mode="nearest") for c in range(3)], -1)


def correlate_volumes(
    first: np.ndarray | Array,
    second: np.ndarray | Array,
    grid: Grid | None = None,
    *,
    spacing: int = 8,
    window: int = 32,
    max_shift: float = 16,
) -> VectorField:
    """The displacement from one (z, y, x) volume to another, halfway between them, in `grid`'s unit or else voxels.

    Args:
        first: from any program; values that are not finite count as dark.
        second: the same, a moment later.
        grid: where the voxels lie.
        spacing: voxels between vectors; even.
        window: voxels across the last passes' Gaussian windows, which is five sigmas.
        max_shift: the largest displacement expected along an axis, in voxels.
    """
    grid = grid or Grid(np.shape(first), (0.0, 0.0, 0.0))
    if not first.shape == second.shape == grid.shape or len(grid.shape) != 3 or min(grid.shape) < 16:
        raise InputError(
            f"expected two volumes of one shape, 16 voxels or more a side, not {first.shape} and {second.shape}"
        )
    if spacing % 2 or window < max(8, spacing) or not max_shift > 0:
        raise InputError(
            f"the spacing ({spacing}) must be even, the window ({window}) no smaller, and max_shift above 0"
        )
    check_indices(grid.voxels, grid)
    nodes = vector_grid(grid, spacing)
    fine = [compact(volume) for volume in (first, second)]
    coarse, width = [halve(volume) for volume in fine], window / 5 / spacing
    at = (grid.to_voxels(node_points(nodes)) - 0.5) / 2
    field = 2 * _rough_field(coarse[0], coarse[1], at, max(int(1.5 * max_shift), window // 2))
    for widening in np.geomspace(2, 1, _COARSE_PASSES):
        found = _measure(coarse[0], coarse[1], field / 2, spacing // 2, widening * width)
        field = _mend(field + 2 * found.step, found.empty | (found.coefficient < 0.05))
    for _ in range(_FINE_PASSES):
        found = _measure(fine[0], fine[1], field, spacing, width)
        measured = field + found.step
        bad = found.empty | (found.coefficient < _LEAST_COEFFICIENT) | (abs(found.step) >= 0.5).any(-1)
        field = _mend(measured, found.empty | (found.coefficient < 0.05))
    bad |= median_test(np.where(bad[..., None], np.nan, measured))
    if (~bad).sum() < 0.3 * (~found.empty).sum() or np.median(found.coefficient[~found.empty]) < _LEAST_COEFFICIENT:
        raise NoMatchError(
            f"the two volumes correlate in only {(~bad).sum() / max((~found.empty).sum(), 1):.0%} of the windows"
        )
    filled = bad & ~found.empty & (ndimage.convolve(1 - bad, np.ones((3, 3, 3)), mode="constant") >= 13)
    around = grid_neighbours(np.where(bad[..., None], np.nan, measured))(np.flatnonzero(filled))
    sigma, measured[filled] = np.hypot(found.sigma, _unresolved(field, width)), median_of(around)
    sigma[filled] = 1.48 * median_of(abs(around - measured[filled]))
    flag = np.where(filled, Flag.FILLED, Flag.MEASURED)
    result = VectorField(nodes, measured * grid.voxel_size, sigma * grid.voxel_size, flag)
    return result.flagged(bad & ~filled, Flag.REJECTED).flagged(found.empty, Flag.MASKED)
