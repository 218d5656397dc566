"""Tracks in other programs' files. `load_tracks` reads any of them."""

import collections
import csv
import itertools
import math
import re
from pathlib import Path

import pandas as pd
import pyarrow as pa

from aipr_jax.errors import InputError, naming
from aipr_jax.geometry.tracks import Tracks
from aipr_jax.io.folders import is_hidden
from aipr_jax.io.track_files import ptv_is
from aipr_jax.io.track_files.rows import LoadedTracks, Rows, to_tracks
from aipr_jax.io.track_files.tables import read_parquet, read_text_table
from aipr_jax.io.track_files.tecplot import is_tecplot, read_tecplot
from aipr_jax.io.tracks import is_own_part, read_tracks, summarise_tracks, track_parts
from aipr_jax.io.units import unit_factor, unit_name

__all__ = ["LoadedTracks", "load_tracks"]

_HEAD_LINES, _LINE_BYTES = 200, 10_000  # in which a text file shows its kind and its header
_SUFFIXES = (".csv", ".tsv", ".txt", ".dat", ".tec", ".parquet")  # of the files that a folder is searched for
_LAST_NUMBER = re.compile(r"\d+(?=\D*$)")
_TIME_POWERS = {"velocity": 1, "velocity_sigma": 1, "acceleration": 2, "acceleration_sigma": 2}


def load_tracks(path: Path | str, *, unit: str | None = None, dt: float | None = None) -> LoadedTracks:
    """Anyone's tracks, in order of frame, with their unit and their unit of time.

    Our own come as they were stored. Of others only the positions are read, for `smooth_tracks`.

    Args:
        path: A text or Parquet table of track, frame, x, y, z; a Tecplot file; MyPTV's trajectories; or a folder:
            a result, OpenPTV's ptv_is files, or a numbered table or Tecplot file for each frame.
        unit: Of a file that states none. A file that states another is converted to it.
        dt: Seconds from one frame number to the next. Without it, the file's own if it states seconds; else time is
            counted in frames.
    """
    path = Path(path)
    if dt is not None and not (math.isfinite(dt) and dt > 0):
        raise InputError(f"dt must be a time above 0, and is {dt}")
    if not path.exists():
        raise InputError(f"{path}: there is no such file or folder")
    if path.is_file() and path.stem == "ptv_is":
        path = path.parent
    if path.is_dir() and any(map(is_own_part, track_parts(path)[:1])):
        summary, tracks = summarise_tracks(path), read_tracks(path)
        with naming(path):
            return _converted(tracks, summary.unit, summary.time_unit, unit or summary.unit, dt)
    with naming(path):
        if path.is_file():
            return to_tracks(_read_file(path), unit, dt)
        if files := ptv_is.ptv_is_files(path) or ptv_is.ptv_is_files(path / "res"):
            return to_tracks(ptv_is.read_ptv_is(files), unit or ptv_is.UNIT, dt)
        return to_tracks(_read_folder(path), unit, dt)


def _converted(tracks: Tracks, own_unit: str, time_unit: str, unit: str, dt: float | None) -> LoadedTracks:
    if dt and time_unit == "s" and (own := tracks.time_step()) and not math.isclose(own, dt, rel_tol=1e-3):
        raise InputError(f"its frames are {own:.6g} s apart, and not {dt:g}; leave out --dt to use its times")
    length, time = unit_factor(own_unit, unit), dt if dt and time_unit == "frame" else 1.0
    arrays = tracks.arrays() | {"t": tracks.t * time}
    scaled = {name: own * length / time ** _TIME_POWERS.get(name, 0) for name, own in arrays.items() if own.ndim == 2}
    return LoadedTracks(Tracks(**arrays | scaled), unit_name(unit), "s" if dt else time_unit)


def _read_file(path: Path) -> Rows:
    with path.open("rb") as file:
        start = file.read(5)
    if start == b"#!TDV":
        raise InputError("it is a binary Tecplot file; export it as text (.dat)")
    if start.startswith(b"PK\x03\x04"):
        raise InputError("it is a workbook or an archive; save the table as CSV")
    try:
        if start.startswith(b"PAR1"):
            return read_parquet(path)
        with path.open(encoding="utf-8-sig") as text:
            head = list(itertools.islice(iter(lambda: text.readline(_LINE_BYTES), ""), _HEAD_LINES))
        return read_tecplot(path) if is_tecplot(head) else read_text_table(path, head)
    except UnicodeDecodeError as error:
        raise InputError("not UTF-8 text; save it with the encoding UTF-8") from error
    except (pa.ArrowException, pd.errors.ParserError, csv.Error) as error:
        raise InputError(f"it is damaged, or no table of tracks ({str(error).strip()})") from error


def _read_folder(folder: Path) -> Rows:
    """Its one series of files. Those that state no frames are a frame each, by the last number in their names."""
    if (folder / "trajectories").is_file():
        return _read_file(folder / "trajectories")
    series = collections.defaultdict(list)
    for path in sorted(folder.iterdir()):
        if path.suffix.lower() in _SUFFIXES and not is_hidden(path):
            series[_LAST_NUMBER.sub("*", path.name)].append(path)
    series_of_several = {name: paths for name, paths in series.items() if len(paths) > 1} or series
    if len(series_of_several) != 1:
        found = f"several kinds of file ({', '.join(list(series_of_several)[:4])})" if series else "no tracks"
        raise InputError(f"it holds {found}; name one file, or a folder with one series of files")
    tables, units = [], []
    for path in next(iter(series_of_several.values())):
        with naming(path.name):
            table, own = _read_file(path)
        if len(table):
            tables.append((table, _LAST_NUMBER.search(path.name)))
            units.append(own)
    if not tables or len({tuple(map(own.get, "xyz")) for own in units}) > 1:
        raise InputError("its files differ in their units" if tables else "its files hold no rows")
    stated = pd.concat([table for table, _ in tables], ignore_index=True)
    if not any(clock in stated and stated[clock].nunique() > 1 for clock in ("frame", "t")):
        stated = pd.concat([table.assign(frame=int(n[0]) if n else 0) for table, n in tables], ignore_index=True)
    return Rows(stated, {role: unit for own in units for role, unit in own.items()})
