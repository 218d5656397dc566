"""The images in a folder that people keep other things in too."""

import bisect
import collections
import logging
import os
from collections.abc import Sequence
from pathlib import Path

from aipr_jax.errors import InputError
from aipr_jax.io.davis import set_of
from aipr_jax.io.images import looks_like_image
from aipr_jax.io.names import family, natural_order, order_frames
from aipr_jax.io.photron import HEADERS

__all__ = ["find_images", "is_hidden", "natural_order", "without_side_files"]

log = logging.getLogger(__name__)

_SYSTEM = {"thumbs.db", "desktop.ini", "__macosx", "$recycle.bin", "system volume information", "@eadir", "icon\r"}


def is_hidden(path: Path) -> bool:
    """Whether it is a dot file, or one that Office or the operating system left."""
    return path.name.startswith((".", "~$")) or path.name.lower() in _SYSTEM


def _families(paths: Sequence[Path]) -> list[list[Path]]:
    families = collections.defaultdict(list)
    for path in paths:
        families[path.parent, family(path)].append(path)
    return list(families.values())


def _once_each(paths: Sequence[Path]) -> list[Path]:
    """Without a Photron header whose images are among them, and with one file for a DaVis set."""
    headers = {path.with_suffix(""): path for path in paths if path.suffix.lower() in HEADERS}
    data = [set_of(path) for path in paths if path.suffix.lower() not in HEADERS]
    names = sorted(map(str, data))
    following = {stem: names[bisect.bisect_left(names, str(stem)) :][:1] for stem in headers}
    alone = [path for stem, path in headers.items() if not "".join(following[stem]).startswith(str(stem))]
    return list(dict.fromkeys([*data, *alone]))


def without_side_files(paths: Sequence[Path]) -> list[Path]:
    """Passes over the likes of cam1.10001_targets. A damaged image that is named like the others keeps its place."""
    images = [path for own in _families(paths) if any(map(looks_like_image, own)) for path in own]
    return sorted(_once_each(images or paths))


def _in_time(paths: Sequence[Path]) -> list[Path]:
    try:
        return list(order_frames(paths))
    except InputError:  # they need be no recording
        return sorted(paths, key=natural_order)


def find_images(folder: Path) -> list[Path]:
    """The image files in a folder and all below it. Says how many others it passed over.

    They come in natural order, but each sequence stands together, in the order that `order_frames` gives it.
    """
    paths, skipped, seen = [], collections.Counter[str](), set()
    for place, folders, names in os.walk(folder, followlinks=True):
        seen.add(Path(place).resolve())
        skipped["hidden or system"] += sum(is_hidden(Path(name)) for name in folders + names)
        folders[:] = [n for n in folders if not is_hidden(Path(n)) and Path(place, n).resolve() not in seen]
        files = [Path(place, name) for name in sorted(names) if not is_hidden(Path(name))]
        images = [path for path in files if path.suffix.lower() != ".set" and looks_like_image(path)]  # see its folder
        skipped["not images"] += len(files) - len(images)
        paths += images
    if skipped.total():
        log.info(
            "%s: skipped %d files (%s)", folder, skipped.total(), ", ".join(f"{n} {k}" for k, n in (+skipped).items())
        )
    return [path for own in _families(sorted(_once_each(paths), key=natural_order)) for path in _in_time(own)]
