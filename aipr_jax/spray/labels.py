"""Which image has which label: from a folder per class, or a CSV."""

import csv
import io
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from aipr_jax.errors import InputError, naming
from aipr_jax.io.folders import find_images, is_hidden, natural_order
from aipr_jax.io.text import read_text

_NAMES = {
    "path": "path file filename filepath image imagepath",
    "label": "label class regime category",
    "group": "group recording",
    "fold": "fold",
    "frame": "frame frames",
    "first": "first firstframe start startframe from",
    "last": "last lastframe end endframe to",
}


class Entry(NamedTuple):
    """One row of a label file."""

    path: Path
    label: str
    group: str = ""  # the recording that it is from
    fold: str = ""
    frame: str = ""  # in a multi-frame file, from 0; all of them if empty
    frames: range | None = None  # of a recording, which `path` may then name by its folder


def same_name(name: str) -> str:
    """Names that differ only in letter case, spacing, a full stop or how an accent is encoded mean the same."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split()).rstrip(".")


def read_labels(data: Path) -> tuple[list[Entry], list[str]]:
    """The entries, and the class names in natural order, empty classes too."""
    entries, names = _from_folders(data) if data.is_dir() else _from_table(data)
    spelling = {same_name(name): name for name in reversed(names)}
    entries = [e._replace(label=spelling[same_name(e.label)], group=same_name(e.group)) for e in entries]
    return entries, [spelling[name] for name in sorted(spelling, key=natural_order)]


def _from_folders(folder: Path) -> tuple[list[Entry], list[str]]:
    names = [path.name for path in folder.iterdir() if path.is_dir() and not is_hidden(path)]
    parts = {path: path.relative_to(folder).parts for path in find_images(folder)}
    if loose := [path for path in parts if len(parts[path]) == 1]:
        raise InputError(f"{loose[0]} is in no class: put each image in the folder of its class, or give a CSV")
    if not parts:
        raise InputError(f"{folder}: found no images; expected a folder per class")
    return [Entry(path, p[0], p[1] if len(p) > 2 else "") for path, p in parts.items()], sorted(names)


def _columns(path: Path, cells: Sequence[str]) -> dict[str, int]:
    """Where each role stands, if this row is a header. A role's first name wins over its other ones."""
    words = [re.sub(r"[\W_]", "", cell).lower() for cell in cells]
    found = {}
    for role, names in _NAMES.items():
        if name := next((name for name in names.split() if name in words), None):
            if words.count(name) > 1:
                raise InputError(f"{path}: two columns are headed {name!r}")
            found[role] = words.index(name)
    if not {"first", "last"} <= found.keys():  # alone, either may be any note
        found = {role: i for role, i in found.items() if role not in ("first", "last")}
    return found if {"path", "label"} <= found.keys() else {}


def _entry(folder: Path, cells: dict[str, str]) -> Entry:
    """A range is in the columns first and last, or like 10-25 in the column frame."""
    values = {role: re.sub(r"^'(?=[-+=@])", "", cell) for role, cell in cells.items()}  # as text is kept from running
    frame, ends = values.pop("frame", ""), [values.pop("first", ""), values.pop("last", "")]
    if not any(ends) and (span := re.fullmatch(r"(\d+)\s*(?:[-\u2013]|\.\.|to)\s*(\d+)", frame)):
        frame, ends = "", list(span.groups())
    for number in ends if any(ends) else filter(None, [frame]):
        if not re.fullmatch(r"\d{1,12}(\.00?)?", number):  # 2.000 may be two thousand
            raise InputError(f"the frame {number!r} is not a whole number; a range takes the columns first and last")
    frames = range(int(float(ends[0])), int(float(ends[1])) + 1) if any(ends) else None
    if frames is not None and not frames:
        raise InputError(f"the last frame, {ends[1]}, comes before the first, {ends[0]}")
    return Entry(folder / values.pop("path").replace("\\", "/"), frame=frame.partition(".")[0], frames=frames, **values)


def _from_table(path: Path) -> tuple[list[Entry], list[str]]:
    text = read_text(path)
    for separator in ",;\t|":
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
        try:
            rows = [
                (reader.line_num, [cell.strip("\0").strip() for cell in row]) for row in reader if "".join(row).strip()
            ]
        except csv.Error as error:
            raise InputError(f"{path}, line {reader.line_num}: not a CSV file ({error})") from error
        if (top := next((i for i, (_, cells) in enumerate(rows[:20]) if _columns(path, cells)), None)) is not None:
            break
    else:
        raise InputError(f"{path}: found no header with the columns path and label; add the line path,label[,group]")
    header = rows[top][1]
    columns, entries = _columns(path, header), []
    for line, cells in rows[top + 1 :]:
        if cells == header:
            continue
        values = {role: cells[i] if i < len(cells) else "" for role, i in columns.items()}
        # A note may run over several lines, but these must not look like rows that an open quote has swallowed.
        swallowed = any(own.count(separator) >= max(columns.values()) for c in cells for own in c.split("\n")[1:])
        if any(cells[len(header) :]) or swallowed or "\n" in "".join(values.values()):
            raise InputError(f"{path}, line {line}: more values than the header has, or a stray quotation mark")
        if empty := [role for role in ("path", "label", "fold") if values.get(role) == ""]:
            raise InputError(f"{path}, line {line}: the {empty[0]} is empty")
        with naming(f"{path}, line {line}"):
            entries.append(_entry(path.parent, values))
    if not entries:
        raise InputError(f"{path}: there are no rows under the header")
    return entries, [entry.label for entry in entries]
