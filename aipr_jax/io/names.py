"""The one rule that reads the order of frames from their files' names."""

import collections
import datetime
import itertools
import logging
import operator
import os
import re
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from aipr_jax.errors import InputError

log = logging.getLogger(__name__)

_NUMBER = re.compile(r"(-?\d{1,30})", re.ASCII)
_CLOCK = re.compile(
    r"(?<!\d)(?:(20\d\d)\D?(\d\d)\D?(\d\d)\D{0,4}|(?=\d\d\D\d\d\D))(\d\d)\D?(\d\d)\D?(\d\d)(?:\D?(\d{1,9}))?(?=\D*$)"
)
_PART = re.compile(r"@\d+(?=\.\w+$)|_\d+(?=\.ome\.\w+$)")  # how PCO and Micro-Manager number all files but the first
HOW_TO_ORDER = 'state the camera\'s `order`, such as "rising", "falling" or "*_{frame}_*"'


class FrameName(NamedTuple):
    """Sorts in order of time."""

    number: int  # the counter or, without one, the time in units of its last digit
    exposure: str = ""  # "a" or "b" in a double frame


def natural_order(name: object) -> list[str | int]:
    """A sort key that puts 2 before 10."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d{1,30})", str(name)))]


def family(path: Path) -> str:
    """What the names of one sequence have in common: all but their numbers, a last a or b, and letter case."""
    return re.sub(r"(?<=\d)[\W_]?l?[ab](?=\.\w+$)|[-+\d]", "", _PART.sub("", path.name.lower()))


def order_frames(paths: Sequence[Path]) -> dict[Path, FrameName]:
    """One sequence's files in order of time, each with its number. Raises `InputError` if the names do not tell.

    >>> [path.name for path in order_frames([Path("Img0000000.tif"), Path("Img-000001.tif"), Path("Img-000002.tif")])]
    ['Img-000002.tif', 'Img-000001.tif', 'Img0000000.tif']
    """
    if len(paths) < 2:
        return {path: FrameName(_last_number(path)) for path in paths}
    rows = _split(paths)
    for path, row in zip(paths, rows, strict=True):
        if len(row) != len(rows[0]):
            raise InputError(f"{path} and {paths[0]} are not numbered alike: narrow the pattern, or {HOW_TO_ORDER}")
    parts = list(zip(*rows, strict=True))
    columns = [column for column in _columns(parts[::2], parts[1::2], paths) if len(set(column)) > 1]
    exposures = _letters(parts[::2])
    if exposures is None:
        columns, exposures = _without_exposure(columns, len(paths))
    named = in_order(paths, list(map(FrameName, _counter(columns, exposures, paths), exposures)))
    if len({name.number for name in named.values()}) == len(named):  # as in 1a, 2b, 3a, 4b, or with times
        for (_, first), (path, second) in itertools.pairwise(list(named.items())):
            if (first.exposure, second.exposure) == ("a", "b"):
                named[path] = FrameName(first.number, "b")
    return named


def in_order(paths: Sequence[Path], names: Sequence[FrameName]) -> dict[Path, FrameName]:
    """The files by frame number. Two with the same number are an error."""
    ordered = sorted(zip(names, paths, strict=True))
    for (name, path), (other_name, other) in itertools.pairwise(ordered):
        if name == other_name:
            raise InputError(f"{path} and {other} have the same frame number: narrow the pattern, or {HOW_TO_ORDER}")
    return {path: name for name, path in ordered}


def _last_number(path: Path) -> int:
    return int(re.findall(r"\d{1,30}", f"0 {path.name}")[-1])


def _split(paths: Sequence[Path]) -> list[list[str]]:
    """Per file: text, number, text, ..., text. A dash goes with the number after it."""
    names = [path.as_posix().lower() for path in paths]
    if len({_PART.sub("", name) for name in names}) == 1:
        return [["", "".join(_PART.findall(name))[1:] or "0", ""] for name in names]
    start = len(os.path.commonprefix(names))  # noqa: RUF071
    if any(name[start : start + 1] == "-" for name in names):  # in S01-003 and S010002, the counter follows a number
        names = [f"{name[:start]} {name[start:]}" for name in names]
    return [_NUMBER.split(name) for name in names]


def _columns(
    texts: Sequence[Sequence[str]], numbers: Sequence[Sequence[str]], paths: Sequence[Path]
) -> list[list[int]]:
    """Each number's value in every name. A decimal fraction counts in units of its last digit."""
    columns, joined = [], False
    for i, column in enumerate(numbers):
        if joined:
            joined = False
            continue
        before, fractions = texts[i][0], numbers[min(i + 1, len(numbers) - 1)]
        if joined := i + 1 < len(numbers) and texts[i + 1][0] == "." and _is_decimal(before, column, fractions):
            places = max(map(len, fractions))
            column = [whole + part.ljust(places, "0") for whole, part in zip(column, fractions, strict=True)]
        values = [int(number) for number in column]
        is_dash = len(set(values)) > 1 and all(number[0] == "-" for number in column) and 0 not in values
        # A dash that only some names have is a sign.
        signed = _is_minus(before, values, paths) if is_dash else any(number[0] != "-" for number in column)
        columns.append(values if signed else [abs(value) for value in values])
    return columns


