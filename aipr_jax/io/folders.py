"""The images in a folder that people keep other things in too."""

import collections
import logging
import os
import re
from pathlib import Path

from aipr_jax.io.images import looks_like_image
from aipr_jax.io.recordings import PHOTRON_HEADERS

log = logging.getLogger(__name__)

_SYSTEM = {"thumbs.db", "desktop.ini", "__macosx", "$recycle.bin", "system volume information", "@eadir", "icon\r"}


def is_hidden(path: Path) -> bool:
    return path.name.startswith((".", "~$")) or path.name.lower() in _SYSTEM


def natural_order(name: object) -> list[str | int]:
    """A sort key that puts frame 2 before frame 10."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d{1,30})", str(name)))]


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
