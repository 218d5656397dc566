"""The stretch of a pixel's line of sight that lies within a box. Points are (3, n)."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from aipr_jax.geometry.camera import Camera
from aipr_jax.geometry.grid import Grid
from aipr_jax.xla import materialise

LINES_PER_CALL = 4096  # lines per call, so that any number of them shares one compilation


class Sightlines(NamedTuple):
    near: Array  # (3, n) where each line enters the box
    far: Array  # (3, n)
    hits: Array  # (n,) false where a line misses the box


@jax.jit
def cross_box(point: Array, direction: Array, box: Array) -> Sightlines:
    """Cuts the lines through (3, n) points to a (3, 2) box."""
    direction = jnp.where(abs(direction) < 1e-9, 1e-9, direction)
    meets = (box.T[:, :, None] - point) / direction
    enter, leave = meets.min(0).max(0), meets.max(0).min(0)
    hits = leave > enter
    near, far = (jnp.where(hits, point + t * direction, box.mean(1)[:, None]) for t in (enter, leave))
    return Sightlines(near, far, hits)


@jax.jit
def line_through(camera: Camera, pixels: Array, box: Array) -> tuple[Array, Array]:
    """A point and a unit direction, each (3, n), for the lines of sight of (2, n) pixels; NaN where there is none.

    The point is as near the middle of the (3, 2) box as the line comes, which is where a calibration is best.
    """
    half = (box[:, 1:] - box[:, :1]) / 2

    def newton(_: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        point = state[0]
        at, (by_column, by_row) = materialise(camera.linearise(point))
        u, v, miss = by_column * half, by_row * half, pixels - at
        uu, uv, vv = (u * u).sum(0), (u * v).sum(0), (v * v).sum(0)
        step = (u * (vv * miss[0] - uv * miss[1]) + v * (uu * miss[1] - uv * miss[0])) / (uu * vv - uv * uv)
        return point + half * step, jnp.cross(by_column, by_row, axis=0), abs(miss).max(0)

    start = jnp.broadcast_to(box.mean(1)[:, None], (3, pixels.shape[1]))
    point, direction, miss = lax.fori_loop(0, 4, newton, (start, start, start[0]))
    return jnp.where(miss < 0.5, point, jnp.nan), direction / jnp.linalg.norm(direction, axis=0)


def lines_in_grid(camera: Camera, pixels: np.ndarray, grid: Grid) -> np.ndarray:
    """`line_through` for (n, 2) pixels, as (2, 3, n) in voxel indices. NaN lines fill it up to whole chunks."""
    padded = np.pad(
        pixels.astype(np.float32),
        ((0, -len(pixels) % LINES_PER_CALL if len(pixels) else LINES_PER_CALL), (0, 0)),
        constant_values=np.nan,
    )
    in_voxels = jax.tree.map(np.float32, camera.in_voxels(grid))
    chunks = padded.reshape(-1, LINES_PER_CALL, 2).mT
    return np.concatenate([line_through(in_voxels, chunk, grid.voxel_bounds) for chunk in chunks], -1)


def block_lines(camera: Camera, grid: Grid, image_shape: Sequence[int], block: int) -> np.ndarray:
    """(2, 3, rows, columns) `lines_in_grid` through the middle of each `block` × `block` pixels of an image."""
    blocks = [-(-side // block) for side in image_shape]
    pixels = block * np.indices(blocks).reshape(2, -1)[::-1].T + (block - 1) / 2
    return lines_in_grid(camera, pixels, grid)[..., : len(pixels)].reshape(2, 3, *blocks)
