"""Finds each camera's frames, and matches the cameras with one another."""

import collections
import itertools
import logging
import math
import re
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from aipr_jax.errors import InputError
from aipr_jax.io.folders import is_hidden, without_side_files
from aipr_jax.io.images import Page, pages_by_trigger
from aipr_jax.io.names import FrameName, family, order_frames
from aipr_jax.io.patterns import match_pattern
from aipr_jax.io.photron import exported_images
from aipr_jax.io.stated_order import Order, order_as_stated

log = logging.getLogger(__name__)

FrameKey = tuple[int, int, str]  # the number in the file's name, the page, and the exposure: "a", "b" or ""
Offsets = Mapping[int, int]  # from each instant on, how many frames later in its own sequence a camera shows it

_JITTER = 0.25  # share of a step by which the times in names may be uneven


def find_frames(
    folder: Path, pattern: str, pages_used: slice = slice(None), order: Order | None = None, halves: Sequence[int] = ()
) -> dict[FrameKey, Page]:
    """The frames of the files that `pattern` matches, relative to `folder`, in order of time.

    Args:
        folder: where a relative pattern starts.
        pattern: see `match_pattern`. Side files are passed over.
        pages_used: of each file.
        order: as the experiment file states it; by default `order_frames` reads it from the names.
        halves: where two exposures are stacked in one image, their halves in order of time: 0 is the upper.
    """
    paths = without_side_files([path for path in match_pattern(folder, pattern) if not is_hidden(path)])
    if not paths:
        hint = f', which is a folder: write "{pattern.rstrip("/")}/*.tif"' if (folder / pattern).is_dir() else ""
        raise InputError(f"no image file matches {folder / pattern}{hint}")
    paths = [image for path in paths for image in exported_images(path) or [path]]
    named = order_as_stated(paths, order) if order else order_frames(_without_strays(paths))
    frames = _pages(named, pages_used)
    if halves and any(exposure for *_, exposure in frames):
        raise InputError(f"{paths[0]}: the names already tell the exposures apart, so they cannot be `stacked`")
    if halves:
        frames = {
            (*key[:2], "ab"[i]): replace(frames[key], half=half) for key in frames for i, half in enumerate(halves)
        }
    return dict(sorted(frames.items()))


def _without_strays(paths: list[Path]) -> list[Path]:
    """Passes over a background.tif or a cam1_mask.tif among numbered frames."""
    kinds = [(len(re.findall(r"\d+", path.name)), set(re.findall("[a-z]+", family(path)))) for path in paths]
    usual, count = collections.Counter(numbers for numbers, _ in kinds).most_common(1)[0]
    words = set().union(*(own for numbers, own in kinds if numbers == usual))
    strays = {path for path, (numbers, own) in zip(paths, kinds, strict=True) if numbers < usual and own - words}
    if count < 2 or not strays:
        return paths
    log.warning("passing over %s, without a frame number", ", ".join(map(str, sorted(strays)[:5])))
    return [path for path in paths if path not in strays]


def _pages(named: Mapping[Path, FrameName], pages_used: slice) -> dict[FrameKey, Page]:
    listed = {}
    for path in named:
        try:
            listed[path] = pages_by_trigger(path, pages_used)
        except InputError:
            if len(named) == 1:
                raise
    if len(named) > 1 and (sets := [path for path, triggers in listed.items() if len(triggers) > 1]):
        raise InputError(f"{sets[0]} is a whole recording: name it alone, and not by a pattern that matches others")
    # An unreadable file keeps its places, and fails again when its turn comes, so that the other frames get done.
    usual = statistics.mode([len(triggers[0]) for triggers in listed.values()] or [1])
    return {
        (name.number + trigger, index, name.exposure): page
        for path, name in named.items()
        for trigger, pages in enumerate(listed.get(path) or [[Page(path, unreadable=True)] * usual])
        for index, page in enumerate(pages)
    }


class FrameNumbering(NamedTuple):
    """What the files' numbers say about the frames' instants."""

    ticks: list[int]  # per frame, its instant: its place if none were missing or left out
    in_twos: bool  # whether every number has two frames, as with 1a and 1b, or two pages a file
    by_number: tuple[int, ...] = ()  # per camera, the offset that would match numbers where places were matched


