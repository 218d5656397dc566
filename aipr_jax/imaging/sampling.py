"""Image values between pixel centres. Outside the image they are zero."""

import jax.numpy as jnp
from jax import Array

from aipr_jax.xla import materialise


def bilinear(image: Array, column: Array, row: Array) -> Array:
    """A (rows, columns) image at fractional positions."""
    return _interpolate(image, column, row, cubic=False)


def bicubic(image: Array, column: Array, row: Array) -> Array:
    """As `bilinear`, with Catmull-Rom weights, which keep the width of a spot."""
    return _interpolate(image, column, row, cubic=True)


def _interpolate(image: Array, column: Array, row: Array, *, cubic: bool) -> Array:
    reach = 2 if cubic else 1
    padded = jnp.pad(image, 2 * reach + 1)

    def taps(position: Array, count: int) -> tuple[Array, list[Array]]:
        position = jnp.clip(position, -reach - 1, count + reach - 1)
        first = jnp.floor(position)
        t = position - first
        s = 1 - t
        weights = [-t * s * s / 2, 1 + t * t * (1.5 * t - 2.5), 1 + s * s * (1.5 * s - 2.5), -s * t * t / 2]
        return first.astype(jnp.int32) + reach + 2, weights if cubic else [s, t]

    (left, by_column), (top, by_row) = taps(column, image.shape[1]), taps(row, image.shape[0])
    flat, width = padded.ravel(), padded.shape[1]
    corner = top * width + left

    def line(j: int) -> Array:
        values = (
            flat.at[corner + j * width + i].get(mode="clip", wrap_negative_indices=False) for i in range(2 * reach)
        )
        return sum((weight * value for weight, value in zip(by_column, values, strict=True)), jnp.float32(0))

    return sum((weight * line(j) for j, weight in enumerate(by_row)), jnp.float32(0))


def nearest(image: Array, column: Array, row: Array) -> Array:
    """The value of the closest pixel."""
    rows, columns = image.shape
    inside = (column > -0.5) & (column < columns - 0.5) & (row > -0.5) & (row < rows - 0.5)
    index = (row + 0.5).astype(jnp.int32) * columns + (column + 0.5).astype(jnp.int32)
    inside, index = materialise((inside, index))  # on many CPUs, no part of a loop that holds a gather is vectorised
    return jnp.where(inside, jnp.ravel(image).at[index].get(mode="clip", wrap_negative_indices=False), 0)
