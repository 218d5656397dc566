"""Tests one camera against the particles that the others agree on: does its image show them, and how far off?"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from aipr_jax.geometry.camera import Camera
from aipr_jax.geometry.epipolar import Spots, match_spots, within
from aipr_jax.geometry.grid import Grid

REACH = 12.0  # pixels
_TOLERANCE = 1.0  # pixels within which spots are one particle's
_BRIGHTEST = 2500  # spots of each camera that are matched
_CLEAR = 6.0  # standard errors


class Showing(NamedTuple):
    """How clearly one camera's image shows the particles that the others agree on."""

    shown: float  # particles whose spots lie at one offset, less those that would by chance
    error: float  # its standard error
    offset: np.ndarray  # (2,) pixels

    @property
    def is_clear(self) -> bool:
        return self.shown > _CLEAR * self.error


def agreed_by_others(cameras: Sequence[Camera], spots: Spots, grid: Grid, own: int) -> np.ndarray:
    """(n, 3) points with a spot in up to three cameras other than `own`. Spots are (n, 2), the brightest first."""
    sight = np.stack([camera.direction(grid.bounds.mean(1)) for camera in cameras])
    first, *rest = (j for j in range(len(cameras)) if j != own)
    others = [first, *sorted(rest, key=lambda j: abs(sight[first] @ sight[j]))][:3]
    return match_spots([cameras[j] for j in others], [spots[j][:_BRIGHTEST] for j in others], grid, _TOLERANCE)[0]


def showing(camera: Camera, spots: np.ndarray, points: np.ndarray) -> Showing:
    """The offset at which most of a camera's (n, 2) spots lie from the projections of (m, 3) points."""
    pixels, spots = camera.project(points), spots[: 2 * _BRIGHTEST]
    point, spot = within(pixels, spots, REACH)
    offsets, edges = spots[spot] - pixels[point], np.arange(-REACH, REACH + 0.5)
    counts = np.histogram2d(offsets[:, 0], offsets[:, 1], edges)[0]
    squares = counts[1:, 1:] + counts[1:, :-1] + counts[:-1, 1:] + counts[:-1, :-1]
    offset = edges[1 + np.array(np.unravel_index(squares.argmax(), squares.shape))]
    for _ in range(4):
        near = np.linalg.norm(offsets - offset, axis=1) < _TOLERANCE
        offset = offsets[near].mean(0) if near.any() else offset
    chance = len(offsets) * np.pi * _TOLERANCE**2 / (2 * REACH) ** 2
    return Showing(float(near.sum() - chance), float(np.sqrt(chance + 2)), offset)