def _ticks(keys: Sequence[FrameKey]) -> tuple[list[int], int]:
    """Each of the sorted keys' place if none were missing, and the usual step between their numbers."""
    numbers = sorted({key[0] for key in keys})
    steps = [after - before for before, after in itertools.pairwise(numbers)]
    step = min(steps, default=1)
    places = dict(
        zip(numbers, itertools.accumulate((math.ceil(s / step - _JITTER) for s in steps), initial=0), strict=True)
    )
    within = {part: i for i, part in enumerate(sorted({key[1:] for key in keys}))}
    return [places[key[0]] * len(within) + within[key[1:]] for key in keys], step


def match_frames(
    cameras: Sequence[dict[FrameKey, Page]], offsets: Sequence[Offsets | None] = ()
) -> tuple[list[tuple[Page, ...]], FrameNumbering]:
    """Each instant's pages, one per camera, in order of time. Cameras are counted from their first frames.

    If any camera has `offsets`, the instants that some camera lacks are left out. Otherwise that is an error.
    """
    if all(len({key[0] for key in frames}) == 1 for frames in cameras):
        # With one file each, a number in the name is as likely the camera's as the frame's.
        cameras = [{(0, *key[1:]): page for key, page in frames.items()} for frames in cameras]
    keys = [sorted(frames) for frames in cameras]
    ticks, steps = zip(*map(_ticks, keys), strict=True)
    shown = [dict(zip(own, named, strict=True)) for own, named in zip(ticks, keys, strict=True)]
    parts, by_number = {key[1:] for key in keys[0]}, list[int]()
    if any(offsets):
        shown = [_shifted(own, offset or {0: 0}) for own, offset in zip(shown, offsets, strict=True)]
    elif any(own != ticks[0] for own in ticks):
        raise _missing_frame(cameras)
    elif len(set(firsts := [own[0][0] for own in keys])) > 1:
        message = "the cameras' numbers start at %s, which are taken to be of one instant; if not, state their `offset`"
        log.warning(message, ", ".join(map(str, firsts)))
        by_number = [round((statistics.mode(firsts) - first) / steps[0]) * len(parts) for first in firsts]
    instants = sorted(set(shown[0]).intersection(*shown))
    if not instants:
        raise InputError("with these values of `offset`, the cameras have no frame in common")
    if len(instants) < (most := max(map(len, keys))):
        log.info("%d of %d frames are left out, since some camera lacks them", most - len(instants), most)
    if gaps := [(shown[0][a][0], shown[0][b][0]) for a, b in itertools.pairwise(instants) if b > a + 1]:
        jumps = ", ".join(f"{before} to {after}" for before, after in gaps[:5])
        log.warning("the frame numbers jump from %s; results are numbered by place", jumps)
    pages = [tuple(frames[own[t]] for frames, own in zip(cameras, shown, strict=True)) for t in instants]
    in_twos = len(parts) == 2 or {exposure for _, exposure in parts} == {"a", "b"}
    return pages, FrameNumbering(instants, in_twos, tuple(by_number))


def _shifted(frames: Mapping[int, FrameKey], offsets: Offsets) -> dict[int, FrameKey]:
    """A camera's frames by the instant that they show. Where two offsets claim a frame, the later has it."""
    spans = sorted({0: 0, **offsets}.items())
    ends = [*(start for start, _ in spans[1:]), math.inf]
    instants = {
        tick: tick - offset
        for (start, offset), end in zip(spans, ends, strict=True)
        for tick in frames
        if (start or -math.inf) <= tick - offset < end
    }
    return {instant: frames[tick] for tick, instant in instants.items()}


def _missing_frame(cameras: Sequence[dict[FrameKey, Page]]) -> InputError:
    advice = (
        "To leave out the frames that a camera lacks, state its `offset`: 0 if its first frame is of the same instant "
        "as the others' first, -2 if it began two frames later"
    )
    everything = {key: page for frames in cameras for key, page in frames.items()}
    if not set(everything).intersection(*cameras):
        counts = ", ".join(f"{len(frames)} from {frames[min(frames)]}" for frames in cameras)
        return InputError(f"a camera has a missing frame: their numbers differ, and they have {counts}. {advice}")
    j, frames = next((j, frames) for j, frames in enumerate(cameras, 1) if len(frames) < len(everything))
    missing = sorted(everything.keys() - frames.keys())
    more = f", nor for {len(missing) - 1} more" if len(missing) > 1 else ""
    return InputError(
        f"camera {j} ({frames[min(frames)].path}, ...) has a missing frame: none matches {everything[missing[0]]}"
        f"{more}. {advice}"
    )
