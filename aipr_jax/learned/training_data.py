"""Training fields made on the fly, and the batches of sub-fields cut from them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jax import Array

from aipr_jax.geometry.particles import render_volume
from aipr_jax.geometry.rays import across, depth_axes, pixels_per_voxel
from aipr_jax.imaging.levels import clean_images, measure_levels, remove_background
from aipr_jax.imaging.spot_statistics import measure_spots
from aipr_jax.learned.recipes import Recipe
from aipr_jax.synthetic.scenes import make_scene
from aipr_jax.tomo.projector import Projector, make_projector


class Field(NamedTuple):
    images: Array  # cleaned exactly as a recording's are
    spot_peak: np.ndarray  # (cameras,) of one particle in them
    projector: Projector
    truth: np.ndarray  # (z, y, x)


class Example(NamedTuple):
    inputs: np.ndarray  # (..., z, y, x, channels)
    truth: np.ndarray  # (..., z, y, x)


def draw_field(recipe: Recipe, seed: Sequence[int]) -> Field:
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


def cut_batch(examples: Sequence[Example], block: Sequence[int], size: int, seed: Sequence[int]) -> Example:
    """`size` random (z, y, x) blocks, as float32."""
    rng = np.random.default_rng(seed)
    pieces = []
    for index in rng.integers(len(examples), size=size):
        example = examples[index]
        corner = rng.integers(np.maximum(np.subtract(example.truth.shape[:3], block), 0) + 1)
        window = tuple(slice(start, start + side) for start, side in zip(corner, block, strict=True))
        pieces.append([array[window] for array in example])
    return Example(*(np.stack(arrays).astype(np.float32) for arrays in zip(*pieces, strict=True)))
