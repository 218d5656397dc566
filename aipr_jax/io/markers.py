"""Marker lists: points in the world, and the pixels at which one camera sees them."""

import logging
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from aipr_jax.errors import InputError
from aipr_jax.io.columns import Layout, read_columns

log = logging.getLogger(__name__)

_LAYOUT = Layout(
    "marker list",
    ["x y z col row"],
    [5],
    'add a header line X,Y,Z,col,row, or state the order in the experiment file: columns = "col row X Y Z"',
)


@dataclass(frozen=True)
class Markers:
    """Points of a target, and where one camera saw them."""

    points: np.ndarray  # (n, 3) world units
    pixels: np.ndarray  # (n, 2) column, row

    def take(self, which: np.ndarray) -> "Markers":
        return Markers(self.points[which], self.pixels[which])


def read_markers(path: Path | str, *, columns: str | None = None, unit: str | None = None) -> Markers:
    """Reads X, Y, Z, col and row, in any order and letter case, between commas, semicolons, tabs or spaces.

    Args:
        path: the file. Titles above the header, empty rows and further columns are passed over.
        columns: names for the columns, in place of the file's own.
        unit: the length unit wanted. Columns headed with another, such as `X [cm]`, are converted.
    """
    roles, table = read_columns(Path(path), _LAYOUT, columns, unit)
    table = table if roles else table[:, _order_from_values(Path(path), table)]
    return Markers(table[:, :3], table[:, 3:])


def _order_from_values(path: Path, table: np.ndarray) -> list[int]:
    """A target's dots repeat a few world coordinates, and their pixels do not. Anything less plain is refused."""
    distinct = [len(np.unique(column)) for column in table.T]
    for order, names in (([0, 1, 2, 3, 4], "X Y Z col row"), ([2, 3, 4, 0, 1], "col row X Y Z")):
        if 3 * max(distinct[i] for i in order[:3]) <= min(distinct[i] for i in order[3:]):
            log.info("%s has no header; read as %s", path, names)
            return order
    raise InputError(f"{path}: five columns without names are ambiguous; {_LAYOUT.advice}")
