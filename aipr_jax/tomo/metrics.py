"""Scores against a known truth."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.spatial import KDTree

from aipr_jax.tracing import as_floats, check_shape


@jax.jit
def quality(volume: Array, truth: Array) -> Array:
    """The quality factor Q (AI-PR eq. 13): the cosine between two volumes, and 0 if either is empty."""
    check_shape("a volume like the true one,", volume, truth.shape)

    def products(planes: tuple[Array, Array]) -> Array:
        a, b = (plane.astype(jnp.float32) / jnp.maximum(peak, 1e-30) for plane, peak in zip(planes, peaks, strict=True))
        return jnp.stack([(a * b).sum(), (a * a).sum(), (b * b).sum()])

    peaks = abs(volume).max(), abs(truth).max()  # scaled first, so that squares neither overflow nor vanish
    cross, own, true = jax.lax.map(products, (volume, truth)).sum(0)
    return cross / jnp.maximum(jnp.sqrt(own) * jnp.sqrt(true), 1e-30)


@dataclass(frozen=True)
class ParticleScore:
    """How reported particles compare with the true ones."""

    true_index: np.ndarray  # (m,)
    found_index: np.ndarray  # (m,)
    found: float  # share of the true particles that are matched
    ghosts: float  # share of the reported particles that are not
    error: float  # mean distance of the matches


def match_particles(found: np.ndarray, true: np.ndarray, radius: float) -> ParticleScore:
    """Pairs (n, 3) points one to one within `radius`, nearest first. A second report of a particle is a ghost.

    >>> score = match_particles([[0.1, 0, 0], [5, 5, 5]], [[0, 0, 0]], radius=1)
    >>> score.found, score.ghosts, score.error
    (1.0, 0.5, 0.1)
    """
    found, true = as_floats("found points", found, (None, 3)), as_floats("true points", true, (None, 3))
    pairs = np.sort(KDTree(true).sparse_distance_matrix(KDTree(found), radius, output_type="ndarray"), order="v")
    partner: dict[int, int] = {}
    taken: set[int] = set()
    for i, j, _ in pairs.tolist():
        if i not in partner and j not in taken:
            partner[i] = j
            taken.add(j)
    true_index, found_index = np.array(list(partner.items()), int).reshape(-1, 2).T
    distance = np.linalg.norm(true[true_index] - found[found_index], axis=1)
    return ParticleScore(
        true_index,
        found_index,
        found=len(partner) / max(len(true), 1),
        ghosts=(len(found) - len(partner)) / max(len(found), 1),
        error=float(distance.mean()) if partner else float("nan"),
    )
