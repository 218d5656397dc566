"""MLOS and SF-MART as threaded, vectorised loops, which stand in for a lab's C code: no MART can be installed.

It takes pinhole cameras and clean images, and so has less to do than ours.
"""

from collections.abc import Callable

import numba
import numpy as np
from peers.pinholes import projection_matrix

import aipr_jax

compiled = numba.njit(fastmath=True, error_model="numpy")
threaded = numba.njit(fastmath=True, error_model="numpy", parallel=True)
ONE, TINY = np.float32(1), np.float32(1e-9)


@compiled
def _trace(matrix: np.ndarray, y: int, z: int, width: int, pixel: np.ndarray, weights: np.ndarray) -> None:
    """For a row of voxels: the first of the four pixels that each falls between, and its offsets from that one."""
    (by_column, a, b, c), (by_row, d, e, f), (by_depth, g, h, i) = matrix[0], matrix[1], matrix[2]
    column, row, depth = np.float32(a * y + b * z + c), np.float32(d * y + e * z + f), np.float32(g * y + h * z + i)
    along, down = weights[0], weights[1]
    for x in range(len(pixel)):
        step = np.float32(np.int32(x))
        inverse = ONE / (depth + step * by_depth)
        u, v = (column + step * by_column) * inverse, (row + step * by_row) * inverse
        pixel[x] = np.int32(v) * np.int32(width) + np.int32(u)
        along[x], down[x] = u - np.floor(u), v - np.floor(v)


@threaded
def _update(volume: np.ndarray, matrix: np.ndarray, corners: np.ndarray, width: int) -> None:
    """Multiplies each voxel by an image, given as (pixels, 4) coefficients of its bilinear interpolation."""
    for z in numba.prange(len(volume)):
        pixel, weights = np.empty(volume.shape[2], np.uint32), np.empty((2, volume.shape[2]), np.float32)
        for y in range(volume.shape[1]):
            voxels = volume[z, y]
            _trace(matrix, y, z, width, pixel, weights)
            for x in range(len(voxels)):
                i, u, v = pixel[x], weights[0, x], weights[1, x]
                product = voxels[x] * (corners[i, 0] + u * corners[i, 1] + v * (corners[i, 2] + u * corners[i, 3]))
                voxels[x] = product if product > TINY else np.float32(0)


@compiled
def _splat_plane(plane: np.ndarray, z: int, matrix: np.ndarray, image: np.ndarray, width: int) -> None:
    pixel, weights = np.empty(plane.shape[1], np.uint32), np.empty((2, plane.shape[1]), np.float32)
    right_of, below, below_right = image[1:], image[width:], image[width + 1 :]
    for y, voxels in enumerate(plane):
        _trace(matrix, y, z, width, pixel, weights)
        for x in range(len(voxels)):
            if voxels[x] > 0:
                i, right, lower = pixel[x], weights[0, x], voxels[x] * weights[1, x]
                upper = voxels[x] - lower
                image[i] += upper * (ONE - right)
                right_of[i] += upper * right
                below[i] += lower * (ONE - right)
                below_right[i] += lower * right


@threaded
def _splat(volume: np.ndarray, matrix: np.ndarray, images: np.ndarray, width: int) -> None:
    """Adds the voxels to (threads, pixels) images."""
    for thread in numba.prange(len(images)):
        for z in range(thread, len(volume), len(images)):
            _splat_plane(volume[z], z, matrix, images[thread], width)


@threaded
def _filter(volume: np.ndarray, side: np.float32) -> None:
    for z in numba.prange(len(volume)):
        plane = volume[z]
        middle = ONE - side - side
        rows = np.zeros_like(plane)
        for y in range(1, len(plane) - 1):
            for x in range(plane.shape[1]):
                rows[y, x] = side * (plane[y - 1, x] + plane[y + 1, x]) + middle * plane[y, x]
        for y in range(len(plane)):
            for x in range(1, plane.shape[1] - 1):
                plane[y, x] = side * (rows[y, x - 1] + rows[y, x + 1]) + middle * rows[y, x]


@threaded
def _corners(image: np.ndarray, width: int) -> np.ndarray:
    table = np.empty((len(image) - width - 1, 4), np.float32)
    for i in numba.prange(len(table)):
        a, b, c, d = image[i], image[i + 1], image[i + width], image[i + width + 1]
        table[i, 0], table[i, 1], table[i, 2], table[i, 3] = a, b - a, c - a, a - b - c + d
    return table


def prepare(scene: aipr_jax.Scene, iterations: int) -> Callable[[], np.ndarray]:
    """A compiled function that gives the scene's (z, y, x) volume: MLOS, if there are no `iterations`."""
    matrices = [projection_matrix(camera, scene.grid).astype(np.float32) for camera in scene.cameras]
    width = scene.images.shape[2]

    def reconstruct(shape: tuple[int, ...] = scene.grid.shape) -> np.ndarray:
        volume, images = np.ones(shape, np.float32), scene.images.reshape(len(matrices), -1) / np.float32(800)
        for matrix, image in zip(matrices, images, strict=True):
            _update(volume, matrix, _corners(image ** (1 / len(images)) if iterations else image, width), width)
        for iteration in range(iterations):
            if iteration:
                _filter(volume, np.float32(0.16))
            for matrix, image in zip(matrices, images, strict=True):
                drawn = np.zeros((numba.get_num_threads(), len(image)), np.float32)
                _splat(volume, matrix, drawn, width)
                _update(volume, matrix, _corners(image / (drawn.sum(0) + 1e-6), width), width)
        return volume

    reconstruct((3, 3, 3))
    return reconstruct
