"""Tracks in tables: text with a header, Parquet, and MyPTV's trajectories."""

import csv
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import pandas as pd
import pyarrow.csv
import pyarrow.parquet as pq

from aipr_jax.errors import InputError
from aipr_jax.geometry.tracks import Tracks
from aipr_jax.io.atomic import replacing
from aipr_jax.io.track_files.rows import Rows, find_roles, stated_unit
from aipr_jax.io.tracks import stored_table

_SEPARATORS = ";\t|, "
_CHUNK_ROWS = 2**18
_MYPTV_WIDTHS = range(8, 20)  # track, x, y, z, a blob for each of two or more cameras, their error, and the frame
_ADVICE = "name the columns track, frame, x, y and z in a header"


def read_parquet(path: Path) -> Rows:
    with pq.ParquetFile(path) as file:
        names = file.schema_arrow.names
        columns, units = find_roles(names)
        _need_position(columns)
        table = file.read([names[column] for column in columns.values()])
    return Rows(_numeric(pd.DataFrame({role: table[names[i]].to_numpy() for role, i in columns.items()})), units)


def read_text_table(path: Path, head: Sequence[str]) -> Rows:
    """`head` is its first lines. Titles, a row of units, empty rows, remarks and further columns are passed over."""
    headers = (
        (n, names, separator)
        for n, line in enumerate(head)
        for separator in _SEPARATORS
        if len(names := _cells(line.lstrip("#% "), separator)) > 2 and {*"xy"} <= find_roles(names)[0].keys()
    )
    if (found := max(headers, key=lambda own: (len(find_roles(own[1])[0]), -own[0]), default=None)) is None:
        return _read_myptv(path, head)
    header, names, own = found
    columns, units = find_roles(names)
    _need_position(columns)
    # The header's separator need not be the numbers'.
    numbered = (
        (n, separator)
        for n in range(header + 1, len(head))
        for separator in (own, *_SEPARATORS)
        if len(cells := _cells(head[n], separator)) > max(columns.values())
        and sum(_is_number(cells[column]) for column in columns.values()) > 1
    )
    first, separator = next(numbered, (header + 1, own))
    for line in head[header + 1 : first]:
        cells = _cells(line, own) + [""] * len(names)
        units |= {role: unit for role, column in columns.items() if (unit := stated_unit(cells[column]))}
    return Rows(_read_numbers(path, first, separator, len(names), columns), units)


def write_csv(path: Path, parts: Iterable[Tracks], names: Sequence[str]) -> None:
    """The columns of these names. What is not known is left empty."""
    with replacing(path) as partial, partial.open("wb") as file:
        file.write(f"{','.join(names)}\n".encode())
        for part in parts:
            pyarrow.csv.write_csv(
                stored_table(part).select(names), file, pyarrow.csv.WriteOptions(include_header=False)
            )


def _need_position(columns: dict[str, int]) -> None:
    if missing := [axis for axis in "xyz" if axis not in columns]:
        raise InputError(f"it has no column {missing[0]}; {_ADVICE}")


def _cells(line: str, separator: str) -> list[str]:
    if separator == " ":
        return re.sub(r"\s+(?=[\[(])", "", line).replace('"', "").split()
    return [cell.strip() for cell in next(csv.reader([line.strip("\r\n")], delimiter=separator, skipinitialspace=True))]


def _is_number(cell: str) -> bool:
    return bool(re.fullmatch(r"(?i)[-+−]?(\d+[.,]?\d*|[.,]\d+)(e[-+−]?\d+)?|nan", cell))


def _read_myptv(path: Path, head: Sequence[str]) -> Rows:
    """Its trajectories, linked or smoothed, have no header. They begin with track, x, y, z and end with the frame."""
    cells = next((line.split() for line in head if line.strip()), [])
    if len(cells) in _MYPTV_WIDTHS and all(map(_is_number, cells)):
        table = _read_numbers(path, 0, " ", len(cells), {"track": 0, "x": 1, "y": 2, "z": 3, "frame": len(cells) - 1})
        if not (table[["track", "frame"]] % 1).any(axis=None) and (table["x"] % 1).any():
            return Rows(table, {})
    raise InputError(
        f"found no columns x, y and z, and it is neither a Tecplot file nor MyPTV's trajectories; {_ADVICE}"
    )


def _read_numbers(path: Path, first: int, separator: str, width: int, columns: dict[str, int]) -> pd.DataFrame:
    """From line `first`, counted from 0. One column more than the header has shows rows that are too long."""
    parts = []
    with path.open(encoding="utf-8-sig") as file:
        for _ in range(first):
            file.readline()
        options = {"sep": r"\s+" if separator == " " else separator, "skipinitialspace": True, "comment": "#"}
        for chunk in pd.read_csv(file, names=range(width + 1), chunksize=_CHUNK_ROWS, low_memory=False, **options):
            if not isinstance(chunk.index, pd.RangeIndex) or chunk[width].notna().any():
                raise InputError(f"a row has more values than the {width} columns that are named")
            parts.append(chunk[list(columns.values())].set_axis(list(columns), axis=1))
    return _numeric(pd.concat(parts))


def _numeric(table: pd.DataFrame) -> pd.DataFrame:
    """Numbers in place of text, but for tracks that have names. A row without any number is a remark."""
    texts = {role: own.astype("string").str.strip() for role, own in table.items() if own.dtype.kind not in "iuf"}
    numbers = table.copy()
    for role, text in texts.items():
        numbers[role] = pd.to_numeric(text.str.replace(",", ".").str.replace("−", "-"), errors="coerce").astype(float)
    kept = numbers.notna().any(axis=1)
    for role, text in texts.items():
        bad = text[kept & numbers[role].isna() & (text.fillna("") != "")]
        if role == "track" and (len(bad) or text.str.contains(",").any()):
            numbers[role] = text.replace("", None)
        elif len(bad) and role == "t" and "frame" in table:  # such as the time of day
            del numbers[role]
        elif len(bad):
            raise InputError(f"{bad.iloc[0]!r} in the column of {role} is not a number")
    measures = [role for role in numbers if role != "track"]
    commas = [text[kept & text.str.contains(",")] for role, text in texts.items() if role in measures]
    if (comma := next((own.iloc[0] for own in commas if len(own)), None)) and any(
        table[role][kept].astype("string").str.contains(r"\.\d*[1-9]").any() for role in measures
    ):
        raise InputError(f"{comma!r} is ambiguous among decimal points; save it without thousands separators")
    return numbers[kept]
