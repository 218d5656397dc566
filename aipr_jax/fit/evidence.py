"""How far each fitted particle stands clear of the noise and of its neighbours.

Light is in typical particles' peaks. The constants were set by trial on synthetic scenes.
"""

import numpy as np

from aipr_jax.fit.rig import FitRig
from aipr_jax.fit.state import State

BRIGHT = 0.5  # brightness from which a particle is trusted to show what the cameras do
WHOLLY_VISIBLE = 0.9  # share of a spot that lies on usable pixels
_DIMMEST = 0.06  # brightness that is kept
# Standard deviations of the noise by which a particle must stand clear; and so many more where all is sparse, since
# there are then far more empty places at which noise can pass for a particle.
_CLEAR, _SPARSE_CLEAR = 4, 3  # over all cameras
_CLEAR_IN_EACH, _SPARSE_CLEAR_IN_EACH = 2, 1
_COVERED = 1.5  # times the light of others under a particle: the share of the strictness that applies to it
_ALIKE, _ALIKE_FLICKERS = 0.4, 3.6  # a camera must show this share of a particle, or so many flicker spreads less
# These bring the stated uncertainty to the true errors: a factor on its variance, and that factor's rise for each
# unit of crowding and of others' light.
_VARIANCE_FACTOR, _OVERLAP_VARIANCE = 1.2, 15.0


def model_error(state: State, rig: FitRig) -> float:
    """The rms residual that noise does not account for, as a share of the light."""
    return float(np.sqrt(max(state.misfit - np.mean(rig.noise**2), 0) / max(state.light, 1e-12)))


def survivors(state: State, rig: FitRig, strictness: float | np.ndarray) -> np.ndarray:
    """(n,) which particles stand clear of the noise and, under others' light, are brighter than `strictness`."""
    seen = state.seen
    noise = 1 / np.sqrt((seen / rig.brightness_noise[:, None] ** 2).sum(0, dtype=np.float32) + 1e-12)
    others = (np.minimum(state.others, 1) * seen).sum(0) / np.maximum(seen.sum(0), 1)
    clear = np.maximum((_CLEAR + _SPARSE_CLEAR * rig.sparseness) * noise, _DIMMEST)
    return state.particles.brightness > np.maximum(clear, strictness * np.minimum(1, _COVERED * others))


def needed_by_every_camera(state: State, rig: FitRig, flicker_spread: float) -> np.ndarray:
    """(n,) which particles show above the noise, and about equally bright, in every camera that sees them."""
    noise, doubt = rig.brightness_noise[:, None], model_error(state, rig) * state.others
    clear = state.wanted > (_CLEAR_IN_EACH + _SPARSE_CLEAR_IN_EACH * rig.sparseness) * noise
    alike = state.wanted + noise > min(_ALIKE, np.exp(-_ALIKE_FLICKERS * flicker_spread)) * state.particles.brightness
    significant = state.particles.brightness * np.sqrt((state.seen / (noise**2 + doubt**2)).mean(0)) > _CLEAR
    partly_hidden = state.descent.projections.visible < WHOLLY_VISIBLE
    return ((clear & alike) | partly_hidden).all(0) & (significant | ~state.well_seen)


def uncertainty(state: State, rig: FitRig) -> np.ndarray:
    """(n, 3) standard deviation of the positions, in the fit's units.

    A pixel's variance s² is carried through the fit of a lone particle, as s² (JᵀJ)⁻¹ with J the derivatives of its
    spots by its position, then raised for the neighbours that it overlaps. The cameras' disparity is added.
    """
    projections, seen = state.descent.projections, state.seen
    views = np.maximum(seen.sum(0), 1)
    others = (state.others * seen).sum(0) / views
    light = np.minimum(state.particles.brightness + others, rig.ceiling)
    noise = min(np.mean(rig.noise**2), 2 * state.misfit)
    pixel_variance = noise + (model_error(state, rig) * light) ** 2 / 2
    kept = (state.stiffness.shift / (np.pi / 2 * state.sigma.prod(0))).mean((0, 1))  # what sharpening leaves of a spot
    overlap = 1 + _OVERLAP_VARIANCE * rig.crowding * others
    alone = (
        np.einsum("iin->in", projections.compliance)
        * kept
        / np.minimum(state.particles.brightness, 2 * rig.ceiling) ** 2
    )
    bright = state.well_seen & (state.particles.brightness > BRIGHT)
    disparity_variance = (state.particles.disparity[..., bright] ** 2).sum() / max((2 * views[bright] - 3).sum(), 1)
    disparity = disparity_variance * np.diag(np.linalg.inv(rig.metric.T @ rig.metric))[:, None] / views
    return np.sqrt(_VARIANCE_FACTOR * pixel_variance * overlap * alone + disparity).T
