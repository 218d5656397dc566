"""The one camera model: a polynomial over a linear denominator.

It holds parallel views, pinholes and Soloff polynomials exactly, and follows refraction and lens distortion closely.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from aipr_jax.geometry.grid import Grid
from aipr_jax.tracing import as_floats, differentiated_as, namespace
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
    """The first `terms` products of powers, in the order of `POWERS`."""
    return [x**i * y**j * z**k for i, j, k in POWERS[:terms]]


def _by_horner(coefficients: Array, q: Sequence[Array]) -> Array:
    """Quicker than a matrix product, which a GPU would also round to TF32: that is half a pixel."""
    by_power = dict(zip(POWERS, coefficients.reshape(*coefficients.shape, *[1] * np.ndim(q[0])), strict=False))

    def terms_from(powers: tuple[int, ...], axis: int) -> Array:
        lowest = by_power[powers] if axis == 0 else terms_from(powers, axis - 1)
        raised = tuple(power + (own == axis) for own, power in enumerate(powers))
        return lowest + q[axis] * terms_from(raised, axis) if raised in by_power else lowest

    return terms_from((0, 0, 0), 2)


def _by_product(coefficients: Array, q: Sequence[Array]) -> Array:
    """For gradients, where Horner's rule would have a sum to compile for every term."""
    powers = np.array(POWERS[: len(coefficients)])
    x, y, z = (jnp.stack([own**n for n in range(powers.max() + 1)])[powers[:, axis]] for axis, own in enumerate(q))
    return jnp.tensordot(coefficients.T, x * y * z, 1, precision="highest")


def _polynomial(coefficients: Array, q: Sequence[Array]) -> Array:
    """(k, ...) values of (terms, k) polynomials at x, y and z arrays."""
    if namespace(coefficients, q) is np:
        return _by_horner(coefficients, q)
    return differentiated_as(_by_product, _by_horner)(coefficients, q)


@functools.cache
def _derivatives(terms: int) -> np.ndarray:
    """(4, terms, terms) matrices that leave a polynomial's coefficients alone, and differentiate it along x, y, z."""
    powers = np.array(POWERS[:terms])
    lowered = [(powers[:, None] + step == powers).all(-1) * (powers @ step) for step in np.eye(3)]
    return np.array([np.eye(terms), *lowered], np.float32)


class Camera(NamedTuple):
    """Maps world points to pixels (column, row), with (0, 0) the centre of the top-left pixel.

    With q = (point − centre) / scale, pixel = monomials(q) · numerator / (1 + q · denominator). It is a JAX
    pytree, and can be differentiated with respect to its arrays or to the arguments that it was made from.

    >>> camera = pinhole_camera((0, 0, -100), np.eye(3), focal_length=1000, principal_point=(320, 240))
    >>> camera.project(np.array([1.0, 2.0, 0.0]))
    array([330., 260.])
    """

    centre: Array  # (3,) world units
    scale: Array  # (3,) world units
    numerator: Array  # (35 or more terms, 2) pixels
    denominator: Array  # (3,)

    def _fraction(self, numerator: Array, point: Sequence[Array]) -> tuple[Array, Array]:
        """The `_polynomial`s at world x, y and z arrays, and the (...) denominator there."""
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
        """The (2, n) pixels of (3, n) points, and their (2, 3, n) derivatives."""
        terms, xp = len(self.numerator), namespace(self, points)
        store, options = (lambda values: values, {}) if xp is np else (materialise, {"precision": "highest"})
        derived = xp.einsum("kti,ic->tck", _derivatives(terms), self.numerator, **options)
        values, depth = store(self._fraction(store(derived.reshape(terms, 8)), points))
        values = values.reshape(2, 4, -1) / depth
        pixel = values[:, 0]
        return pixel, (values[:, 1:] - pixel[:, None] * self.denominator[:, None] / depth) / self.scale[:, None]

    def design(self, points: np.ndarray) -> np.ndarray:
        """(n, terms) for (n, 3) points, such that `design @ numerator` are their pixels."""
        q = (points - self.centre) / self.scale
        return (
            np.stack(monomials(q[:, 0], q[:, 1], q[:, 2], len(self.numerator)), 1) / (1 + q @ self.denominator)[:, None]
        )

    def jacobian(self, points: Array) -> Array:
        """(..., 2, 3) pixels per world unit at (..., 3) points."""
        slopes = self.linearise(namespace(self, points).asarray(points, float).reshape(-1, 3).T)[1]
        return slopes.transpose(2, 0, 1).reshape(*np.shape(points)[:-1], 2, 3)

    def _along_sight(self, points: Array) -> Array:
        jacobian = self.jacobian(points)
        return namespace(jacobian).cross(jacobian[..., 0, :], jacobian[..., 1, :])

    def direction(self, points: Array) -> Array:
        """(..., 3) unit vectors along the lines of sight through the points, of either sign."""
        along = self._along_sight(points)
        return along / (along**2).sum(-1, keepdims=True) ** 0.5

    def pixel_density(self, points: Array) -> Array:
        """(...) pixels per unit area across the lines of sight through (..., 3) points."""
        return (self._along_sight(points) ** 2).sum(-1) ** 0.5

    def in_voxels(self, grid: Grid) -> "Camera":
        """The same camera, taking `grid`'s fractional voxel indices in place of world points."""
        return self._replace(centre=grid.to_voxels(self.centre), scale=self.scale / grid.voxel_size)

    def shifted(self, pixels: ArrayLike) -> "Camera":
        """The same camera with its image moved by (columns, rows)."""
        xp = namespace(self, pixels)
        change = xp.outer(xp.concatenate([np.ones(1), self.denominator]), as_floats("a shift", pixels, (2,)))
        return self._replace(numerator=self.numerator + _padded(change, len(self.numerator)))


