"""A smooth field through scattered displacements, by Gaussian-process regression on each place's nearest ones.

The length scale and the noise are those that best predict displacements which were left out.
"""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import solve_triangular
from scipy.spatial import KDTree

from aipr_jax.errors import NoMatchError
from aipr_jax.geometry.grid import Grid
from aipr_jax.geometry.vectors import Flag, VectorField, node_points
from aipr_jax.velocimetry.solenoidal import without_divergence
from aipr_jax.velocimetry.tracking import NEIGHBOURS, particle_spacing

_NEAREST = 40
_CHUNK = 256  # places per call, so that any number of them shares one compilation
_LENGTHS = (1.2, 1.8, 2.7, 4.0)  # particle spacings
_NOISES = (3e-4, 2e-3, 1e-2, 5e-2, 0.3, 2.0)  # variances, as a share of the field's


def _covariance(first: Array, second: Array, solenoidal: bool) -> Array:
    """Between (n, 3) and (m, 3) places: a rational quadratic on top of a uniform flow and a uniform gradient.

    (1, n, m) for each component alike, or (1, 3n, 3m) for the same without divergence.
    """
    apart, trend = first[:, None] - second, 1 + first @ second.T
    squared = (apart * apart).sum(-1)
    q = 1 / (1 + squared / 2)
    if not solenoidal:
        return (q + trend)[None]
    along = (q**3)[..., None, None] * apart[..., :, None] * apart[..., None, :]
    full = (q * q * (1 - q * squared) + trend)[..., None, None] * jnp.eye(3) + along
    return (
        (full - first[:, None, :, None] * second[:, None, :] / 3).transpose(2, 0, 3, 1).reshape(1, 3 * len(first), -1)
    )


def _estimate(places: Array, values: Array, real: Array, targets: Array, noise: Array, solenoidal: bool) -> Array:
    """(2, m, 3) mean and sigma at (m, 3) targets from (k, 3) places and values, of which some are `real`."""
    count = real.sum()
    middle = real @ places / count
    places, targets, mean = (places - middle) * real[:, None], targets - middle, real @ values / count
    gradient = jnp.linalg.solve(places.T @ places + 1e-4 * (places**2).sum() * jnp.eye(3), places.T @ (values - mean))
    gradient -= solenoidal * jnp.trace(gradient) / 3 * jnp.eye(3)
    left, own_noise = ((values - mean - places @ gradient) * real[:, None]).T, jnp.where(real > 0, noise[:, None], 1e8)
    if solenoidal:
        left, own_noise = left.reshape(1, -1), own_noise.reshape(1, -1)
    factor = jnp.linalg.cholesky(_covariance(places, places, solenoidal) + jax.vmap(jnp.diag)(own_noise))
    between = jnp.repeat(_covariance(places, targets, solenoidal), len(left), 0)
    solved = solve_triangular(factor, jnp.concatenate([left[..., None], between], -1), lower=True)
    prior = jnp.diagonal(_covariance(targets, targets, solenoidal)[0])
    white, reach = solved[..., :1], solved[..., 1:]
    variance = (white**2).sum(1) / (count * (3 if solenoidal else 1) - 4) * jnp.maximum(prior - (reach**2).sum(1), 0)
    change, sigma = ((reach * white).sum(1).reshape(3, -1).T, jnp.sqrt(variance).reshape(3, -1).T)
    return jnp.stack([mean + targets @ gradient + change, sigma])


@jax.jit(static_argnames="solenoidal")
def _estimate_chunk(places: Array, values: Array, real: Array, targets: Array, noise: Array, solenoidal: bool) -> Array:
    with jax.default_matmul_precision("highest"):
        return jax.vmap(lambda *own: _estimate(*own, noise, solenoidal))(places, values, real, targets)  # type: ignore[call-arg]


def _interpolate(
    tree: KDTree,
    values: np.ndarray,
    targets: np.ndarray,
    length: float,
    noise: np.ndarray,
    solenoidal: bool,
    skip: int = 0,
) -> np.ndarray:
    """(2, n, m, 3) mean and sigma for n groups of m targets, each from the neighbours of its middle but for `skip`."""
    results = []
    for start in range(0, len(targets), _CHUNK):
        own = np.resize(targets[start : start + _CHUNK], (_CHUNK, *targets.shape[1:]))
        middle = own.mean(1, keepdims=True)
        distance, near = tree.query(middle[:, 0], range(1 + skip, _NEAREST + 1 + skip))
        near = np.minimum(near, len(values) - 1)
        arrays = (
            (tree.data[near] - middle) / length,
            values[near],
            np.isfinite(distance),
            (own - middle) / length,
            noise,
        )
        results.append(_estimate_chunk(*map(np.float32, arrays), solenoidal))
    return np.concatenate(results)[: len(targets)].swapaxes(0, 1)


