"""The pressure whose gradient best matches a force, and the force that is left over.

One solution spans all tiles, so it has no seams. Least squares needs no boundary condition, at any shape of boundary.
"""

import numpy as np
from scipy import fft, ndimage
from scipy.sparse.linalg import LinearOperator, cg

_TOLERANCE, _MOST_STEPS = 1e-4, 500  # of the conjugate gradients; a box takes about 15 steps, and a maze 100


def largest_piece(mask: np.ndarray) -> np.ndarray:
    """Pieces of fluid that do not touch have no pressure difference that tracks could tell."""
    labels, _ = ndimage.label(mask)
    return np.asarray(mask & (labels == np.bincount(labels[mask], minlength=1).argmax()))


def _ends(values: np.ndarray, axis: int) -> tuple[np.ndarray, np.ndarray]:
    """At the lower and at the upper end of each edge along an axis of the array."""
    before = (slice(None),) * axis
    return values[*before, :-1], values[*before, 1:]


def _into_nodes(edges: list[np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
    """The transpose of taking differences along the three axes."""
    nodes = np.zeros(shape, np.float32)
    for axis, along in enumerate(edges):
        lower, upper = _ends(nodes, axis)
        lower -= along
        upper += along
    return nodes


def inverse_laplacian(values: np.ndarray) -> np.ndarray:
    """Of minus the Laplacian on the whole (z, y, x) box of unit cells, without the mean."""
    k2 = sum(np.ix_(*(2 - 2 * np.cos(np.pi * np.arange(n, dtype=np.float32) / n) for n in values.shape)))
    return np.asarray(fft.idctn(fft.dctn(values) / np.where(k2 > 0, k2, np.inf)))


def integrate(force: np.ndarray, weight: np.ndarray, step: float) -> tuple[np.ndarray, np.ndarray]:
    """The (z, y, x) p that minimises Σ weight |∇p + force|², with a mean of zero, and the (z, y, x, 3) ∇p + force.

    Args:
        force: (z, y, x, 3) along x, y, z.
        weight: (z, y, x); its nodes above zero form one piece. Both results are zero at the others.
        step: between nodes.
    """
    inside, weights, rises = weight > 0, [], []
    for axis in range(3):
        weights.append(np.minimum(*_ends(weight, axis)).astype(np.float32))
        own = np.where(inside, force[..., 2 - axis], np.nan)
        bends = np.stack(_ends(ndimage.correlate1d(own, [1, -2, 1], axis, mode="constant", cval=np.nan), axis))
        bend = np.nansum(bends, 0) / np.isfinite(bends).sum(0, np.float32).clip(1)
        rises.append(-step * np.nan_to_num(sum(_ends(own, axis)) / 2 - bend / 12))  # exact for a cubic pressure

    def normal(flat: np.ndarray) -> np.ndarray:
        p = flat.reshape(weight.shape)
        return _into_nodes([own * np.diff(p, axis=axis) for axis, own in enumerate(weights)], weight.shape).ravel()

    matrix, preconditioner = (
        LinearOperator((weight.size,) * 2, apply, dtype=np.float32)
        for apply in (normal, lambda flat: inverse_laplacian(flat.reshape(weight.shape)).ravel())
    )
    right = _into_nodes([own * rise for own, rise in zip(weights, rises, strict=True)], weight.shape).ravel()
    p = cg(matrix, right, rtol=_TOLERANCE, maxiter=_MOST_STEPS, M=preconditioner)[0].reshape(weight.shape)

    left = np.zeros(force.shape, np.float32)
    for axis in range(3):
        for end in _ends(left[..., 2 - axis], axis):
            end += (np.diff(p, axis=axis) - rises[axis]) * (weights[axis] > 0) / (2 * step)
    return np.where(inside, p - p[inside].mean(), 0), left
