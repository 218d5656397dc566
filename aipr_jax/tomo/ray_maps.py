"""The polynomials that take a slab's voxels to one camera's rays and back. Lengths are voxels.

Each is fitted by least squares to sample points on a lattice. The samples, and so the matrices of the fits, are
chosen on the host. What is fitted to them follows from the camera, in NumPy or under differentiation.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from aipr_jax.geometry.camera import Array, Camera
from aipr_jax.geometry.rays import across, intersect
from aipr_jax.tomo.sweep import BORDER, TERMS, SweepShapes, powers
from aipr_jax.tracing import namespace

_LOW_DEGREE = np.array([sum(p) < TERMS for p in itertools.product(range(TERMS), repeat=3)])
_SPARE_RAYS = 2  # before the first that meets the volume, for the interpolation's neighbours
_PARALLEL = 1e-9  # voxels across, over the whole depth, that a ray along the depth axis is taken to move
_FAR = 1e9  # voxels to a face that is not there


class MapFit(NamedTuple):
    """A pseudo-inverse in two factors. Their product is too ill-conditioned for float32, and they are not."""

    components: Array  # (terms, samples) orthonormal rows
    coefficients: Array  # (TERMS³, terms)

    def __call__(self, target: Array) -> Array:
        """The (2, TERMS, TERMS, TERMS) polynomial through (samples, 2) columns and rows."""
        return (self.coefficients @ (self.components @ target)).T.reshape(2, TERMS, TERMS, TERMS)


def _design(plane: Array, position: Array, counts: Sequence[int], slope: int | None = None) -> Array:
    """(n, TERMS³) terms at planes and (column, row) positions, or their slopes along index 1 (row) or 2 (column)."""
    indices = (plane, position[:, 1], position[:, 0])
    k, j, i = (powers(index, n, slope=i == slope) for i, (index, n) in enumerate(zip(indices, counts, strict=True)))
    return ((k[:, :, None] * j[:, None])[..., None] * i[:, None, None]).reshape(len(plane), -1)


def map_fit(plane: np.ndarray, position: np.ndarray, counts: Sequence[int]) -> MapFit:
    """For samples at (n,) planes and (n, 2) columns and rows, among `counts` planes, rows and columns."""
    left, strengths, right = np.linalg.svd(_design(plane, position, counts)[:, _LOW_DEGREE], full_matrices=False)
    return MapFit(left.T, np.eye(TERMS**3)[:, _LOW_DEGREE] @ (right.T / strengths))


def in_slab(points: Array, axis: int) -> Array:
    """(n, 2) the slab's column and row of (n, 3) voxel indices."""
    return points[:, across(axis)] + np.array([0, BORDER])


def on_middle_plane(place: Sequence[Array], axis: int, planes: int) -> list[Array]:
    """The x, y and z of a `place`, columns and rows, in the plane on which rays are numbered."""
    point = [place[0], place[1]]
    point.insert(axis, namespace(place).full_like(place[0], (planes - 1) / 2))
    return point


def rays_through(camera: Camera, points: Array, axis: int, planes: int) -> tuple[Array, Array]:
    """The (n, 2) column and row of the rays through (n, 3) points; and (2,) where ray (0, 0) meets the middle plane."""
    xp = namespace(camera, points)
    start = xp.stack(on_middle_plane(points[:, across(axis)].T, axis, planes), 1)
    crossing = intersect(camera, camera.project(points), axis, start)[:, across(axis)]
    first = xp.floor(crossing.min(0)) - _SPARE_RAYS
    return crossing - first, first


def tile_drift(to_voxels: Array, plane: Array, rays: Array, counts: Sequence[int], tiles: Any) -> Array:
    """For each length of tile: how far its rays stray from voxels in a row, at worst. Infinite if the map folds."""
    xp = namespace(to_voxels)
    (_, row_by_row), (column_by_column, row_by_column) = (
        to_voxels.reshape(2, -1) @ _design(plane, rays, counts, slope).T for slope in (1, 2)
    )
    tiles = np.asarray(tiles)[..., None]
    along = xp.maximum(abs(column_by_column - 1), abs(1 / column_by_column - 1)) * (tiles + 1) / 2
    down = abs(row_by_column) * (tiles - 1) / 2 + row_by_row - 1
    return xp.where(xp.minimum(column_by_column, row_by_row) > 0, xp.maximum(along, down), np.inf).max(-1)


def crossings(to_voxels: Array, plane: float, layout: SweepShapes) -> Array:
    """(2, rows, columns) the slab's column and row at which each ray crosses a plane."""
    by_row, by_column = (powers(np.arange(n), n) for n in layout.rays)
    return by_row @ (to_voxels * powers(np.array(plane), layout.voxels[0])[:, None, None]).sum(1) @ by_column.T


def share_inside(to_voxels: Array, layout: SweepShapes, lit: np.ndarray) -> Array:
    """Of each ray's length through the particles, the part within the grid; `lit` is (column or row, 2)."""
    xp = namespace(to_voxels)
    if not lit.any():
        return xp.ones(layout.rays)
    planes, rows, columns = layout.voxels
    near, far = (crossings(to_voxels, plane, layout) for plane in (-0.5, planes - 0.5))
    faces = np.array([[0, columns], [BORDER, BORDER + rows]])[..., None, None] - 0.5
    travel = xp.where(abs(far - near) < _PARALLEL, _PARALLEL, far - near)

    def length_between(lower: np.ndarray, upper: np.ndarray) -> Array:
        meets = (np.stack([lower, upper]) - near) / travel
        return xp.maximum(meets.max(0).min(0).clip(0, 1) - meets.min(0).max(0).clip(0, 1), 0)

    open_faces = np.where(lit[..., None, None], np.array([-_FAR, _FAR])[:, None, None], faces)
    inside, whole = length_between(faces[:, 0], faces[:, 1]), length_between(*open_faces.swapaxes(0, 1))
    return inside / xp.where(whole > 0, whole, 1)
