"""Training fields made on the fly, and the batches of sub-fields cut from them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jax import Array

from aipr_jax.geometry.particles import render_volume
from aipr_jax.imaging.levels import clean_images, measure_levels
from aipr_jax.piv.recipes import Recipe
from aipr_jax.synthetic.scenes import make_scene
from aipr_jax.tomo.projector import Projector, make_projector


class Field(NamedTuple):
    images: Array  # cleaned exactly as a recording's are
    projector: Projector
    truth: np.ndarray  # (z, y, x)


class Example(NamedTuple):
    inputs: np.ndarray  # (..., z, y, x, channels)
    truth: np.ndarray  # (..., z, y, x)


def draw_field(recipe: Recipe, seed: Sequence[int]) -> Field:
    setup = recipe.draw(np.random.default_rng([*seed, 0]))
    scene = make_scene(*setup, seed=[*seed, 1])
    valid = np.ones(scene.images.shape, bool)
    projector = make_projector(scene.cameras, scene.grid, valid)
    truth = render_volume(scene.particles, scene.grid, setup.conditions.sigma)
    return Field(clean_images(scene.images, valid, measure_levels(scene.images, valid)), projector, truth)


def cut_batch(examples: Sequence[Example], block: Sequence[int], size: int, seed: Sequence[int]) -> Example:
    """`size` random (z, y, x) blocks, as float32."""
    rng = np.random.default_rng(seed)
    pieces = []
    for index in rng.integers(len(examples), size=size):
        example = examples[index]
        corner = rng.integers(np.maximum(np.subtract(example.truth.shape, block), 0) + 1)
        window = tuple(slice(start, start + side) for start, side in zip(corner, block, strict=True))
        pieces.append([array[window] for array in example])
    return Example(*(np.stack(arrays).astype(np.float32) for arrays in zip(*pieces, strict=True)))
