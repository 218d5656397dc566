"""The background of one particle image, from that image alone, so that a particle at rest is kept."""

import jax
import jax.numpy as jnp
from jax import Array

from aipr_jax.imaging.filters import block_reduce, dilate, enlarge, erode, gaussian_blur

_BLOCK = 4  # pixels
_REACH = 2  # blocks: whatever is narrower than 20 pixels counts as particles


@jax.jit
def estimate_background(image: Array, valid: Array, noise: Array) -> Array:
    """(rows, columns) smooth level under the particles, from the `valid` pixels; `noise` is their sigma in counts.

    Where particles are sparse this is the mean of the dark pixels. Where they leave none, it is the local minimum,
    raised by the amount that noise lowers a minimum.
    """
    count = block_reduce(valid.astype(jnp.float32), _BLOCK, jnp.add, 0)
    known = count > 0
    mean = block_reduce(jnp.where(valid, image, 0), _BLOCK, jnp.add, 0) / jnp.maximum(count, 1)
    lowest = block_reduce(jnp.where(valid, image, jnp.inf), _BLOCK, jnp.minimum, jnp.inf)

    def opened(blocks: Array) -> Array:
        eroded = erode(jnp.where(known, blocks, jnp.inf), _REACH)
        return dilate(jnp.where(known, eroded, -jnp.inf), _REACH)

    def average(blocks: Array, where: Array) -> Array:
        total, weight = gaussian_blur(jnp.stack([jnp.where(where, blocks, 0), where]), 1.2, _REACH)
        return total / jnp.maximum(weight, 1e-6)

    floor = opened(lowest)
    dark = known & (mean <= opened(mean) + 1.1 * noise)
    sparse = jnp.minimum(average(mean, dark), average(floor, known) + 4 * noise)
    crowded = average(floor + 2 * noise * (floor != 0), known)  # noise cut off at zero has not lowered the minimum
    sparseness = jnp.clip(2.5 * average(dark, known) - 1, 0, 1)
    return enlarge(crowded + sparseness * (sparse - crowded), _BLOCK, image.shape)
