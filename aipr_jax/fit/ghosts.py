"""The chance that a fitted particle is a ghost, from a small network that has seen fits to many kinds of scene.

`experiments/train_ghost_model.py` makes its weights. It sees no image, only the evidence of `describe`, so that it
carries over to rigs that it has not met. A ghost is a particle with no true one within a pixel, or a spot's sigma.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy.spatial import KDTree
from scipy.special import expit

from aipr_jax.fit.evidence import model_error
from aipr_jax.fit.model import Optics
from aipr_jax.fit.rig import FitRig
from aipr_jax.fit.state import State

_LAYERS = 3
_FAR = 4.0  # standard deviations beyond which the evidence is cut off, so that nothing is extrapolated


def describe(
    state: State, rig: FitRig, optics: Optics, sigma: np.ndarray, independence: float, survived: float
) -> np.ndarray:
    """(n, k) evidence on each particle, and on the frame as a whole.

    Args:
        state: after the last descent.
        rig: with this frame's seeding.
        optics: as learned.
        sigma: (n, 3) the positions' uncertainty, in the fit's units.
        independence: `State.independence` before the last prunings.
        survived: the share of the particles that outlasted those.
    """
    particles, seen, moments = state.particles, state.seen, state.descent.moments
    views, brightness = np.maximum(seen.sum(0), 1), np.maximum(particles.brightness, 1e-3)

    def mean(values: Any) -> np.ndarray:
        return (values * seen).sum(0) / views

    def log(values: Any, floor: float) -> Any:
        return np.log(np.maximum(values, 0) + floor)

    wanted, peak = state.wanted / brightness, np.maximum(state.peak, 1e-3)
    shift = ((moments.shift / state.stiffness.shift / peak) ** 2).sum(0)
    shape = ((moments.spread**2).sum(0) + moments.twist**2) / (state.stiffness.size * peak) ** 2
    left = abs(state.at_spots(state.descent.residual))
    places = (rig.metric @ particles.position).T
    distance, near = KDTree(places, balanced_tree=False).query(places, [2], workers=-1)
    neighbour = np.r_[brightness, 1][near[:, 0]]
    own = [
        np.log(brightness),
        np.where(seen, wanted, 2).min(0).clip(-1, 2),
        log(mean((wanted - 1) ** 2), 1e-4),
        log(mean(state.others), 0.02),
        log(np.where(seen, state.others, 9).min(0), 0.02),
        log(mean(shift), 1e-5),
        log(mean(shape), 1e-5),
        log(mean(left), 1e-3),
        log(mean((particles.disparity**2).sum(0)), 1e-4),
        log(mean(particles.flicker**2), 1e-3),
        np.where(seen, particles.flicker, 0).min(0),
        particles.size,
        log(np.linalg.norm(sigma, axis=1), 0.01),
        np.log(np.minimum(distance[:, 0], 12) / rig.sigma + 0.3),
        np.log(neighbour / brightness) * (distance[:, 0] < 4 * rig.sigma),
        mean(state.descent.projections.visible),
        np.minimum(views, 5),
        len(seen) - views > 0,
    ]
    counted = brightness[state.well_seen] if state.well_seen.any() else np.ones(1)
    low, middle, high = np.log(np.quantile(counted, [0.1, 0.5, 0.9]))
    frame = [
        np.clip(independence, 0.6, 1.1),
        np.clip(state.independence, 0.6, 1.1),
        log(model_error(state, rig), 0.02),
        log(state.misfit_share, 0.005),
        log(rig.noise.mean(), 0.005),
        log(rig.crowding, 0.005),
        log(len(particles.brightness) / rig.expected_count, 0.05),
        log(1 - survived, 0.005),
        np.log(rig.sigma),
        np.log(np.linalg.cond(rig.metric)),
        min(len(seen), 5),
        middle,
        middle - low,
        high - middle,
        *np.log([optics.size_spread, optics.flicker_spread, optics.disparity_spread]),
    ]
    return np.column_stack([*own, np.broadcast_to(frame, (len(views), len(frame)))]).astype(np.float32)


def ghost_logits(weights: Mapping[str, Any], evidence: Any) -> Any:
    """(members, n) for each member of the ensemble. For NumPy and JAX arrays alike."""
    values = ((evidence - weights["mean"]) / weights["scale"]).clip(-_FAR, _FAR)
    for layer in range(_LAYERS):
        values = values.clip(0) if layer else values
        values = values @ weights[f"kernel_{layer}"] + weights[f"bias_{layer}"]
    return values[..., 0]


def ghost_chances(weights: Mapping[str, np.ndarray], evidence: np.ndarray) -> np.ndarray:
    """(n,) from the (n, k) result of `describe`."""
    return expit(ghost_logits(weights, evidence)).mean(0)
