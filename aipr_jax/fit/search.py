"""Finds where new particles would explain the residual, by following its peaks' lines of sight. Needs no volume."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from aipr_jax.fit.model import Frame, Optics, image_terms, sharpen, stiffness
from aipr_jax.geometry.sightlines import cross_box, line_through
from aipr_jax.imaging.filters import dilate, gaussian_blur
from aipr_jax.xla import map_in_turn_on_cpu, materialise

SEGMENT = 32  # samples along a line, of which the best is kept
_NODES = np.array([0, 0.25, 0.75, 1])  # fractions of a line, through whose images a cubic is laid
_TO_CUBIC = np.linalg.inv(np.vander(_NODES, increasing=True)).tolist()
UNSEEN = -1e4  # stands for the brightness of a pixel that is not usable
# These two were set by trial on synthetic scenes.
_MATCHED_WIDTH = 0.8  # of the spots' sigma: the blur that picks a spot out of the sharpened residual
_MATCHED_GAIN = 1.4  # by which that narrower blur overstates a lone spot's peak
_SAMPLE_SPACING = 1.1  # pixels between samples, in the camera where a line of sight is longest


class ResidualPeaks(NamedTuple):
    """Where, and how brightly, the images ask for more particles."""

    brightness: Array  # canvas: what a lone particle centred on each pixel would need to explain the residual
    peaks: Array  # canvas, true on its local maxima
    finer: Array  # (2, 2, *canvas): `brightness` at half-pixel steps down and along; UNSEEN out of view


def find_residual_peaks(residual: Array, frame: Frame, optics: Optics) -> ResidualPeaks:
    """Filters the `residual` canvas with a spot."""
    sigma = jnp.exp(optics.sigma[..., 0])
    rows, columns = (side - 2 * frame.window for side in residual.shape[1:])
    pixel = jnp.arange(residual.shape[2]) - frame.window, jnp.arange(residual.shape[1])[:, None] - frame.window
    log_gain = sum(
        c[:, None, None] * term for c, term in zip(optics.gain.T, image_terms(pixel, (rows, columns)), strict=True)
    )
    matched = jax.vmap(gaussian_blur, (0, 0, None))(
        sharpen(residual, frame), _MATCHED_WIDTH * sigma.mean(0), frame.window // 2 - 1
    )
    scale = 2 * jnp.pi * sigma.prod(0) / stiffness(sigma, 0.0, frame.blur, frame.sharpening).level / _MATCHED_GAIN
    brightness = materialise(matched * scale[:, None, None] * jnp.exp(-log_gain))

    def halfway(values: Array, axis: int) -> Array:
        def moved(by: int) -> Array:
            return jnp.roll(values, -by, axis)  # the border is zero

        return materialise((9 * (values + moved(1)) - moved(-1) - moved(2)) / 16)

    lower = halfway(brightness, 1)
    finer = jnp.stack([jnp.stack([values, halfway(values, 2)]) for values in (brightness, lower)])
    seen = frame.visible > 0.5
    return ResidualPeaks(brightness, seen & (brightness == dilate(brightness)), jnp.where(seen, finer, UNSEEN))


def follow(
    seeds: Array, heights: Array, own: Array, finer: Array, frame: Frame, unseen_share: Array, segments: int
) -> tuple[Array, Array, Array]:
    """Scores the lines of sight of camera `own`'s (2, n) seed pixels, of (n,) brightness, in the other cameras.

    Returns the (segments, n) best score of each stretch of a line, the (segments, n) fraction of the line at which
    it lies, and the (2, 3, n) ends of the lines.
    """
    _, _, cameras, rows, columns = finer.shape
    others = (own + 1 + jnp.arange(cameras - 1)) % cameras
    camera, partners = (jax.tree.map(lambda a, which=which: a[which], frame.cameras) for which in (own, others))
    near, far, hits = materialise(cross_box(*line_through(camera, seeds, frame.box), frame.box))
    points = materialise(near[:, None] + (far - near)[:, None] * _NODES.astype(np.float32)[:, None])
    at_nodes = materialise(jax.vmap(lambda partner: partner.column_row(*points), out_axes=1)(partners))
    # In half pixels on the canvas, ready to be truncated.
    at_nodes = 2 * (at_nodes + frame.window) + 0.5
    cubic = materialise([sum(c * at_nodes[:, :, i] for i, c in enumerate(row)) for row in _TO_CUBIC])
    length = jnp.sqrt(((at_nodes[:, :, -1] - at_nodes[:, :, 0]) ** 2).sum(0)).max(0) / 2
    stride = materialise(jnp.where(hits, 1 / jnp.clip(length / _SAMPLE_SPACING, 1, segments * SEGMENT), 2))
    flat, unseen = finer.ravel(), materialise(unseen_share * heights)

    def best_in(segment: Array) -> Array:
        sample = jnp.arange(SEGMENT)[:, None]
        t = (segment * SEGMENT + sample + 0.5) * stride
        point = near[:, None] + (far - near)[:, None] * t

        def value(j: int) -> Array:
            x, y = (((cubic[3][c, j] * t + cubic[2][c, j]) * t + cubic[1][c, j]) * t + cubic[0][c, j] for c in range(2))
            x, y = jnp.clip(x.astype(jnp.int32), 0, 2 * columns - 1), jnp.clip(y.astype(jnp.int32), 0, 2 * rows - 1)
            index = (((2 * (y & 1) + (x & 1)) * cameras + others[j]) * rows + (y >> 1)) * columns + (x >> 1)
            # Indices first: on many CPUs, no part of a loop that holds a gather is vectorised.
            found = flat.at[materialise(index)].get(mode="promise_in_bounds", wrap_negative_indices=False)
            if frame.shadows is not None:
                hidden = frame.shadows.hide(others[j], point, x / 2 - frame.window, y / 2 - frame.window)
                found = jnp.where(hidden, UNSEEN, found)
            return jnp.where(found > UNSEEN, found, unseen)

        values = [value(j) for j in range(cameras - 1)]
        lowest = functools.reduce(jnp.minimum, values, heights)
        score = jnp.where((t < 1) & (lowest > 0), (lowest + sum(values, heights) / cameras) / 2, 0)
        if frame.shadows is not None:
            score = jnp.where(frame.shadows.hide(own, point, *seeds), 0, score)
        # Positive floats order as their bits do, so one maximum finds both the score and its place.
        packed = materialise(lax.bitcast_convert_type(score, jnp.int32) & -SEGMENT | sample)
        return functools.reduce(jnp.maximum, list(packed))

    packed = map_in_turn_on_cpu(best_in, jnp.arange(segments))
    along = (jnp.arange(segments)[:, None] * SEGMENT + (packed & SEGMENT - 1) + 0.5) * stride
    return lax.bitcast_convert_type(packed & -SEGMENT, jnp.float32), along, jnp.stack([near, far])
