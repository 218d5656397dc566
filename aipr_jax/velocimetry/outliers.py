"""The normalised median test (Westerweel and Scarano 2005). Displacements are in voxels.

With m the median of a vector u's neighbours uᵢ, it tests |u − m| / (median |uᵢ − m| + ε).
"""

from collections.abc import Callable, Sequence

import numpy as np
from scipy.spatial import KDTree

from aipr_jax.geometry.solids import Solid
from aipr_jax.parallel import cores, in_threads
from aipr_jax.velocimetry.neighbours import nearest

_NOISE = 0.1  # voxels: the paper's ε
_ON_A_GRID = 2.5  # scatters; a little over the paper's 2, which is for single components
_VECTORS_AT_ONCE = 4000  # whose neighbours stay in the cache
MEDIAN_TEST = 4  # scatters of the neighbours, for single particles
_COMPANY = 16  # neighbours among which one may depart from the rest likewise
_LIKEWISE = 0.95, 0.5  # that is, with at least this cosine, and this share of the way


def median_of(values: np.ndarray) -> np.ndarray:
    """Along axis 0 without the NaNs, and several times faster than `nanmedian`."""
    ordered, count = np.sort(values, 0), np.isfinite(values).sum(0, keepdims=True)
    lower, upper = (np.take_along_axis(ordered, at // 2, 0)[0] for at in (np.maximum(count - 1, 0), count))
    return (lower + upper) / 2


def normalised_residual(vectors: np.ndarray, neighbours: np.ndarray) -> np.ndarray:
    """How far (..., 3) vectors lie from the median of their (k, ..., 3) neighbours, in units of those ones' scatter."""
    middle = median_of(neighbours)
    return np.linalg.norm(vectors - middle, axis=-1) / (
        median_of(np.linalg.norm(neighbours - middle, axis=-1)) + _NOISE
    )


def moving_alone(places: np.ndarray, shifts: np.ndarray, solids: Sequence[Solid]) -> np.ndarray:
    """(n,) which of the (n, 3) shifts fail the test, with no neighbour that departs likewise, as one would in a jet."""
    if len(places) <= _COMPANY:
        return np.zeros(len(places), bool)
    around = shifts[nearest(KDTree(places), places, _COMPANY, solids, skip=1)[1].T]
    alone = normalised_residual(shifts, around) > MEDIAN_TEST
    middle = median_of(around[:, alone])
    own, others = shifts[alone] - middle, around[:, alone] - middle
    length = np.linalg.norm(own, axis=-1)
    along = (own * others).sum(-1) / length
    likewise = (along > _LIKEWISE[0] * np.linalg.norm(others, axis=-1)) & (along > _LIKEWISE[1] * length)
    alone[alone] = ~likewise.any(0)
    return alone


def grid_neighbours(vectors: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """Of a (z, y, x, 3) field, a function from (n,) flat indices to their (26, n, 3) neighbours; NaN outside."""
    padded = np.pad(vectors.astype(np.float32), [(1, 1)] * 3 + [(0, 0)], constant_values=np.nan)
    steps = np.ravel_multi_index(np.indices((3, 3, 3)).reshape(3, -1), padded.shape[:3])

    def around(indices: np.ndarray) -> np.ndarray:
        corner = np.ravel_multi_index(np.unravel_index(indices, vectors.shape[:3]), padded.shape[:3])
        return padded.reshape(-1, 3).take(corner + np.delete(steps, 13)[:, None], 0)

    return around


def median_test(vectors: np.ndarray, threshold: float = _ON_A_GRID) -> np.ndarray:
    """(z, y, x) true on the outliers of a (z, y, x, 3) field."""
    flat, around = vectors.reshape(-1, 3), grid_neighbours(vectors)
    chunks = np.array_split(np.arange(len(flat)), 1 + len(flat) // _VECTORS_AT_ONCE)
    residuals = in_threads(lambda chunk: normalised_residual(flat[chunk], around(chunk)), chunks, cores())
    return np.concatenate(list(residuals)).reshape(vectors.shape[:3]) > threshold
