"""The box of voxels that a volume lives on."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import numpy as np
from numpy.typing import ArrayLike

from aipr_jax.errors import InputError
from aipr_jax.tracing import namespace

MAX_VOXELS = 2**31 - 1  # flat indices are int32


def box_lattice(bounds: np.ndarray, per_axis: int) -> np.ndarray:
    """(per_axis³, 3) points, evenly spaced from face to face of (3, 2) bounds."""
    return np.stack(np.meshgrid(*np.linspace(bounds[:, 0], bounds[:, 1], per_axis).T), -1).reshape(-1, 3)


@jax.tree_util.register_static
@dataclass(frozen=True)
class Grid:
    """Cubic voxels: `shape` is (z, y, x); `origin` is the (x, y, z) centre of the first one, in world units.

    It holds no arrays, and passes through `jit` as a static value.

    >>> grid = Grid.from_bounds(x=(0, 6), y=(-2, 2), z=(0, 1), voxel_size=0.5)
    >>> grid.shape, grid.to_world([0, 0, 0])
    ((2, 8, 12), array([ 0.25, -1.75,  0.25]))
    """

    shape: tuple[int, int, int]
    origin: tuple[float, float, float]
    voxel_size: float = 1.0

    @classmethod
    def from_bounds(cls, x: Sequence[float], y: Sequence[float], z: Sequence[float], voxel_size: float) -> "Grid":
        """From outer faces. A side that is no whole number of voxels is rounded about its middle."""
        bounds = np.array([x, y, z], float)
        extent = bounds[:, 1] - bounds[:, 0]
        if not (np.isfinite(extent).all() and voxel_size > 0 and (extent >= voxel_size / 2).all()):
            raise InputError(f"bounds {bounds.tolist()} must each run upwards over at least one voxel of {voxel_size}")
        nx, ny, nz = (max(1, round(side / voxel_size)) for side in extent)
        origin = bounds.mean(1) - (np.array([nx, ny, nz], float) - 1) / 2 * voxel_size
        return cls((nz, ny, nx), tuple(origin.tolist()), float(voxel_size))

    @classmethod
    def centred(cls, shape: tuple[int, int, int], voxel_size: float = 1.0) -> "Grid":
        """A (z, y, x) block of voxels around the world's origin."""
        nz, ny, nx = shape
        return cls(shape, ((1 - nx) / 2 * voxel_size, (1 - ny) / 2 * voxel_size, (1 - nz) / 2 * voxel_size), voxel_size)

    @property
    def counts(self) -> np.ndarray:
        """(3,) voxels along x, y, z."""
        return np.array(self.shape[::-1])

    @property
    def voxels(self) -> int:
        """How many there are."""
        return math.prod(self.shape)

    @property
    def bounds(self) -> np.ndarray:
        """(3, 2) outer faces along x, y, z, in world units."""
        return self.to_world(self.voxel_bounds.T).T

    @property
    def voxel_bounds(self) -> np.ndarray:
        """`bounds` as fractional voxel indices."""
        return np.stack([np.full(3, -0.5), self.counts - 0.5], 1)

    def coordinates(self, axis: int) -> np.ndarray:
        """Voxel centres along world axis 0 (x), 1 (y) or 2 (z)."""
        return self.origin[axis] + self.voxel_size * np.arange(self.counts[axis])

    def to_world(self, voxels: ArrayLike) -> np.ndarray:
        """(..., 3) fractional voxel indices (x, y, z) to world points."""
        return np.array(self.origin) + self.voxel_size * namespace(voxels).asarray(voxels, float)

    def to_voxels(self, points: ArrayLike) -> np.ndarray:
        """(..., 3) world points to fractional voxel indices (x, y, z)."""
        return (namespace(points).asarray(points, float) - np.array(self.origin)) / self.voxel_size

    def contains(self, points: np.ndarray) -> np.ndarray:
        """Which of the (..., 3) world points lie within the outer faces."""
        return np.asarray(((points >= self.bounds[:, 0]) & (points <= self.bounds[:, 1])).all(-1))

    def lattice(self, per_axis: int) -> np.ndarray:
        """`box_lattice` of the outer faces."""
        return box_lattice(self.bounds, per_axis)

    def widened(self, margins: ArrayLike) -> "Grid":
        """With (3, 2) more voxels below and above along x, y, z."""
        margins = np.asarray(margins, int)
        shape = (self.counts + margins.sum(1))[::-1]
        return Grid(tuple(shape.tolist()), tuple(self.to_world(-margins[:, 0]).tolist()), self.voxel_size)

    def slices_of(self, inner: "Grid") -> tuple[slice, ...]:
        """The (z, y, x) slices that cut `inner` out of a volume on this grid."""
        first = np.rint(self.to_voxels(inner.origin)).astype(int)[::-1].tolist()
        return tuple(slice(start, start + n) for start, n in zip(first, inner.shape, strict=True))


def check_indices(count: int, grid: Grid) -> None:
    """Refuses a grid whose arrays, of `count` values with any padding, are too long to index."""
    if count > MAX_VOXELS:
        raise InputError(
            f"a volume of {' × '.join(map(str, grid.shape[::-1]))} voxels is past the limit of {MAX_VOXELS:,}"
            f"{', with its padding' * (grid.voxels <= MAX_VOXELS)}. Use smaller bounds or a larger voxel_size; "
            "--method fit --no-volume, and tracking, have no such limit"
        )
