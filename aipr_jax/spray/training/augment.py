"""Mixup (Zhang et al. 2018), and what another day in the lab does to an image, as pure functions for a jitted step."""

from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.ndimage import map_coordinates

Tree = TypeVar("Tree")

# The most that `jitter` does: one and a half to two times the changes that a model is meant to bear.
_SHIFT = 0.04  # share of a side, either way
_DEGREES = 3.0
_ZOOM = (0.92, 1.15)
_GAIN = (0.33, 1.6)
_BLUR = 0.009  # sigma, as a share of a side
_NOISE = 0.035  # sigma, as a share of white
_BLACK_EDGES = 0.3  # share of the moved images that show black where they have left the frame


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


def _sources(shape: tuple[int, ...], degrees: Array, shift: Array, flip: Array | bool, zoom: Array | float) -> Array:
    """(2, rows, columns): the row and column that each pixel of a moved image comes from."""
    rows, columns = shape
    y = (jnp.arange(rows)[:, None] - (rows - 1) / 2 - shift[1]) / zoom
    x = (jnp.arange(columns) - (columns - 1) / 2 - shift[0]) / zoom
    cos, sin = jnp.cos(jnp.radians(degrees)), jnp.sin(jnp.radians(degrees))
    across = jnp.where(flip, -1, 1) * (cos * x - sin * y)
    return jnp.stack([cos * y + sin * x + (rows - 1) / 2, across + (columns - 1) / 2])


def move_image(image: Array, degrees: Array, shift: Array, flip: Array) -> Array:
    """Mirrors a (rows, columns) image, turns it anticlockwise, and shifts it by (column, row) pixels."""
    return map_coordinates(image, list(_sources(image.shape, degrees, shift, flip, 1.0)), order=1, mode="nearest")


def augment(key: Array, images: Array, *, rotation: float, shift: float, flip: bool) -> Array:
    """Moves each of (batch, rows, columns) images at random: up to `rotation` degrees and a `shift` of its sides."""
    if not (rotation or shift or flip):
        return images
    draws = jax.random.uniform(key, (len(images), 4), minval=-1)
    pixels = shift * draws[:, 1:3] * jnp.array(images.shape[:0:-1])
    return jax.vmap(move_image)(images, rotation * draws[:, 0], pixels, flip & (draws[:, 3] > 0))


def blur(image: Array, sigma: Array) -> Array:
    """A square image under a Gaussian of `sigma` pixels, which may be traced."""
    pixels = jnp.arange(len(image))
    weights = jax.nn.softmax(-(((pixels[:, None] - pixels) / jnp.maximum(sigma, 0.01)) ** 2) / 2)
    return weights @ image @ weights.T


def jitter(key: Array, image: Array) -> Array:
    """A square image from 0 to 1 after a knock to the camera, and with other zoom, light, focus and noise.

    Half of the images get just one of the five, since the network sees one alone otherwise than among the rest.
    The others get each with a chance of a half.
    """
    for_draws, for_noise = jax.random.split(key)
    draws = jax.random.uniform(for_draws, (14,))
    chances, black, amounts, alone = draws[:5], draws[5] < _BLACK_EDGES, draws[6:13], draws[13] < 0.5
    moved, zoomed, lit, blurred, noisy = jnp.where(alone, chances == chances.min(), chances < 0.5)

    def factor(bounds: tuple[float, float], share: Array) -> Array:
        return bounds[0] * (bounds[1] / bounds[0]) ** share

    shift, degrees = moved * _SHIFT * len(image) * (2 * amounts[:2] - 1), zoomed * _DEGREES * (2 * amounts[2] - 1)
    sources = _sources(image.shape, degrees, shift, False, factor(_ZOOM, amounts[3]) ** zoomed)
    outside = ((sources < -0.5) | (sources > len(image) - 0.5)).any(0)
    image = jnp.where(black & outside, 0, map_coordinates(image, list(sources), order=1, mode="nearest"))
    image = blur(image, blurred * _BLUR * len(image) * jnp.sqrt(amounts[4])) * factor(_GAIN, amounts[5]) ** lit
    return jnp.clip(image + noisy * _NOISE * amounts[6] * jax.random.normal(for_noise, image.shape), 0, 1)
