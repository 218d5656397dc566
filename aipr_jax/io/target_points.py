"""The list of a target's points, and the few of them that were picked in each photograph."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from aipr_jax.errors import InputError
from aipr_jax.io.camera_files.opencv import load_yaml
from aipr_jax.io.camera_files.parts import numbers
from aipr_jax.io.columns import Layout, read_columns
from aipr_jax.io.markers import Markers
from aipr_jax.io.text import read_text

_POINTS = Layout("list of points", ["id x y z", "x y z"], [3, 4], "add a header line id,X,Y,Z or X,Y,Z")
_PICKS = Layout(
    "list of picks",
    ["camera x y z col row", "camera id col row", "x y z col row", "id col row"],
    [3, 4, 5, 6],
    "add a header line camera,id,col,row or camera,X,Y,Z,col,row",
)
_MOST_POINTS = 100_000


class Target(NamedTuple):
    """The listed points of a target of any shape, in world units."""

    ids: np.ndarray  # (n,) the file's numbers for its points, or else their rows, from 1
    points: np.ndarray  # (n, 3)


def read_target(path: Path, unit: str) -> Target:
    """Reads X Y Z, or id X Y Z as OpenPTV has it. A point that stands twice counts once."""
    roles, table = read_columns(path, _POINTS, None, unit)
    ids = table[:, 0] if table.shape[1] == 4 else np.arange(1.0, len(table) + 1)
    if not roles and ((ids % 1).any() or len(set(ids)) < 0.9 * len(ids)):
        raise InputError(f"{path}: the first of four columns does not number the points; {_POINTS.advice}")
    if not roles and table.shape[1] == 3 and (np.diff(table[:, 0]) == 1).all():
        raise InputError(f"{path}: the first of three columns seems to number the points; {_POINTS.advice}")
    if len(table) > _MOST_POINTS:
        raise InputError(f"{path}: {len(table):,} points are past the limit of {_MOST_POINTS:,}")
    once = np.sort(np.unique(table[:, -3:], axis=0, return_index=True)[1])
    return Target(ids[once], table[once, -3:])


def _openptv_picks(path: Path) -> np.ndarray:
    """(n, 4) camera, id, col, row, from man_ori.dat and man_ori.par, or from PyPTV's YAML. Each camera has four."""
    try:
        if path.suffix.lower() in (".yaml", ".yml"):
            content = load_yaml(read_text(path))
            ids, cameras = numbers(content["man_ori"]["nr"]), content["man_ori_coordinates"]
            pixels = numbers(point[axis] for own in cameras.values() for point in own.values() for axis in "xy")
        else:
            folders = path.parent, path.parent / "parameters", path.parent.parent
            pixels, ids = (
                numbers(
                    read_text(next((f / name for f in folders if (f / name).is_file()), path.with_name(name))).split()
                )
                for name in ("man_ori.dat", "man_ori.par")
            )
        pixels = pixels.reshape(-1, 2)
        return np.c_[np.arange(len(pixels)) // 4 + 1, numbers(ids[: len(pixels)], len(pixels)), pixels - 0.5]
    except InputError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path}: OpenPTV's picks are incomplete or damaged: {error}") from error


def _picks_table(path: Path, unit: str, camera: int | None) -> np.ndarray:
    """(n, 4 or 6) camera, id or X Y Z, col, row. `camera` is that of a file which names none."""
    if path.suffix.lower() in (".yaml", ".yml") or path.name.lower() in ("man_ori.dat", "man_ori.par"):
        return _openptv_picks(path)
    roles, table = read_columns(path, _PICKS, None, unit)
    if not roles:
        raise InputError(f"{path}: its columns have no names; {_PICKS.advice}")
    if "camera" not in roles and camera is None:
        raise InputError(f"{path}: it does not say which camera each pick is of; {_PICKS.advice}")
    return table if "camera" in roles else np.c_[np.full(len(table), camera), table]


def read_picks(paths: Sequence[Path], targets: Sequence[Target], unit: str) -> list[Markers]:
    """Each camera's, from one file for all or one for each. Cameras count in the order of their numbers."""
    if len(paths) not in (1, len(targets)):
        raise InputError(f"give --picks once or once per camera, not {len(paths)} times for {len(targets)}")
    tables = [_picks_table(path, unit, j if len(paths) == len(targets) else None) for j, path in enumerate(paths)]
    tables = [table[table[:, 0] == number] for table in tables for number in np.unique(table[:, 0])]
    if len(tables) != len(targets):
        raise InputError(f"{paths[0]}: the picks are of {len(tables)} cameras, and the photographs of {len(targets)}")
    picks = []
    for j, (table, target) in enumerate(zip(tables, targets, strict=True)):
        points = table[:, 1:-2]
        if points.shape[1] == 1:
            named = points == target.ids
            if len(unknown := points[named.sum(1) != 1, 0]):
                raise InputError(f"{paths[j % len(paths)]}: --points has not just one point numbered {unknown[0]:g}")
            points = target.points[named.argmax(1)]
        picks.append(Markers(points, table[:, -2:]))
    return picks
