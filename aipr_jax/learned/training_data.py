"""Training fields made on the fly, and the batches of sub-fields cut from them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from aipr_jax.geometry.particles import render_volume
from aipr_jax.geometry.rays import across, depth_axes, pixels_per_voxel
from aipr_jax.imaging.levels import clean_images, measure_levels, remove_background
from aipr_jax.imaging.spot_statistics import measure_spots
from aipr_jax.learned.recipes import Recipe
from aipr_jax.synthetic.scenes import make_scene
from aipr_jax.tomo.projector import Projector, make_projector
from aipr_jax.xla import on_cpu


class Field(NamedTuple):
    """One synthetic frame, ready to be reconstructed."""

    images: Array  # cleaned exactly as a recording's are
    spot_peak: np.ndarray  # (cameras,) of one particle in them
    projector: Projector
    truth: np.ndarray  # (z, y, x)


class Example(NamedTuple):
    """What a network is given, and what it should make of that."""

    inputs: Any  # (..., z, y, x, channels)
    truth: Any  # (..., z, y, x)


def draw_field(recipe: Recipe, seed: Sequence[int]) -> Field:
    """A random scene of the recipe, which the seed decides."""
    setup = recipe.draw(np.random.default_rng([*seed, 0]))
    scene = make_scene(*setup, seed=[*seed, 1])
    valid = np.ones(scene.images.shape, bool)
    lit_sides = np.zeros((3, 2), bool)
    lit_sides[across(depth_axes(scene.cameras, scene.grid.bounds.mean(1))[0])] = setup.conditions.overfill > 0
    projector = make_projector(scene.cameras, scene.grid, valid, lit_beyond=lit_sides)
    sigma = max(setup.conditions.sigma / pixels_per_voxel(scene.cameras, scene.grid), 0.5)
    truth = render_volume(
        scene.particles[scene.grid.widened(np.full((3, 2), 4)).contains(scene.particles.positions)], scene.grid, sigma
    )
    levels = measure_levels(scene.images, valid)
    spots = measure_spots(remove_background(scene.images, valid, levels.noise), valid, valid, levels)
    return Field(clean_images(scene.images, valid, levels), spots.peak, projector, truth)


@jax.jit
def _stack(examples: Sequence[Example]) -> Example:
    return jax.tree.map(lambda *arrays: jnp.stack(arrays), *examples)


@jax.jit(static_argnames="block")
def _cut_stacked(stacked: Example, places: Array, block: tuple[int, ...]) -> Example:
    def cut(array: Array, place: Array) -> Array:
        channels = array.shape[4:]
        return lax.dynamic_slice(array, [*place, *[0] * len(channels)], (1, *block, *channels))[0].astype(jnp.float32)

    return Example(*(jax.vmap(cut, (None, 0))(array, places) for array in stacked))


def batch_cutter(
    examples: Sequence[Example], block: Sequence[int], size: int, step: int = 1
) -> Callable[[Sequence[int]], Example]:
    """A function from a seed to `size` random (z, y, x) blocks, as float32. They start at multiples of `step` voxels.

    An accelerator holds the examples, if they are of one shape, and cuts the same blocks itself.
    """
    shapes = np.array([example.truth.shape[:3] for example in examples])
    sides = tuple(np.minimum(block, shapes.min(0)).tolist())

    def places(seed: Sequence[int]) -> np.ndarray:
        """(size, 4) each block's example and corner."""
        rng = np.random.default_rng(seed)
        index = rng.integers(len(shapes), size=size)
        return np.c_[index, step * rng.integers((shapes[index] - sides) // step + 1)].astype(np.int32)

    if not on_cpu() and (shapes == shapes[0]).all():
        stacked = _stack(examples)
        return lambda seed: _cut_stacked(stacked, places(seed), sides)
    on_host = jax.device_get(examples)

    def cut(seed: Sequence[int]) -> Example:
        windows = [(index, tuple(map(slice, corner, np.add(corner, sides)))) for index, *corner in places(seed)]
        pieces = ([array[window] for array in on_host[index]] for index, window in windows)
        return Example(*(np.stack(arrays).astype(np.float32) for arrays in zip(*pieces, strict=True)))

    return cut
