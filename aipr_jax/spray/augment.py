"""Mixup (Zhang et al. 2018) and the paper's other augmentations, as pure functions for a jitted step."""

from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.ndimage import map_coordinates

Tree = TypeVar("Tree")


def mixup(key: Array, batch: Tree, alpha: float) -> Tree:
    """Blends each example of a tree of (batch, ...) arrays with a random partner.

    An example has one partner and one weight, from Beta(alpha, alpha), for all the arrays.
    """
    if not alpha:
        return batch
    size, (for_weight, for_partner) = len(jax.tree.leaves(batch)[0]), jax.random.split(key)
    weight, partner = jax.random.beta(for_weight, alpha, alpha, (size,)), jax.random.permutation(for_partner, size)

    def blend(array: Array) -> Array:
        own = weight.reshape(-1, *[1] * (array.ndim - 1))
        return own * array + (1 - own) * array[partner]

    return jax.tree.map(blend, batch)


def move_image(image: Array, degrees: Array, shift: Array, flip: Array) -> Array:
    """Mirrors a (rows, columns) image, turns it anticlockwise, and shifts it by (column, row) pixels."""
    rows, columns = image.shape
    y = jnp.arange(rows)[:, None] - (rows - 1) / 2 - shift[1]
    x = jnp.arange(columns) - (columns - 1) / 2 - shift[0]
    cos, sin = jnp.cos(jnp.radians(degrees)), jnp.sin(jnp.radians(degrees))
    source = cos * y + sin * x + (rows - 1) / 2, jnp.where(flip, -1, 1) * (cos * x - sin * y) + (columns - 1) / 2
    return map_coordinates(image, source, order=1, mode="nearest")


def augment(key: Array, images: Array, *, rotation: float, shift: float, flip: bool) -> Array:
    """Moves each of (batch, rows, columns) images at random: up to `rotation` degrees and a `shift` of its sides."""
    if not (rotation or shift or flip):
        return images
    draws = jax.random.uniform(key, (len(images), 4), minval=-1)
    pixels = shift * draws[:, 1:3] * jnp.array(images.shape[:0:-1])
    return jax.vmap(move_image)(images, rotation * draws[:, 0], pixels, flip & (draws[:, 3] > 0))
