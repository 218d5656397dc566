"""The frames that a table of labels means."""

import bisect
import functools
import logging
from collections.abc import Callable, Sequence
from pathlib import Path

from aipr_jax.errors import InputError
from aipr_jax.io.images import Page, list_pages
from aipr_jax.spray.data.recordings import Recording, find_recordings, spread
from aipr_jax.spray.labels import Entry

log = logging.getLogger(__name__)

_Finder = Callable[[Path], list[Recording]]


def labelled_pages(entries: Sequence[Entry], most: int | None = None) -> tuple[dict[Page, Entry], list[str]]:
    """Each frame's entry, and what is wrong with the others. A range gives at `most` so many, evenly spread."""
    pages: dict[Page, Entry] = {}
    listed, found, problems = functools.cache(list_pages), functools.cache(find_recordings), []
    for entry in entries:
        try:
            if entry.frames or (entry.frame and entry.path.is_dir()):
                frames = _of_range(entry, _recording(entry.path, found), most)
                group = entry.path.name if entry.path.is_file() else str(entry.path)
            else:
                frames, group = _of_file(entry, listed(entry.path))
        except InputError as error:
            problems.append(str(error))
            continue
        for page in frames:
            if (first := pages.setdefault(page, entry._replace(group=entry.group or group))).label != entry.label:
                problems.append(f"{page} is labelled both {first.label!r} and {entry.label!r}")
    return pages, problems


def _of_file(entry: Entry, pages: list[Page]) -> tuple[list[Page], str]:
    """With the name of its recording: a multi-frame file is one of its own."""
    if len(pages) == 1:
        return pages, ""
    if entry.frame and int(entry.frame) >= len(pages):
        raise InputError(f"{entry.path} has no frame {entry.frame}; they count from 0")
    return [pages[int(entry.frame)]] if entry.frame else pages, entry.path.name


def _recording(path: Path, found: _Finder) -> Recording:
    """By the name that `find_recordings` gives it."""
    recordings = found(path.parent if "*" in path.name and not path.exists() else path)
    if named := [recording for recording in recordings if recording.source == path]:
        return named[0]
    names = ", ".join(str(recording.source) for recording in recordings[:3])
    raise InputError(f"{path} is not one recording, which a range of frames needs; name one such as {names}")


def _of_range(entry: Entry, recording: Recording, most: int | None) -> list[Page]:
    frames = entry.frames or range(int(entry.frame), int(entry.frame) + 1)
    if frames[-1] > recording.frames[-1]:
        raise InputError(f"{entry.path} has no frame {frames[-1]}; they count from 0 to {recording.frames[-1]}")
    pages = recording.pages[slice(*(bisect.bisect_left(recording.frames, end) for end in (frames.start, frames.stop)))]
    if most is None or len(pages) <= most:
        return pages
    log.info("%s: taking %d of the frames %d to %d", entry.path, most, frames[0], frames[-1])
    return [pages[i] for i in spread(len(pages), most)]
