"""What the particle images say about a rig, without reconstructing anything.

A spot in one camera has a partner somewhere along its line of sight in every other. Averaged over thousands of
spots, the other images are therefore brighter exactly on those lines, and only at the depths that hold particles.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from aipr_jax.geometry.camera import Camera
from aipr_jax.geometry.grid import Grid
from aipr_jax.geometry.sightlines import CHUNK, cross_box, lines_in_grid
from aipr_jax.imaging.filters import gaussian_blur
from aipr_jax.imaging.sampling import nearest
from aipr_jax.imaging.vertex import vertex
from aipr_jax.xla import materialise

REACH = 8  # pixels searched on either side of a line
_MOST_SPOTS = 3 * CHUNK
_CLEAR = 4.5  # standard errors


@dataclass(frozen=True)
class PairAgreement:
    cameras: tuple[int, int]
    offset: float | None  # pixels by which the partners miss the lines; None if no partners were found
    missing: float  # standard errors by which partners should have shown, where they plainly do not; else 0


@jax.jit
def detail(images: Array) -> Array:
    """Cleaned (cameras, rows, columns) images with zero local mean, and no spot far brighter than a typical one."""
    images = jnp.minimum(images, 2)
    return images - gaussian_blur(images, 2.0, 5)


def _lines(camera: Camera, spots: np.ndarray, grid: Grid) -> list[np.ndarray]:
    lines = lines_in_grid(camera, spots[:: len(spots) // _MOST_SPOTS + 1], grid)
    return np.split(lines, lines.shape[-1] // CHUNK, -1)


def _float32(cameras: Sequence[Camera], grid: Grid) -> list[Camera]:
    return [jax.tree.map(np.float32, camera.in_voxels(grid)) for camera in cameras]


@jax.jit
def _sums_beside_lines(lines: Array, other: Camera, image: Array, box: Array) -> Array:
    """(offsets, spots) sums of `image` along lines beside each spot's."""
    near, far, hits = cross_box(*lines, box)
    ends = materialise(other.column_row(*jnp.stack([near, far], 1)))
    along = ends[:, 1] - ends[:, 0]
    length = jnp.maximum(jnp.linalg.norm(along, axis=0), 1e-6)
    beside = jnp.arange(-REACH, REACH + 1)[:, None] * (jnp.stack([-along[1], along[0]]) / length)[:, None]

    def add(step: Array, total: Array) -> Array:
        pixel = materialise(other.column_row(*(near + (far - near) * jnp.minimum(step / length, 1))))
        return total + jnp.where(hits & (step <= length), nearest(image, *(pixel[:, None] + beside)), 0)

    steps = jnp.minimum(jnp.where(hits, length, 0).max(), sum(image.shape)).astype(jnp.int32) + 1
    return lax.fori_loop(0, steps, add, jnp.zeros(beside.shape[1:]))


def measure_agreement(
    details: np.ndarray, spots: Sequence[np.ndarray], cameras: Sequence[Camera], grid: Grid
) -> list[PairAgreement]:
    """Each pair of cameras, from `detail` images and each camera's (n, 2) spot positions."""
    lines = [_lines(camera, pixels, grid) for camera, pixels in zip(cameras, spots, strict=True)]
    cameras, pairs = _float32(cameras, grid), []
    for i, j in itertools.combinations(range(len(cameras)), 2):
        chunks = [_sums_beside_lines(chunk, cameras[j], details[j], grid.voxel_bounds) for chunk in lines[i]]
        column, row = np.rint(spots[i]).astype(int).T
        pairs.append(_judge((i, j), np.concatenate(chunks, 1), details[i][row, column]))
    return pairs


def _judge(cameras: tuple[int, int], sums: np.ndarray, heights: np.ndarray) -> PairAgreement:
    sums = sums[:, sums.any(0)]
    if sums.shape[1] < 10:
        return PairAgreement(cameras, None, 0.0)
    error = max(np.median(sums.std(1)), sums.std() / 2) / np.sqrt(sums.shape[1])
    profile = sums.mean(1) / error
    best = int(profile[1:-1].argmax()) + 1
    before, peak, after = profile[best - 1 : best + 2]
    if peak > max(_CLEAR, before, after):
        return PairAgreement(cameras, float(best - REACH + vertex(before, peak, after)), 0.0)
    expected = float(np.median(heights) / error)  # a partner adds about its own height
    return PairAgreement(cameras, None, expected if expected > _CLEAR and peak < 0.4 * expected else 0.0)


@jax.jit(static_argnames="axis")
def _sums_by_depth(lines: Array, other: Camera, image: Array, depths: Array, axis: int) -> Array:
    """(depths, 2) sums and squared sums of `image` where the spots' lines reach each depth."""
    point, direction = lines

    def at(depth: Array) -> Array:
        there = point + direction * (depth - point[axis]) / direction[axis]
        values = nearest(image, *materialise(other.column_row(*there)))
        return jnp.stack([values.sum(), (values**2).sum()])

    return lax.map(at, depths)


def lit_depth_beyond(
    details: np.ndarray,
    spots: Sequence[np.ndarray],
    cameras: Sequence[Camera],
    grid: Grid,
    axis: int,
    looking: Sequence[int],
) -> list[int]:
    """Voxels of particles below and above the grid along `axis`, which the cameras `looking` look along."""
    lines = {i: _lines(cameras[i], spots[i], grid) for i in looking}
    cameras, depth = _float32(cameras, grid), int(grid.counts[axis])
    reach = max(depth, 192)
    depths = np.arange(-reach, depth + reach, dtype=np.float32)
    signal, squares = np.sum(
        [
            _sums_by_depth(chunk, cameras[j], details[j], depths, axis)
            for i, j in itertools.product(looking, range(len(cameras)))
            for chunk in lines[i]
            if i != j
        ],
        axis=0,
    ).T
    inside = signal[reach:-reach].mean()
    margins = []
    for outwards in (slice(reach - 1, None, -1), slice(-reach, None)):
        # The stretch that best stays above a third of the inside's level. Neighbouring depths share their noise.
        count = int(np.cumsum(signal[outwards] - inside / 3).argmax()) + 1
        clear = signal[outwards][:count].sum() > _CLEAR * np.sqrt(3 * squares[outwards][:count].sum())
        margins.append(count + 3 if clear and inside > 0 else 0)
    return margins
