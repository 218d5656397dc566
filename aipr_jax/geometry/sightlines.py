"""The stretch of a pixel's line of sight that lies within a box. Points are (3, n)."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from aipr_jax.geometry.camera import Camera
from aipr_jax.geometry.grid import Grid
from aipr_jax.tracing import namespace
from aipr_jax.xla import materialise

LINES_PER_CALL = 4096  # so that any number of lines shares one compilation
NEWTON_STEPS = 4  # under `jit`; from within the volume, real lenses reach float32's precision in two or three


class Sightlines(NamedTuple):
    """Lines of sight, cut to a box."""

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


def newton_step(camera: Camera, pixels: Any, point: Any, freedom: Any) -> tuple[Any, Any, Any]:
    """Moves (3, n) points the shortest way onto the lines of sight of (2, n) pixels, for a linearised camera.

    Lengths are counted in the (3, 1) `freedom` of each axis, so that 0 holds a coordinate still. Also returns the
    (2, 3, n) Jacobian and the (n,) miss in pixels, both from before the step.
    """
    linear = camera.linearise(point)
    at, jacobian = linear if namespace(linear) is np else materialise(linear)
    u, v, miss = jacobian[0] * freedom, jacobian[1] * freedom, pixels - at
    uu, uv, vv = (u * u).sum(0), (u * v).sum(0), (v * v).sum(0)
    step = (u * (vv * miss[0] - uv * miss[1]) + v * (uu * miss[1] - uv * miss[0])) / (uu * vv - uv * uv)
    return point + freedom * step, jacobian, abs(miss).max(0)


@jax.jit
def line_through(camera: Camera, pixels: Array, box: Array) -> tuple[Array, Array]:
    """A point and a unit direction, each (3, n), for the lines of sight of (2, n) pixels; NaN where there is none.

    The point is as near the middle of the (3, 2) box as the line comes, which is where a calibration is best.
    """
    half = (box[:, 1:] - box[:, :1]) / 2

    def newton(_: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        point, (by_column, by_row), miss = newton_step(camera, pixels, state[0], half)
        return point, jnp.cross(by_column, by_row, axis=0), miss

    start = jnp.broadcast_to(box.mean(1)[:, None], (3, pixels.shape[1]))
    point, direction, miss = lax.fori_loop(0, NEWTON_STEPS, newton, (start, start, start[0]))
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
