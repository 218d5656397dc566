"""A result's tracks/: Parquet parts of whole frames, which pandas reads as one table."""

import contextlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from aipr_jax.errors import InputError, check_version
from aipr_jax.geometry.tracks import COLUMNS, Tracks, join_tracks
from aipr_jax.io.atomic import replacing

FORMAT_VERSION = 1
PART_NAME = re.compile(r"frames_(\d+)\.parquet")
_KEY = b"aipr_jax"
_PATHS = ("track", "frame", *"txyzuvw")
_GROUP_ROWS = 2**17  # the least that is read at a time
# float32 would blur times, and small steps far from the origin.
_WIDE = {"track": np.int64, "frame": np.int64, "t": np.float64, "position": np.float64, "measured": np.float64}
_TYPES = {column: _WIDE.get(name, np.float32) for name, own in COLUMNS.items() for column in own}


class TracksSummary(NamedTuple):
    """What a folder of tracks holds."""

    unit: str
    time_unit: str  # "s" or "frame"
    frames: range  # from the first to the last that has a row
    rows: int
    columns: tuple[str, ...] = ()  # that are not left empty

    def chosen(self, frames: slice, folder: Path | str) -> range:
        """Those of its frames whose numbers are in the slice. There must be some."""
        start, stop = frames.start or 0, self.frames.stop if frames.stop is None else frames.stop
        if not (chosen := range(max(start, self.frames.start), min(stop, self.frames.stop))):
            known = f"only in frames {self.frames.start} to {self.frames.stop - 1}" if self.frames else "in no frame"
            raise InputError(f"{folder} has tracks {known}")
        return chosen


def part_path(folder: Path, first_frame: int) -> Path:
    """Where the part that begins with this frame belongs in a result folder."""
    return folder / "tracks" / f"frames_{first_frame:06d}.parquet"


def stored_table(tracks: Tracks) -> pa.Table:
    """With every column, left empty where `tracks` lacks it or has NaN."""
    columns, unknown = tracks.columns(), np.full(len(tracks), np.nan)
    return pa.table(
        {name: pa.array(columns.get(name, unknown).astype(kind), from_pandas=True) for name, kind in _TYPES.items()}
    )


def write_tracks(path: Path, tracks: Tracks, unit: str, time_unit: str) -> None:
    """Writes one part, in order of frame. `time_unit` is "s" or "frame"."""
    about = {"format_version": FORMAT_VERSION, "unit": unit, "time_unit": time_unit, "columns": list(tracks.columns())}
    table = stored_table(tracks[np.argsort(tracks.frame, kind="stable")])
    with replacing(path) as partial:  # its name begins with a dot, so pandas passes over it
        table = table.replace_schema_metadata({_KEY: json.dumps(about)})
        pq.write_table(table, partial, row_group_size=_GROUP_ROWS, use_dictionary=False, compression="zstd")


def track_parts(folder: Path | str) -> list[Path]:
    """The parts in a result folder or its tracks/, in order of time. There may be none."""
    folder = Path(folder)
    paths = (folder / "tracks" if (folder / "tracks").is_dir() else folder).glob("frames_*.parquet")
    return sorted((path for path in paths if PART_NAME.fullmatch(path.name)), key=_first_frame)


def iter_tracks(folder: Path | str, frames: range | None = None, *, paths_only: bool = False) -> Iterator[Tracks]:
    """The tracks of a result folder or its tracks/, some tens of whole frames at a time, in order of time.

    `paths_only` reads no more than positions and velocities, which is quicker.
    """
    paths = _some_parts(folder)
    for path, end in zip(paths, [*map(_first_frame, paths[1:]), np.inf], strict=True):
        if frames is None or (frames and _first_frame(path) <= frames[-1] and end > frames[0]):
            yield _read_part(path, frames, paths_only)


def read_tracks(folder: Path | str, frames: range | None = None) -> Tracks:
    """The tracks of a result folder or its tracks/: all, or the rows of some frames, in order of frame."""
    return join_tracks(iter_tracks(folder, frames))


def summarise_tracks(folder: Path | str) -> TracksSummary:
    """Reads no rows."""
    units, columns, ends, rows = set(), set(), [], 0
    for path in _some_parts(folder):
        with _opened(path) as (file, about):
            units.add((about["unit"], about["time_unit"]))
            columns.update(about["columns"])
            ends += [end for span in _frame_spans(file).values() for end in span]
            rows += file.metadata.num_rows
    if len(units) > 1:
        raise InputError(f"{folder}: its tracks are in different units, so they are not of one run")
    unit, time_unit = units.pop()
    frames = range(min(ends, default=0), max(ends, default=-1) + 1)
    return TracksSummary(unit, time_unit, frames, rows, tuple(name for name in _TYPES if name in columns))


def is_own_part(path: Path) -> bool:
    """False for another program's Parquet file. A damaged one counts as ours, to be named when it is read."""
    try:
        return _KEY in (pq.read_schema(path).metadata or {})
    except (pa.ArrowException, OSError):
        return True


def _first_frame(path: Path) -> int:
    return int(path.stem.removeprefix("frames_"))


def _some_parts(folder: Path | str) -> list[Path]:
    if not Path(folder).is_dir():
        raise InputError(f"{folder}: there is no such folder")
    if not (paths := track_parts(folder)):
        raise InputError(f"{folder} holds no tracks; `aipr track` and `aipr field` write them")
    return paths


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[tuple[pq.ParquetFile, dict]]:
    try:
        with pq.ParquetFile(path) as file:
            about = json.loads(file.schema_arrow.metadata[_KEY])
            check_version(about["format_version"], FORMAT_VERSION, path)
            yield file, about
    except InputError:
        raise
    except (pa.ArrowException, OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged, or from another program") from error


def _frame_spans(file: pq.ParquetFile) -> dict[int, tuple[int, int]]:
    """The first and last frame of each row group that has rows."""
    column = file.schema_arrow.get_field_index("frame")
    groups = {i: file.metadata.row_group(i) for i in range(file.num_row_groups)}
    spans = {i: group.column(column).statistics for i, group in groups.items() if group.num_rows}
    return {i: (span.min, span.max) for i, span in spans.items()}


def _read_part(path: Path, frames: range | None, paths_only: bool) -> Tracks:
    with _opened(path) as (file, about):
        spans = _frame_spans(file).items()
        groups = [i for i, (first, last) in spans if frames is None or (first <= frames[-1] and last >= frames[0])]
        names = [name for name in about["columns"] if name in _PATHS or not paths_only]
        table = file.read_row_groups(groups, names)
        columns = {name: table[name].to_numpy() for name in names}
    whole = ("track", "frame")
    tracks = Tracks.from_columns(
        {name: own.astype(np.int64 if name in whole else float) for name, own in columns.items()}
    )
    if frames is None:
        return tracks
    within = (tracks.frame >= frames.start) & (tracks.frame < frames.stop)
    return tracks[within & ((tracks.frame - frames.start) % frames.step == 0)]
