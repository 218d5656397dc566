"""The rounds of the particle fit: propose, descend, prune and learn, until nothing more is gained."""

import logging
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from jax import Array

from aipr_jax.fit.descent import Pace
from aipr_jax.fit.evidence import Verdict, judge, model_error, needed_by_every_camera, survivors, uncertainty
from aipr_jax.fit.learning import PRIOR_WEIGHT, learn_background, learn_optics, learn_spreads
from aipr_jax.fit.model import CHUNK, SIZE_DIMMING, Frame, Optics, Swarm
from aipr_jax.fit.population import in_memory_order, merge, propose
from aipr_jax.fit.rig import FitRig, take_frame
from aipr_jax.fit.state import State, settle
from aipr_jax.geometry.particles import Particles

log = logging.getLogger(__name__)

_MOST_ROUNDS = 80
_QUICK_ROUNDS = 4
_CROWDED = 0.17  # load
_NOISY = 0.04  # of a typical particle's peak
_STRICT = 0.35  # a pruning that leaves only what will be reported; it also shakes the fit out of poor minima
_PROGRESS = 0.95  # the misfit beyond most of the noise must fall by this factor from one strict pruning to the next
_POLISH = Pace(10, 0.35, 0.8)


class _Round(NamedTuple):
    share: float  # new particles tried, over the number expected
    per_line: int  # and on each line of sight
    seed_level: float  # of the residual's rms: lower peaks are not followed
    pace: Pace  # after new particles are added
    strictness: float
    mend: Pace  # after the pruning


def _plan_round(number: int, rig: FitRig, misfit_share: float) -> _Round:
    steady, mend = Pace(16, 0.35, 0.9), Pace(5, 0.35, 0.85)
    if rig.load > _CROWDED:
        plan = _Round(1.5, 3, 0.35, steady._replace(steps=24), 0.1 if number % 5 else _STRICT, mend)
    elif (
        number <= _QUICK_ROUNDS and rig.noise.mean() < _NOISY
    ):  # clean images bear bolder steps, and are often done by then
        plan = _Round(np.clip(3 * misfit_share, 0.15, 1), 2, 0.7, Pace(13, 0.5, 0.8), 0.2, Pace(5, 0.5, 0.7))
    else:
        plan = _Round(np.clip(14 * misfit_share, 0.2, 1), 2, 0.4, steady, 0.15 if number % 3 else _STRICT, mend)
    if number > 1:
        return plan
    return plan._replace(share=np.clip(15 * rig.load, 1.5, 3), per_line=3, pace=Pace(12, 0.45, 0.8))


@dataclass(frozen=True)
class FitResult:
    particles: Particles  # world units; all that enough cameras see, outside the requested grid too
    verdict: Verdict
    rounds: int
    optics: Optics
    images: np.ndarray  # (cameras, rows, columns) above the background, in typical particles' peaks
    residual: np.ndarray


@dataclass
class _Fit:
    """What carries over from round to round, other than the particles."""

    rig: FitRig
    frame: Frame
    lit: Array
    optics: Optics
    capacity: int
    misfit: float = 0.05

    def settle(self, swarm: Swarm, pace: Pace) -> State:
        while self.capacity * CHUNK < len(swarm.brightness):
            self.capacity *= 2
        misfit = PRIOR_WEIGHT * self.misfit
        return settle(swarm, self.frame, self.optics, self.lit, pace=pace, misfit=misfit, capacity=self.capacity)

    def prune(self, state: State, keep: np.ndarray, pace: Pace) -> State:
        pruned = self.settle(merge(state.swarm.take(keep), self.rig, state.misfit_share), pace)
        self.misfit = max(pruned.misfit, 1e-7)
        return pruned

    def learn(self, state: State) -> Swarm:
        self.optics, swarm = learn_optics(state, self.optics, self.rig.valid.shape)
        self.frame = learn_background(self.frame, state.fitted.model, state.fitted.residual)
        return swarm


