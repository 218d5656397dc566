"""Marker lists, as programs and spreadsheets save them."""

import csv
import logging
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from aipr_jax.errors import InputError, naming
from aipr_jax.io.text import read_text
from aipr_jax.io.units import METRES, unit_factor, unit_name

log = logging.getLogger(__name__)

_ROLES = ("x", "y", "z", "col", "row")
_ALIASES = {
    "col": "col column u px xpx xpix xpixel pixelx ximg ximage imagex",
    "row": "row v py ypx ypix ypixel pixely yimg yimage imagey",
    **{axis: f"{axis} {axis}w {axis}world world{axis}" for axis in "xyz"},
}
_ROLE_OF = {alias: role for role, aliases in _ALIASES.items() for alias in aliases.split()}
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")
_COMMENT = re.compile(r"%|#(?!N/A|[A-Z/0]+[!?])")  # but not a spreadsheet's #N/A or #DIV/0!
_HOW_TO_STATE = 'add a header line X,Y,Z,col,row, or state the order in the experiment file: columns = "col row X Y Z"'


@dataclass(frozen=True)
class Markers:
    points: np.ndarray  # (n, 3) world units
    pixels: np.ndarray  # (n, 2) column, row


def read_markers(path: Path | str, *, columns: str | None = None, unit: str | None = None) -> Markers:
    """Reads X, Y, Z, col and row, in any order and letter case, between commas, semicolons, tabs or spaces.

    Args:
        path: the file. Titles above the header, empty rows and further columns are passed over.
        columns: names for the columns, in place of the file's own.
        unit: the length unit wanted. Columns headed with another, such as `X [cm]`, are converted.
    """
    path = Path(path)
    lines = [(n, line) for n, line in enumerate(read_text(path).splitlines(), 1) if line.strip(' \t,;"')]
    separator = max(";\t|, ", key=lambda s: sum(_is_data(_cells(line, s)) for _, line in lines[:200]))
    rows = [(n, _cells(line, separator)) for n, line in lines]
    first = next((i for i, (_, cells) in enumerate(rows) if _is_data(cells)), None)
    if first is None:
        raise InputError(f"{path}: found no rows of five numbers (X, Y, Z, col, row), so this is not a marker list")
    while (
        first > 1
        and _count_numbers(rows[first - 1][1]) >= 3
        and any(_find_columns(cells) for _, cells in rows[: first - 1])
    ):
        first -= 1  # a damaged first row is not a title
    # The header's separator need not be the numbers'.
    titles = [columns] if columns else [line for _, line in reversed(lines[:first])]
    headers = (_cells(title.lstrip("#% "), s) for title in titles for s in (separator, *",;\t "))
    header = next(filter(_find_columns, headers), [])
    named = _find_columns(header)
    if named is None and columns:
        raise InputError(f"{path}: columns = {columns!r} must name each of X, Y, Z, col and row once")
    if named is None and first and len(rows[first - 1][1]) == len(rows[first][1]):
        raise InputError(
            f"{path}: cannot tell X, Y, Z, col and row in the header {lines[first - 1][1]!r}; {_HOW_TO_STATE}"
        )
    data = [(n, cells) for n, cells in rows[first:] if not _COMMENT.match(cells[0]) and not _find_columns(cells)]
    width = len(header or data[0][1])
    if named is None and width != 5:
        raise InputError(f"{path}: {width} columns have no names; {_HOW_TO_STATE}")
    wanted = range(5) if named is None else [named[role][0] for role in _ROLES]
    table = np.array([_numbers(path, n, cells, wanted, width) for n, cells in data])
    numbers = [cells[i] for _, cells in data for i in wanted]
    if any("." in number for number in numbers) and (comma := next((n for n in numbers if "," in n), None)):
        raise InputError(f"{path}: {comma!r} is ambiguous among decimal points; save it without thousands separators")
    if named is None:
        table = table[:, _order_from_values(path, table)]
    elif stated := [own for axis in "xyz" if (own := named[axis][1])]:
        with naming(path):
            factors = [unit_factor(own, unit or stated[0]) for own in stated]
        if len(stated) < 3 and set(factors) != {1}:
            raise InputError(f"{path}: only some of X, Y and Z state a unit; give each its own, as in X [{stated[0]}]")
        table[:, :3] *= np.resize(factors, 3)
    return Markers(table[:, :3], table[:, 3:])


def _cells(line: str, separator: str) -> list[str]:
    if separator == " ":
        return re.sub(r"\s+(?=[\[(])", "", line).split() or [""]
    cells = [cell.strip() for cell in next(csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=True))]
    while cells and not cells[-1]:
        cells.pop()
    return cells or [""]


def _is_data(cells: list[str]) -> bool:
    return _count_numbers(cells) >= 5 and not _COMMENT.match(cells[0])


def _count_numbers(cells: list[str]) -> int:
    return sum(bool(_NUMBER.fullmatch(cell.replace("−", "-"))) for cell in cells)


def _find_columns(header: list[str]) -> dict[str, tuple[int, str | None]] | None:
    """Each role's column and length unit, if the header names them all."""
    roles, units = [], []
    for name in header:
        words = re.findall(r"[^\W_]+", name.lower())
        units.append(words.pop() if len(words) > 1 and unit_name(words[-1]) in METRES else None)
        words = words[:-1] if words[1:] == ["in"] else words  # "X in mm"
        roles.append(_ROLE_OF.get("".join(words)) or _ROLE_OF.get(re.sub("(px|pix|pixels?)$", "", "".join(words))))
    # In x,y,X,Y,Z letter case is no guide, but the pair before z is the world's.
    if [role for role in roles if role] in (["x", "y", "x", "y", "z"], ["x", "y", "z", "x", "y"]):
        z = roles.index("z")
        roles = [r if z - 2 <= i <= z else {"x": "col", "y": "row"}.get(r or "") for i, r in enumerate(roles)]
    if any(roles.count(role) != 1 for role in _ROLES):
        return None
    return {role: (roles.index(role), units[roles.index(role)]) for role in _ROLES}


def _numbers(path: Path, line: int, cells: list[str], wanted: range | list[int], width: int) -> list[float]:
    if len(cells) <= max(wanted) or (len(cells) > width and all(map(_NUMBER.fullmatch, cells[width:]))):
        raise InputError(f"{path}, line {line}: {len(cells)} values, where the header or first row has {width}")
    values = [cells[i].replace("−", "-") for i in wanted]
    if bad := [value for value in values if not _NUMBER.fullmatch(value) or abs(float(value.replace(",", "."))) > 1e30]:
        raise InputError(f"{path}, line {line}: {bad[0]!r} is not a number")
    return [float(value.replace(",", ".")) for value in values]


def _order_from_values(path: Path, table: np.ndarray) -> list[int]:
    """A target's dots repeat a few world coordinates, and their pixels do not. Anything less plain is refused."""
    distinct = [len(np.unique(column)) for column in table.T]
    for order, names in (([0, 1, 2, 3, 4], "X Y Z col row"), ([2, 3, 4, 0, 1], "col row X Y Z")):
        if 3 * max(distinct[i] for i in order[:3]) <= min(distinct[i] for i in order[3:]):
            log.info("%s has no header; read as %s", path, names)
            return order
    raise InputError(f"{path}: five columns without names are ambiguous; {_HOW_TO_STATE}")
