"""Draws Gaussian spots on images, and reads images under them. Spots are the last axis, which XLA vectorises."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import erf

from aipr_jax.xla import materialise

_ROWS_PER_PASS = {6: 6, 8: 8, 10: 5, 12: 4}  # XLA compiles a loop to one kernel only if its body is small
WINDOWS = tuple(_ROWS_PER_PASS)


class Spots(NamedTuple):
    """Square windows on a canvas: the cameras' images, each with a border of one window, one below the other."""

    corner: Array  # (2, n) column and row
    profile: Array  # (2, window, n) along columns and rows; their outer product peaks at about 1
    first: Array  # (2, n) pixels from the spot's centre to its window's corner
    sigma: Array  # (2, n)


def place_spots(pixel: Array, sigma: Array, canvas_shape: tuple[int, ...], window: int) -> Spots:
    """From (2, cameras, k) image positions and widths, which include the blur of the pixel itself."""
    cameras, rows, columns = canvas_shape
    start = jnp.ceil(pixel - window / 2)
    # A spot that is out of view lands wholly in the border.
    last = jnp.array([columns - window, rows - window], jnp.float32)[:, None, None]
    corner = jnp.clip(jnp.nan_to_num(start) + window, 0, last).astype(jnp.int32)
    corner += jnp.array([0, rows])[:, None, None] * jnp.arange(cameras)[:, None]
    corner, first, sigma, scale = materialise(
        tuple(a.reshape(2, -1) for a in (corner, start - pixel, sigma, lax.rsqrt(2 * sigma**2 - 1 / 6)))
    )
    edges = materialise(erf((first[:, None] + jnp.arange(window + 1.0)[:, None] - 0.5) * scale[:, None]))
    profile = (edges[:, 1:] - edges[:, :-1]) * (sigma[:, None] * (jnp.pi / 2) ** 0.5)
    return Spots(corner, materialise(profile), first, sigma)


def draw(canvas: Array, spots: Spots, peak: Array) -> Array:
    """Adds the spots, with (n,) peaks, to a (cameras × rows, columns) canvas."""
    along, down, corner = spots.profile[0], materialise(spots.profile[1] * peak), spots.corner
    return lax.platform_dependent(canvas, corner, along, down, cpu=_draw_in_turn, default=_draw_at_once)


def _draw_at_once(canvas: Array, corner: Array, along: Array, down: Array) -> Array:
    numbers = lax.ScatterDimensionNumbers((1, 2), (), (1, 0))
    return lax.scatter_add(canvas, corner.T, down.T[:, :, None] * along.T[:, None, :], numbers)


def _draw_in_turn(canvas: Array, corner: Array, along: Array, down: Array) -> Array:
    """Four times as fast as a scatter on a CPU."""
    window = len(along)
    rows = _ROWS_PER_PASS[window]
    for top in range(0, window, rows):

        def add(i: Array, canvas: Array, top: int = top) -> Array:
            def take(array: Array, first: int, count: int) -> Array:
                return lax.dynamic_slice(array, (first, i), (count, 1), allow_negative_indices=False)

            at = take(corner, 1, 1)[0, 0] + top, take(corner, 0, 1)[0, 0]
            old = lax.dynamic_slice(canvas, at, (rows, window), allow_negative_indices=False)
            new = old + take(down, top, rows) * take(along, 0, window).T
            return lax.dynamic_update_slice(canvas, new, at, allow_negative_indices=False)

        canvas = lax.fori_loop(0, corner.shape[1], add, canvas)
    return canvas


class Moments(NamedTuple):
    """Sums of an image times each spot, and times powers of the distance from its centre in sigmas."""

    level: Array  # (n,)
    shift: Array  # (2, n) first powers along columns and rows
    spread: Array  # (2, n) second powers


def read(canvas: Array, spots: Spots) -> Moments:
    """The moments of a (cameras × rows, columns) canvas under the spots."""
    window, width = spots.profile.shape[1], canvas.shape[1]
    flat, index = canvas.ravel(), materialise(spots.corner[1] * width + spots.corner[0])
    along, down = spots.profile
    steps = jnp.arange(window)[:, None]

    def pixels(offset: Array) -> Array:
        return flat.at[index + offset].get(mode="promise_in_bounds", wrap_negative_indices=False)

    by_column = sum(down[row] * pixels(steps + row * width) for row in range(window)) * along
    by_row = sum(along[column] * pixels(steps * width + column) for column in range(window)) * down
    sums = materialise((by_column, by_row))

    def moment(axis: int, power: int) -> Array:
        return sum(
            (sums[axis][i] * ((spots.first[axis] + i) / spots.sigma[axis]) ** power for i in range(window)),
            jnp.float32(0),
        )

    level, *others = materialise([moment(0, 0), moment(0, 1), moment(1, 1), moment(0, 2), moment(1, 2)])
    return Moments(level, jnp.stack(others[:2]), jnp.stack(others[2:]))
