"""The one camera model: a polynomial over a linear denominator.

It holds parallel views, pinholes and Soloff polynomials exactly, and follows refraction and lens distortion closely.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial.transform import Rotation

from aipr_jax.geometry.grid import Grid

Array = Any  # NumPy in float64 on the host, or JAX in float32 under jit

_HIGHEST_DEGREE = 8
# Powers of x, y, z by rising degree; the first four are 1, x, y, z.
POWERS = sorted(
    (p for p in itertools.product(range(_HIGHEST_DEGREE + 1), repeat=3) if sum(p) <= _HIGHEST_DEGREE),
    key=lambda p: (sum(p), p[::-1]),
)


DEGREES = np.sum(POWERS, 1)
QUARTIC = 35  # terms; only a strongly distorting lens needs more


def monomials(x: Array, y: Array, z: Array, terms: int = QUARTIC) -> list[Array]:
    return [x**i * y**j * z**k for i, j, k in POWERS[:terms]]


class Camera(NamedTuple):
    """Maps world points to pixels (column, row), with (0, 0) the centre of the top-left pixel.

    With q = (point − centre) / scale, pixel = monomials(q) · numerator / (1 + q · denominator).
    """

    centre: Array  # (3,) world units
    scale: Array  # (3,) world units
    numerator: Array  # (35 or more terms, 2) pixels
    denominator: Array  # (3,)

    def column_row(self, *point: Array) -> tuple[Array, Array]:
        """`project` on separate x, y and z arrays, which XLA vectorises better."""
        q = [(point[axis] - self.centre[axis]) / self.scale[axis] for axis in range(3)]
        depth = 1 + sum(q[axis] * self.denominator[axis] for axis in range(3))
        terms = monomials(q[0], q[1], q[2], len(self.numerator))
        # Sums, not matrix products: a GPU would round those to TF32, which is half a pixel.
        column, row = (sum(term * self.numerator[i, c] for i, term in enumerate(terms)) / depth for c in range(2))
        return column, row

    def project(self, points: Array) -> Array:
        """(..., 3) world points to (..., 2) pixels."""
        column, row = self.column_row(points[..., 0], points[..., 1], points[..., 2])
        return column.__array_namespace__().stack([column, row], axis=-1)

    def design(self, points: np.ndarray) -> np.ndarray:
        """(n, terms) for (n, 3) points, such that `design @ numerator` are their pixels."""
        q = (points - self.centre) / self.scale
        return (
            np.stack(monomials(q[:, 0], q[:, 1], q[:, 2], len(self.numerator)), 1) / (1 + q @ self.denominator)[:, None]
        )

    def jacobian(self, points: np.ndarray) -> np.ndarray:
        """(..., 2, 3) pixels per world unit at (..., 3) points."""
        steps = 1e-4 * np.asarray(self.scale, float)
        return np.stack(
            [(self.project(points + d) - self.project(points - d)) / (2 * d.sum()) for d in np.diag(steps)], -1
        )

    def direction(self, points: np.ndarray) -> np.ndarray:
        """(..., 3) unit vectors along the lines of sight through the points, of either sign."""
        jacobian = self.jacobian(points)
        along = np.cross(jacobian[..., 0, :], jacobian[..., 1, :])
        return along / np.linalg.norm(along, axis=-1, keepdims=True)

    def in_voxels(self, grid: Grid) -> "Camera":
        """The same camera, taking `grid`'s fractional voxel indices in place of world points."""
        return self._replace(centre=grid.to_voxels(self.centre), scale=self.scale / grid.voxel_size)

    def shifted(self, pixels: ArrayLike) -> "Camera":
        """The same camera with its image moved by (columns, rows)."""
        numerator = np.array(self.numerator)
        numerator[:4] += np.outer([1, *self.denominator], np.asarray(pixels))
        return self._replace(numerator=numerator)


def stack_cameras(cameras: Sequence[Camera]) -> Camera:
    """One float32 pytree with a leading camera axis, for `vmap` and `scan`."""
    terms = max(len(camera.numerator) for camera in cameras)
    padded = [c._replace(numerator=np.pad(c.numerator, ((0, terms - len(c.numerator)), (0, 0)))) for c in cameras]
    return jax.tree.map(lambda *leaves: np.stack(leaves).astype(np.float32), *padded)


def matrix_camera(matrix: ArrayLike, centre: ArrayLike = (0, 0, 0), scale: ArrayLike = (1, 1, 1)) -> Camera:
    """From a 3×4 projection matrix that acts on (point − centre) / scale."""
    matrix = np.asarray(matrix, float)
    matrix = matrix / matrix[2, 3]
    numerator = np.zeros((QUARTIC, 2))
    numerator[:4] = matrix[:2, [3, 0, 1, 2]].T
    return Camera(np.asarray(centre, float), np.asarray(scale, float), numerator, matrix[2, :3])


def parallel_camera(
    euler_degrees: ArrayLike, *, pixels_per_unit: float = 1.0, principal_point: ArrayLike = (0, 0)
) -> Camera:
    """The AI-PR paper's view (eq. 2-4): turn the axes by z-x-z Euler angles and look along the new z.

    The world's origin lands on `principal_point`. The paper's printed matrix has a sign error; this is the rotation.
    """
    axes = Rotation.from_euler("ZXZ", euler_degrees, degrees=True).as_matrix().T
    return matrix_camera(np.vstack([np.c_[pixels_per_unit * axes[:2], principal_point], [0, 0, 0, 1]]))


def pinhole_camera(
    position: ArrayLike, rotation: ArrayLike, *, focal_length: float, principal_point: ArrayLike = (0, 0)
) -> Camera:
    """A pinhole at a world `position`, with `focal_length` in pixels.

    The rows of the 3×3 `rotation` are the world directions of growing column, growing row and sight.
    """
    rotation = np.asarray(rotation, float)
    intrinsic = np.diag([focal_length, focal_length, 1.0])
    intrinsic[:2, 2] = principal_point
    # Any point on the optical axis serves as centre; one about as far as the world's origin keeps float32 precise.
    distance = max(float(np.linalg.norm(position)), 1.0)
    return matrix_camera(intrinsic @ np.c_[rotation, [0, 0, distance]], position + distance * rotation[2])
