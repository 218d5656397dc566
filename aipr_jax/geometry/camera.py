"""The one camera model: a polynomial over a linear denominator.

It holds parallel views, pinholes and Soloff polynomials exactly, and follows refraction and lens distortion closely.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial.transform import Rotation

from aipr_jax.geometry.grid import Grid
from aipr_jax.xla import materialise

Array = Any  # NumPy in float64 on the host, or JAX in float32 under jit

_HIGHEST_DEGREE = 10
# Powers of x, y, z by rising degree; the first four are 1, x, y, z.
POWERS = sorted(
    (p for p in itertools.product(range(_HIGHEST_DEGREE + 1), repeat=3) if sum(p) <= _HIGHEST_DEGREE),
    key=lambda p: (sum(p), p[::-1]),
)


DEGREES = np.sum(POWERS, 1)
QUARTIC = 35  # terms; only a strongly distorting lens or a curved wall needs more


def monomials(x: Array, y: Array, z: Array, terms: int = QUARTIC) -> list[Array]:
    return [x**i * y**j * z**k for i, j, k in POWERS[:terms]]


def _polynomial(coefficients: Array, q: Sequence[Array]) -> Array:
    """By Horner's rule, and not as a matrix product: a GPU would round that to TF32, which is half a pixel."""
    by_power = dict(zip(POWERS, coefficients.reshape(*coefficients.shape, *[1] * np.ndim(q[0])), strict=False))

    def terms_from(powers: tuple[int, ...], axis: int) -> Array:
        lowest = by_power[powers] if axis == 0 else terms_from(powers, axis - 1)
        raised = tuple(power + (own == axis) for own, power in enumerate(powers))
        return lowest + q[axis] * terms_from(raised, axis) if raised in by_power else lowest

    return terms_from((0, 0, 0), 2)


def _derivatives(terms: int) -> np.ndarray:
    """(4, terms, terms) matrices that leave a polynomial's coefficients alone, and differentiate it along x, y, z."""
    powers = np.array(POWERS[:terms])
    lowered = [(powers[:, None] + step == powers).all(-1) * (powers @ step) for step in np.eye(3)]
    return np.array([np.eye(terms), *lowered], np.float32)


class Camera(NamedTuple):
    """Maps world points to pixels (column, row), with (0, 0) the centre of the top-left pixel.

    With q = (point − centre) / scale, pixel = monomials(q) · numerator / (1 + q · denominator).
    """

    centre: Array  # (3,) world units
    scale: Array  # (3,) world units
    numerator: Array  # (35 or more terms, 2) pixels
    denominator: Array  # (3,)

    def _fraction(self, numerator: Array, point: Sequence[Array]) -> tuple[Array, Array]:
        """(k, ...) values of (terms, k) polynomials at x, y and z arrays, and the (...) denominator there."""
        q = [(own - centre) / scale for own, centre, scale in zip(point, self.centre, self.scale, strict=True)]
        depth = 1 + sum(own * weight for own, weight in zip(q, self.denominator, strict=True))
        return _polynomial(numerator, q), depth

    def column_row(self, *point: Array) -> Array:
        """`project` on separate x, y and z arrays, which XLA vectorises better: (2, ...)."""
        values, depth = self._fraction(self.numerator, point)
        return values / depth

    def project(self, points: Array) -> Array:
        """(..., 3) world points to (..., 2) pixels."""
        column, row = self.column_row(points[..., 0], points[..., 1], points[..., 2])
        return column.__array_namespace__().stack([column, row], axis=-1)

    def linearise(self, points: Array) -> tuple[Array, Array]:
        """Under `jit`: the (2, n) pixels of (3, n) points, and their (2, 3, n) derivatives."""
        terms = len(self.numerator)
        derived = jnp.einsum("kti,ic->tck", _derivatives(terms), self.numerator, precision="highest")
        values, depth = materialise(self._fraction(materialise(derived.reshape(terms, 8)), points))
        values = values.reshape(2, 4, -1) / depth
        pixel = values[:, 0]
        return pixel, (values[:, 1:] - pixel[:, None] * self.denominator[:, None] / depth) / self.scale[:, None]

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
