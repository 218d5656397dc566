"""How far each fitted particle stands clear of the noise and of its neighbours."""

import numpy as np

from aipr_jax.fit.rig import FitRig
from aipr_jax.fit.state import State

_DIMMEST = 0.06  # of a typical particle


def model_error(state: State, rig: FitRig) -> float:
    """The rms residual that noise does not account for, as a share of the light."""
    return float(np.sqrt(max(state.misfit - np.mean(rig.noise**2), 0) / max(state.light, 1e-12)))


def survivors(state: State, rig: FitRig, strictness: float) -> np.ndarray:
    """(n,) which particles stand clear of the noise and, under others' light, are brighter than `strictness`."""
    seen = state.seen
    noise = 1 / np.sqrt((seen / rig.brightness_noise[:, None] ** 2).sum(0, dtype=np.float32) + 1e-12)
    others = (np.minimum(state.others, 1) * seen).sum(0) / np.maximum(seen.sum(0), 1)
    # A sparse scene has far more empty places at which noise can pass for a particle.
    clear = np.maximum((4 + 3 * rig.sparseness) * noise, _DIMMEST)
    return state.particles.brightness > np.maximum(clear, strictness * np.minimum(1, 1.5 * others))


def needed_by_every_camera(state: State, rig: FitRig, flicker_spread: float) -> np.ndarray:
    """(n,) which particles each camera that sees them asks for, clearly and at a like brightness."""
    noise, doubt = rig.brightness_noise[:, None], model_error(state, rig) * state.others
    clear = state.wanted > (2 + rig.sparseness) * noise
    alike = state.wanted + noise > min(0.4, np.exp(-3.6 * flicker_spread)) * state.particles.brightness
    significant = state.particles.brightness * np.sqrt((state.seen / (noise**2 + doubt**2)).mean(0)) > 4
    return ((clear & alike) | (state.descent.projections.visible < 0.9)).all(0) & (significant | ~state.well_seen)


def uncertainty(state: State, rig: FitRig) -> np.ndarray:
    """(n, 3) standard deviation of the positions, in the fit's units.

    The pixels' error is carried through the fit of a lone particle, then raised for the neighbours that it overlaps.
    The amount by which the cameras miss one another is added.
    """
    projections, seen = state.descent.projections, state.seen
    views = np.maximum(seen.sum(0), 1)
    others = (state.others * seen).sum(0) / views
    light = np.minimum(state.particles.brightness + others, rig.ceiling)
    noise = min(np.mean(rig.noise**2), 2 * state.misfit)
    pixel_variance = noise + (model_error(state, rig) * light) ** 2 / 2
    kept = (state.stiffness.shift / (np.pi / 2 * state.sigma.prod(0))).mean((0, 1))  # what sharpening leaves of a spot
    crowding = 1 + 1.5 * rig.crowding / 0.1 * others
    alone = (
        np.einsum("iin->in", projections.compliance)
        * kept
        / np.minimum(state.particles.brightness, 2 * rig.ceiling) ** 2
    )
    bright = state.well_seen & (state.particles.brightness > 0.5)
    disparity_variance = (state.particles.disparity[..., bright] ** 2).sum() / max((2 * views[bright] - 3).sum(), 1)
    disparity = disparity_variance * np.diag(np.linalg.inv(rig.metric.T @ rig.metric))[:, None] / views
    return np.sqrt(1.2 * pixel_variance * crowding * alone + disparity).T
