"""The normalised median test (Westerweel and Scarano 2005). Displacements are in voxels."""

from collections.abc import Callable

import numpy as np

from aipr_jax.parallel import cores, in_threads

_NOISE = 0.1  # voxels


def median_of(values: np.ndarray) -> np.ndarray:
    """Along axis 0 without the NaNs, and several times faster than `nanmedian`."""
    ordered, count = np.sort(values, 0), np.isfinite(values).sum(0, keepdims=True)
    return (np.take_along_axis(ordered, np.maximum(count - 1, 0) // 2, 0) + np.take_along_axis(ordered, count // 2, 0))[
        0
    ] / 2


def normalised_residual(vectors: np.ndarray, neighbours: np.ndarray) -> np.ndarray:
    """How far (..., 3) vectors lie from the median of their (k, ..., 3) neighbours, in units of those ones' scatter."""
    middle = median_of(neighbours)
    return np.linalg.norm(vectors - middle, axis=-1) / (
        median_of(np.linalg.norm(neighbours - middle, axis=-1)) + _NOISE
    )


def grid_neighbours(vectors: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """Of a (z, y, x, 3) field, a function from (n,) flat indices to their (26, n, 3) neighbours; NaN outside."""
    padded = np.pad(vectors.astype(np.float32), [(1, 1)] * 3 + [(0, 0)], constant_values=np.nan)
    steps = np.ravel_multi_index(np.indices((3, 3, 3)).reshape(3, -1), padded.shape[:3])

    def around(indices: np.ndarray) -> np.ndarray:
        corner = np.ravel_multi_index(np.unravel_index(indices, vectors.shape[:3]), padded.shape[:3])
        return padded.reshape(-1, 3).take(corner + np.delete(steps, 13)[:, None], 0)

    return around


def median_test(vectors: np.ndarray, threshold: float = 2.5) -> np.ndarray:
    """(z, y, x) true on the outliers of a (z, y, x, 3) field."""
    flat, around = vectors.reshape(-1, 3), grid_neighbours(vectors)
    chunks = np.array_split(np.arange(len(flat)), 1 + len(flat) // 4000)
    residuals = in_threads(lambda chunk: normalised_residual(flat[chunk], around(chunk)), chunks, cores())
    return np.concatenate(list(residuals)).reshape(vectors.shape[:3]) > threshold
