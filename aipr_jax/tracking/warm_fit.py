"""The joint fit, started from the particles that are expected. It adds what they leave unexplained."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from jax import Array

from aipr_jax.fit.descent import StepRule
from aipr_jax.fit.model import SIZE_DIMMING, FitParticles, Frame, Optics
from aipr_jax.fit.population import in_memory_order
from aipr_jax.fit.rig import FitRig
from aipr_jax.fit.schedule import Limits, Round
from aipr_jax.fit.solver import Fit, Status, finished, start, step
from aipr_jax.fit.streaks import learn_exposure, streak_of
from aipr_jax.tracking.linking import Detections, Expected

# Set by trial on synthetic recordings.
_SUPPORTED = 3.0  # factor on its odds, from which a particle that was found before is borne out
_SURE = 0.97  # chance from which it is kept without that
_TRIED, _HELD = 0.1, 0.3  # chances from which an expected particle is put in, and from which it is drawn to its place
_WIDEST = 2.0  # pixels of error, beyond which a prediction is no start for a descent
_LOOSENESS = 2.0  # on a prediction's variance, so that the images keep the last word
_PLAN = Round(1.0, 2, 0.3, StepRule(14, 0.35, 0.9), 0.15, StepRule(5, 0.35, 0.85))
_QUICK = Round(3.0, 2, 1.0, StepRule(11, 0.5, 0.75), 0.2, StepRule(4, 0.5, 0.6))  # its share is times the misfit's
_FIRST_STEPS = StepRule(6, 0.5, 0.6)
_ROUNDS = 2
_LIMITS = Limits(exact=0.025)  # the linking drops the few ghosts that so small a misfit can hide
_RELEASED = 0.1  # of the hold, at first and in the last round: the smoothing needs errors that are each frame's own


class Carried(NamedTuple):
    """What one frame's fit teaches the next."""

    optics: Optics
    misfit: float
    exposure: float  # over the time between frames
    background: Array  # (cameras, rows, columns) that the cleaning had left, or taken too much


def looks_of(particles: FitParticles) -> np.ndarray:
    """(n, 2 + cameras) peak, size and flicker."""
    peak = particles.brightness * np.exp(-SIZE_DIMMING * particles.size)
    return np.vstack([peak, particles.size, particles.flicker]).T


class _Guess(NamedTuple):
    position: np.ndarray  # (n, 3)
    variance: np.ndarray  # (n, 3)
    looks: np.ndarray
    hold: np.ndarray  # (n,) as in `FitParticles`
    pull: np.ndarray  # (n, 3) that times the anchor
    velocity: np.ndarray  # (n, 3)
    kept: np.ndarray  # (n,)


def _with_expected(guess: _Guess, expected: Expected) -> _Guess:
    """Each expected particle bears out one that is there, or is added."""
    firmness, is_new = 1 / (_LOOSENESS * expected.variance.mean(1)), np.ones(len(expected.chance), bool)
    hold, pull, velocity, kept = (array.copy() for array in guess[3:])
    near, odds = expected.nearest(guess.position, guess.variance)
    near, odds = near[np.arange(len(near)), odds.argmax(1)], odds.max(1)
    borne = np.argsort(-odds)[: (odds > _SUPPORTED).sum()]
    by, best = np.unique(near[borne], return_index=True)
    borne = borne[best]
    hold[borne] += firmness[by]
    pull[borne] += firmness[by, None] * expected.position[by]
    velocity[borne], kept[borne], is_new[by] = expected.velocity[by], True, False
    new = np.flatnonzero(is_new & (expected.chance > _TRIED) & (expected.variance.sum(1) < _WIDEST**2))
    position, looks, firmness = (
        expected.position[new],
        expected.looks[new],
        firmness[new] * (expected.chance[new] > _HELD),
    )
    looks[:, 0] *= np.sqrt(expected.chance[new])
    added = _Guess(
        position,
        expected.variance[new],
        looks,
        firmness,
        firmness[:, None] * position,
        expected.velocity[new],
        new >= 0,
    )
    return _Guess(
        *map(
            np.concatenate, zip(guess._replace(hold=hold, pull=pull, velocity=velocity, kept=kept), added, strict=True)
        )
    )


def first_guess(expected: Sequence[Expected], earlier: Detections, exposure: float) -> FitParticles:
    """What was found before and is borne out, and what is expected and not yet there. Ghosts are so left behind."""
    none = np.zeros(earlier.position.shape)
    guess = _Guess(earlier.position, earlier.sigma**2, earlier.looks, none[:, 0], none, none, earlier.real > _SURE)
    for own in expected:
        guess = _with_expected(guess, own)
    position, _, looks, hold, pull, velocity, _ = (array[guess.kept].T.astype(np.float32) for array in guess)
    particles = FitParticles.plain(position, looks[0] * np.exp(SIZE_DIMMING * looks[1]), len(looks) - 2)
    anchor = np.where(hold > 0, pull / np.maximum(hold, 1e-30), position)
    return particles._replace(
        size=looks[1], flicker=looks[2:], anchor=anchor, hold=hold, streak=streak_of(velocity, exposure)
    )


def _inner(frame: Frame) -> tuple[slice, ...]:
    return slice(None), *[slice(frame.window, -frame.window)] * 2


def carried_from(fit: Fit, cleaned: Frame, exposure: float) -> Carried:
    """From the frame and the exposure that the fit began with."""
    assert fit.state is not None
    return Carried(
        fit.optics,
        fit.state.misfit,
        learn_exposure(fit.state, exposure),
        fit.frame.signal[_inner(fit.frame)] - cleaned.signal[_inner(cleaned)],
    )


def _plan(fit: Fit) -> Round:
    """Clean, open images bear bold steps, and need few particles tried."""
    assert fit.state is not None
    is_easy = fit.rig.crowding < fit.limits.busy and fit.rig.noise.mean() < fit.limits.noisy
    return _QUICK._replace(share=min(_QUICK.share * fit.state.misfit_share, 1)) if is_easy else _PLAN


def fit_warm(rig: FitRig, frame: Frame, lit: Array, carried: Carried, guess: FitParticles) -> Fit:
    """The finished fit, from what `take_frame` gives."""
    frame = replace(frame, signal=frame.signal.at[_inner(frame)].add(carried.background))
    guess = in_memory_order(guess, rig)
    free = guess._replace(hold=_RELEASED * guess.hold)
    fit = start(
        rig, frame, lit, particles=free, optics=carried.optics, limits=_LIMITS, misfit=carried.misfit, rule=_FIRST_STEPS
    )
    # What all predictions miss alike, as when cameras shake or the flow jerks, must not draw the particles aside.
    missed = (fit.particles.position - guess.anchor)[:, guess.hold > 0]
    common = np.median(missed, 1, keepdims=True) if missed.size else 0
    fit = replace(fit, particles=fit.particles._replace(anchor=guess.anchor + common, hold=guess.hold))
    while not finished(fit) and fit.rounds < _ROUNDS:
        if fit.rounds == _ROUNDS - 1:
            fit = replace(fit, particles=fit.particles._replace(hold=_RELEASED * fit.particles.hold))
        fit = step(fit, _plan(fit))
    return fit if finished(fit) else replace(fit, status=Status.SETTLED)
