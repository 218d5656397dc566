"""Finds each camera's frames, and matches the cameras by frame number."""

import glob
import itertools
import logging
import re
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from aipr_jax.errors import InputError
from aipr_jax.io.folders import is_hidden
from aipr_jax.io.images import Page, list_pages

log = logging.getLogger(__name__)

FrameKey = tuple[int, str, int]  # the number in the file's name, a letter after it (1a, 1b), and the page


def find_frames(folder: Path, pattern: str, pages_used: slice = slice(None)) -> dict[FrameKey, Page]:
    """The frames of the files that `pattern` matches, relative to `folder`: the `pages_used` of each."""
    names = [pattern] if (folder / pattern).is_file() else glob.glob(pattern, root_dir=folder)  # noqa: PTH207
    paths = sorted(folder / n for n in names if (folder / n).is_file() and not is_hidden(Path(n)))
    if not paths:
        hint = f', which is a folder: write "{pattern.rstrip("/")}/*.tif"' if (folder / pattern).is_dir() else ""
        raise InputError(f"no image file matches {folder / pattern}{hint}")
    frames: dict[FrameKey, Page] = {}
    listed = {}
    for path, number in zip(paths, _frame_numbers(paths), strict=True):
        try:
            pages = list_pages(path)[pages_used]
            if not pages:
                raise InputError(f"{path}: it has {len(list_pages(path))} pages, and none of those asked for")
        except InputError:
            if len(paths) == 1:
                raise
            pages = []
        listed[path] = number, pages
    usual = statistics.mode([len(pages) for _, pages in listed.values() if pages] or [1])
    for path, (number, pages) in listed.items():
        # An unreadable file keeps its places, and fails again when its turn comes, so that the other frames get done.
        for index, page in enumerate(pages or [Page(path, unreadable=True)] * usual):
            if (other := frames.setdefault((*number, index), page)) != page:
                raise InputError(f"{other} and {page} have the same frame number: narrow the pattern {pattern!r}")
    return dict(sorted(frames.items()))


def _frame_numbers(paths: Sequence[Path]) -> list[tuple[int, str]]:
    """The one number that changes from name to name."""
    found = [[(int(n), a.lower()) for n, a in re.findall(r"(\d+)(?:[_-]?([abAB])(?=\.|$))?", str(p))] for p in paths]
    if len(paths) == 1:
        return [found[0][-1] if found[0] else (0, "")]
    for path, numbers in zip(paths, found, strict=True):
        if not numbers or len(numbers) != len(found[0]):
            raise InputError(f"{path} and {paths[0]} are not numbered alike: narrow the pattern to one sequence")
    changing = [column for column in zip(*found, strict=True) if len(set(column)) > 1]
    if len(changing) != 1:
        raise InputError(
            f"cannot tell the frame number in {paths[0]} to {paths[-1].name}: {len(changing)} numbers in the names "
            "change; narrow the pattern to one camera's sequence"
        )
    return list(changing[0])


class Timeline(NamedTuple):
    ticks: list[int]  # per frame, its place if no frame number were missing
    in_twos: bool  # whether every number has two frames, as with 1a and 1b, or two pages a file


def match_frames(cameras: Sequence[dict[FrameKey, Page]]) -> tuple[list[tuple[Page, ...]], Timeline]:
    """Each instant's pages, one per camera, in order of time."""
    if all(len({page.path for page in frames.values()}) == 1 for frames in cameras):
        # With one file each, a number in the name is as likely the camera's as the frame's.
        cameras = [{(0, "", key[2]): page for key, page in frames.items()} for frames in cameras]
    everything = {key: page for frames in cameras for key, page in frames.items()}
    for j, frames in enumerate(cameras, 1):
        if missing := sorted(everything.keys() - frames.keys()):
            more = f", nor for {len(missing) - 1} more" if len(missing) > 1 else ""
            first = next(iter(frames.values())).path
            raise InputError(
                f"camera {j} ({first}, ...) has a missing frame: none matches {everything[missing[0]]}{more}"
            )
    numbers = sorted({key[0] for key in everything})
    steps = [(after - before, before, after) for before, after in itertools.pairwise(numbers)]
    step = min(steps)[0] if steps else 1
    if gaps := [f"{before} to {after}" for own, before, after in steps if own > step]:
        log.warning("every camera's frame numbers jump from %s; results are numbered by place", ", ".join(gaps[:5]))
    keys = sorted(everything)
    within = {part: i for i, part in enumerate(sorted({key[1:] for key in keys}))}
    ticks = [-((numbers[0] - key[0]) // step) * len(within) + within[key[1:]] for key in keys]
    return [tuple(frames[key] for frames in cameras) for key in keys], Timeline(ticks, len(within) == 2)
