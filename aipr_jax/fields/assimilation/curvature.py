"""Scales the unknowns by the curvature that the objective would have if particles and eddies were spread evenly.

That is one small matrix over the polynomials in time for each mode, and modes of like wavenumber share theirs.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from aipr_jax.fields.assimilation.basis import FILTER, Axis
from aipr_jax.fields.assimilation.spectrum import Spectrum

_CLASSES = 30, 5  # to a factor of e, in the wavenumber of the prior and in that of the derivatives
# Of the layer at a surface:
_LAYER_CUTOFF = 1.0  # radians a cell, of its finest waves
_LAYER_SLOPE = 1.0  # a cell, at which the logarithm of its envelope falls
_LAYER_SHARE = 0.12  # of the depth of such a wave that the envelope leaves in the fluid
_LAYER_VARIANCE = 4.0  # times that of the flow at large, as found best at a sphere


class Scaling(NamedTuple):
    """Matrices (b, b, mz, my, mx). The white unknowns are those whose prior has unit variance."""

    to_potential: np.ndarray
    to_white: np.ndarray
    from_white: np.ndarray
    prior: np.ndarray  # (b, mz, my, mx) the weight of the scaled unknowns' squares


class Curvature:
    """Of one part of the potential, whose polynomials in time have the (frames, b) `value`."""

    def __init__(self, axes: Sequence[Axis], value: np.ndarray, spectrum: Spectrum, *, is_layer: bool):
        # A mode's mean square slope is above k², because it does not level off at the faces.
        waves, slopes = [axis.k**2 for axis in axes], [((axis.derivative @ axis.modes) ** 2).sum(0) for axis in axes]
        squares = np.stack([sum(np.ix_(*own[::-1])) for own in (waves, slopes)], -1).clip(min(k[1] for k in waves))
        self.share, boost, across = 1.0, 1.0, 0.0
        if is_layer:
            self.share, boost, across = _LAYER_SHARE, _LAYER_VARIANCE, _LAYER_SLOPE**2
            squares = squares[*(slice((axis.k < _LAYER_CUTOFF).sum()) for axis in axes[::-1])] + [0, across]
        classes = np.rint(np.log(squares) / 2 * _CLASSES).astype(int)
        _, first, which = np.unique(classes @ [1000, 1], return_index=True, return_inverse=True)
        self.which = which.reshape(squares.shape[:3])  # (mz, my, mx) each mode's class
        self.k, self.steepness = np.exp(classes.reshape(-1, 2)[first] / _CLASSES).T

        # A curl's component has two thirds of k² times the potential's variance.
        variance = boost * 1.5 * (2 * np.pi) ** 3 * spectrum.density(self.k) / (self.k**2 + across)
        frames = np.arange(len(value))
        memory = spectrum.memory(self.k, frames[:, None] - frames) + 1e-9 * np.eye(len(value))
        self.root = np.sqrt(variance)[:, None, None] * np.linalg.cholesky(value.T @ memory @ value)

    def scaling(self, data: float, equations: float, slope: np.ndarray, viscosity: float, speed: float) -> Scaling:
        """For the weights that fall to a cell and a frame, from the particles and from the equations.

        `slope` is that of the objective's `Problem`, and `speed` the rms of a component of the velocity.
        """
        k2, unit = self.steepness[:, None, None] ** 2, np.eye(len(slope))
        change = slope + viscosity * k2 * unit
        filtered = equations * k2 * np.exp(-((self.k[:, None, None] * FILTER) ** 2))
        curvature = self.share * k2 * (data * unit + filtered * (change.mT @ change + k2 * speed**2 * unit))
        values, vectors = np.linalg.eigh(self.root.mT @ curvature @ self.root)
        total = 1 + values.clip(0)
        to_white = vectors / np.sqrt(total[:, None])
        parts = self.root @ to_white, to_white, vectors.mT * np.sqrt(total[..., None]), 1 / total
        return Scaling(*(np.moveaxis(part, 0, -1).astype(np.float32).take(self.which, -1) for part in parts))
