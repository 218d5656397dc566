"""What the assimilation gives for an instant."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Verdict:
    """Whether the equations describe the flow in one window of frames. A figure that could not be had is NaN."""

    error: float  # rms length by which the velocity misses tracks that were left out, their own noise included
    plain_error: float  # the plain field's, at the same tracks
    unbalanced: float  # rms of the force that neither pressure nor viscosity explains, over that of the forces
    viscosity: float  # the kinematic viscosity that fits the tracks best
    doubt: str  # a sentence for the user; empty if the equations hold


@dataclass(frozen=True)
class Assimilated:
    """Float32 fields on nodes, in the tracks' units. Sigmas are standard uncertainties.

    The velocity and its gradient are NaN where the plain field should stand: far from particles, in solids, beside thin
    ones, and everywhere if it predicts left-out tracks better. The pressure is all NaN if the verdict withholds it.
    """

    t: float
    velocity: np.ndarray  # (z, y, x, 3)
    velocity_sigma: np.ndarray  # (z, y, x, 3)
    gradient: np.ndarray  # (z, y, x, 3, 3), with du_i/dx_j at [i, j]
    vorticity_sigma: np.ndarray  # (z, y, x, 3)
    pressure: np.ndarray  # (z, y, x), with a mean of zero
    pressure_sigma: np.ndarray  # (z, y, x)
    verdict: Verdict
