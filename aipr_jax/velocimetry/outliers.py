"""The normalised median test (Westerweel and Scarano 2005). Displacements are in voxels."""

import numpy as np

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


def grid_neighbours(vectors: np.ndarray) -> np.ndarray:
    """(z, y, x, 3) to (26, z, y, x, 3); NaN past the faces."""
    padded = np.pad(vectors, [(1, 1)] * 3 + [(0, 0)], constant_values=np.nan)
    depth, rows, columns = vectors.shape[:3]
    return np.stack(
        [
            padded[k : k + depth, j : j + rows, i : i + columns]
            for k, j, i in np.ndindex(3, 3, 3)
            if (k, j, i) != (1, 1, 1)
        ]
    )


def median_test(vectors: np.ndarray, threshold: float = 2.5) -> np.ndarray:
    """(z, y, x) true on the outliers of a (z, y, x, 3) field."""
    return normalised_residual(vectors, grid_neighbours(vectors)) > threshold
