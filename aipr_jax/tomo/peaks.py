"""Particles from a reconstructed volume."""

import itertools

import numpy as np
from scipy.spatial import KDTree

from aipr_jax.geometry.grid import Grid
from aipr_jax.geometry.particles import Particles
from aipr_jax.imaging.vertex import vertex
from aipr_jax.parallel import cores, in_threads
from aipr_jax.tracing import check_shape

_FLOOR = 0.003  # of the brightest voxel: dimmer peaks are not looked at
_DARKEST_NEIGHBOUR = 1e-3  # of a peak, which keeps the logarithm finite
_MOST_RISE = 0.7  # logarithm of a fitted peak over its voxel, which is about twice
_OUTSTANDING = 5  # the brightest peaks, which may be flashes of glare, count as no brighter than the last of them
_NEIGHBOURS = sorted(itertools.product((-1, 0, 1), repeat=3), key=lambda step: np.abs(step).sum())[1:]


def find_particles(volume: np.ndarray, grid: Grid, *, threshold: float = 0.3, separation: float = 2.0) -> Particles:
    """Local maxima of a (z, y, x) volume, placed within their voxel by a three-point Gaussian fit along each axis.

    Args:
        volume: intensities on `grid`. Its outermost voxels are not searched.
        grid: gives the positions their world units.
        threshold: the dimmest peak kept, as a fraction of the typical one: the median, weighted by intensity squared.
        separation: voxels within which only the brightest peak is kept.

    >>> import aipr_jax as ap
    >>> grid, one = ap.Grid.centred((9, 11, 13)), ap.Particles(np.array([[1.3, -0.4, 0.2]]), np.ones(1))
    >>> find_particles(ap.render_volume(one, grid), grid).positions.round(3)
    array([[ 1.3, -0.4,  0.2]])
    """
    volume = np.asarray(volume)
    check_shape("a volume (z, y, x) like the grid,", volume, grid.shape)
    flat, (_, rows, columns) = volume.ravel(), volume.shape
    strides = np.array([1, columns, rows * columns])
    floor = _FLOOR * volume.max(initial=0)
    planes = in_threads(lambda z: _plane_peaks(volume, z, floor), range(1, len(volume) - 1), cores())
    index = np.concatenate([np.zeros(0, int), *planes])
    for step in np.array(_NEIGHBOURS[6:]) @ strides:
        index = index[flat[index] >= flat[index + step]]
    if not len(index):
        return Particles(np.zeros((0, 3)), np.zeros(0))

    middle = flat[index].astype(float)[:, None]
    before, after = (
        np.log(np.maximum(flat[index[:, None] + side * strides] / middle, _DARKEST_NEIGHBOUR)) for side in (-1, 1)
    )
    offset = vertex(before, 0, after)
    height = middle[:, 0] * np.exp((offset * (after - before) / 4).sum(1).clip(0, _MOST_RISE))
    voxels = np.stack(np.unravel_index(index, volume.shape)[::-1], 1) + offset

    capped = np.minimum(height, np.sort(height)[-min(_OUTSTANDING, len(height))])
    keep = height >= threshold * np.quantile(capped, 0.5, weights=capped**2, method="inverted_cdf")
    voxels, height = voxels[keep], height[keep]
    first, second = KDTree(voxels).query_pairs(separation, output_type="ndarray").T
    dimmer = np.where(height[first] < height[second], first, second)
    return Particles(grid.to_world(np.delete(voxels, dimmer, 0)), np.delete(height, dimmer))


def _plane_peaks(volume: np.ndarray, z: int, floor: float) -> np.ndarray:
    """Flat indices of the voxels in one plane that stand above `floor` and their six nearest neighbours."""
    plane = volume[z]
    inner = plane[1:-1, 1:-1]
    peak = (inner > floor) & (inner > volume[z - 1, 1:-1, 1:-1]) & (inner >= volume[z + 1, 1:-1, 1:-1])
    peak &= (
        (inner > plane[:-2, 1:-1])
        & (inner >= plane[2:, 1:-1])
        & (inner > plane[1:-1, :-2])
        & (inner >= plane[1:-1, 2:])
    )
    y, x = np.divmod(np.flatnonzero(peak), inner.shape[1])
    return z * plane.size + (y + 1) * plane.shape[1] + x + 1