def _choose(tree: KDTree, values: np.ndarray, spacing: float, solenoidal: bool) -> tuple[float, np.ndarray]:
    sample = np.random.default_rng(0).permutation(len(values))[:_CHUNK]
    errors = np.zeros((len(_LENGTHS), len(_NOISES), 3))
    for (i, length), (j, noise) in itertools.product(enumerate(_LENGTHS), enumerate(_NOISES)):
        mean, _ = _interpolate(
            tree, values, tree.data[sample, None], length * spacing, np.full(3, noise), solenoidal, 1
        )
        errors[i, j] = np.nan_to_num(abs(mean[:, 0] - values[sample]).mean(0), nan=np.inf)
    best = errors.min(1).sum(1).argmin()
    return _LENGTHS[best] * spacing, np.array(_NOISES)[errors[best].argmin(0)]


def _support(tree: KDTree, nodes: np.ndarray, spacing: float) -> tuple[np.ndarray, np.ndarray]:
    """Which of (n, 3) nodes have particles close around, and which lie among particles at all."""
    near_one, among = np.zeros((2, len(nodes)), bool)
    close = np.flatnonzero(np.isfinite(tree.query(nodes, distance_upper_bound=1.5 * spacing, workers=-1)[0]))
    for chunk in np.array_split(close, 1 + len(close) // 100_000):
        distance, near = tree.query(nodes[chunk], NEIGHBOURS, workers=-1)
        one_sided = np.linalg.norm(tree.data[near].mean(1) - nodes[chunk], axis=1) / distance.mean(1)
        on_one = distance[:, 0] < 0.35 * spacing
        among[chunk] = on_one | (one_sided < 0.62)  # it is 0.5 at a flat edge of the cloud
        near_one[chunk] = on_one | ((one_sided < 0.5) & (distance[:, 0] < 1.1 * spacing))
    return near_one, among


def fit_field(
    places: np.ndarray,
    displacements: np.ndarray,
    grid: Grid,
    *,
    divergence_free: bool = False,
    unmatched: np.ndarray | None = None,
) -> VectorField:
    """Vectors at the nodes of `grid`, from (n, 3) displacements at (n, 3) places, all in its unit.

    Nodes outside the cloud of places get none. They are rejected where `unmatched` particles lie, and else masked.
    """
    if len(places) <= NEIGHBOURS:
        raise NoMatchError(f"{len(places)} matched particles are too few for a field")
    tree, spacing, nodes = KDTree(places), particle_spacing(places), node_points(grid).reshape(-1, 3)
    near_one, among = _support(tree, nodes, spacing)
    length, noise = _choose(tree, displacements, spacing, divergence_free)
    side = 2 if grid.voxel_size < 1.2 * spacing else 1  # nodes that lie close together share their neighbours
    index = np.stack(np.unravel_index(np.flatnonzero(among), grid.shape), 1)
    blocks = np.unique(np.ravel_multi_index((index // side * side).T, grid.shape))
    groups = np.stack(np.unravel_index(blocks, grid.shape), 1)[:, None] + np.array(list(np.ndindex(side, side, side)))
    result = np.full((2, *np.add(grid.shape, 1), 3), np.nan)
    if len(groups):
        found = _interpolate(tree, displacements, grid.to_world(groups[..., ::-1]), length, noise, divergence_free)
        result[:, *np.moveaxis(groups, -1, 0)] = found
    vectors, sigma = result[:, :-1, :-1, :-1]
    field = VectorField(grid, vectors, sigma, np.where(near_one, Flag.MEASURED, Flag.FILLED).reshape(grid.shape))
    lost = among & np.isnan(vectors).any(-1).ravel()
    if unmatched is not None and len(unmatched):
        lost[~among] = KDTree(unmatched).query(nodes[~among], distance_upper_bound=0.7 * spacing)[0] < np.inf
    field = field.flagged(~among.reshape(grid.shape), Flag.MASKED).flagged(lost.reshape(grid.shape), Flag.REJECTED)
    return without_divergence(field) if divergence_free else field
