"""Moves all particles at once. Arrays have a fixed capacity, but work is done only on the chunks that are in use."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from aipr_jax.fit.model import (
    MOST_TILT,
    SIZE_DIMMING,
    Frame,
    Optics,
    Priors,
    Unknowns,
    image_terms,
    residual_of,
    sharpen,
    stiffness,
    streaked,
    volume_terms,
)
from aipr_jax.fit.spots import SpotMoments, SpotWindows, draw, place_spots, read
from aipr_jax.geometry.camera import Camera
from aipr_jax.imaging.filters import gaussian_blur
from aipr_jax.imaging.sampling import nearest
from aipr_jax.parallel import over_cores
from aipr_jax.xla import is_traced, materialise, wide_jit

_DIM = 0.05  # brightness below which a particle moves more gently
_FAINTEST = 1e-4  # brightness of a particle that has died; 0 marks a spare place
_NARROWEST = 0.33  # sigma in pixels, a little above the pixel's own 0.29
_OUTSIDE = 16.0  # pixels by which a particle may leave the box, beyond which the cameras are not to be trusted
_OUT_OF_VIEW = -1e3  # the pixel to which a hidden spot is sent
# Set by trial on synthetic scenes. One step's limits, in sigmas for `position`; and the bounds of the values.
_LONGEST_STEP = Unknowns(position=0.4, brightness=None, size=0.2, flicker=0.3, disparity=0.2)
_LARGEST = Unknowns(position=None, brightness=None, size=0.6, flicker=1.5, disparity=None)


class Projections(NamedTuple):
    """How the cameras see particles near where they were when the descent began; (..., cameras, n) unless noted."""

    origin: Array  # (3, n)
    pixel: Array  # (2, ...)
    slope: Array  # (2, 3, ...) pixels per unit
    sigma: Array  # (2, ...)
    tilt: Array
    gain: Array
    visible: Array
    compliance: Array  # (3, 3, n) inverse of the position's stiffness, for brightness 1
    anchor: Array  # (3, n)
    hold: Array  # (n,) the stiffness that draws a particle there, on the scale of the images' misfit


class StepRule(NamedTuple):
    steps: Any
    rate: Any  # of the step that would be right for a lone particle; overlapping ones overshoot together
    momentum: Any


class Part(NamedTuple):
    """Some of the particles, in (capacity, ..., length) arrays."""

    unknowns: Unknowns
    priors: Priors
    chunks: Any  # in use


_Motion = tuple[Unknowns, Unknowns]  # particles, and their last step


class Descent(NamedTuple):
    unknowns: Unknowns
    projections: Projections
    moments: SpotMoments  # of the sharpened residual, (..., cameras, n)
    detail: Array  # (cameras, n) `SpotMoments.level` of the model minus its blur
    model: Array  # canvas
    residual: Array  # canvas


def _dot(a: Any, b: Any) -> Array:
    """Over the first axis, unrolled so that it fuses."""
    return sum((x * y for x, y in zip(a, b, strict=True)), jnp.float32(0))


def _within(values: Array, limit: float) -> Array:
    return values.clip(-limit, limit)


def _project(particles: Unknowns, priors: Priors, frame: Frame, optics: Optics, misfit: Array) -> Projections:
    def polynomial(coefficients: Array, terms: list[Array]) -> Array:
        return _dot(jnp.moveaxis(coefficients, -1, 0)[..., None], terms)

    pixel, slope = materialise(jax.vmap(Camera.linearise, (0, None), (1, 2))(frame.cameras, particles.position))
    if frame.shadows is not None:
        hidden = frame.shadows.hide(jnp.arange(pixel.shape[1])[:, None], particles.position, *pixel)
        pixel = materialise(jnp.where(hidden, _OUT_OF_VIEW, pixel))
    place = materialise(volume_terms(particles.position, frame.box))
    sigma = jnp.exp(polynomial(optics.sigma, place))
    tilt = _within(polynomial(optics.tilt, place), MOST_TILT)
    sigma, tilt, dimming = streaked(*materialise((sigma, tilt, _dot(slope.swapaxes(0, 1), priors.streak))))
    tilt = _within(tilt, MOST_TILT * frame.tilted)
    image_shape = tuple(side - 2 * frame.window for side in frame.signal.shape)
    gain = dimming * jnp.exp(polynomial(optics.gain, image_terms(pixel, image_shape)))
    visible = jax.vmap(nearest)(frame.visible, *(pixel + frame.window))
    sigma, tilt, gain, visible = materialise((sigma, tilt, gain, visible))
    # Never quite zero: a particle that one camera sees must not slide along its line of sight.
    weight = stiffness(sigma, tilt, frame.blur, frame.sharpening).shift * (gain / sigma) ** 2 * (visible + 0.002)
    lever = materialise(jnp.sqrt(weight)[:, None] * slope)
    per_camera = _dot((lever - tilt * lever[::-1])[:, None], lever[:, :, None])
    anchor, hold = priors.anchor, misfit * priors.hold
    held = jnp.eye(3)[..., None] * hold / (particles.brightness + _DIM) ** 2
    a, b, c = materialise(sum(jnp.moveaxis(per_camera, 2, 0)) + held)
    adjugate = materialise(jnp.stack([jnp.cross(u, v, axis=0) for u, v in ((b, c), (c, a), (a, b))]))
    return Projections(
        particles.position, pixel, slope, sigma, tilt, gain, visible, adjugate / _dot(a, adjugate[0]), anchor, hold
    )


def _spots(particles: Unknowns, projections: Projections, frame: Frame) -> tuple[SpotWindows, Array]:
    """The spots, and their (cameras, n) peaks per unit of brightness."""
    pixel = (
        projections.pixel
        + particles.disparity
        + _dot(projections.slope.swapaxes(0, 1), particles.position - projections.origin)
    )
    pixel, sigma, gain = materialise(
        (
            pixel,
            jnp.maximum(projections.sigma * jnp.exp(particles.size), _NARROWEST),
            projections.gain * jnp.exp(particles.flicker - SIZE_DIMMING * particles.size),
        )
    )
    return place_spots(pixel, sigma, projections.tilt if frame.tilted else None, frame.signal.shape, frame.window), gain


def _moments(sharpened: Array, spots: SpotWindows, cameras: int) -> SpotMoments:
    moments = read(sharpened.reshape(-1, sharpened.shape[-1]), spots)
    return SpotMoments(*(m.reshape(*m.shape[:-1], cameras, -1) for m in moments))


def _improve(
    particles: Unknowns,
    velocity: Unknowns,
    projections: Projections,
    sharpened: Array,
    frame: Frame,
    optics: Optics,
    misfit: Array,
    rule: StepRule,
) -> tuple[Unknowns, Unknowns]:
    """One step with momentum, each unknown scaled by its own stiffness (Jacobi-preconditioned Gauss-Newton)."""
    spots, gain = _spots(particles, projections, frame)
    level, shift, spread, _ = _moments(sharpened, spots, len(gain))
    sigma, b = spots.sigma.reshape(projections.sigma.shape), particles.brightness
    stiff = stiffness(sigma, projections.tilt, frame.blur, frame.sharpening)
    weight = gain**2 * jnp.maximum(projections.visible, 0.1)

    held = projections.hold * (projections.anchor - particles.position) / (b + _DIM)
    pull = materialise(sum(_dot(shift * gain / sigma, projections.slope).swapaxes(0, 1)) + held)
    move = materialise(_dot(projections.compliance, pull) / (b + _DIM))
    # Limited by how far the spots move, since depth may be far softer than the other directions.
    effort = jnp.maximum(_dot(move, pull - projections.hold * move / (b + _DIM)), 0)
    travel = jnp.sqrt(effort / (b + _DIM) / sum(weight * stiff.shift[0]) + 1e-12)
    move *= jnp.minimum(1, _LONGEST_STEP.position / travel)

    brighten = _dot(gain, level) / _dot(weight, stiff.level) * 0.8
    size_prior, flicker_prior = misfit / optics.size_spread**2, misfit / optics.flicker_spread**2
    widen = b * _dot(gain, spread[0] + spread[1] - SIZE_DIMMING * level) - size_prior * particles.size
    widen /= b**2 * _dot(weight, stiff.size) + size_prior
    flicker = (b * gain * level - flicker_prior * particles.flicker) / (b**2 * weight * stiff.level + flicker_prior)

    disparity_prior = misfit / optics.disparity_spread**2
    disparity = (b * gain * shift / sigma - disparity_prior * particles.disparity) / (
        b**2 * weight * stiff.shift / sigma**2 + disparity_prior
    )

    step = Unknowns(move, brighten, *map(_within, (widen, flicker, disparity), _LONGEST_STEP[2:]))
    velocity = materialise(jax.tree.map(lambda v, s: rule.momentum * v + rule.rate * s, velocity, step))
    moved = jax.tree.map(jnp.add, particles, velocity)
    bounded = Unknowns(
        jnp.clip(moved.position, frame.box[:, :1] - _OUTSIDE, frame.box[:, 1:] + _OUTSIDE),
        jnp.where(b > 0, jnp.maximum(moved.brightness, _FAINTEST), 0),
        _within(moved.size, _LARGEST.size),
        _within(moved.flicker, _LARGEST.flicker),
        moved.disparity,
    )
    return bounded, velocity._replace(brightness=jnp.where(moved.brightness > _FAINTEST, velocity.brightness, 0))


def _chunk(tree: Any, i: Array) -> Any:
    return materialise(
        jax.tree.map(lambda a: lax.dynamic_index_in_dim(a, i, 0, False, allow_negative_indices=False), tree)
    )


def _store(tree: Any, i: Array, values: Any) -> Any:
    return jax.tree.map(
        lambda a, v: lax.dynamic_update_index_in_dim(a, v, i, 0, allow_negative_indices=False),
        tree,
        materialise(values),
    )


def _tabulate(function: Callable[[Array], Any], capacity: int, chunks: Array) -> Any:
    traced_once = jax.jit(function, inline=True)
    shapes = jax.eval_shape(traced_once, jnp.int32(0))
    empty = jax.tree.map(lambda s: jnp.zeros((capacity, *s.shape), s.dtype), shapes)
    return lax.fori_loop(jnp.int32(0), chunks, lambda i, table: _store(table, i, traced_once(i)), empty)


@wide_jit()
def _begin(part: Part, frame: Frame, optics: Optics, misfit: Array) -> tuple[Projections, Unknowns]:
    """How the cameras see the particles, and their velocity."""

    def project(i: Array) -> Projections:
        return _project(_chunk(part.unknowns, i), _chunk(part.priors, i), frame, optics, misfit)

    return _tabulate(project, len(part.unknowns.size), part.chunks), jax.tree.map(jnp.zeros_like, part.unknowns)


@wide_jit()
def _explain(particles: Unknowns, projections: Projections, chunks: Array, frame: Frame) -> Array:
    """The canvas of the particles' spots."""

    def add(i: Array, canvas: Array) -> Array:
        some = _chunk(particles, i)
        spots, gain = _spots(some, _chunk(projections, i), frame)
        return draw(canvas, spots, (gain * some.brightness).ravel())

    empty = jnp.zeros_like(frame.signal).reshape(-1, frame.signal.shape[-1])
    return lax.fori_loop(0, chunks, add, empty).reshape(frame.signal.shape)