def _padded(numerator: Array, terms: int) -> Array:
    return namespace(numerator).pad(numerator, ((0, terms - len(numerator)), (0, 0)))


def stack_cameras(cameras: Sequence[Camera]) -> Camera:
    """One float32 pytree with a leading camera axis, for `vmap` and `scan`."""
    terms = max(len(camera.numerator) for camera in cameras)
    padded = [camera._replace(numerator=_padded(camera.numerator, terms)) for camera in cameras]
    return jax.tree.map(lambda *leaves: namespace(leaves).stack(leaves).astype(np.float32), *padded)


def matrix_camera(matrix: ArrayLike, centre: ArrayLike = (0, 0, 0), scale: ArrayLike = (1, 1, 1)) -> Camera:
    """From a 3×4 projection matrix that acts on (point − centre) / scale."""
    rows = as_floats("a projection matrix", matrix, (3, 4))
    rows = rows / rows[2, 3]
    numerator = _padded(rows[:2, [3, 0, 1, 2]].T, QUARTIC)
    return Camera(as_floats("a centre", centre, (3,)), as_floats("a scale", scale, (3,)), numerator, rows[2, :3])


def euler_axes(euler_degrees: ArrayLike) -> Array:
    """(3, 3) rows: the world directions of the x, y and z axes after turns about z, the new x and the new z."""
    angles = as_floats("Euler angles", euler_degrees, (3,)) * (np.pi / 180)
    xp = namespace(angles)
    axes = list(np.eye(3))
    for (a, b), cos, sin in zip(((0, 1), (1, 2), (0, 1)), xp.cos(angles), xp.sin(angles), strict=True):
        axes[a], axes[b] = cos * axes[a] + sin * axes[b], cos * axes[b] - sin * axes[a]
    return xp.stack(axes)


def parallel_camera(
    euler_degrees: ArrayLike, *, pixels_per_unit: float = 1.0, principal_point: ArrayLike = (0, 0)
) -> Camera:
    """The AI-PR paper's view (eq. 2-4): turn the axes by z-x-z Euler angles and look along the new z.

    The world's origin lands on `principal_point`. The paper's printed matrix has a sign error; this is the rotation.
    """
    xp, offset = namespace(euler_degrees, pixels_per_unit, principal_point), _principal_point(principal_point)
    rows = xp.hstack([pixels_per_unit * euler_axes(euler_degrees)[:2], offset])
    return matrix_camera(xp.vstack([rows, np.array([0.0, 0, 0, 1])]))


def _principal_point(value: ArrayLike) -> Array:
    return as_floats("a principal point", value, (2,))[:, None]


def pinhole_camera(
    position: ArrayLike, rotation: ArrayLike, *, focal_length: float, principal_point: ArrayLike = (0, 0)
) -> Camera:
    """A pinhole at a world `position`, with `focal_length` in pixels.

    The rows of the 3×3 `rotation` are the world directions of growing column, growing row and sight.
    """
    xp = namespace(position, rotation, focal_length, principal_point)
    place, axes = as_floats("a position", position, (3,)), as_floats("a rotation", rotation, (3, 3))
    # Any point on the optical axis serves as centre; one about as far as the world's origin keeps float32 precise.
    distance = xp.sqrt(xp.maximum((place**2).sum(), 1))
    rows = xp.hstack([axes, distance * np.array([[0.0], [0], [1]])])
    image = focal_length * rows[:2] + _principal_point(principal_point) * rows[2]
    return matrix_camera(xp.vstack([image, rows[2]]), place + distance * axes[2])