def _is_decimal(before: str, wholes: Sequence[str], fractions: Sequence[str]) -> bool:
    """As in t0.25, and not as in cam1.25 or in 0007.1 and 0007.2."""
    if re.search(r"[a-z]$", before) and not re.search(r"(?<![a-z])(t|time)$", before):
        return False
    if any(part[0] == "-" for part in fractions) or set(fractions) in ({"0", "1"}, {"1", "2"}):
        return False
    if len(set(map(len, fractions))) > 1 and any(part.endswith("0") and int(part) for part in fractions):
        return False  # 9, 10, 11
    return len(set(wholes)) > 1 or int(wholes[0]) == 0


def _is_minus(before: str, values: Sequence[int], paths: Sequence[Path]) -> bool:
    """Whether a dash that every name has counts frames before a trigger, as in Img-000003, or is as in frame-0001."""
    if before[-1:] in tuple("/_-=( ") or (not before and re.match(r"-\d", paths[0].name)):
        return True
    if len(set(values)) < len(values) / 2 or (not before and _CLOCK.search(paths[0].name)):
        return False
    in_time = [path for _, path in sorted(zip(values, paths, strict=True))]
    written = [path.stat().st_mtime_ns for path in in_time if path.exists()]
    is_phantoms, starts_late = bool(re.search(r"Img-\d{6}", paths[0].name)), max(values) < -1
    clues = (
        is_phantoms,  # the name that Phantom's software gives
        any(paths[0].parent.glob("*.[cC][hH][dD]")),  # and the header that it exports
        written == sorted(written) and len(set(written)) > (1 if is_phantoms or starts_late else 3),
    )
    question = f"the dash in {in_time[0]} to {in_time[-1].name} could be the minus of frames before a trigger"
    if_minus = 'If it is, rename them with "_-" for it, or state order = "falling" in an experiment file'
    if sum(clues) == 1:
        raise InputError(f'{question}. {if_minus}; if not, "_" or "rising"')
    if not any(clues) and starts_late and len(set(map(operator.sub, sorted(values)[1:], sorted(values))) - {0}) == 1:
        log.warning("%s, and is taken not to be. %s", question, if_minus)
    return any(clues)


def _letters(texts: Sequence[Sequence[str]]) -> list[str] | None:
    """Each name's a or b, if the names' words differ in just that."""
    for column in texts:
        words = [re.sub(r"\.tiff$", ".tif", word) for word in column]
        if len(kinds := sorted(set(words))) == 2 and len(kinds[0]) == len(kinds[1]):
            differences = [(a, b) for a, b in zip(*kinds, strict=True) if a != b]
            if differences == [("a", "b")]:
                return ["ab"[kinds.index(word)] for word in words]
    return None


def _without_exposure(columns: list[list[int]], count: int) -> tuple[list[list[int]], list[str]]:
    """Takes out a 1 or 2, or a 0 or 1, that tells apart two files whose numbers before it are the same."""
    for i, column in enumerate(columns):
        earlier = list(zip(*columns[:i], strict=True))
        if i and set(column) in ({0, 1}, {1, 2}) and max(collections.Counter(earlier).values()) == 2:
            first = min(column)
            return columns[:i], ["ab"[value - first] for value in column]
    return columns, [""] * count


def _counter(columns: list[list[int]], exposures: list[str], paths: Sequence[Path]) -> list[int]:
    """Of the numbers that change, the one that counts the frames; or else the time of day."""
    if not columns:
        return [_last_number(paths[0])] * len(paths)
    places = sorted(range(len(paths)), key=list(zip(*columns, exposures, strict=True)).__getitem__)
    rising, unbroken = [], []
    for column in columns:
        names = [(column[i], exposures[i]) for i in places]
        if len(set(names)) == len(names) or len(columns) == 1:
            rising += [column] * (names == sorted(names))
            unbroken += [column] * (max(column) - min(column) < len(set(column)))
    counter = min(rising, key=lambda column: max(column) - min(column), default=None)
    if counter and statistics.median_low(b - a for a, b in itertools.pairwise(sorted(set(counter)))) == 1:
        return counter
    if numbers := _times(paths, exposures) or next(iter(unbroken), counter):
        return numbers
    raise InputError(
        f"cannot tell the frame number in {paths[0]} to {paths[-1].name}: {len(columns)} numbers in the names change, "
        f"and none counts all files. Narrow the pattern to one camera's sequence, or {HOW_TO_ORDER}"
    )


def _times(paths: Sequence[Path], exposures: Sequence[str]) -> list[int] | None:
    """From names that differ only in a date and time, such as 2024-05-31_23-59-59.950."""
    clocks = [clock for path in paths if (clock := _CLOCK.search(path.name))]
    if len(clocks) < len(paths) or len({(clock.string[: clock.start()], len(clock[0])) for clock in clocks}) > 1:
        return None
    times = []
    for *whole, fraction in (clock.groups() for clock in clocks):
        try:
            time = datetime.datetime(*(int(part or 1) for part in whole))  # type: ignore[arg-type]
        except ValueError:
            return None
        times.append(int(f"{(time - datetime.datetime.min) // datetime.timedelta(seconds=1)}{fraction or ''}"))
    return times if len(set(zip(times, exposures, strict=True))) == len(times) else None
