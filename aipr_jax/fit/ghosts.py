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

_AT_ONCE = 512  # particles, whose layers then stay in the cache
_LAYERS = 3  # dense ones, with ReLU between them
_FAR = 4.0  # standard deviations beyond which the evidence is cut off, so that nothing is extrapolated
# The weights were trained with these, and with the floors of the logarithms in `describe`, each of which is about the
# smallest value that means anything. A change to any of them needs new weights.
_WANTED_RANGE = -1, 2  # of the brightness that one camera shows, over the particle's
_UNSEEN_OTHERS = 9  # typical peaks of others' light, for a camera that does not see the particle
_FURTHEST, _OVERLAPPING = 12, 4  # to the nearest particle: pixels up to which it is told, and sigmas for its brightness
_INDEPENDENCE_RANGE = 0.6, 1.1
_MOST_VIEWS = 5  # more cameras count as so many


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
        np.where(seen, wanted, _WANTED_RANGE[1]).min(0).clip(*_WANTED_RANGE),
        log(mean((wanted - 1) ** 2), floor=1e-4),
        log(mean(state.others), floor=0.02),
        log(np.where(seen, state.others, _UNSEEN_OTHERS).min(0), floor=0.02),
        log(mean(shift), floor=1e-5),
        log(mean(shape), floor=1e-5),
        log(mean(left), floor=1e-3),
        log(mean((particles.disparity**2).sum(0)), floor=1e-4),
        log(mean(particles.flicker**2), floor=1e-3),
        np.where(seen, particles.flicker, 0).min(0),
        particles.size,
        log(np.linalg.norm(sigma, axis=1), floor=0.01),
        log(np.minimum(distance[:, 0], _FURTHEST) / rig.sigma, floor=0.3),
        np.log(neighbour / brightness) * (distance[:, 0] < _OVERLAPPING * rig.sigma),
        mean(state.descent.projections.visible),
        np.minimum(views, _MOST_VIEWS),
        len(seen) - views > 0,
    ]
    counted = brightness[state.well_seen] if state.well_seen.any() else np.ones(1)
    low, middle, high = np.log(np.quantile(counted, [0.1, 0.5, 0.9]))
    frame = [
        np.clip(independence, *_INDEPENDENCE_RANGE),
        np.clip(state.independence, *_INDEPENDENCE_RANGE),
        log(model_error(state, rig), floor=0.02),
        log(state.misfit_share, floor=0.005),
        log(rig.noise.mean(), floor=0.005),
        log(rig.crowding, floor=0.005),
        log(len(particles.brightness) / rig.expected_count, floor=0.05),
        log(1 - survived, floor=0.005),
        np.log(rig.sigma),
        np.log(np.linalg.cond(rig.metric)),
        min(len(seen), _MOST_VIEWS),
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
    parts = np.array_split(evidence, 1 + len(evidence) // _AT_ONCE)
    return np.concatenate([expit(ghost_logits(weights, own)).mean(0) for own in parts])
