"""OpenPTV's tracks: a file ptv_is.<frame> for each frame, with a count and then rows of `prev next x y z`.

`prev` and `next` are rows of the neighbouring files, from 0. A track starts with −1 and ends with −2.
"""

import itertools
import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pandas as pd

from aipr_jax.errors import InputError, naming
from aipr_jax.geometry.tracks import Tracks, join_tracks
from aipr_jax.io.atomic import replacing
from aipr_jax.io.text import read_text
from aipr_jax.io.track_files.rows import Rows
from aipr_jax.io.units import METRES, unit_name

UNIT = "mm"  # by custom; the files do not say
_START, _END = -1, -2


def ptv_is_files(folder: Path) -> dict[int, Path]:
    """By frame, in order."""
    paths = (path for path in folder.glob("ptv_is.*") if re.fullmatch(r"\.\d+", path.suffix) and path.stem == "ptv_is")
    return dict(sorted((int(path.suffix[1:]), path) for path in paths))


def read_ptv_is(files: dict[int, Path]) -> Rows:
    """A link counts if both its ends state it. A missing file ends all tracks."""
    tables, made, onward, earlier = [], 0, np.zeros(0, int), np.zeros(0, int)
    for frame, path in files.items():
        text = read_text(path)
        with naming(path.name):
            values = _values(text)
            before = values[:, 0].astype(int) if frame - 1 in files else np.full(len(values), _START)
            if before.max(initial=_START) >= len(onward):
                raise InputError(f"it links to row {before.max()} of the file before, which has {len(onward)}")
        track, linked = made + np.arange(len(values)), np.flatnonzero(before >= 0)
        linked = linked[onward[before[linked]] == linked]
        track[linked] = earlier[before[linked]]
        tables.append(pd.DataFrame(values[:, 2:], columns=[*"xyz"]).assign(track=track, frame=frame))
        made, onward, earlier = made + len(values), values[:, 1].astype(int), track
    return Rows(pd.concat(tables, ignore_index=True), {})


def write_ptv_is(folder: Path, frames: Iterable[Tracks], unit: str) -> None:
    """In mm, if `unit` is a length. A track that skips a frame becomes two."""
    to_mm, nothing = METRES.get(unit_name(unit), METRES[UNIT]) / METRES[UNIT], join_tracks([])
    padded = itertools.chain([nothing], frames, [nothing])
    for (before, rows), (_, after) in itertools.pairwise(itertools.pairwise(padded)):
        frame = int(rows.frame[0])
        for empty in range(before.frame[0] + 1, frame) if len(before) else ():
            _write(folder, empty, np.zeros((0, 5)))
        prev = pd.Index(before.track[before.frame == frame - 1]).get_indexer(rows.track)
        onward = pd.Index(after.track[after.frame == frame + 1]).get_indexer(rows.track)
        links = np.where(prev < 0, _START, prev), np.where(onward < 0, _END, onward)
        _write(folder, frame, np.column_stack([*links, rows.position * to_mm]))


def _write(folder: Path, frame: int, values: np.ndarray) -> None:
    with replacing(folder / f"ptv_is.{frame}") as partial:
        np.savetxt(partial, values, "%4d %4d %14.9g %14.9g %14.9g", header=str(len(values)), comments="")


def _values(text: str) -> np.ndarray:
    """(rows, 5). OpenPTV counts an empty frame as 0 or −1."""
    try:
        count, *_ = numbers = np.array(text.split(), float)
    except ValueError as error:
        raise InputError("it must hold a count and rows of five numbers, with decimal points") from error
    if len(numbers) - 1 != 5 * max(count, 0):
        raise InputError(f"it announces {count:g} rows of five numbers, and holds {len(numbers) - 1} numbers")
    return numbers[1:].reshape(-1, 5)
