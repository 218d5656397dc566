"""Labelled images in memory."""

import logging
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from aipr_jax.errors import InputError
from aipr_jax.io.images import read_picture
from aipr_jax.parallel import Progress, quiet
from aipr_jax.spray.data.frames import Crop, bits_for, read_square, white
from aipr_jax.spray.data.ranges import labelled_pages
from aipr_jax.spray.labels import read_labels

log = logging.getLogger(__name__)

MAX_PIXELS = 20_000 * 224**2  # about 16 GB, with their features
_MOST_OF_A_RANGE = 200  # frames; successive ones look alike


@dataclass(frozen=True)
class Dataset:
    """Labelled spray images, resized and in memory, from `load_dataset`."""

    images: np.ndarray  # (n, size, size) float32, from 0 to 1
    labels: np.ndarray  # (n,) indices into `classes`
    classes: tuple[str, ...]
    groups: np.ndarray  # (n,) name of each image's recording; "" where unknown
    folds: np.ndarray  # (n,) name of its fold, where the CSV gives one
    names: np.ndarray  # (n,) its file and frame
    bits: int | None = None  # assumed for the files that leave their depth open
    crop: Crop | None = None
    depth: int | None = None  # the bits of most files, stated or assumed

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, chosen: np.ndarray) -> "Dataset":
        per_image = ("images", "labels", "groups", "folds", "names")
        return replace(self, **{name: getattr(self, name)[chosen] for name in per_image})


def load_dataset(
    data: Path | str,
    *,
    size: int = 224,
    bits: int | None = None,
    least_bits: int = 1,
    crop: Sequence[int] | None = None,
    on_progress: Progress = quiet,
) -> Dataset:
    """Reads a folder per class, or a CSV of path, label and optionally group, fold and frame.

    Files that leave their depth open share one scale: `bits`, or the smallest from `least_bits` that holds them all.
    `crop` is the left, top, width and height of the part to use, in frames that are all of one size.
    """
    entries, classes = read_labels(Path(data))
    pages, problems = labelled_pages(entries, _MOST_OF_A_RANGE)
    if len(pages) * size**2 > MAX_PIXELS:
        raise InputError(f"{data}: {len(pages):,} images are past the limit of {MAX_PIXELS // size**2:,} at this size")
    images, open_depth = np.empty((len(pages), size, size), np.float32), {}
    depths, part = [], crop if crop is None or isinstance(crop, Crop) else None
    for i, page in enumerate(pages):
        try:
            if crop and not part:
                part = Crop(*crop, *read_picture(page, upright=True).counts.shape[::-1])
            picture, brightest = read_square(page, size, part)
        except InputError as error:
            problems.append(str(error))
            continue
        images[i] = picture.counts / (white(picture.bits) if picture.bits else 1)
        depths.append(picture.bits)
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
    _, labels, groups, folds, *_ = zip(*pages.values(), strict=True)
    indices, names = np.array([classes.index(label) for label in labels]), np.array(list(map(str, pages)))
    return Dataset(
        images,
        indices,
        tuple(classes),
        np.array(groups),
        np.array(folds),
        names,
        bits,
        part,
        statistics.mode(depths) or bits,
    )
