"""Scores against a known truth."""

from dataclasses import dataclass

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.spatial import KDTree


@jax.jit
def quality(volume: Array, truth: Array) -> Array:
    """The quality factor Q (AI-PR eq. 13): the cosine between two volumes, and 0 if either is empty."""
    chex.assert_equal_shape([volume, truth])

    def products(planes: tuple[Array, Array]) -> Array:
        a, b = (plane.astype(jnp.float32) / jnp.maximum(peak, 1e-30) for plane, peak in zip(planes, peaks, strict=True))
        return jnp.stack([(a * b).sum(), (a * a).sum(), (b * b).sum()])

    peaks = abs(volume).max(), abs(truth).max()  # scaled first, so that squares neither overflow nor vanish
    cross, own, true = jax.lax.map(products, (volume, truth)).sum(0)
    return cross / jnp.maximum(jnp.sqrt(own) * jnp.sqrt(true), 1e-30)


@dataclass(frozen=True)
class ParticleScore:
    true_index: np.ndarray  # (m,)
    found_index: np.ndarray  # (m,)
    found: float  # share of the true particles that are matched
    ghosts: float  # share of the reported particles that are not
    error: float  # mean distance of the matches


def match_particles(found: np.ndarray, true: np.ndarray, radius: float) -> ParticleScore:
    """Pairs (n, 3) points one to one within `radius`, nearest first. A second report of a particle is a ghost."""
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
