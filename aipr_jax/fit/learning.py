"""Refines what the cameras do to a particle: spot widths, gain, their scatter, and the background."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from aipr_jax.fit.model import SIZE_DIMMING, Frame, Optics, Swarm, optics_terms
from aipr_jax.fit.rig import FitRig
from aipr_jax.fit.state import State
from aipr_jax.imaging.filters import block_reduce, enlarge, gaussian_blur

PRIOR_WEIGHT = 1.5  # the fit absorbs some of each pixel's error, so the misfit understates it
_SAMPLE = 12_000  # particles that are plenty for a few dozen numbers
_UNIFORMITY = 20.0  # a camera is taken to be uniform over its image with the weight of this many particles


def _sample(state: State) -> np.ndarray:
    bright = np.flatnonzero(state.well_seen & (state.swarm.brightness > 0.5))
    return bright[:: len(bright) // _SAMPLE + 1]


def learn_optics(state: State, optics: Optics, image_shape: tuple[int, ...]) -> tuple[Optics, Swarm]:
    """One Gauss-Newton step on widths and gains. Whatever the particles' sizes and glints share moves there too."""
    which, swarm = _sample(state), state.swarm
    if len(which) < 10:
        return optics, swarm
    level, spread = state.fitted.moments.level[:, which], state.fitted.moments.spread[..., which]
    peak, stiff = state.peak[:, which], jax.tree.map(lambda a: a[..., which], state.stiffness)
    terms = np.stack(optics_terms(state.fitted.links.pixel, image_shape), 1)
    weighted = terms[..., which] * (np.minimum(peak, 2) ** 2 * (state.fitted.links.visible[:, which] > 0.9))[:, None]
    prior = np.where(np.arange(terms.shape[1]), _UNIFORMITY, 0)
    normal = weighted @ terms[..., which].mT + np.diag(prior + 3)

    def step(wanted: np.ndarray, present: np.ndarray) -> np.ndarray:
        pull = weighted @ wanted.clip(-1, 1)[..., None] - (prior * present)[..., None]
        return np.linalg.solve(normal, pull)[..., 0].clip(-0.1, 0.1)

    widen = step((spread - SIZE_DIMMING / 2 * level) / (peak * stiff.size / 2), optics.sigma)
    brighten = step(level / (peak * stiff.level) + swarm.glint[:, which], optics.gain) - SIZE_DIMMING / 2 * widen.sum(0)
    brighten -= brighten.mean(0)  # what all cameras share is the particles' own brightness
    size = swarm.size[which].mean()
    widen[..., 0] += size
    glint = swarm.glint - (optics.glint_spread > 0.03) * np.einsum("ctn,ct->cn", terms, brighten)
    learned = optics._replace(sigma=np.float32(optics.sigma + widen), gain=np.float32(optics.gain + brighten))
    return learned, swarm._replace(
        brightness=swarm.brightness * np.exp(-SIZE_DIMMING * size), size=swarm.size - size, glint=glint
    )


def learn_spreads(state: State, optics: Optics, rig: FitRig) -> Optics:
    """How much particles differ in size, and their spots from camera to camera, by MacKay's evidence update.

    It errs low, since freedom that the images do not demand only shelters ghosts.
    """
    which, swarm = _sample(state), state.swarm
    if len(which) < 10:
        return optics
    energy = (state.peak**2 * state.seen)[:, which]

    def spread(
        values: np.ndarray, information: np.ndarray, present: float, limits: tuple[float, float] = rig.spread_range
    ) -> np.float32:
        measured = (information / (information + PRIOR_WEIGHT * state.misfit / present**2)).sum()
        return np.float32(np.clip(0.95 * np.sqrt((values**2).sum() / measured), *limits))

    shared = np.sqrt(1 - 1 / len(energy))  # the mean over cameras goes into the brightness
    slip = swarm.slip[..., which] / np.sqrt(1 - 1.5 / len(energy))  # three of its values go into the position
    slip_information = energy * (state.stiffness.shift[..., which] / state.sigma[..., which] ** 2)
    return optics._replace(
        slip_spread=spread(slip, slip_information, optics.slip_spread, rig.slip_range),
        size_spread=spread(swarm.size[which], (energy * state.stiffness.size[:, which]).sum(0), optics.size_spread),
        glint_spread=spread(
            swarm.glint[:, which] / shared, energy * state.stiffness.level[:, which], optics.glint_spread
        ),
    )


@jax.jit
def learn_background(frame: Frame, model: Array, residual: Array) -> Frame:
    """Moves the smooth part of the residual into the background.

    Only pixels that the model leaves dark count, or a haze of dim ghosts could grow over a sinking background.
    """
    dark = frame.usable * jnp.exp(-10 * model)
    total, weight = gaussian_blur(block_reduce(jnp.stack([residual * dark, dark]), 8, jnp.add, 0), 1.5, 3)
    return replace(frame, signal=frame.signal - enlarge(0.6 * total / (weight + 0.3), 8, model.shape))
