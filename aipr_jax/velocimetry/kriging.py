"""A smooth field through scattered displacements, by Gaussian-process regression on each place's nearest ones.

The length scale and the noise are those that best predict displacements which were left out. Where that leaves a far
larger error than elsewhere, `steering` takes over.
"""

import itertools
from collections.abc import Sequence

import numpy as np
from scipy.spatial import KDTree

from aipr_jax.errors import NoMatchError
from aipr_jax.geometry.grid import Grid
from aipr_jax.geometry.solids import Solid
from aipr_jax.geometry.vectors import Flag, VectorField, node_points
from aipr_jax.parallel import cores, in_threads
from aipr_jax.velocimetry.neighbours import NEIGHBOURS, nearest, particle_spacing
from aipr_jax.velocimetry.regression import NEAREST, Noise, estimate
from aipr_jax.velocimetry.solenoidal import without_divergence
from aipr_jax.velocimetry.steering import PATCH, steered
from aipr_jax.velocimetry.support import flag_nodes

_LENGTHS = (1.2, 1.8, 2.7, 4.0)  # particle spacings
_NOISES = (3e-4, 2e-3, 1e-2, 5e-2, 0.3, 2.0)  # variances, as a share of the field's
_CHUNK, _LEFT_OUT = 128, 256  # neighbourhoods at once; displacements by which the scales are chosen
_QUARTILES = 3.14  # a normal error's sigma, over the size that a quarter of them stay below
_ABRUPT = 3.0  # times the sigma of the calm parts
_HARMLESS = 3e-3  # of the values' range, and as much more, so that exact values do not make all abrupt
_WIDESPREAD = 0.4  # share of a patch's nodes
_PARTICLES_PER_PATCH, _FEW_PATCHES = 100, 400  # bound the time that steering takes; the worst patches come first


def _interpolate(
    tree: KDTree,
    values: np.ndarray,
    targets: np.ndarray,
    scales: tuple[float, Noise],
    solenoidal: bool,
    solids: Sequence[Solid],
    skip: int = 0,
) -> np.ndarray:
    """(2, n, m, 3) mean and sigma for n groups of m targets, each from the neighbours of its middle but for `skip`."""
    length, noise = scales

    def some(own: np.ndarray) -> np.ndarray:
        middle = own.mean(1, keepdims=True)
        distance, near = nearest(tree, middle[:, 0], NEAREST, solids, skip)
        places = (tree.data[near] - middle) / length
        return estimate(places, values[near], np.isfinite(distance), (own - middle) / length, noise, solenoidal)

    return np.concatenate(list(in_threads(some, np.split(targets, range(_CHUNK, len(targets), _CHUNK)), cores())), 1)


def _choose(
    tree: KDTree, values: np.ndarray, spacing: float, solenoidal: bool, solids: Sequence[Solid]
) -> tuple[tuple[float, Noise], float]:
    """The length scale and the noise; and the length of sigma where the flow is calm."""
    sample = np.random.default_rng(0).permutation(len(values))[:_LEFT_OUT]
    errors = np.zeros((len(_LENGTHS), len(_NOISES), len(sample), 3))
    for (i, length), (j, noise) in itertools.product(enumerate(_LENGTHS), enumerate(_NOISES)):
        scales = length * spacing, Noise(np.full(3, noise), np.zeros(3))
        mean, _ = _interpolate(tree, values, tree.data[sample, None], scales, solenoidal, solids, 1)
        errors[i, j] = np.nan_to_num(abs(mean[:, 0] - values[sample]), nan=np.ptp(values))
    best, typical = errors.mean(2).min(1).sum(1).argmin(), _QUARTILES * np.quantile(errors, 0.25, 2).min((0, 1))
    scales = _LENGTHS[best] * spacing, Noise(np.array(_NOISES)[errors[best].mean(1).argmin(0)], typical**2)
    _, sigma = _interpolate(tree, values, tree.data[sample, None], scales, solenoidal, solids, 1)
    return scales, float(np.fmin(np.quantile(np.linalg.norm(sigma, axis=-1), 0.2), np.linalg.norm(typical) / 2))


