"""The particle fit as a solver: `start`, then `step` until `finished`, and take the `result`.

Each step is one round: propose particles, descend, prune, and learn the optics.
"""

import logging
from dataclasses import dataclass, replace
from enum import StrEnum

import numpy as np
from jax import Array
from scipy.spatial import KDTree

from aipr_jax.fit.descent import StepRule
from aipr_jax.fit.evidence import model_error, needed_by_every_camera, survivors, uncertainty
from aipr_jax.fit.ghosts import describe
from aipr_jax.fit.learning import PRIOR_WEIGHT, learn_background, learn_optics, learn_shifts, learn_spreads
from aipr_jax.fit.model import CHUNK, SIZE_DIMMING, FitParticles, Frame, Optics, streaked, volume_terms
from aipr_jax.fit.population import in_memory_order, merge, propose
from aipr_jax.fit.rig import FitRig, suited_to, window_for
from aipr_jax.fit.schedule import POLISH, STRICTNESS, TOUCH_UP, Limits, Round, plan_round
from aipr_jax.fit.state import State, settle
from aipr_jax.fit.streaks import like_neighbours
from aipr_jax.geometry.camera import Camera
from aipr_jax.geometry.particles import Particles

log = logging.getLogger(__name__)

_FIRST_MISFIT = 0.05  # variance of a pixel's error, before any is measured
_LAST_PRUNINGS = 4
_FEW_PRUNED = 0.995  # share that is kept, above which the rest need hardly move
_HELD_STRICTNESS = 0.1  # typical peaks: the most that is asked of an expected particle; set by trial, like the next
_HELD_APART = 0.6  # spot sigmas, within which two of those are one
_IN_FOCUS = 0.1  # share of the particles whose places have the sharpest spots
_CLIPPED = 0.9  # of their sigma: the widest spots may lose a little more of their rims than the rest


class Status(StrEnum):
    RUNNING = "running"
    EXACT = "exact"  # the images are explained to the last detail
    SETTLED = "settled"  # further rounds gain nothing
    HOPELESS = "hopeless"  # such spots at places that all cameras agree on cannot explain the images
    ROUND_LIMIT = "round limit"  # it was still gaining


@dataclass(frozen=True)
class Fit:
    """All that one round hands to the next."""

    rig: FitRig
    limits: Limits
    frame: Frame
    lit: Array  # the canvas's pixels by which the fit judges itself
    optics: Optics
    particles: FitParticles
    identities: int  # given out so far
    capacity: int  # chunks of particles
    state: State | None = None  # of the last descent
    rounds: int = 0
    status: Status = Status.RUNNING
    independence: float = 1.0  # when last only laxly pruned, since a strict pruning flatters it
    least_excess: float = np.inf  # of the misfit over most of the noise, at a strict pruning
    stalled: int = 0  # strict prunings without progress


@dataclass(frozen=True)
class FitResult:
    particles: Particles  # world units; all that enough cameras see, outside the requested grid too
    fitted: FitParticles  # the same as the fit holds them, with their identities; for the `start` of another frame
    fringe: FitParticles  # those that too few cameras see
    evidence: np.ndarray  # (n, k) for `ghost_chances`
    optics: Optics
    status: Status
    rounds: int
    unexplained: float  # `model_error`
    independence: float
    sigma: np.ndarray  # (cameras, 2) typical widths in pixels, along columns and rows
    images: np.ndarray  # (cameras, rows, columns) above the background, in typical particles' peaks
    residual: np.ndarray


def start(
    rig: FitRig,
    frame: Frame,
    lit: Array,
    *,
    particles: FitParticles | None = None,
    optics: Optics | None = None,
    limits: Limits | None = None,
    misfit: float | None = None,
    rule: StepRule = POLISH,
) -> Fit:
    """From what `take_frame` gives, and from nothing more or from known particles and optics.

    Those take their first steps by a `rule`, with `misfit` as the variance of a pixel's error.
    """
    none = FitParticles.plain(np.zeros((3, 0), np.float32), np.zeros(0, np.float32), len(rig.valid))
    particles, optics = particles or none, optics or rig.first_optics()
    capacity = 2 ** int(np.ceil(np.log2(max(3.5 * rig.expected_count / CHUNK, 4))))
    fit = Fit(
        rig, limits or Limits(), frame, lit, optics, particles, int(particles.identity.max(initial=-1)) + 1, capacity
    )
    fit = _with_optics(fit, optics)
    if len(particles.brightness):
        return _descend(fit, particles, rule, misfit)
    return fit if rig.crowding < fit.limits.most_crowding else replace(step(fit), status=Status.HOPELESS)


