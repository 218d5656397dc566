"""The [[solid]] blocks of the experiment file."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import BeforeValidator, PositiveFloat, model_validator
from scipy.spatial.transform import Rotation

from aipr_jax.errors import InputError, naming
from aipr_jax.geometry.grid import Grid
from aipr_jax.geometry.solids import Solid
from aipr_jax.io.meshes import read_solid
from aipr_jax.io.units import unit_factor
from aipr_jax.piv.experiment.tables import PathText, Range, Table

Point = tuple[float, float, float]
_NEEDED = {"box": ("x", "y", "z"), "cylinder": ("start", "end", "radius"), "stl": ("file",)}
_FULL = 0.99  # share of the volume, beyond which a solid leaves no room for a flow
_FURTHEST = 3  # longest sides of the volume, within which a solid can matter


class SolidTable(Table):
    """A box, a cylinder or an STL mesh, in world units."""

    shape: Annotated[Literal["box", "cylinder", "stl"], BeforeValidator(lambda name: str(name).strip().lower())]
    x: Range | None = None
    y: Range | None = None
    z: Range | None = None
    start: Point | None = None
    end: Point | None = None
    radius: PositiveFloat | None = None
    file: PathText | None = None
    unit: str | None = None
    rotation: Point = (0, 0, 0)  # degrees about x, then y, then z
    position: Point = (0, 0, 0)  # of its origin, in the volume's unit
    transparent: bool = False

    @model_validator(mode="after")
    def _has_its_own_keys(self) -> Self:
        given = [key for keys in _NEEDED.values() for key in keys if getattr(self, key) is not None]
        if given != list(_NEEDED[self.shape]):
            wanted = ", ".join(_NEEDED[self.shape])
            raise ValueError(f"the shape {self.shape!r} takes the keys {wanted}, but has {', '.join(given) or 'none'}")
        return self


def load_solids(tables: Sequence[SolidTable], path: Path, grid: Grid, unit: str) -> tuple[Solid, ...]:
    """The solids of the experiment file at `path`, in its `unit`. One that cannot be meant as it stands is refused."""
    solids = []
    for number, table in enumerate(tables, 1):
        with naming(f"{path}: solid {number}"):
            solid = _shape(table, path.parent)
            turned = Rotation.from_euler("xyz", table.rotation, degrees=True).apply(solid.vertices)
            vertices = turned * unit_factor(table.unit or unit, unit) + table.position
            solids.append(replace(solid, vertices=vertices, transparent=table.transparent))
            _check_place(solids[-1], grid, unit)
    return tuple(solids)


def _shape(table: SolidTable, folder: Path) -> Solid:
    if table.file:
        return read_solid(folder / table.file)
    return getattr(Solid, table.shape)(*(getattr(table, key) for key in _NEEDED[table.shape]))


def _check_place(solid: Solid, grid: Grid, unit: str) -> None:
    """STL files name no unit, and a wrong one leaves a body far away, tiny, or all over the volume."""
    gap = np.maximum(solid.bounds[:, 0] - grid.bounds[:, 1], grid.bounds[:, 0] - solid.bounds[:, 1]).max()
    problems = {
        "lies far from the volume": gap > _FURTHEST * np.ptp(grid.bounds, axis=1).max(),
        "is smaller than two voxels": np.ptp(solid.bounds, axis=1).max() < 2 * grid.voxel_size,
        "fills the volume": solid.contains(grid.lattice(12)).mean() > _FULL,
    }
    for problem, holds in problems.items():
        if holds:
            raise InputError(
                f"it {problem}, at x, y, z = {solid.bounds.round(6).tolist()} {unit}: "
                "check its `unit` and `position`, and that it describes the body and not the fluid"
            )
