"""Moves all particles at once. Arrays have a fixed capacity, but work is done only on the chunks that are in use."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from aipr_jax.fit.model import (
    SIZE_DIMMING,
    Frame,
    Optics,
    Swarm,
    optics_terms,
    residual_of,
    sharpen,
    stiffness,
)
from aipr_jax.fit.spots import Moments, Spots, draw, place_spots, read
from aipr_jax.geometry.camera import Camera
from aipr_jax.imaging.filters import gaussian_blur
from aipr_jax.imaging.sampling import nearest
from aipr_jax.xla import materialise

_DIM = 0.05  # brightness below which a particle moves more gently
_LONGEST_MOVE = 0.4  # sigmas


class Links(NamedTuple):
    """How the cameras see particles near where they were when the descent began; (..., cameras, n) unless noted."""

    origin: Array  # (3, n)
    pixel: Array  # (2, ...)
    slope: Array  # (2, 3, ...) pixels per unit
    sigma: Array  # (2, ...)
    gain: Array
    visible: Array
    compliance: Array  # (3, 3, n) inverse of the position's stiffness, for brightness 1


class Pace(NamedTuple):
    steps: Any
    rate: Any  # of the step that would be right for a lone particle; overlapping ones overshoot together
    momentum: Any


class Fitted(NamedTuple):
    swarm: Swarm
    links: Links
    moments: Moments  # of the sharpened residual, (..., cameras, n)
    detail: Array  # (cameras, n) `Moments.level` of the model minus its blur
    model: Array  # canvas
    residual: Array  # canvas


def _dot(a: Any, b: Any) -> Array:
    """Over the first axis, unrolled so that it fuses."""
    return sum((x * y for x, y in zip(a, b, strict=True)), jnp.float32(0))


def _link(swarm: Swarm, frame: Frame, optics: Optics) -> Links:
    pixel, slope = materialise(jax.vmap(Camera.linearise, (0, None), (1, 2))(frame.cameras, swarm.position))
    terms = optics_terms(pixel, tuple(side - 2 * frame.window for side in frame.signal.shape))
    sigma, gain = (jnp.exp(_dot(jnp.moveaxis(c, -1, 0)[..., None], terms)) for c in (optics.sigma, optics.gain))
    visible = jax.vmap(nearest)(frame.visible, *(pixel + frame.window))
    sigma, gain, visible = materialise((sigma, gain, visible))
    # Never quite zero: a particle that one camera sees must not slide along its line of sight.
    weight = materialise(stiffness(sigma, frame.blur, frame.sharpening).shift * (gain / sigma) ** 2 * (visible + 0.002))
    per_camera = _dot(weight[:, None, None] * slope[:, None], slope[:, :, None])
    a, b, c = materialise(sum(jnp.moveaxis(per_camera, 2, 0)))
    adjugate = materialise(jnp.stack([jnp.cross(u, v, axis=0) for u, v in ((b, c), (c, a), (a, b))]))
    return Links(swarm.position, pixel, slope, sigma, gain, visible, adjugate / _dot(a, adjugate[0]))


def _spots(swarm: Swarm, links: Links, frame: Frame) -> tuple[Spots, Array]:
    """The spots, and their (cameras, n) peaks per unit of brightness."""
    pixel = links.pixel + swarm.slip + _dot(links.slope.swapaxes(0, 1), swarm.position - links.origin)
    pixel, sigma, gain = materialise(
        (
            pixel,
            jnp.maximum(links.sigma * jnp.exp(swarm.size), 0.33),
            links.gain * jnp.exp(swarm.glint - SIZE_DIMMING * swarm.size),
        )
    )
    return place_spots(pixel, sigma, frame.signal.shape, frame.window), gain


def _moments(sharpened: Array, spots: Spots, cameras: int) -> Moments:
    moments = read(sharpened.reshape(-1, sharpened.shape[-1]), spots)
    return Moments(*(m.reshape(*m.shape[:-1], cameras, -1) for m in moments))


def _improve(
    swarm: Swarm,
    velocity: Swarm,
    links: Links,
    sharpened: Array,
    frame: Frame,
    optics: Optics,
    misfit: Array,
    pace: Pace,
) -> tuple[Swarm, Swarm]:
    """One step with momentum, each unknown scaled by its own stiffness (Jacobi-preconditioned Gauss-Newton)."""
    spots, gain = _spots(swarm, links, frame)
    level, shift, spread = _moments(sharpened, spots, len(gain))
    sigma, b = spots.sigma.reshape(links.sigma.shape), swarm.brightness
    stiff = stiffness(sigma, frame.blur, frame.sharpening)
    weight = gain**2 * jnp.maximum(links.visible, 0.1)

    pull = materialise(sum(_dot(shift * gain / sigma, links.slope).swapaxes(0, 1)))
    move = materialise(_dot(links.compliance, pull) / (b + _DIM))
    # Limited by how far the spots move, since depth may be far softer than the other directions.
    travel = jnp.sqrt(_dot(move, pull) / (b + _DIM) / sum(weight * stiff.shift[0]) + 1e-12)
    move *= jnp.minimum(1, _LONGEST_MOVE / travel)

    brighten = _dot(gain, level) / _dot(weight, stiff.level) * 0.8
    size_prior, glint_prior = misfit / optics.size_spread**2, misfit / optics.glint_spread**2
    widen = b * _dot(gain, spread[0] + spread[1] - SIZE_DIMMING * level) - size_prior * swarm.size
    widen /= b**2 * _dot(weight, stiff.size) + size_prior
    glint = (b * gain * level - glint_prior * swarm.glint) / (b**2 * weight * stiff.level + glint_prior)

    slip_prior = misfit / optics.slip_spread**2
    slip = (b * gain * shift / sigma - slip_prior * swarm.slip) / (b**2 * weight * stiff.shift / sigma**2 + slip_prior)

    step = Swarm(move, brighten, widen.clip(-0.2, 0.2), glint.clip(-0.3, 0.3), slip.clip(-0.2, 0.2))
    velocity = materialise(jax.tree.map(lambda v, s: pace.momentum * v + pace.rate * s, velocity, step))
    moved = jax.tree.map(jnp.add, swarm, velocity)
    bounded = Swarm(
        jnp.clip(moved.position, frame.box[:, :1], frame.box[:, 1:]),
        jnp.where(b > 0, jnp.maximum(moved.brightness, 1e-4), 0),  # spare places stay dark
        moved.size.clip(-0.6, 0.6),
        moved.glint.clip(-1.5, 1.5),
        moved.slip,
    )
    return bounded, velocity._replace(brightness=jnp.where(moved.brightness > 1e-4, velocity.brightness, 0))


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


def descend(swarm: Swarm, chunks: Array, frame: Frame, optics: Optics, pace: Pace, misfit: Array) -> Fitted:
    """Takes `pace.steps` steps. Per-particle arrays are (capacity, ..., CHUNK), of which `chunks` are in use.

    `misfit` is the variance of a pixel's error, which weighs the images against the priors on size, glint and slip.
    """
    cameras, rows, columns = frame.signal.shape

    def tabulate(function: Callable[[Array], Any]) -> Any:
        shapes = jax.eval_shape(function, 0)
        empty = jax.tree.map(lambda s: jnp.zeros((len(swarm.brightness), *s.shape), s.dtype), shapes)
        return lax.fori_loop(0, chunks, lambda i, table: _store(table, i, function(i)), empty)

    links = tabulate(lambda i: _link(_chunk(swarm, i), frame, optics))

    def explain(swarm: Swarm) -> Array:
        def add(i: Array, canvas: Array) -> Array:
            some = _chunk(swarm, i)
            spots, gain = _spots(some, _chunk(links, i), frame)
            return draw(canvas, spots, (gain * some.brightness).ravel())

        return lax.fori_loop(0, chunks, add, jnp.zeros((cameras * rows, columns), jnp.float32)).reshape(
            frame.signal.shape
        )

    def step(_: Array, state: tuple[Swarm, Swarm]) -> tuple[Swarm, Swarm]:
        sharpened = sharpen(materialise(residual_of(explain(state[0]), frame)), frame)

        def improve(i: Array, state: tuple[Swarm, Swarm]) -> tuple[Swarm, Swarm]:
            some, velocity = _chunk(state, i)
            return _store(state, i, _improve(some, velocity, _chunk(links, i), sharpened, frame, optics, misfit, pace))

        return lax.fori_loop(0, chunks, improve, state)

    swarm, _ = lax.fori_loop(0, pace.steps, step, (swarm, jax.tree.map(jnp.zeros_like, swarm)))
    model = explain(swarm)
    residual = materialise(residual_of(model, frame))
    images = sharpen(residual, frame), materialise(model - gaussian_blur(model, frame.blur, frame.window // 2 - 1))

    def measure(i: Array) -> tuple[Moments, Array]:
        spots, _ = _spots(_chunk(swarm, i), _chunk(links, i), frame)
        return _moments(images[0], spots, cameras), _moments(images[1], spots, cameras).level

    moments, detail = tabulate(measure)
    return Fitted(swarm, links, moments, detail, model, residual)
