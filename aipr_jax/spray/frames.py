"""From files to the network's input: square images on one fixed scale of brightness."""

import collections
import logging
import os
import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from PIL import Image

from aipr_jax.errors import InputError
from aipr_jax.io.images import Page, Picture, looks_like_image, read_picture
from aipr_jax.io.recordings import PHOTRON_HEADERS

log = logging.getLogger(__name__)

_SYSTEM = {"thumbs.db", "desktop.ini", "__macosx", "$recycle.bin", "system volume information", "@eadir", "icon\r"}


def is_hidden(path: Path) -> bool:
    return path.name.startswith((".", "~$")) or path.name.lower() in _SYSTEM


def natural_order(name: object) -> list[str | int]:
    """A sort key that puts frame 2 before frame 10."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", str(name)))]


def find_images(folder: Path) -> list[Path]:
    """The image files in a folder and all below it, in natural order. Says how many others it passed over."""
    paths, skipped, seen = [], collections.Counter[str](), set()
    for place, folders, names in os.walk(folder, followlinks=True):
        seen.add(Path(place).resolve())
        skipped["hidden or system"] += sum(is_hidden(Path(name)) for name in folders + names)
        folders[:] = [n for n in folders if not is_hidden(Path(n)) and Path(place, n).resolve() not in seen]
        files = [Path(place, name) for name in names if not is_hidden(Path(name))]
        recorded = {path.stem for path in files if path.suffix.lower() == ".mraw"}
        for path in files:
            if not looks_like_image(path):
                skipped["not images"] += 1
            elif not (path.suffix.lower() in PHOTRON_HEADERS and path.stem in recorded):
                paths.append(path)
    if skipped.total():
        log.info(
            "%s: skipped %d files (%s)", folder, skipped.total(), ", ".join(f"{n} {k}" for k, n in skipped.items())
        )
    return sorted(paths, key=natural_order)


def read_square(page: Page, size: int) -> tuple[Picture, float]:
    """The whole image at (size, size), since a crop could lose the injector; and its brightest count before that."""
    counts, bits = read_picture(page, upright=True)
    resized = Image.fromarray(counts).resize((size, size), Image.Resampling.BILINEAR, reducing_gap=2.0)
    return Picture(np.asarray(resized), bits), float(counts.max())


def white(bits: int) -> float:
    if not 1 <= bits <= 32:
        raise InputError(f"--bits must be from 1 to 32, not {bits}")
    return 2.0**bits - 1


def bits_for(brightest: Iterable[float], least: int = 1) -> int:
    """The smallest usual depth that holds these counts. Floats from 0 to 1 count as one bit."""
    top = max(brightest)
    return next((bits for bits in (1, 8, 10, 12, 14, 16, 24) if bits >= least and top <= white(bits)), 32)
