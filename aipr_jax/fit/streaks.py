"""Particles that move during the exposure. A streak is drawn as a spot whose covariance has gained s sᵀ.

s is `FitParticles.streak` in the image: the particle's step from frame to frame, times the exposure's share of that
time, over √12.
"""

import numpy as np
from scipy.spatial import KDTree

from aipr_jax.fit.model import FitParticles
from aipr_jax.fit.state import State

NO_EXPOSURE = 0.01  # share of the time between frames; too short to show, but the streaks keep their directions
_SIGNIFICANT = 4  # standard errors from which a first exposure is believed
_SAMPLE = 5000  # particles, which are plenty for one number


def streak_of(velocity: np.ndarray, exposure: float) -> np.ndarray:
    """(3, n) from steps per frame."""
    return (velocity * exposure / np.sqrt(12)).astype(np.float32)


def like_neighbours(new: FitParticles, others: FitParticles) -> FitParticles:
    """Each with the streak of the nearest of the others."""
    if not others.streak.any():
        return new
    known = others.take(slice(None, None, 1 + len(others.hold) // (4 * _SAMPLE)))
    return new._replace(streak=known.streak[:, KDTree(known.position.T, balanced_tree=False).query(new.position.T)[1]])


def learn_exposure(state: State, exposure: float) -> float:
    """One Gauss-Newton step from the `exposure` that the streaks were drawn with.

    It goes by how the spots' elongations differ with their velocities, since what they share may be the optics'.
    """
    which = np.flatnonzero((state.particles.hold > 0) & state.seen.all(0))
    if not len(which := which[:: 1 + len(which) // _SAMPLE]):
        return exposure
    slope, moments = state.descent.projections.slope[..., which], state.descent.moments
    u, v = np.einsum("aicn,in->acn", slope, state.particles.streak[:, which] / exposure) / state.sigma[..., which]
    scale = state.peak[:, which] * state.stiffness.size[:, which] / 2
    missed = np.stack([moments.spread[0] - moments.spread[1], 2 * moments.twist])[..., which] / scale
    weight, change = np.minimum(state.peak[:, which], 2) ** 2, np.stack([(u * u - v * v) / 2, u * v])
    missed, change = (
        own - np.average(own, -1, weight + 0 * own, keepdims=True) for own in (missed.clip(-1, 1), change)
    )
    information = (weight * change**2).sum() + 1e-12
    step, error = (weight * change * missed).sum(), np.linalg.norm(weight * change * missed)
    if exposure == NO_EXPOSURE and step < _SIGNIFICANT * error:
        return exposure
    return float(np.sqrt(np.clip(exposure**2 + step / information, NO_EXPOSURE**2, 1)))
