"""Tracks in Tecplot's text format: a zone for each frame, as DaVis exports them, or a zone for each track."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from aipr_jax.errors import InputError
from aipr_jax.geometry.tracks import Tracks
from aipr_jax.io.atomic import replacing
from aipr_jax.io.track_files.rows import Rows, find_roles
from aipr_jax.io.units import METRES, unit_name

_VARIABLES = re.compile(r"(?ims)^\s*variables\s*=(.*?)(?=^\s*(?:zone|title|filetype|datasetauxdata)\b|\Z)")
_DATA = re.compile(r"(?i)\s*([-+.\d]|nan\b)")


def is_tecplot(head: Sequence[str]) -> bool:
    return bool(_VARIABLES.search("".join(head)))


def read_tecplot(path: Path) -> Rows:
    tables: list[pd.DataFrame] = []
    titles, times = [], []
    for header, numbers in _zones(path):
        if variables := _VARIABLES.search(header):
            words = re.findall(r'"([^"]*)"|([^\s,"\[(]+(?:\s*[\[(].*?[\])])?)', variables[1])
            names = [quoted or bare for quoted, bare in words]
            columns, units = find_roles(names)
        elif not tables:
            raise InputError("it has numbers before its VARIABLES")
        if not {*"xyz"} <= columns.keys():
            raise InputError(f"its variables ({', '.join(names)}) lack x, y or z")
        zone = re.split(r"(?im)^\s*zone\b", header)[-1]  # those before it are empty
        values = _values(zone, numbers, len(names))
        tables.append(pd.DataFrame({role: values[:, column] for role, column in columns.items()}))
        titles.append(re.search(r'(?i)\bt\s*=\s*"\s*(?:snapshot|frame)\D*(\d+)\s*"', zone))
        times.append(re.search(r"(?i)\bsolutiontime\s*=\s*([-+]?\.?\d+\.?\d*(?:e[-+]?\d+)?)", zone))
    if not tables:
        return Rows(pd.DataFrame(columns=[*"xyz"], dtype=float), {})
    table, zone_of = pd.concat(tables, ignore_index=True), np.repeat(np.arange(len(tables)), list(map(len, tables)))
    if "frame" in table or "t" in table:
        return Rows(table if "track" in table else table.assign(track=zone_of), units)
    for role, found in (("frame", titles), ("t", times)):
        if len({own[1] for own in found if own}) == len(tables):
            table[role] = np.array([float(own[1]) for own in found if own])[zone_of]
    if "frame" not in table and "t" not in table and len(tables) > 1:
        table["frame"] = zone_of
    # SOLUTIONTIME has no unit. DaVis gives seconds; whole numbers count frames.
    return Rows(table, units | ({"t": "s"} if "t" in table and (table["t"] % 1).any() else {}))


def write_tecplot(path: Path, frames: Iterable[Tracks], unit: str, time_unit: str) -> None:
    """As DaVis does, and in its units where they are known: mm, m/s and m/s².

    Tecplot reads no NaN. So 0 stands for what is not known, and the last variable, `derivatives`, says what is: 2 with
    an acceleration, 1 with only a velocity, and 0 with neither.
    """
    metres = METRES.get(unit_name(unit))
    to_mm, length = (1e3 * metres, "mm") if metres else (1.0, re.sub(r"[^\w/ ]", "", unit))
    to_motion, motion = (metres, "m") if metres and time_unit == "s" else (to_mm, length)
    speed, change = f"[{motion}/{time_unit}]", f"[{motion}/{time_unit}^2]"
    names = [*(f"{axis}[{length}]" for axis in "xyz"), "I", *(name + speed for name in ("Vx", "Vy", "Vz", "|V|"))]
    names += ["trackID", *(name + change for name in ("Ax", "Ay", "Az", "|A|")), "derivatives"]
    variables = " ".join(f'"{name}"' for name in names)
    kinds = " ".join("DOUBLE" if name == "trackID" else "SINGLE" for name in names)  # single has seven digits
    with replacing(path) as partial, partial.open("wb") as file:
        file.write(f'TITLE = "aipr_jax tracks"\nVARIABLES = {variables}\n'.encode())
        for rows in frames:
            file.write(
                f'ZONE T="Snapshot {rows.frame[0]:04d}"\nSTRANDID=1, SOLUTIONTIME={rows.t[0]:.12g}\n'
                f"I={len(rows)}, J=1, K=1, ZONETYPE = Ordered\nDATAPACKING = POINT, DT=({kinds})\n".encode()
            )
            unknown = np.full((len(rows), 3), np.nan)
            both = [unknown if own is None else own * to_motion for own in (rows.velocity, rows.acceleration)]
            velocity, acceleration = (np.c_[own, np.linalg.norm(own, axis=1)].T.astype(np.float32) for own in both)
            intensity = (unknown[:, 0] if rows.intensity is None else rows.intensity).astype(np.float32)
            known = np.isfinite([velocity[3], acceleration[3]]).sum(axis=0)
            columns = [*rows.position.T * to_mm, intensity, *velocity, rows.track, *acceleration, known]
            table = pa.table([np.nan_to_num(column) for column in columns], names=names)
            pyarrow.csv.write_csv(table, file, pyarrow.csv.WriteOptions(include_header=False, delimiter=" "))


def _zones(path: Path) -> Iterator[tuple[str, str]]:
    """Each stretch of numbers, with the words before it."""
    with path.open(encoding="utf-8-sig") as file:
        lines, header = (line for line in file if line.strip() and not line.lstrip().startswith("#")), ""
        for is_data, group in itertools.groupby(lines, lambda line: bool(_DATA.match(line))):
            if is_data:
                yield header, "".join(group)
            else:
                header = "".join(group)


def _values(zone: str, numbers: str, width: int) -> np.ndarray:
    """(points, width)."""
    try:
        values = np.array(numbers.replace(",", " ").split(), float)
    except ValueError as error:
        raise InputError(f"a zone holds something other than numbers ({error})") from error
    sides = [int(side) for side in re.findall(r"(?i)\b[ijk]\s*=\s*(\d+)", re.sub('".*?"', "", zone))]
    points = int(np.prod(sides)) if sides else len(values) // width
    if len(values) != points * width:
        raise InputError(
            f"a zone of {points:,} points and {width} variables holds {len(values):,} numbers: "
            "the file is cut short, or has decimal commas"
        )
    by_variable = re.search(r"(?i)\b(f|datapacking)\s*=\s*block", zone)
    return values.reshape(width, points).T if by_variable else values.reshape(points, width)
