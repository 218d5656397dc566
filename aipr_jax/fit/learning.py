"""Refines what the cameras do to a particle: spot shapes, gain, their scatter, shifts, and the background.

Light is in typical particles' peaks. The constants were set by trial on synthetic scenes.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from aipr_jax.fit.evidence import BRIGHT, WHOLLY_VISIBLE
from aipr_jax.fit.model import SIZE_DIMMING, FitParticles, Frame, Optics, image_terms, volume_terms
from aipr_jax.fit.rig import FitRig
from aipr_jax.fit.state import State
from aipr_jax.geometry.shifts import camera_shifts
from aipr_jax.imaging.filters import block_reduce, enlarge, gaussian_blur

PRIOR_WEIGHT = 1.5  # the fit absorbs some of each pixel's error, so the misfit understates it
_SAMPLE = 12_000  # particles that are plenty for a few dozen numbers
_SHIFT_SAMPLE = 3000  # and for two numbers a camera
_FEWEST = 10  # particles from which anything is learned
_LONGEST_STEP, _LONGEST_TILT_STEP = 0.1, 0.3  # of a logarithm, and of a tilt
_SHIFT_BOOST = 1.5  # neighbours take up some of a spot's miss
_STILL = 0.04  # pixels: cameras that all seem to have moved less are taken to be still
_UNIFORMITY = 20.0  # a camera is taken to be uniform over its image with the weight of this many particles
_DAMPING = 3  # particles' weight that holds each step back
_HEAVIEST = 2  # peak above which a spot gains no more weight
_FLICKERING = 0.03  # flicker spread from which the flickers have taken up a camera's gain, and must hand it back
_CAUTION = 0.95  # factor on a measured spread
_DARK = 10  # per unit of modelled light: a pixel's weight in the background falls by e for a tenth of a peak
_BLOCK, _BLOCK_BLUR, _BLOCK_REACH = 8, 1.5, 3  # pixels in a side of a background block; its blur and cut-off, in blocks
_BACKGROUND_RATE, _BACKGROUND_DAMPING = 0.6, 0.3  # share of the change that is made; dark pixels that hold it back


def _sample(state: State) -> np.ndarray:
    bright = np.flatnonzero(state.well_seen & (state.particles.brightness > BRIGHT))
    return bright[:: len(bright) // _SAMPLE + 1]


def learn_optics(state: State, optics: Optics, rig: FitRig) -> tuple[Optics, FitParticles]:
    """One Gauss-Newton step on shapes and gains. Whatever the particles' sizes and flickers share moves there too."""
    which, particles, projections = _sample(state), state.particles, state.descent.projections
    if len(which) < _FEWEST:
        return optics, particles
    level, _, spread, twist = (moment[..., which] for moment in state.descent.moments)
    peak, stiff = state.peak[:, which], jax.tree.map(lambda a: a[..., which], state.stiffness)
    weight = np.minimum(peak, _HEAVIEST) ** 2 * (projections.visible[:, which] > WHOLLY_VISIBLE)
    on_image = np.stack(image_terms(projections.pixel, rig.valid.shape), 1)
    in_volume = np.stack(volume_terms(particles.position, rig.box))

    def step(terms: np.ndarray, wanted: np.ndarray, present: np.ndarray, longest: float = _LONGEST_STEP) -> np.ndarray:
        prior, weighted = np.where(np.arange(terms.shape[-2]), _UNIFORMITY, 0), terms[..., which] * weight[:, None]
        pull = weighted @ wanted.clip(-1, 1)[..., None] - (prior * present)[..., None]
        found = np.linalg.solve(weighted @ terms[..., which].mT + np.diag(prior + _DAMPING), pull)[..., 0]
        return found.clip(-longest, longest)

    # In the axes of a tilted spot, all changes of shape are about equally stiff; this turns them back to the image's.
    t, dimming = projections.tilt[:, which], SIZE_DIMMING / 2 * level
    squares, scale = spread + t * twist, peak * stiff.size / 2
    wider = (squares - 2 * t * twist + t**2 * squares[::-1] - dimming) / scale
    leaning = 2 * ((1 + t**2) * twist - t * (squares.sum(0) - dimming)) / scale + t * wider.sum(0)
    widen = step(in_volume, wider, optics.sigma)
    tilt = optics.tilt * state.frame.tilted  # until spots are drawn tilted, their tilt is measured afresh each time
    tilt = tilt + step(in_volume, leaning, tilt, _LONGEST_TILT_STEP)
    dimmed = SIZE_DIMMING / 2 * (widen.sum(0) @ in_volume[:, which])
    brighten = step(on_image, level / (peak * stiff.level) + particles.flicker[:, which] - dimmed, optics.gain)
    brighten -= brighten.mean(0)  # what all cameras share is the particles' own brightness
    size = np.linalg.solve(
        in_volume[:, which] @ in_volume[:, which].T + np.diag([0, *[_UNIFORMITY] * (len(in_volume) - 1)]),
        in_volume[:, which] @ particles.size[which],
    )
    shared = np.float32(size @ in_volume)
    flicker = particles.flicker - (optics.flicker_spread > _FLICKERING) * np.einsum("ctn,ct->cn", on_image, brighten)
    learned = optics._replace(
        sigma=np.float32(optics.sigma + widen + size), tilt=np.float32(tilt), gain=np.float32(optics.gain + brighten)
    )
    return learned, particles._replace(
        brightness=particles.brightness * np.exp(-SIZE_DIMMING * shared), size=particles.size - shared, flicker=flicker
    )