def _descend(fit: Fit, particles: FitParticles, rule: StepRule, misfit: float | None = None) -> Fit:
    capacity = fit.capacity
    while capacity * CHUNK < len(particles.brightness):
        capacity *= 2
    weight = PRIOR_WEIGHT * (misfit or _misfit(fit))
    state = settle(particles, fit.frame, fit.optics, fit.lit, rule=rule, misfit=weight, capacity=capacity)
    return replace(fit, particles=state.particles, state=state, capacity=capacity)


def _misfit(fit: Fit) -> float:
    return max(fit.state.misfit, 1e-7) if fit.state else _FIRST_MISFIT


def _state(fit: Fit) -> State:
    assert fit.state is not None, "take a step first"
    return fit.state


def _survivors(fit: Fit, strictness: float) -> np.ndarray:
    """(n,) Less is asked of a particle that was expected."""
    return survivors(
        _state(fit), fit.rig, np.where(fit.particles.hold > 0, min(_HELD_STRICTNESS, strictness), strictness)
    )


def _merge_radii(state: State, rig: FitRig) -> np.ndarray:
    """(n,) pixels. Where the cameras are out of focus, the halves of a split particle lie further apart."""
    width = state.descent.projections.sigma.mean((0, 1))
    sharp = np.quantile(width, _IN_FOCUS) if width.size else 1
    return rig.merge_radius(state.misfit_share) * np.maximum(width / sharp, 1)


def _merged(particles: FitParticles, rig: FitRig, radius: np.ndarray) -> FitParticles:
    """Expected particles may lie closer together than images alone could show, and absorb the others beside them."""
    if not (is_held := particles.hold > 0).any():
        return merge(particles, rig, radius)
    held, free = particles.take(is_held), merge(particles.take(~is_held), rig, radius[~is_held])
    tree = KDTree((rig.metric @ held.position).T, balanced_tree=False)
    pairs = tree.query_pairs(_HELD_APART * rig.sigma, output_type="ndarray")
    dimmer = np.take_along_axis(pairs, held.brightness[pairs].argmin(1)[:, None], 1)
    apart = tree.query((rig.metric @ free.position).T, distance_upper_bound=radius.min())[0]
    kept = held.take(np.delete(np.arange(tree.n), dimmer)).joined(free.take(np.isinf(apart)))
    return in_memory_order(kept, rig)


def _prune(fit: Fit, keep: np.ndarray, rule: StepRule, misfit: float | None = None) -> Fit:
    radius = _merge_radii(_state(fit), fit.rig)[keep]
    return _descend(fit, _merged(fit.particles.take(keep), fit.rig, radius), rule, misfit)


