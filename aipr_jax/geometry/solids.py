"""Bodies and walls in the flow, as triangle meshes. Points are (n, 3)."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from aipr_jax.errors import InputError
from aipr_jax.geometry.grid import Grid

_SIDES = 128  # of a cylinder, which is then round to 0.03 % of its radius


@dataclass(frozen=True, eq=False, repr=False)
class Solid:
    """A body or a wall. No vector lies in it or is smoothed across it, and it hides what is behind it.

    Args:
        vertices: (n, 3) in world units.
        faces: (m, 3) indices of each triangle's vertices. An open surface acts as a plate without thickness.
        transparent: whether the cameras see through it.
    """

    vertices: np.ndarray
    faces: np.ndarray
    transparent: bool = False

    @classmethod
    def box(cls, x: Sequence[float], y: Sequence[float], z: Sequence[float], *, transparent: bool = False) -> "Solid":
        """From its lower and upper faces along each axis."""
        from trimesh import creation  # slow to import, and few experiments have solids

        mesh = creation.box(bounds=np.array([x, y, z], float).T)
        return cls(np.array(mesh.vertices), np.array(mesh.faces), transparent)

    @classmethod
    def cylinder(cls, start: ArrayLike, end: ArrayLike, radius: float, *, transparent: bool = False) -> "Solid":
        """From the two (x, y, z) ends of its axis."""
        from trimesh import creation

        if np.array_equal(start, end) or not radius > 0:
            raise InputError("a cylinder needs two different ends, and a radius above 0")
        mesh = creation.cylinder(radius, segment=np.array([start, end], float), sections=_SIDES)
        return cls(np.array(mesh.vertices), np.array(mesh.faces), transparent)

    def __repr__(self) -> str:
        return f"Solid({len(self.faces)} triangles within {self.bounds.round(6).tolist()})"

    @cached_property
    def bounds(self) -> np.ndarray:
        """(3, 2) of the box around it."""
        return np.stack([self.vertices.min(0), self.vertices.max(0)], 1)

    def in_voxels(self, grid: Grid) -> "Solid":
        """The same solid in `grid`'s fractional voxel indices."""
        return replace(self, vertices=grid.to_voxels(self.vertices))

    @cached_property
    def _tree(self) -> Any:
        import igl

        (tree := igl.AABB()).init(self.vertices, self.faces)
        return tree

    def first_hit(self, starts: np.ndarray, steps: np.ndarray, most: float = np.inf) -> np.ndarray:
        """(n,) how many of its `steps` each ray goes before it meets the surface; infinite if more than `most`."""
        count = self._tree.intersect_ray_first(self.vertices, self.faces, starts, steps, most)[1]
        return np.where(np.isnan(count), np.inf, count)

    def contains(self, points: np.ndarray) -> np.ndarray:
        """By the winding number, which forgives the cracks and overlaps of exported meshes."""
        import igl

        inside = np.asarray(((points >= self.bounds[:, 0]) & (points <= self.bounds[:, 1])).all(1))
        inside[inside] = abs(igl.fast_winding_number(self.vertices, self.faces, points[inside])) > 0.5
        return inside


def within(solids: Sequence[Solid], points: np.ndarray) -> np.ndarray:
    """(n,) which points lie in any of the solids."""
    return np.any([np.zeros(len(points), bool), *(solid.contains(points) for solid in solids)], 0)


def parted(solids: Sequence[Solid], starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """(...) whether a solid stands between (..., 3) points, which are broadcast against one another."""
    starts, ends = np.broadcast_arrays(starts, ends)
    blocked = np.zeros(starts.shape[:-1], bool)
    for solid in solids:
        low, high = solid.bounds.T
        near = ((np.maximum(starts, ends) >= low) & (np.minimum(starts, ends) <= high)).all(-1)
        blocked[near] |= np.isfinite(solid.first_hit(starts[near], ends[near] - starts[near], 1.0))
    return blocked