def fit_frame(images: np.ndarray, above: Array, rig: FitRig) -> FitResult:
    """Fits one frame: its (cameras, rows, columns) counts, and those `above` the background.

    Look at the result's `verdict` before using its particles.
    """
    rig, frame, lit = take_frame(images, above, rig)
    capacity = 2 ** int(np.ceil(np.log2(max(3.5 * rig.expected_count / CHUNK, 4))))
    fit = _Fit(rig, frame, lit, rig.first_optics(), capacity)
    state, rounds, independence = _grow(fit)
    if rig.noise.mean() > _NOISY and model_error(state, rig) < rig.noise.mean():
        # Sharpening has done its work, and costs precision where noise is the only error.
        fit.frame = replace(fit.frame, sharpening=0.5 * fit.frame.sharpening)
        state = fit.settle(state.swarm, _POLISH)
    for _ in range(4):
        keep = survivors(state, rig, _STRICT) & needed_by_every_camera(state, rig)
        if keep.all():
            break
        state = fit.prune(state, keep, _POLISH)
        if keep.mean() > 0.99:
            break
        fit.optics = learn_spreads(state, fit.optics, rig)

    reported = needed_by_every_camera(state, rig) & (state.seen.sum(0) >= rig.fewest_views)
    swarm, inner = state.swarm, (slice(None), *[slice(rig.window, -rig.window)] * 2)
    particles = Particles(
        rig.space.to_world(swarm.position.T),
        swarm.brightness * np.exp(-SIZE_DIMMING * swarm.size),
        rig.space.voxel_size * uncertainty(state, rig),
    )
    signal, residual = (np.asarray(canvas)[inner] for canvas in (fit.frame.signal, state.fitted.residual))
    return FitResult(particles[reported], judge(state, rig, independence), rounds, fit.optics, signal, residual)


def _grow(fit: _Fit) -> tuple[State, int, float]:
    """Returns the last state, the rounds taken, and the independence when last only laxly pruned."""
    rig, lit = fit.rig, np.asarray(fit.lit)
    # Ghosts would teach narrow spots, so the optics wait for some independence.
    trusted = 0.92 if rig.load > _CROWDED else 0.83
    patience = 2 if rig.load > 0.11 else 1  # strict prunings without progress
    noise_variance = float(np.mean(rig.noise**2))
    swarm = Swarm.plain(np.zeros((3, 0), np.float32), np.zeros(0, np.float32), len(rig.valid))
    residual, misfit_share, independence, best, stalled = fit.frame.signal, 1.0, 1.0, np.inf, 0
    for rounds in range(1, _MOST_ROUNDS + 1):
        plan = _plan_round(rounds, rig, misfit_share)
        most = int(plan.share * max(rig.expected_count, 1000))
        new = propose(residual, fit.frame, fit.optics, rig, lit, plan.seed_level, plan.per_line, most)
        state = fit.settle(in_memory_order(swarm.joined(new), rig), plan.pace)
        state = fit.prune(state, survivors(state, rig, plan.strictness), plan.mend)
        swarm, residual = state.swarm, state.fitted.residual
        misfit_share = state.misfit_share
        log.debug("round %d: %d particles, residual %.4f", rounds, len(swarm.brightness), misfit_share)
        # A fit that was slow to get here has more ghosts left at the same misfit.
        finished = 0.02 if rounds <= _QUICK_ROUNDS else 0.012
        if misfit_share < finished and model_error(state, rig) < 0.012 and state.independence > 0.98:
            return state, rounds, state.independence  # clean images, explained to the last detail
        if plan.strictness == _STRICT:
            fit.optics = learn_spreads(state, fit.optics, rig)
            excess = max(state.misfit - 0.75 * noise_variance, 0.1 * state.misfit)
            stalled = stalled + 1 if excess >= _PROGRESS * best else 0
            best = min(best, excess)
            if stalled >= patience or not len(swarm.brightness):
                break
        else:
            independence = state.independence
            if independence > trusted:
                swarm = fit.learn(state)
    return state, rounds, independence
