"""Removes the divergence that is left between the nodes of a field."""

from dataclasses import replace

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import lsqr

from aipr_jax.geometry.vectors import VectorField


def without_divergence(field: VectorField) -> VectorField:
    """The nearest field, in sigmas, whose central differences sum to zero wherever a node has all six neighbours."""
    present = np.isfinite(field.vectors).all(-1)
    index = np.pad(np.where(present, np.arange(present.size).reshape(present.shape), -1), 1, constant_values=-1)
    sides = np.stack([np.roll(index, -way, 2 - axis) for axis in range(3) for way in (1, -1)], -1)
    columns = 3 * sides[(sides >= 0).all(-1)] + np.repeat(np.arange(3), 2)
    if not len(columns):
        return field
    vectors, sigma = (np.nan_to_num(array).ravel() for array in (field.vectors, field.sigma))
    freedom, signs = sigma[columns] + 1e-3 * sigma.max() + 1e-30, np.tile([1.0, -1.0], 3)
    size = np.linalg.norm(freedom, axis=1)
    rows = np.repeat(np.arange(len(columns)), 6)
    matrix = sparse.csr_array(
        ((signs * freedom / size[:, None]).ravel(), (rows, columns.ravel())), (len(columns), len(sigma))
    )
    change = lsqr(matrix, vectors[columns] @ signs / size, atol=1e-6, btol=1e-3, iter_lim=300)[0]
    change[columns] *= freedom
    return replace(field, vectors=field.vectors - change.reshape(field.vectors.shape))
