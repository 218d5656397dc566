"""`aipr-loop`: MART and a small network take turns, so that each stage goes back to the images.

A network alone cannot tell a ghost from a particle, as the evidence lies far along the lines of sight. Here the
network only has to say which blobs look wrong; MART then hands their light to the blobs on the same lines.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from aipr_jax.imaging.filters import convolve, gaussian_blur
from aipr_jax.models.inference import MOST_THREADS, block_logits, cut_block, tile_sides
from aipr_jax.models.particle_net import ParticleNet, Variables, folded_layers
from aipr_jax.parallel import from_tiles
from aipr_jax.tomo.mart import Rays, finish, mart_iteration, mlos, rays_of
from aipr_jax.tomo.metrics import quality
from aipr_jax.tomo.projector import CameraRays, Projector, Sweep
from aipr_jax.tomo.sweep import from_slab, integrate, spread, to_slab
from aipr_jax.xla import is_traced, materialise, wide_jit

# It works on cells of 2×2×2 voxels, which doubles its reach and costs a quarter as much.
NETWORK = ParticleNet(layers=2, channels=32, outputs=8, normalise=False)
INPUTS = 4 * 8
_TILE = (72, 100, 100)  # cells
_MART_ITERATIONS = 4
# The projection of a true volume is this much softer than the images. Left sharp, MART would undo each stage's shapes.
_SOFTEN = (0.11, 0.78, 0.11)
_FLOOR = 1e-3  # lets MART bring back what the network has wrongly put out
_SHARPENING = 0.85  # of the residual's blur by one pixel, which is taken from it
# A frame has settled once a stage changes it by less than this, as 1 − Q between the estimates before and after: set by
# trial on synthetic scenes. Two stages draw even a finished frame a little differently, as a repeated one does not.
_SETTLED, _SETTLED_IN_REPEAT = 0.012, 0.0025
_COMPARED_PLANES = 4  # one in so many

StageInputs = tuple[Array, ...]  # four (z, y, x) float16 volumes


def to_cells(volume: Array) -> Array:
    """(z, y, x) to (z/2, y/2, 8, x/2)."""
    padded = jnp.pad(volume, [(0, side % 2) for side in volume.shape])
    depth, rows, columns = (side // 2 for side in padded.shape)
    return padded.reshape(depth, 2, rows, 2, columns, 2).transpose(0, 2, 1, 3, 5, 4).reshape(depth, rows, 8, columns)


def from_cells(cells: Array) -> Array:
    """The inverse of `to_cells`, with even sides."""
    depth, rows, _, columns = cells.shape
    split = cells.reshape(depth, rows, 2, 2, 2, columns).transpose(0, 2, 1, 3, 5, 4)
    return split.reshape(2 * depth, 2 * rows, 2 * columns)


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
        return (total + spread(left - _SHARPENING * gaussian_blur(left, 1.0, 2), view.to_rays, sweep.layout)).astype(
            total.dtype
        ), None

    return from_slab(lax.scan(add, jnp.zeros_like(slab), (rays, sweep.views))[0], sweep.layout)


@wide_jit()
def first_estimate(images: Array, projector: Projector) -> Array:
    """The geometric mean of the views, as float16 to save memory."""
    return mlos(images, projector, geometric_mean=True).astype(jnp.float16)


@wide_jit()
def _refined(estimate: Array, rays: Rays, projector: Projector) -> Array:
    slab = jnp.where(projector.seen_by > 0, to_slab(estimate, projector.sweeps[0].layout) + _FLOOR, 0)
    slab = lax.fori_loop(0, _MART_ITERATIONS, lambda _, slab: mart_iteration(slab, rays, projector), slab)
    return jnp.sqrt(2 * finish(slab, projector)).astype(jnp.float16)


@wide_jit()
def _residual(estimate: Array, rays: Rays, projector: Projector) -> Array:
    each = (_residual_back_projection(estimate, *pair) for pair in zip(rays, projector.sweeps, strict=True))
    return (sum(each, jnp.float16(0)) * (4 / projector.images_shape[0])).astype(jnp.float16)


@wide_jit()
def softened_rays(images: Array, projector: Projector) -> Rays:
    """What every stage compares its estimate with."""
    return rays_of(convolve(images, _SOFTEN), projector)


def stage_inputs(estimate: Array, previous: Array, rays: Rays, projector: Projector) -> StageInputs:
    """The root of MART's result from the (z, y, x) `estimate`; the estimate; its residual; and the one before."""
    residual = _residual(estimate, rays, projector)  # first, since it needs the most room
    return _refined(estimate, rays, projector), estimate, residual, previous


