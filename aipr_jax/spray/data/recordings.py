"""The frames of a file or a folder, sorted into recordings."""

import collections
import itertools
import logging
import math
import os
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from aipr_jax.errors import InputError
from aipr_jax.io.folders import find_images
from aipr_jax.io.images import Page, frame_rate, list_pages
from aipr_jax.io.names import FrameName, family, order_frames

log = logging.getLogger(__name__)

_PRESENT = 0.75  # of the numbers from the first file's to the last's; with fewer, the files are a selection


class Recording(NamedTuple):
    """A multi-frame file, numbered files, or a lone image."""

    source: Path  # the file; the folder of the numbered files; or a pattern, if it holds other recordings too
    pages: list[Page]
    frames: list[int]  # each page's number, from 0. A missing file leaves a gap
    rate: float | None = None  # frames per second
    continuous: bool = True  # false for images that are not successive frames

    def seconds(self, frame: int | None) -> float | None:
        """From the first frame."""
        return float(f"{frame / self.rate:.9g}") if self.rate and frame is not None else None

    def title(self, index: int) -> str:
        """A short name for one of its pages."""
        page = self.pages[index]
        return page.path.name if page.index is None else f"{page.path.name}, frame {page.index}"


def find_recordings(source: Path, rate: float | None = None) -> list[Recording]:
    """Those of a file, or in and below a folder. `rate`, in frames per second, replaces what their files say."""
    if rate is not None and not 0 < rate < math.inf:
        raise InputError(f"--fps must be above 0, not {rate}")
    if not source.is_dir():
        found = [_whole_file(source, list_pages(source))]
    elif paths := find_images(source):
        found = [one for files in _grouped(paths, lambda path: path.parent) for one in _of_folder(files)]
    else:
        raise InputError(f"{source}: found no images")
    return [one._replace(rate=rate or _stated_rate(one)) if one.continuous else one for one in found]


def spread(count: int, most: int) -> np.ndarray:
    """At most `most` evenly spaced indices below `count`, from the first to the last."""
    return np.unique(np.linspace(0, count - 1, min(count, most)).round().astype(int))


def _stated_rate(recording: Recording) -> float | None:
    try:
        return frame_rate(recording.pages[0].path)
    except InputError:  # it is named when its frames are read
        return None


def _grouped(paths: Iterable[Path], key: Callable[[Path], Hashable]) -> list[list[Path]]:
    groups = collections.defaultdict(list)
    for path in paths:
        groups[key(path)].append(path)
    return list(groups.values())


def _whole_file(path: Path, pages: list[Page]) -> Recording:
    return Recording(path, pages, list(range(len(pages))), continuous=len(pages) > 1)


def _pages(path: Path) -> list[Page]:
    try:
        return list_pages(path)
    except InputError:
        return [Page(path, unreadable=True)]  # fails again when its turn comes, so that the others get done


def _of_folder(paths: Sequence[Path]) -> Iterator[Recording]:
    pages = {path: _pages(path) for path in paths}
    singles = [path for path in paths if len(pages[path]) == 1]
    sequences = [order for files in _grouped(singles, family) for order in _sequences(files) if len(order) > 1]
    first_of = {path: order for order in sequences for path in order}
    for path in paths:
        if (order := first_of.get(path)) is None:
            yield _whole_file(path, pages[path])
        elif path == next(iter(order)):
            source = path.parent if len(sequences) == 1 else _pattern(list(order))
            yield _numbered(source, [pages[file][0] for file in order], list(order.values()))


def _sequences(paths: Sequence[Path]) -> Iterator[dict[Path, FrameName]]:
    """Files of one family are one sequence, or else one for each name without its last number."""
    try:
        yield order_frames(paths)
    except InputError:
        parts = _grouped(paths, lambda path: re.sub(r"-?\d+(?=\D*$)", "", path.name))
        if len(parts) in (1, len(paths)):
            log.info(
                "%s and %d like it are taken as separate images: their names give no order", paths[0], len(paths) - 1
            )
        else:
            yield from itertools.chain.from_iterable(map(_sequences, parts))


def shared_start(names: Sequence[str]) -> str:
    """The text that all the names begin with."""
    return os.path.commonprefix(names)  # noqa: RUF071


def _pattern(paths: Sequence[Path]) -> Path:
    return paths[0].with_name(f"{shared_start([p.stem for p in paths]).rstrip('0123456789')}*{paths[0].suffix}")


def _numbered(source: Path, pages: list[Page], names: Sequence[FrameName]) -> Recording:
    numbers = [name.number - names[0].number for name in names]
    step = (math.gcd(*numbers) if len(numbers) > 2 else 1) or 1
    frames = [number // step for number in numbers]
    if len(set(frames)) < len(frames) or len(frames) < _PRESENT * (frames[-1] + 1):
        return Recording(source, pages, list(range(len(pages))), continuous=False)
    if missing := frames[-1] + 1 - len(frames):
        after = next(
            page for page, (frame, later) in zip(pages, itertools.pairwise(frames), strict=False) if later > frame + 1
        )
        log.warning("%s: %d frames are missing, the first after %s", source, missing, after.path.name)
    return Recording(source, pages, frames)
