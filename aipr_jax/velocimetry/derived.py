"""What follows from a vector field. Derivatives are per unit of its grid's length."""

import numpy as np

from aipr_jax.geometry.vectors import VectorField


def gradient(field: VectorField) -> np.ndarray:
    """(z, y, x, 3, 3), with [i, j] the slope of component i along axis j.

    It is the fitted field's own if there is one, and else of central differences, or one-sided ones beside a gap.
    """
    if field.gradient is not None:
        return field.gradient
    slopes = []
    for axis in (2, 1, 0):
        steps = np.diff(field.vectors, axis=axis, prepend=np.nan, append=np.nan) / field.grid.voxel_size
        before, after = np.delete(steps, -1, axis), np.delete(steps, 0, axis)
        slopes.append(np.where(np.isnan(before), after, np.where(np.isnan(after), before, (before + after) / 2)))
    return np.stack(slopes, -1)


def vorticity(field: VectorField) -> np.ndarray:
    """(z, y, x, 3) curl, taking the axes as right-handed."""
    slopes = gradient(field)
    return (slopes - slopes.mT)[..., [2, 0, 1], [1, 2, 0]]


def q_criterion(field: VectorField) -> np.ndarray:
    """(z, y, x) half of the squared rotation minus the squared strain; positive in a vortex."""
    slopes = gradient(field)
    return -0.5 * (slopes * slopes.mT).sum((-2, -1))


class Moments:
    """The mean and the rms fluctuation of a series of (z, y, x, 3) fields, in constant memory (Welford's method)."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.count = np.zeros(shape, np.int32)
        self._mean, self._squares = np.zeros((2, *shape, 3))

    def add(self, vectors: np.ndarray) -> None:
        present = np.isfinite(vectors).all(-1)
        self.count += present
        off = np.where(present[..., None], vectors - self._mean, 0)
        share = 1 / np.maximum(self.count, 1)[..., None]
        self._mean += off * share
        self._squares += off * off * (1 - share)

    @property
    def mean(self) -> np.ndarray:
        return np.where(self.count[..., None] > 0, self._mean, np.nan)

    @property
    def rms(self) -> np.ndarray:
        """About the mean, over the count; NaN with fewer than two vectors."""
        return np.sqrt(self._squares / np.where(self.count > 1, self.count, np.nan)[..., None])