def learn_shifts(state: State, optics: Optics) -> Optics:
    """With the shifts of the images that the spots' disparities and residuals show, if they matter."""
    which = _sample(state)
    which = which[:: len(which) // _SHIFT_SAMPLE + 1]
    if len(which) < _FEWEST:
        return optics
    peak, sigma, stiff = state.peak[:, which], state.sigma[..., which], state.stiffness.shift[..., which]
    asked = (state.descent.moments.shift[..., which] * sigma / (peak * stiff)).clip(-1, 1)
    weight = np.minimum(peak, _HEAVIEST) ** 2 * stiff / sigma**2 * state.seen[:, which] / max(state.misfit, 1e-6)
    miss = (state.particles.disparity[..., which] + _SHIFT_BOOST * asked).T + optics.shift
    shift = camera_shifts(
        np.asarray(state.descent.projections.slope)[..., which].T.mT, weight.T[..., None] * np.eye(2), miss
    )
    return optics._replace(shift=np.float32(shift * (abs(shift).max() > _STILL)))


def learn_spreads(state: State, optics: Optics, rig: FitRig) -> Optics:
    """How much particles differ in size, and their spots from camera to camera, by MacKay's evidence update.

    That is spread² = Σ value² / Σ g, where g, from 0 to 1, is the share of a value that the images and not the prior
    decide (MacKay 1992). It errs low, since a needlessly wide spread lets ghosts pass for particles.
    """
    which, particles = _sample(state), state.particles
    if len(which) < _FEWEST:
        return optics
    energy = (state.peak**2 * state.seen)[:, which]

    def spread(
        values: np.ndarray, information: np.ndarray, present: float, limits: tuple[float, float] = rig.spread_range
    ) -> np.float32:
        measured = (information / (information + PRIOR_WEIGHT * state.misfit / present**2)).sum()
        return np.float32(np.clip(_CAUTION * np.sqrt((values**2).sum() / measured), *limits))

    shared = np.sqrt(1 - 1 / len(energy))  # the mean over cameras goes into the brightness
    free = np.sqrt(1 - 3 / (2 * len(energy)))  # three of a particle's disparities go into its position
    disparity = particles.disparity[..., which] / free
    disparity_information = energy * (state.stiffness.shift[..., which] / state.sigma[..., which] ** 2)
    return optics._replace(
        disparity_spread=spread(disparity, disparity_information, optics.disparity_spread, rig.disparity_range),
        size_spread=spread(particles.size[which], (energy * state.stiffness.size[:, which]).sum(0), optics.size_spread),
        flicker_spread=spread(
            particles.flicker[:, which] / shared, energy * state.stiffness.level[:, which], optics.flicker_spread
        ),
    )


@jax.jit
def learn_background(frame: Frame, model: Array, residual: Array) -> Frame:
    """Moves the smooth part of the residual into the background.

    Only pixels that the model leaves dark count, or a haze of dim ghosts could grow over a sinking background.
    """
    dark = frame.usable * jnp.exp(-_DARK * model)
    blocks = block_reduce(jnp.stack([residual * dark, dark]), _BLOCK, jnp.add, 0)
    total, weight = gaussian_blur(blocks, _BLOCK_BLUR, _BLOCK_REACH)
    change = _BACKGROUND_RATE * total / (weight + _BACKGROUND_DAMPING)
    return replace(frame, signal=frame.signal - enlarge(change, _BLOCK, model.shape))