def _steer(
    result: np.ndarray,
    tree: KDTree,
    values: np.ndarray,
    usual: float,
    grid: Grid,
    spacing: float,
    solids: Sequence[Solid],
) -> None:
    """Estimates the abrupt parts of a (2, z, y, x, 3) mean and sigma anew."""
    size = np.linalg.norm(result[1], axis=-1)
    abrupt, present = size > _ABRUPT * usual + _HARMLESS * np.ptp(values), np.isfinite(size)
    cells = ((np.argwhere(present) + 0.5) * grid.voxel_size // (PATCH * spacing)).astype(int)
    patch = np.ravel_multi_index(cells.T, cells.max(0) + 1)
    # An abrupt change raises sigma all around it, and the edge of the particles only in the outermost nodes.
    widespread = np.bincount(patch, abrupt[present]) > _WIDESPREAD * np.bincount(patch)
    most = min(widespread.sum(), _FEW_PATCHES + len(values) // _PARTICLES_PER_PATCH)
    worst = np.argsort(-np.bincount(patch, size[present] ** 2) * widespread)[:most]
    abrupt[present] = chosen = abrupt[present] & np.isin(patch, worst)
    if chosen.any():
        patch = np.unique(patch[chosen], return_inverse=True)[1]
        result[:, abrupt] = steered(tree, values, node_points(grid)[abrupt], patch, spacing, solids)


def regress(
    places: np.ndarray, values: np.ndarray, grid: Grid, flag: np.ndarray, divergence_free: bool, solids: Sequence[Solid]
) -> VectorField:
    """Vectors at the nodes whose (z, y, x) `flag` calls for one, from (n, 3) values at (n, 3) places."""
    tree, spacing, wanted = KDTree(places), particle_spacing(places), np.isin(flag, [Flag.MEASURED, Flag.FILLED])
    if not wanted.any():
        return VectorField(grid, np.full((*grid.shape, 3), np.nan), np.full((*grid.shape, 3), np.nan), flag)
    # Nodes that lie close together share their neighbours.
    side = 2 if grid.voxel_size < 1.2 * spacing and not solids else 1
    blocks = np.unique(np.ravel_multi_index((np.argwhere(wanted) // side * side).T, grid.shape))
    groups = np.stack(np.unravel_index(blocks, grid.shape), 1)[:, None] + np.array(list(np.ndindex(side, side, side)))
    scales, usual = _choose(tree, values, spacing, divergence_free, solids)
    targets = grid.to_world(groups[..., ::-1])
    result = np.full((2, *np.add(grid.shape, 1), 3), np.nan)
    result[:, *np.moveaxis(groups, -1, 0)] = _interpolate(tree, values, targets, scales, divergence_free, solids)
    result = np.where(wanted[..., None], result[:, :-1, :-1, :-1], np.nan)
    _steer(result, tree, values, usual, grid, spacing, solids)
    field = VectorField(grid, result[0], result[1], flag)
    field = field.flagged(wanted & ~np.isfinite(result).all((0, -1)), Flag.REJECTED)
    return without_divergence(field) if divergence_free else field


def fit_field(
    places: np.ndarray,
    displacements: np.ndarray,
    grid: Grid,
    *,
    divergence_free: bool = False,
    unmatched: np.ndarray | None = None,
    solids: Sequence[Solid] = (),
) -> VectorField:
    """Vectors at the nodes of `grid`, from (n, 3) displacements at (n, 3) places, all in its unit.

    Nodes in solids, in empty regions and outside the cloud of places get none. They are rejected where `unmatched`
    particles lie, and else masked.
    """
    if len(places) <= NEIGHBOURS:
        raise NoMatchError(f"{len(places)} matched particles are too few for a field")
    flag = flag_nodes(places[None], places[:0] if unmatched is None else unmatched, places[:0], grid, solids)
    return regress(places, displacements, grid, flag, divergence_free, solids)
