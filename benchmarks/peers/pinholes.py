"""Our synthetic pinhole cameras, in the terms of the peers."""

import numpy as np

import aipr_jax


def projection_matrix(camera: aipr_jax.Camera, grid: aipr_jax.Grid) -> np.ndarray:
    """(3, 4), from a voxel's (x, y, z, 1) indices."""
    own = camera.in_voxels(grid)
    on_scaled = np.vstack([own.numerator[[1, 2, 3, 0]].T, [*own.denominator, 1]])
    return on_scaled @ np.vstack([np.c_[np.diag(1 / own.scale), -own.centre / own.scale], [0, 0, 0, 1]])
