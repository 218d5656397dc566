"""`aipr-loop`: MART and a small network take turns, so that each stage goes back to the images.

A network alone cannot tell a ghost from a particle, as the evidence lies far along the lines of sight. Here the
network only has to say which blobs look wrong; MART then hands their light to the blobs on the same lines.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from aipr_jax.imaging.filters import convolve, gaussian_blur
from aipr_jax.models.inference import run_network
from aipr_jax.models.particle_net import ParticleNet, Variables
from aipr_jax.tomo.mart import finish, mart_iteration, mlos, rays_of
from aipr_jax.tomo.projector import CameraRays, Projector, Sweep
from aipr_jax.tomo.sweep import from_slab, integrate, spread, to_slab
from aipr_jax.xla import wide_jit

# It works on cells of 2×2×2 voxels, which doubles its reach and costs a quarter as much.
NETWORK = ParticleNet(layers=2, channels=32, outputs=8, normalise=False)
INPUTS = 4 * 8
_TILE = (72, 100, 100)  # cells
_MART_ITERATIONS = 4
# The projection of a true volume is this much softer than the images. Left sharp, MART would undo each stage's shapes.
_SOFTEN = (0.11, 0.78, 0.11)
_FLOOR = 1e-3  # lets MART bring back what the network has wrongly put out


def to_cells(volume: Array) -> Array:
    """(z, y, x) to (z/2, y/2, 8, x/2)."""
    padded = jnp.pad(volume, [(0, side % 2) for side in volume.shape])
    depth, rows, columns = (side // 2 for side in padded.shape)
    return padded.reshape(depth, 2, rows, 2, columns, 2).transpose(0, 2, 1, 3, 5, 4).reshape(depth, rows, 8, columns)


@jax.jit(static_argnames="shape")
def from_cells(cells: Array, shape: Sequence[int]) -> Array:
    depth, rows, _, columns = cells.shape
    split = cells.reshape(depth, rows, 2, 2, 2, columns).transpose(0, 2, 1, 3, 5, 4)
    return split.reshape(2 * depth, 2 * rows, 2 * columns)[: shape[0], : shape[1], : shape[2]]


def _residual_back_projection(estimate: Array, rays: Array, sweep: Sweep) -> Array:
    """(z, y, x) sum over a sweep's cameras of the sharpened light that `estimate`, at its best gain, leaves."""
    slab = to_slab(estimate, sweep.layout)

    def add(total: Array, camera: tuple[Array, CameraRays]) -> tuple[Array, None]:
        values, view = camera
        measured = values * view.area * view.share
        predicted = jnp.where(
            view.usable, integrate(view.unhidden(slab, sweep.layout), view.to_voxels, sweep.layout), 0
        )
        left = measured - predicted * measured.sum() / jnp.maximum(predicted.sum(), 1e-20)
        return (total + spread(left - 0.85 * gaussian_blur(left, 1.0, 2), view.to_rays, sweep.layout)).astype(
            total.dtype
        ), None

    return from_slab(lax.scan(add, jnp.zeros_like(slab), (rays, sweep.views))[0], sweep.layout)


@wide_jit()
def first_estimate(images: Array, projector: Projector) -> Array:
    """The geometric mean of the views, as float16 to save memory."""
    return mlos(images, projector, geometric_mean=True).astype(jnp.float16)


@wide_jit()
def stage_inputs(estimate: Array, previous: Array, images: Array, projector: Projector) -> Array:
    """Float16 cells of four volumes: MART on the (z, y, x) `estimate`, the estimate, its residual, the one before."""
    rays, layout = rays_of(convolve(images, _SOFTEN), projector), projector.sweeps[0].layout
    slab = jnp.where(projector.seen_by > 0, to_slab(estimate, layout) + _FLOOR, 0)
    refined = finish(
        lax.fori_loop(0, _MART_ITERATIONS, lambda _, slab: mart_iteration(slab, rays, projector), slab), projector
    )
    residual = sum(
        (_residual_back_projection(estimate, *pair) for pair in zip(rays, projector.sweeps, strict=True)),
        jnp.float16(0),
    )
    volumes = jnp.sqrt(2 * refined), estimate, residual * (4 / len(images)), previous
    return jnp.concatenate([to_cells(volume.astype(jnp.float16)) for volume in volumes], -2)


def corrected_logits(correction: Array, inputs: Array) -> Array:
    """The network's output is a factor on MART's result, which it starts by leaving as it is."""
    return correction + 4 + jnp.log(inputs[..., :8, :].astype(jnp.float32) ** 2 + 2 * _FLOOR)


def _next_cells(correction: Array, inputs: Array) -> Array:
    return jax.nn.sigmoid(corrected_logits(correction, inputs)).astype(jnp.float16)


def apply_stage(variables: Variables, inputs: Array | np.ndarray, shape: tuple[int, int, int]) -> Array:
    """The next (z, y, x) estimate, as float16."""
    return from_cells(run_network(variables, inputs, _next_cells, _TILE), shape)


@jax.jit
def _where_lit(estimate: Array, start: Array) -> Array:
    return jnp.where(start > 0, estimate, 0).astype(jnp.float32)


def aipr_loop(images: Array, projector: Projector, stages: Sequence[Variables]) -> Array:
    """(z, y, x) volume from `clean_images`, scaled so that one typical particle peaks at 1, and a `Model`'s stages."""
    start = estimate = previous = first_estimate(images, projector)
    for variables in stages:
        inputs, previous = stage_inputs(estimate, previous, images, projector), estimate
        estimate = apply_stage(variables, inputs, projector.shape)
        del inputs  # or two stages' would be held at once
    return _where_lit(estimate, start)
