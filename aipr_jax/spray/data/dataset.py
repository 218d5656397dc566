"""Labelled images in memory."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from aipr_jax.errors import InputError
from aipr_jax.io.images import Page, list_pages
from aipr_jax.parallel import Progress, quiet
from aipr_jax.spray.data.frames import bits_for, read_square, white
from aipr_jax.spray.labels import Entry, read_labels

log = logging.getLogger(__name__)

MAX_PIXELS = 20_000 * 224**2  # about 16 GB, with their features


@dataclass(frozen=True)
class Dataset:
    images: np.ndarray  # (n, size, size) float32, from 0 to 1
    labels: np.ndarray  # (n,) indices into `classes`
    classes: tuple[str, ...]
    groups: np.ndarray  # (n,) name of each image's recording; "" where unknown
    folds: np.ndarray  # (n,) name of its fold, where the CSV gives one
    names: np.ndarray  # (n,) its file and frame
    bits: int | None = None  # assumed for the files that leave their depth open

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, chosen: np.ndarray) -> "Dataset":
        per_image = ("images", "labels", "groups", "folds", "names")
        return replace(self, **{name: getattr(self, name)[chosen] for name in per_image})


def load_dataset(
    data: Path | str, *, size: int = 224, bits: int | None = None, least_bits: int = 1, on_progress: Progress = quiet
) -> Dataset:
    """Reads a folder per class, or a CSV of path, label and optionally group, fold and frame.

    Files that leave their depth open share one scale: `bits`, or the smallest from `least_bits` that holds them all.
    """
    entries, classes = read_labels(Path(data))
    pages, problems = _expand(entries)
    if len(pages) * size**2 > MAX_PIXELS:
        raise InputError(f"{data}: {len(pages):,} images are past the limit of {MAX_PIXELS // size**2:,} at this size")
    images, open_depth = np.empty((len(pages), size, size), np.float32), {}
    for i, page in enumerate(pages):
        try:
            picture, brightest = read_square(page, size)
        except InputError as error:
            problems.append(str(error))
            continue
        images[i] = picture.counts / (white(picture.bits) if picture.bits else 1)
        if not picture.bits:
            open_depth[i] = brightest
        on_progress(i + 1, len(pages), "reading")
    if problems:
        more = f"\nand {len(problems) - 50} more" if len(problems) > 50 else ""
        raise InputError(f"{data}: {len(problems)} of its images cannot be used:\n" + "\n".join(problems[:50]) + more)
    if open_depth:
        if bits and max(open_depth.values()) > white(bits):
            raise InputError(f"{data}: counts reach {max(open_depth.values()):.0f}, which is more than --bits {bits}")
        bits = bits or bits_for(open_depth.values(), least_bits)
        log.info("%d files leave their depth open; white is %d counts (--bits %d)", len(open_depth), white(bits), bits)
        for i in open_depth:
            images[i] /= white(bits)
    _, labels, groups, folds, _ = zip(*pages.values(), strict=True)
    indices, names = np.array([classes.index(label) for label in labels]), np.array(list(map(str, pages)))
    return Dataset(images, indices, tuple(classes), np.array(groups), np.array(folds), names, bits)


def _expand(entries: Sequence[Entry]) -> tuple[dict[Page, Entry], list[str]]:
    """Each frame's entry, and what is wrong with the others. A multi-frame file is a recording of its own."""
    pages: dict[Page, Entry] = {}
    listed: dict[Path, list[Page]] = {}
    problems = []
    for entry in entries:
        try:
            frames = listed[entry.path] = listed.get(entry.path) or list_pages(entry.path)
        except InputError as error:
            problems.append(str(error))
            continue
        if len(frames) > 1:
            entry = entry._replace(group=entry.group or entry.path.name)
            frames = frames[int(entry.frame) :][:1] if entry.frame else frames
        if not frames:
            problems.append(f"{entry.path} has no frame {entry.frame}; they count from 0")
        for page in frames:
            if (first := pages.setdefault(page, entry)).label != entry.label:
                problems.append(f"{page} is labelled both {first.label!r} and {entry.label!r}")
    return pages, problems
