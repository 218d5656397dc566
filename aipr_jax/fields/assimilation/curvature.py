"""Scales the unknowns by the curvature that the objective would have if particles and eddies were spread evenly.

That is one small matrix over the polynomials in time for each mode, and modes of like wavenumber share theirs.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from aipr_jax.fields.assimilation.basis import FILTER, Axis, polynomials
from aipr_jax.fields.assimilation.spectrum import Spectrum

_CLASSES = 30, 5  # to a factor of e, in the wavenumber of the prior and in that of the derivatives


class Scaling(NamedTuple):
    """Matrices (b, b, mz, my, mx). The white unknowns are those whose prior has unit variance."""

    to_potential: np.ndarray
    to_white: np.ndarray
    from_white: np.ndarray
    prior: np.ndarray  # (b, mz, my, mx) the weight of the scaled unknowns' squares


class Curvature:
    def __init__(self, axes: Sequence[Axis], frames: int, spectrum: Spectrum, speed: float):
        """`speed` is the rms of a component of the velocity, relative to the nodes."""
        value = polynomials(frames, np.arange(frames))
        self.value, self.slope, self.speed = value, value.T @ polynomials(frames, np.arange(frames), 1), speed
        # A mode's mean square slope is above k², because it does not level off at the faces.
        waves, slopes = [axis.k**2 for axis in axes], [((axis.derivative @ axis.modes) ** 2).sum(0) for axis in axes]
        squares = np.stack([sum(np.ix_(*own[::-1])).clip(min(k[1] for k in waves)) for own in (waves, slopes)], -1)
        classes = np.rint(np.log(squares) / 2 * _CLASSES).astype(int)
        _, first, which = np.unique(classes @ [1000, 1], return_index=True, return_inverse=True)
        self.which = which.reshape(squares.shape[:3])
        self.k, self.steepness = np.exp(classes.reshape(-1, 2)[first] / _CLASSES).T
        # A curl's component has two thirds of k² times the potential's variance.
        variance = 1.5 * (2 * np.pi) ** 3 * spectrum.density(self.k) / self.k**2
        memory = spectrum.memory(self.k, np.arange(frames)[:, None] - np.arange(frames)) + 1e-9 * np.eye(frames)
        self.root = np.sqrt(variance)[:, None, None] * np.linalg.cholesky(value.T @ memory @ value)

    def scaling(self, data: float, equations: float, viscosity: float) -> Scaling:
        """For the weights that fall to a cell and a frame, from the particles and from the equations."""
        k2, unit = self.steepness[:, None, None] ** 2, np.eye(len(self.slope))
        change = self.slope + viscosity * k2 * unit
        filtered = equations * k2 * np.exp(-((self.k[:, None, None] * FILTER) ** 2))
        curvature = k2 * (data * unit + filtered * (change.mT @ change + k2 * self.speed**2 * unit))
        values, vectors = np.linalg.eigh(self.root.mT @ curvature @ self.root)
        values = values.clip(0)
        to_white = vectors / np.sqrt(1 + values[:, None])
        parts = self.root @ to_white, to_white, vectors.mT * np.sqrt(1 + values[..., None]), 1 / (1 + values)
        return Scaling(*(np.moveaxis(part, 0, -1).astype(np.float32).take(self.which, -1) for part in parts))