def input_cells(inputs: Sequence[Array]) -> Array:
    """(z/2, y/2, INPUTS, x/2) from the four volumes."""
    return jnp.concatenate([to_cells(volume) for volume in inputs], -2)


def corrected_logits(correction: Array, inputs: Array) -> Array:
    """The network's output is a factor on MART's result, which it starts by leaving as it is."""
    return correction + 4 + jnp.log(inputs[..., :8, :].astype(jnp.float32) ** 2 + 2 * _FLOOR)


@wide_jit("sides")
def _next_tile(variables: Variables, inputs: StageInputs, corner: Array, *, sides: tuple[int, ...]) -> Array:
    reach = len(layers := folded_layers(variables))
    blocks = materialise([cut_block(volume[:, :, None], corner, sides, 2 * reach)[:, :, 0] for volume in inputs])
    cells, inner = materialise(input_cells(blocks)), slice(reach, -reach)
    correction = block_logits(layers, cells, corner // 2, [-(-side // 2) for side in inputs[0].shape])
    logits = corrected_logits(correction, cells[inner, inner, :, inner])
    return from_cells(materialise(jax.nn.sigmoid(logits))).astype(jnp.float16)


def apply_stage(variables: Variables, inputs: StageInputs) -> Array:
    """The next (z, y, x) estimate, as float16."""
    shape = inputs[0].shape
    cells = [-(-side // 2) for side in shape]
    sides = tuple(2 * side for side in tile_sides(cells, _TILE))
    one = functools.partial(_next_tile, jax.tree.map(jnp.asarray, variables), inputs, sides=sides)
    whole = from_tiles(one, [2 * side for side in cells], sides, jnp.float16, MOST_THREADS)
    return whole if whole.shape == shape else lax.slice(whole, (0, 0, 0), shape)


@jax.jit
def change(estimate: Array, previous: Array) -> Array:
    """1 − Q between two estimates, and 0 if the later is empty."""
    now, before = estimate[::_COMPARED_PLANES], previous[::_COMPARED_PLANES]
    return (1 - quality(now, before)) * now.any()


@jax.jit
def _lit_bits(start: Array) -> Array:
    """Where all cameras see light, with eight planes to a byte."""
    return jnp.packbits(start > 0, 0)


@jax.jit
def _where_lit(estimate: Array, bits: Array) -> Array:
    return jnp.where(jnp.unpackbits(bits, 0, len(estimate)), estimate, 0).astype(jnp.float32)


def aipr_loop(images: Array, projector: Projector, stages: Sequence[Variables], *, repeats: int | None = None) -> Array:
    """Reconstructs a (z, y, x) volume by MART and networks in turn.

    Args:
        images: from `clean_images`, scaled so that one typical particle peaks at 1.
        projector: from `make_projector`.
        stages: a `Model`'s. Each runs once, unless `repeats` is given.
        repeats: goes to the last stage as soon as one changes little. If none does, the last runs up to so many more
            times, as long as its changes fall.
    """
    rays, estimate = softened_rays(images, projector), first_estimate(images, projector)
    lit, previous = _lit_bits(estimate), estimate
    traced, settled, changed = is_traced((images, projector, stages)), jnp.bool_(False), jnp.float32(1)
    for number, variables in enumerate([*stages, *[stages[-1]] * (repeats or 0)]):
        skipped = settled & (number != len(stages) - 1)  # the last stage draws particles best, so it always runs
        if not traced and skipped:
            continue
        pair = apply_stage(variables, stage_inputs(estimate, previous, rays, projector)), estimate
        if traced:
            pair = jax.tree.map(functools.partial(jnp.where, skipped), (estimate, previous), pair)
        estimate, previous = pair
        if repeats is not None:
            changed, before = change(estimate, previous), changed
            if number < len(stages):
                settled |= changed < _SETTLED
            else:  # in noisy images the changes stop falling, and only move ghosts about
                settled |= (changed < _SETTLED_IN_REPEAT) | (changed >= before)
    del pair, previous
    return _where_lit(estimate, lit)