@wide_jit()
def _sharpened_residual(canvases: list[Array], frame: Frame) -> Array:
    return sharpen(materialise(residual_of(functools.reduce(jnp.add, canvases), frame)), frame)


@wide_jit(donate=("motion",))
def _advance(motion: _Motion, projections: Projections, chunks: Array, *shared: Any) -> _Motion:
    """`_improve` for all chunks, with its other arguments `shared`."""

    def improve(i: Array, motion: _Motion) -> _Motion:
        some, velocity = _chunk(motion, i)
        return _store(motion, i, _improve(some, velocity, _chunk(projections, i), *shared))

    return lax.fori_loop(0, chunks, improve, motion)


@wide_jit()
def _outcome(canvases: list[Array], frame: Frame) -> tuple[Array, Array, tuple[Array, Array]]:
    """The model and the residual; and the canvases of `Descent.moments` and `Descent.detail`."""
    model = functools.reduce(jnp.add, canvases)
    residual = materialise(residual_of(model, frame))
    detail = materialise(model - gaussian_blur(model, frame.blur, frame.window // 2 - 1))
    return model, residual, (sharpen(residual, frame), detail)


@wide_jit()
def _measure(
    particles: Unknowns, projections: Projections, chunks: Array, images: tuple[Array, Array], frame: Frame
) -> tuple[SpotMoments, Array]:
    def measure(i: Array) -> tuple[SpotMoments, Array]:
        spots, gain = _spots(_chunk(particles, i), _chunk(projections, i), frame)
        return _moments(images[0], spots, len(gain)), _moments(images[1], spots, len(gain)).level

    return _tabulate(measure, len(particles.size), chunks)


def descend(parts: Sequence[Part], frame: Frame, optics: Optics, rule: StepRule, misfit: Any) -> list[Descent]:
    """Takes `rule.steps` steps. `misfit` is the variance of a pixel's error, which weighs the images against priors.

    Under `jit` it is one program. Otherwise each part has a core of its own, and they meet at every residual.
    """
    traced = is_traced(parts)

    def each(function: Callable[[int], Any]) -> list[Any]:
        return list((map if traced or len(parts) == 1 else over_cores)(function, range(len(parts))))

    seen, velocities = zip(*each(lambda k: _begin(parts[k], frame, optics, misfit)), strict=True)

    def drawn(k: int, motion: _Motion) -> tuple[_Motion, Array]:
        return motion, _explain(motion[0], seen[k], parts[k].chunks, frame)

    def step(_: Any, states: list[tuple[_Motion, Array]]) -> list[tuple[_Motion, Array]]:
        shared = _sharpened_residual([canvas for _, canvas in states], frame), frame, optics, misfit, rule
        return each(lambda k: drawn(k, _advance(states[k][0], seen[k], parts[k].chunks, *shared)))

    states = each(lambda k: drawn(k, (parts[k].unknowns, velocities[k])))
    if traced:
        states = lax.fori_loop(0, rule.steps, step, states)
    for number in range(0 if traced else rule.steps):
        states = step(number, states)
    model, residual, images = _outcome([canvas for _, canvas in states], frame)

    def finish(k: int) -> Descent:
        (moved, _), _ = states[k]
        return Descent(moved, seen[k], *_measure(moved, seen[k], parts[k].chunks, images, frame), model, residual)

    return each(finish)
