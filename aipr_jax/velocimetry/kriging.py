"""A smooth field through scattered vectors, by Gaussian-process regression on each place's nearest ones.

The covariance is the one that best predicts vectors which were left out. Where that leaves a far larger error than
elsewhere, `steering` takes over.
"""

from collections.abc import Sequence

import numpy as np

from aipr_jax.errors import NoMatchError
from aipr_jax.geometry.grid import Grid
from aipr_jax.geometry.solids import Solid
from aipr_jax.geometry.vectors import Flag, VectorField, node_points
from aipr_jax.velocimetry.neighbours import NEIGHBOURS
from aipr_jax.velocimetry.samples import Samples, in_cells, interpolate
from aipr_jax.velocimetry.selection import Choice, choose
from aipr_jax.velocimetry.solenoidal import without_divergence
from aipr_jax.velocimetry.steering import PATCH, steered
from aipr_jax.velocimetry.support import flag_nodes

_ABRUPT = 3.0, 5.0  # times the sigma of the calm parts; more for coupled components, which steering takes apart
_HARMLESS = 3e-3  # of the values' range, and as much more, so that exact values do not make all abrupt
_WIDESPREAD = 0.4  # share of a patch's targets
_PARTICLES_PER_PATCH, _FEW_PATCHES = 100, 400  # bound the time that steering takes; the worst patches come first


def krige(choice: Choice, targets: np.ndarray, solids: Sequence[Solid]) -> np.ndarray:
    """(5, n, 3) the field at (n, 3) targets, its slopes along x, y and z, and its sigma."""
    samples = choice.samples
    result = interpolate(samples, choice.model, targets, solids)
    size = np.nan_to_num(np.linalg.norm(result[-1], axis=-1)) / choice.model.factor
    abrupt = size > _ABRUPT[choice.model.freedom < 1] * choice.usual + _HARMLESS * np.ptp(samples.values)
    patch = in_cells(targets, PATCH * samples.spacing)
    # An abrupt change raises sigma all around it, and the edge of the particles only at the outermost targets.
    widespread = np.bincount(patch, abrupt) > _WIDESPREAD * np.bincount(patch)
    most = min(widespread.sum(), _FEW_PATCHES + len(samples) // _PARTICLES_PER_PATCH)
    abrupt &= np.isin(patch, np.argsort(-np.bincount(patch, size**2) * widespread)[:most])
    if abrupt.any():
        patch = np.unique(patch[abrupt], return_inverse=True)[1]
        result[:, abrupt] = steered(choice, targets[abrupt], patch, result[:, abrupt], solids)
    return result


def regress(choice: Choice, grid: Grid, flag: np.ndarray, solids: Sequence[Solid]) -> VectorField:
    """Vectors, with their gradient, at the nodes whose (z, y, x) `flag` calls for one."""
    wanted, result = np.isin(flag, [Flag.MEASURED, Flag.FILLED]), np.full((5, *grid.shape, 3), np.nan)
    if wanted.any():
        result[:, wanted] = krige(choice, node_points(grid)[wanted], solids)
    field = VectorField(grid, result[0], result[-1], flag, np.moveaxis(result[1:-1], 0, -1))
    return field.flagged(wanted & ~np.isfinite(result).all((0, -1)), Flag.REJECTED)


def field_through(
    places: np.ndarray, values: np.ndarray, grid: Grid, flag: np.ndarray, divergence_free: bool, solids: Sequence[Solid]
) -> VectorField:
    """`regress` for (n, 3) values of one instant, whose uncertainty is not known."""
    field = regress(choose([Samples(places, values)], divergence_free, solids), grid, flag, solids)
    return without_divergence(field) if divergence_free else field


def check_enough(count: int) -> None:
    if count <= NEIGHBOURS:
        raise NoMatchError(f"{count} matched particles are too few for a field")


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
    check_enough(len(places))
    flag = flag_nodes(places[None], places[:0] if unmatched is None else unmatched, places[:0], grid, solids)
    return field_through(places, displacements, grid, flag, divergence_free, solids)
