"""Draws Gaussian spots on images, and reads images under them. Spots are the last axis, which XLA vectorises."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import erf

from aipr_jax.xla import materialise

_ROWS_PER_PASS = {6: 6, 8: 8, 10: 5, 12: 4}  # XLA compiles a loop to one kernel only if its body is small
_TILTED_ROWS = {6: 6, 8: 4, 10: 5, 12: 4}  # the same for tilted spots; both by the pixels across a window
WINDOWS = tuple(_ROWS_PER_PASS)
_STEEPEST = 9.0  # bounds a tilt's exponent, since this far out the profiles are only rounding errors
_PIXEL_VARIANCE = 1 / 12  # pixels², of the even blur over one pixel, which a spot's sigma includes


class SpotWindows(NamedTuple):
    """Square windows on a canvas: the cameras' images, each with a border of one window, one below the other."""

    corner: Array  # (2, n) column and row
    profile: Array  # (2, window, n) along columns and rows; their outer product peaks at about 1
    first: Array  # (2, n) pixels from the spot's centre to its window's corner
    sigma: Array  # (2, n)
    tilt: Array | None  # (n,) as in `Optics`; None where all spots are upright


def spot_profile(first: Array, sigma: Array, window: int) -> Array:
    """(k, window, n) a Gaussian's light in each pixel of a row that begins (k, n) `first` pixels from its centre."""
    scale = materialise(lax.rsqrt(2 * sigma**2 - 2 * _PIXEL_VARIANCE))
    edges = materialise(erf((first[:, None] + jnp.arange(window + 1.0)[:, None] - 0.5) * scale[:, None]))
    return (edges[:, 1:] - edges[:, :-1]) * (sigma[:, None] * (jnp.pi / 2) ** 0.5)


def place_spots(
    pixel: Array, sigma: Array, tilt: Array | None, canvas_shape: tuple[int, ...], window: int
) -> SpotWindows:
    """From (2, cameras, k) image positions and widths, which include the pixel's own blur, and (cameras, k) tilts."""
    cameras, rows, columns = canvas_shape
    start = jnp.ceil(pixel - window / 2)
    # A spot that is out of view lands wholly in the border.
    last = jnp.array([columns - window, rows - window], jnp.float32)[:, None, None]
    corner = jnp.clip(jnp.nan_to_num(start) + window, 0, last).astype(jnp.int32)
    corner += jnp.array([0, rows])[:, None, None] * jnp.arange(cameras)[:, None]
    corner, first, sigma = materialise(tuple(a.reshape(2, -1) for a in (corner, start - pixel, sigma)))
    profile = spot_profile(first, sigma, window)
    return SpotWindows(corner, materialise(profile), first, sigma, None if tilt is None else tilt.ravel())


def _in_sigmas(spots: SpotWindows) -> Array:
    """(2, window, n) distances of a window's columns and rows from the spot's centre."""
    steps = jnp.arange(spots.profile.shape[1], dtype=jnp.float32)[:, None]
    return (spots.first[:, None] + steps) / spots.sigma[:, None]


def _patches(spots: SpotWindows) -> Array:
    """(window, window, n) tilted spots of peak 1, by row and column."""
    u, v = materialise(_in_sigmas(spots))
    return spots.profile[1][:, None] * spots.profile[0] * jnp.exp(jnp.minimum(spots.tilt * v[:, None] * u, _STEEPEST))


def draw(canvas: Array, spots: SpotWindows, peak: Array) -> Array:
    """Adds the spots, with (n,) peaks, to a (cameras × rows, columns) canvas."""
    factors: tuple[Array, ...]
    if spots.tilt is None:
        factors = materialise(spots.profile[1] * peak)[:, None], spots.profile[0][None]
    else:
        factors = (materialise(_patches(spots) * peak),)
    return lax.platform_dependent(canvas, spots.corner, factors, cpu=_draw_in_turn, default=_draw_at_once)


