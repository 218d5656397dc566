"""Multi-pass cross-correlation with volume deformation.

Matched particles, or a Fourier pass at half the resolution, find the displacement roughly. Every later pass deforms
both volumes by the field so far, and needs the correlation only at shifts of one voxel, from sums that overlapping
windows share (after Discetti and Astarita 2012). A parabola through the logarithms of the coefficient
R(s) = cov(a(x), b(x + s)) / √(var a · var b) at s = −1, 0 and 1 places the peak along each axis.
"""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from jax import Array
from scipy import ndimage
from scipy.spatial import KDTree

from aipr_jax.errors import InputError, NoMatchError
from aipr_jax.geometry.grid import Grid, check_indices
from aipr_jax.geometry.solids import Solid
from aipr_jax.geometry.vectors import Flag, VectorField, node_points, vector_grid
from aipr_jax.imaging.vertex import vertex
from aipr_jax.tomo.peaks import find_particles
from aipr_jax.velocimetry.neighbours import nearest
from aipr_jax.velocimetry.outliers import grid_neighbours, median_of, median_test
from aipr_jax.velocimetry.particle_field import Followed, follow
from aipr_jax.velocimetry.unresolved import checked
from aipr_jax.velocimetry.windows import block_sums, compact, correlate, halve

_COARSE_PASSES, _FINE_PASSES = 6, 3  # at half the resolution, with windows that shrink to half; and at the full one
_EMPTY = 0.05  # of the usual variance in a window
_USUAL_QUANTILE, _BLANK = 0.75, 1e-6  # which gives that, among windows with this share of the largest variance
_WINDOW_SIGMAS = 5  # across a window
_SMALLEST_VOLUME, _SMALLEST_WINDOW = 16, 8  # voxels
# Set on synthetic turbulence and uniform flow, with and without noise.
_LEAST_COEFFICIENT, _LEAST_TO_DEFORM = 0.25, 0.05  # of correlation: for a result, and for the next pass's deformation
_CLEAR_PEAK = 4.5  # a Fourier peak over the noise of unrelated windows, which is 1 / √voxels
_WINDOW_PER_REACH = 1.5  # half-resolution voxels of a Fourier window, per voxel of displacement to be found
_BEND_WIDTH = 1.5  # window sigmas over which the bending is averaged
_TO_FILL = 13  # good neighbours, of 26, from which a bad vector is filled in
_SIGMAS_PER_DEVIATION = 1.48  # a normal variable's standard deviation over its median deviation
_RIPPLE = 1.3  # window sigmas: the width of the filter on the field between passes
_BEND = 0.6  # the error of unresolved motion, over how much the field bends within a window
_FITTED = 5.0  # the random error, over the scatter that is left once the passes have fitted the noise
_CUT = 2.0  # times the error, in the windows that lose particles through a face
_WEAK = 0.85  # of the usual coefficient
_LEAST_SHARE = 0.3  # of the nodes among particles, that must be measured
_REACHES = 16, 40  # voxels, tried in turn by the Fourier pass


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
    empty = energy <= _EMPTY * np.quantile(energy[energy >= _BLANK * energy.max()], _USUAL_QUANTILE) + 1e-30
    return _Pass(np.moveaxis(step, 0, -1), np.moveaxis(sigma, 0, -1), top, empty)


def _mend(field: np.ndarray, bad: np.ndarray) -> np.ndarray:
    """A field to deform by, with the `bad` vectors and the outliers replaced from their surroundings."""
    bad = bad | median_test(np.where(bad[..., None], np.nan, field))
    if bad.all():
        raise NoMatchError("the two volumes do not correlate anywhere")
    nearest = field[tuple(ndimage.distance_transform_edt(bad, return_distances=False, return_indices=True))]
    return np.where(bad[..., None], ndimage.uniform_filter(nearest, 3, axes=(0, 1, 2)), nearest)


