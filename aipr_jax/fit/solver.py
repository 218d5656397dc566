"""The rounds of the particle fit: propose, descend, prune and learn, until nothing more is gained."""

import logging
from dataclasses import dataclass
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
_STRICT = 0.35  # a pruning that leaves only what will be reported; it also shakes the fit out of poor minima
_PROGRESS = 0.95  # the misfit must fall by this factor from one strict pruning to the next
_START = Pace(12, 0.45, 0.8)
_MEND = Pace(5, 0.5, 0.7)  # after a pruning
_POLISH = Pace(8, 0.4, 0.7)


class _Plan(NamedTuple):
    pace: Pace  # after new particles are added
    seed_level: float  # of the residual's rms: lower peaks are not followed
    per_line: int  # new particles tried on each line of sight
    lax: float  # strictness of the usual pruning
    cycle: int  # rounds from one strict pruning to the next
    patience: int  # cycles without progress before stopping
    trusted: float  # independence from which the optics are learned; ghosts would teach narrow spots


_ORDINARY = _Plan(pace=Pace(13, 0.5, 0.8), seed_level=0.7, per_line=2, lax=0.2, cycle=4, patience=1, trusted=0.83)
_CROWDED = _Plan(pace=Pace(24, 0.35, 0.9), seed_level=0.35, per_line=3, lax=0.1, cycle=5, patience=2, trusted=0.92)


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
        pruned = self.settle(merge(state.swarm.take(keep), self.rig), pace)
        self.misfit = max(pruned.misfit, 1e-7)
        return pruned

    def learn(self, state: State) -> Swarm:
        self.optics, swarm = learn_optics(state, self.optics, self.rig.valid.shape)
        self.frame = learn_background(self.frame, state.fitted.model, state.fitted.residual)
        return swarm


def fit_frame(images: np.ndarray, rig: FitRig) -> FitResult:
    """Fits one frame of (cameras, rows, columns) counts. Look at the result's `verdict` before using its particles."""
    frame, lit = take_frame(images, rig)
    capacity = 2 ** int(np.ceil(np.log2(max(3.5 * rig.expected_count / CHUNK, 4))))
    fit = _Fit(rig, frame, lit, rig.first_optics(), capacity)
    state, rounds, independence = _grow(fit)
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
    plan = _CROWDED if rig.load > 0.19 else _ORDINARY
    swarm = Swarm.plain(np.zeros((3, 0), np.float32), np.zeros(0, np.float32), len(rig.valid))
    residual, unexplained, independence, best, stalled = fit.frame.signal, 1.0, 1.0, np.inf, 0
    for rounds in range(1, _MOST_ROUNDS + 1):
        if rounds == 1:
            per_line, share, pace = 3, np.clip(16 * rig.load, 1.5, 3), _START
        else:
            per_line, pace = plan.per_line, plan.pace
            share = 1.5 if plan is _CROWDED else np.clip(3 * unexplained + 6 * rig.noise.mean() - 0.1, 0.15, 1)
        new = propose(
            residual,
            fit.frame,
            fit.optics,
            rig,
            lit,
            plan.seed_level,
            per_line,
            int(share * max(rig.expected_count, 1000)),
        )
        state = fit.settle(in_memory_order(swarm.joined(new), rig), pace)
        strict = rounds % plan.cycle == 0
        state = fit.prune(state, survivors(state, rig, _STRICT if strict else plan.lax), _MEND)
        swarm, residual = state.swarm, state.fitted.residual
        unexplained = (state.misfit / max(state.light, 1e-12)) ** 0.5
        log.debug("round %d: %d particles, residual %.4f", rounds, len(swarm.brightness), unexplained)
        if unexplained < 0.02 and model_error(state, rig) < 0.012 and state.independence > 0.98:
            return state, rounds, state.independence  # clean images, explained to the last detail
        if strict:
            fit.optics = learn_spreads(state, fit.optics, rig)
            stalled = stalled + 1 if state.misfit >= _PROGRESS * best else 0
            best = min(best, state.misfit)
            if stalled >= plan.patience or not len(swarm.brightness):
                break
        else:
            independence = state.independence
            if independence > plan.trusted:
                swarm = fit.learn(state)
    return state, rounds, independence