def _shapes(fit: Fit, optics: Optics) -> tuple[np.ndarray, np.ndarray]:
    """(2, cameras, k) whole widths along columns and rows, and (cameras, k) tilts, at some of the particles."""
    some = fit.particles.take(slice(None, None, 1 + len(fit.particles.brightness) // 500))
    position, streak = (
        (some.position, some.streak) if some.hold.size else (fit.rig.box.mean(1)[:, None], np.zeros((3, 1)))
    )
    terms = np.stack(volume_terms(position, fit.rig.box))
    sigma, tilt = np.exp(optics.sigma @ terms), (optics.tilt @ terms).clip(-0.9, 0.9)
    if streak.any():
        slopes = np.stack([Camera(*own).jacobian(np.zeros(3)) for own in zip(*fit.rig.cameras, strict=True)], 1)
        sigma, tilt, _ = streaked(sigma, tilt, slopes @ streak)
    return sigma / np.sqrt(1 - tilt**2), tilt


def _with_optics(fit: Fit, optics: Optics) -> Fit:
    """With a frame that can draw their spots. It never goes back, as each kind of frame is compiled anew."""
    sigma, tilt = _shapes(fit, optics)
    # A tilt that is small beside what else the model misses is not worth its time.
    plain = np.clip(1.5 * (fit.state.misfit_share if fit.state else 0), *fit.limits.plain_tilt)
    tilted = fit.frame.tilted or bool(np.sqrt((tilt**2).mean(1)).max() > plain)
    window = max(fit.frame.window, window_for(_CLIPPED * np.quantile(sigma.max(0), 0.9, axis=1).max()))
    frame, lit = suited_to(fit.frame, fit.lit, fit.rig, optics.shift, window, tilted)
    return replace(fit, optics=optics, frame=frame, lit=lit)


def step(fit: Fit, plan: Round | None = None) -> Fit:
    """One round; by default as `plan_round` says."""
    rig, limits, number, misfit = fit.rig, fit.limits, fit.rounds + 1, _misfit(fit)
    plan = plan or plan_round(number, rig, fit.state.misfit_share if fit.state else 1.0, limits)
    residual = fit.state.descent.residual if fit.state else fit.frame.signal
    most = int(plan.share * max(rig.expected_count, 1000))
    search = plan.seed_level, plan.per_line, most, fit.identities
    new = propose(residual, fit.frame, fit.optics, rig, np.asarray(fit.lit), *search)
    fit = _descend(fit, in_memory_order(fit.particles.joined(like_neighbours(new, fit.particles)), rig), plan.rule)
    fit = _prune(fit, _survivors(fit, plan.strictness), plan.mend, misfit)
    fit, state = replace(fit, rounds=number, identities=fit.identities + len(new.brightness)), _state(fit)
    log.debug("round %d: %d particles, residual %.4f", number, len(state.particles.brightness), state.misfit_share)
    unexplained = model_error(state, rig)
    # A fit that was slow to get here has more ghosts left at the same misfit.
    exact = limits.exact * (5 / 3 if number <= limits.quick_rounds else 1)
    if state.misfit_share < exact and unexplained < limits.exact and state.independence > 0.98:
        return replace(fit, status=Status.EXACT, independence=state.independence)
    if number >= limits.quick_rounds and unexplained > limits.hopeless[state.independence > 0.95]:
        return replace(fit, status=Status.HOPELESS)
    fit = _take_stock(fit) if plan.is_strict else _learn(fit)
    return replace(fit, status=Status.ROUND_LIMIT) if number >= limits.most_rounds and not finished(fit) else fit


def _learn(fit: Fit) -> Fit:
    state = _state(fit)
    fit, optics = replace(fit, independence=state.independence), learn_shifts(state, fit.optics)
    if state.independence > np.interp(fit.rig.crowding, *fit.limits.independent):
        optics, particles = learn_optics(state, optics, fit.rig)
        fit = replace(
            fit, particles=particles, frame=learn_background(fit.frame, state.descent.model, state.descent.residual)
        )
    changed = _with_optics(fit, optics)
    # The last residual does not fit a canvas of another size.
    return changed if changed.frame.window == fit.frame.window else _descend(changed, changed.particles, POLISH)


def _take_stock(fit: Fit) -> Fit:
    state, rig, limits = _state(fit), fit.rig, fit.limits
    excess = max(state.misfit - 0.75 * float(np.mean(rig.noise**2)), 0.1 * state.misfit)
    stalled = fit.stalled + 1 if excess >= limits.progress * fit.least_excess else 0
    done = stalled > (rig.crowding > limits.busy) or not len(fit.particles.brightness)
    return replace(
        fit,
        optics=learn_spreads(state, fit.optics, rig),
        least_excess=min(fit.least_excess, excess),
        stalled=stalled,
        status=Status.SETTLED if done else Status.RUNNING,
    )


def finished(fit: Fit) -> bool:
    return fit.status != Status.RUNNING


def result(fit: Fit) -> FitResult:
    """Prunes what some camera does not ask for. `ghost_chances` says how far each of the rest can be believed."""
    rig, before = fit.rig, len(fit.particles.brightness)
    if rig.noise.mean() > fit.limits.noisy and model_error(_state(fit), rig) < rig.noise.mean():
        # Sharpening has done its work, and costs precision where noise is the only error.
        fit = _descend(
            replace(fit, frame=replace(fit.frame, sharpening=0.5 * fit.frame.sharpening)), fit.particles, POLISH
        )
    for _ in range(_LAST_PRUNINGS * (fit.status != Status.HOPELESS)):
        needed = needed_by_every_camera(_state(fit), rig, fit.optics.flicker_spread) | (fit.particles.hold > 0)
        keep = _survivors(fit, STRICTNESS) & needed
        if keep.all():
            break
        fit = _prune(fit, keep, TOUCH_UP if keep.mean() > _FEW_PRUNED else POLISH)
        if keep.mean() > 0.99:
            break
        fit = replace(fit, optics=learn_spreads(_state(fit), fit.optics, rig))

    state = _state(fit)
    particles, reported = state.particles, state.seen.sum(0) >= rig.fewest_views
    sigma, peak = uncertainty(state, rig), particles.brightness * np.exp(-SIZE_DIMMING * particles.size)
    found = Particles(rig.space.to_world(particles.position.T), peak, rig.space.voxel_size * sigma)
    evidence = describe(state, rig, fit.optics, sigma, fit.independence, len(particles.brightness) / max(before, 1))
    inner = slice(None), *[slice(fit.frame.window, -fit.frame.window)] * 2
    return FitResult(
        found[reported],
        particles.take(reported),
        particles.take(~reported),
        evidence[reported],
        fit.optics,
        fit.status,
        fit.rounds,
        model_error(state, rig),
        fit.independence,
        np.median(_shapes(fit, fit.optics)[0], -1).T,
        *(np.asarray(canvas)[inner] for canvas in (fit.frame.signal, state.descent.residual)),
    )


def solve(fit: Fit) -> FitResult:
    """Steps a started fit to its end."""
    while not finished(fit):
        fit = step(fit)
    return result(fit)