def _blurred(field: np.ndarray, width: float) -> np.ndarray:
    """A (z, y, x, 3) field, whose gradient is taken to go on past the faces."""
    reach = int(3 * width) + 1
    extended = np.pad(field, [(reach, reach)] * 3 + [(0, 0)], "reflect", reflect_type="odd")
    return ndimage.gaussian_filter(extended, width, axes=(0, 1, 2))[(slice(reach, -reach),) * 3]


def _predictor(field: np.ndarray, width: float) -> np.ndarray:
    """Without the ripples that windows cannot see, which grow from pass to pass (Schrijer and Scarano 2008)."""
    smooth = _blurred(field, _RIPPLE * width)
    return smooth + _blurred(field - smooth, _RIPPLE * width)


def _unresolved(field: np.ndarray, width: float) -> np.ndarray:
    """The error from motion within a window, judged by how much the field bends over one."""
    bending = field - _blurred(field, width)
    return _BEND * np.sqrt(ndimage.gaussian_filter(bending**2, _BEND_WIDTH * width, axes=(0, 1, 2)))


def _rough_field(first: Array, second: Array, nodes: np.ndarray, window: int) -> np.ndarray:
    """At (z, y, x, 3) `nodes`, in the voxels of these volumes."""
    sides = tuple(min(window, side) for side in first.shape)
    peaks = correlate(first, second, window=sides, step=tuple(max(1, side // 2) for side in sides))
    found, height = np.asarray(peaks.displacement), np.asarray(peaks.coefficient)
    field = _mend(found, np.isnan(found).any(-1) | (height < _CLEAR_PEAK / np.sqrt(np.prod(sides))))
    at = [np.interp(nodes[..., 2 - axis], own, np.arange(len(own))) for axis, own in enumerate(peaks.centres)]
    return np.stack([ndimage.map_coordinates(field[..., c], at, order=1, mode="nearest") for c in range(3)], -1)


def _first_guess(
    coarse: Sequence[Array], grid: Grid, nodes: Grid, followed: Followed | None, window: int, max_shift: float | None
) -> np.ndarray:
    """(z, y, x, 3) voxels: from the matched particles where there are some, and else from a Fourier pass."""
    points, guess = node_points(nodes), np.full((*nodes.shape, 3), np.nan)
    if followed is not None:
        middle, start, end = followed.paths
        tree, shifts = KDTree(middle), (end - start) / grid.voxel_size
        for own, plane in zip(guess, points, strict=True):
            distance, near = (array.reshape(*plane.shape[:2], -1) for array in nearest(tree, plane.reshape(-1, 3), 3))
            own[:] = np.where(distance[..., 2:] < window * grid.voxel_size, np.median(shifts[near], 2), np.nan)
    if not (missing := np.isnan(guess)).any():
        return guess
    for reach in [max_shift] if max_shift else _REACHES:
        with contextlib.suppress(NoMatchError):
            at = (grid.to_voxels(points) - 0.5) / 2
            rough = _rough_field(coarse[0], coarse[1], at, max(int(_WINDOW_PER_REACH * reach), window // 2))
            return np.where(missing, 2 * rough, guess)
    return _mend(guess, missing[..., 0])


def correlate_volumes(
    first: np.ndarray | Array,
    second: np.ndarray | Array,
    grid: Grid | None = None,
    *,
    spacing: int = 8,
    window: int = 32,
    max_shift: float | None = None,
    solids: Sequence[Solid] = (),
    particles: Sequence[np.ndarray] | None = None,
) -> VectorField:
    """The displacement from one (z, y, x) volume to another, halfway between them, in `grid`'s unit or else voxels.

    Single particles are matched as well, if they can be. They give the first guess, and the vectors where a window
    holds more than one motion.

    Args:
        first: from any program; values that are not finite count as dark.
        second: the same, a moment later.
        grid: where the voxels lie.
        spacing: voxels between vectors; even.
        window: voxels across the last passes' Gaussian windows, which is five sigmas.
        max_shift: the largest displacement to look for, in voxels; if not given, the search widens by itself.
        solids: no window reaches across them.
        particles: the (n, 3) world points of each volume's peaks, if they are known already.
    """
    grid = grid or Grid(np.shape(first), (0.0, 0.0, 0.0))
    if not first.shape == second.shape == grid.shape or len(grid.shape) != 3 or min(grid.shape) < _SMALLEST_VOLUME:
        raise InputError(
            f"expected two volumes of one shape, {_SMALLEST_VOLUME} voxels or more a side, "
            f"not {first.shape} and {second.shape}"
        )
    if spacing % 2 or window < max(_SMALLEST_WINDOW, spacing) or not (max_shift is None or max_shift > 0):
        raise InputError(
            f"the spacing ({spacing}) must be even, the window ({window}) no smaller, and max_shift above 0"
        )
    check_indices(grid.voxels, grid)
    nodes, fine, followed = vector_grid(grid, spacing), [compact(volume) for volume in (first, second)], None
    before, after = particles or (find_particles(np.asarray(volume), grid).positions for volume in fine)
    with contextlib.suppress(NoMatchError):
        followed = follow(before, after, grid, max_shift, solids)
    coarse = [halve(volume) for volume in fine]
    guess = _first_guess(coarse, grid, nodes, followed, window, max_shift)
    field, coefficient = _refine(coarse, fine, guess, nodes, spacing, window / _WINDOW_SIGMAS / spacing)
    weak = coefficient < _WEAK * np.median(coefficient[field.flag != Flag.MASKED])
    field = replace(field, vectors=field.vectors * grid.voxel_size, sigma=field.sigma * grid.voxel_size)
    field = checked(field, weak, followed, window * grid.voxel_size, solids)
    if (share := (field.flag == Flag.MEASURED).sum() / max((field.flag != Flag.MASKED).sum(), 1)) < _LEAST_SHARE or (
        followed is None and np.median(coefficient[field.flag != Flag.MASKED]) < _LEAST_COEFFICIENT
    ):
        raise NoMatchError(f"the two volumes correlate in only {share:.0%} of the windows")
    return field


def _refine(
    coarse: Sequence[Array], fine: Sequence[Array], field: np.ndarray, nodes: Grid, spacing: int, width: float
) -> tuple[VectorField, np.ndarray]:
    """From a guess to the displacement in voxels, and the (z, y, x) correlation coefficients."""
    for widening in np.geomspace(2, 1, _COARSE_PASSES):
        field = _predictor(field, width)
        found = _measure(coarse[0], coarse[1], field / 2, spacing // 2, widening * width)
        field = _mend(field + 2 * found.step, found.empty | (found.coefficient < _LEAST_TO_DEFORM))
    for _ in range(_FINE_PASSES):
        field = _predictor(field, width)
        found = _measure(fine[0], fine[1], field, spacing, width)
        measured = field + found.step
        bad = found.empty | (found.coefficient < _LEAST_COEFFICIENT) | (abs(found.step) >= 0.5).any(-1)
        field = _mend(measured, found.empty | (found.coefficient < _LEAST_TO_DEFORM))
    bad |= median_test(np.where(bad[..., None], np.nan, measured))
    at_face = np.ones(nodes.shape, bool)
    at_face[1:-1, 1:-1, 1:-1] = False
    filled = bad & ~found.empty & (ndimage.convolve(1 - bad, np.ones((3, 3, 3)), mode="constant") >= _TO_FILL)
    around = grid_neighbours(np.where(bad[..., None], np.nan, measured))(np.flatnonzero(filled))
    sigma, measured[filled] = np.hypot(_FITTED * found.sigma, _unresolved(field, width)), median_of(around)
    sigma[at_face] *= _CUT
    sigma[filled] = _SIGMAS_PER_DEVIATION * median_of(abs(around - measured[filled]))
    result = VectorField(nodes, measured, sigma, np.where(filled, Flag.FILLED, Flag.MEASURED))
    return result.flagged(bad & ~filled, Flag.REJECTED).flagged(found.empty, Flag.MASKED), found.coefficient
