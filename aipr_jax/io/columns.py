"""Tables of numbers with named columns, as programs and spreadsheets save them."""

import csv
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from aipr_jax.errors import InputError, naming
from aipr_jax.io.text import read_text
from aipr_jax.io.units import METRES, unit_factor, unit_name

_ALIASES = {
    "col": "col column u px xpx xpix xpixel pixelx ximg ximage imagex",
    "row": "row v py ypx ypix ypixel pixely yimg yimage imagey",
    **{axis: f"{axis} {axis}w {axis}world world{axis}" for axis in "xyz"},
    "id": "id point pointid number no nr marker dot",
    "camera": "camera cam view",
}
_ROLE_OF = {alias: role for role, aliases in _ALIASES.items() for alias in aliases.split()}
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")
_COMMENT = re.compile(r"%|#(?!N/A|[A-Z/0]+[!?])")  # but not a spreadsheet's #N/A or #DIV/0!
_SEPARATORS = ";\t|, "

Header = dict[str, tuple[int, str | None]]  # each role's column and unit of length


class Layout(NamedTuple):
    """What a kind of table holds."""

    name: str
    forms: Sequence[str]  # the sets of roles that will do, such as "x y z col row"; the fullest first
    bare_widths: Sequence[int]  # numbers in a row, where there is no header
    advice: str  # on how to name the columns


def read_columns(path: Path, layout: Layout, columns: str | None, unit: str | None) -> tuple[list[str], np.ndarray]:
    """The roles of one of the layout's forms and their (n, roles) values; or no roles and all values, without a header.

    Any order and letter case will do, between commas, semicolons, tabs or spaces. Titles above the header, empty rows
    and further columns are passed over. `columns` names them in place of the file, and x, y and z come in `unit`.
    """
    fewest, wanted_names = min(layout.bare_widths), ", ".join(layout.forms[-1].replace("x y z", "X Y Z").split())

    def is_data(cells: list[str]) -> bool:
        return _count_numbers(cells) >= fewest and not _COMMENT.match(cells[0])

    def find(cells: list[str]) -> Header | None:
        return _find_columns(cells, layout.forms)

    lines = [(n, line) for n, line in enumerate(read_text(path).splitlines(), 1) if line.strip(' \t,;"')]
    separator = max(_SEPARATORS, key=lambda s: sum(is_data(_cells(line, s)) for _, line in lines[:200]))
    rows = [(n, _cells(line, separator)) for n, line in lines]
    first = next((i for i, (_, cells) in enumerate(rows) if is_data(cells)), None)
    if first is None:
        raise InputError(f"{path}: found no rows of numbers ({wanted_names}), so this is not a {layout.name}")
    while first > 1 and _count_numbers(rows[first - 1][1]) > fewest / 2 and any(find(c) for _, c in rows[: first - 1]):
        first -= 1  # a damaged first row is not a title
    # The header's separator need not be the numbers'.
    titles = [columns] if columns else [line for _, line in reversed(lines[:first])]
    headers = (_cells(title.lstrip("#% "), s) for title in titles for s in (separator, *",;\t "))
    named = find(header := next(filter(find, headers), []))
    if named is None and columns:
        raise InputError(f"{path}: columns = {columns!r} must name each of {wanted_names} once")
    if named is None and first and len(rows[first - 1][1]) == len(rows[first][1]):
        raise InputError(f"{path}: cannot tell {wanted_names} in the header {lines[first - 1][1]!r}; {layout.advice}")
    data = [(n, cells) for n, cells in rows[first:] if not _COMMENT.match(cells[0]) and not find(cells)]
    width = len(header or data[0][1])
    if named is None and width not in layout.bare_widths:
        raise InputError(f"{path}: {width} columns have no names; {layout.advice}")
    wanted = list(range(width)) if named is None else [column for column, _ in named.values()]
    table = np.array([_numbers(path, n, cells, wanted, width) for n, cells in data])
    numbers = [cells[i] for _, cells in data for i in wanted]
    if any("." in number for number in numbers) and (comma := next((n for n in numbers if "," in n), None)):
        raise InputError(f"{path}: {comma!r} is ambiguous among decimal points; save it without thousands separators")
    with naming(path):
        return list(named or ()), table * _factors(named, unit) if named else table


def number_rows(text: str) -> list[list[float]]:
    """The lines that hold nothing but numbers, whatever stands between them."""

    def rows(separator: str) -> list[list[str]]:
        cells = (_cells(line.replace("−", "-"), separator) for line in text.splitlines())
        return [own for own in cells if all(map(_NUMBER.fullmatch, own))]

    return [[float(cell.replace(",", ".")) for cell in row] for row in max(map(rows, _SEPARATORS), key=len)]


def _factors(named: Header, unit: str | None) -> list[float]:
    stated = {role: own for role, (_, own) in named.items() if own and role in "xyz"}
    factors = {role: unit_factor(own, unit or next(iter(stated.values()))) for role, own in stated.items()}
    if len(factors) < 3 and set(factors.values()) - {1}:
        raise InputError("only some of X, Y and Z state a unit; give each its own, as in X [cm]")
    return [factors.get(role, 1.0) for role in named]


def _cells(line: str, separator: str) -> list[str]:
    if separator == " ":
        return re.sub(r"\s+(?=[\[(])", "", line).split() or [""]
    cells = [cell.strip() for cell in next(csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=True))]
    while cells and not cells[-1]:
        cells.pop()
    return cells or [""]


def _count_numbers(cells: list[str]) -> int:
    return sum(bool(_NUMBER.fullmatch(cell.replace("−", "-"))) for cell in cells)


def _find_columns(header: list[str], forms: Sequence[str]) -> Header | None:
    """Of the first form whose roles the header names, each once."""
    roles, units = [], []
    for name in header:
        words = re.findall(r"[^\W_]+", name.lower())
        units.append(words.pop() if len(words) > 1 and unit_name(words[-1]) in METRES else None)
        plain = "".join(words[:-1] if words[1:] == ["in"] else words)  # "X in mm"
        roles.append(_ROLE_OF.get(plain) or _ROLE_OF.get(re.sub("(px|pix|pixels?)$", "", plain)))
    # In x,y,X,Y,Z letter case is no guide, but the pair before z is the world's. Without z, they are pixels.
    if [role for role in roles if role not in (None, "id", "camera")] in map(list, ("xyxyz", "xyzxy", "xy")):
        z = roles.index("z") if "z" in roles else -1
        roles = [r if z - 2 <= i <= z else {"x": "col", "y": "row"}.get(r or "", r) for i, r in enumerate(roles)]
    form = next((own for own in map(str.split, forms) if all(roles.count(role) == 1 for role in own)), None)
    return {role: (roles.index(role), units[roles.index(role)]) for role in form} if form else None


def _numbers(path: Path, line: int, cells: list[str], wanted: list[int], width: int) -> list[float]:
    if len(cells) <= max(wanted) or (len(cells) > width and all(map(_NUMBER.fullmatch, cells[width:]))):
        raise InputError(f"{path}, line {line}: {len(cells)} values, where the header or first row has {width}")
    values = [cells[i].replace("−", "-") for i in wanted]
    if bad := [value for value in values if not _NUMBER.fullmatch(value) or abs(float(value.replace(",", "."))) > 1e30]:
        raise InputError(f"{path}, line {line}: {bad[0]!r} is not a number")
    return [float(value.replace(",", ".")) for value in values]