def _draw_at_once(canvas: Array, corner: Array, factors: tuple[Array, ...]) -> Array:
    """The product of the `factors` is (window, window, n)."""
    patches = jnp.moveaxis(functools.reduce(jnp.multiply, factors), -1, 0)
    return lax.scatter_add(canvas, corner.T, patches, lax.ScatterDimensionNumbers((1, 2), (), (1, 0)))


def _draw_in_turn(canvas: Array, corner: Array, factors: tuple[Array, ...]) -> Array:
    """Four times as fast as a scatter on a CPU."""
    window = len(factors[0])
    rows = _ROWS_PER_PASS[window] if len(factors) > 1 else _TILTED_ROWS[window]
    for top in range(0, window, rows):

        def add(i: Array, canvas: Array, top: int = top) -> Array:
            def take(array: Array, first: int, count: int) -> Array:
                start: list[Array | int] = [first, *[0] * (array.ndim - 2), i]
                sizes = count, *array.shape[1:-1], 1
                return lax.dynamic_slice(array, start, sizes, allow_negative_indices=False)[..., 0]

            at = take(corner, 1, 1)[0] + top, take(corner, 0, 1)[0]
            old = lax.dynamic_slice(canvas, at, (rows, window), allow_negative_indices=False)
            parts = (take(factor, top, rows) if len(factor) > 1 else take(factor, 0, 1) for factor in factors)
            new = old + functools.reduce(jnp.multiply, parts)
            return lax.dynamic_update_slice(canvas, new, at, allow_negative_indices=False)

        canvas = lax.fori_loop(0, corner.shape[1], add, canvas)
    return canvas


class SpotMoments(NamedTuple):
    """Sums of an image times each spot's derivatives."""

    level: Array  # (n,) by its peak
    shift: Array  # (2, n) by its place along columns and rows, in sigmas
    spread: Array  # (2, n) by the logarithms of its sigmas
    twist: Array  # (n,) by its tilt


def _window_rows(canvas: Array, spots: SpotWindows) -> list[Array]:
    """Each row of the windows, (n, k): it runs on to a whole vector, which a CPU loads at once."""
    window, width = spots.profile.shape[1], canvas.shape[1]
    flat, index = canvas.ravel(), materialise(spots.corner[1] * width + spots.corner[0])[:, None]
    length, numbers = flat.size - (window - 1) * width, lax.GatherDimensionNumbers((1,), (), (0,))
    return [
        lax.gather(flat[row * width :][:length], index, numbers, (window + -window % 4,), mode="clip")
        for row in range(window)
    ]


def read(canvas: Array, spots: SpotWindows) -> SpotMoments:
    """The moments of a (cameras × rows, columns) canvas under the spots."""
    rows, (along, down), (u, v) = _window_rows(canvas, spots), spots.profile, _in_sigmas(spots)
    window = range(len(rows))
    if spots.tilt is not None:
        across = (spots.first[0, :, None] + jnp.arange(rows[0].shape[1], dtype=jnp.float32)) / spots.sigma[0, :, None]
        slopes = materialise(spots.tilt * v)
        rows = materialise([rows[i] * jnp.exp(jnp.minimum(slopes[i, :, None] * across, _STEEPEST)) for i in window])
    # Each column's sum over the rows, by the power of v.
    weights = materialise([down * v**power for power in range(3)])
    columns = materialise([sum(weight[i, :, None] * rows[i] for i in window) for weight in weights])

    def moment(of_u: int, of_v: int) -> Array:
        return sum((columns[of_v][:, j] * along[j] * u[j] ** of_u for j in window), jnp.float32(0))

    level, *powers = materialise([moment(*powers) for powers in ((0, 0), (1, 0), (0, 1), (2, 0), (0, 2))])
    shift, spread, twist = jnp.stack(powers[:2]), jnp.stack(powers[2:]), moment(1, 1)
    if spots.tilt is None:
        return SpotMoments(level, shift, spread, twist)
    twist = materialise(twist)
    return SpotMoments(level, shift - spots.tilt * shift[::-1], spread - spots.tilt * twist, twist)
