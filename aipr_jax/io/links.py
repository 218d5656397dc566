"""One frame's share of the unsmoothed tracks, from which tracks/ is put together."""

import zipfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from aipr_jax.errors import InputError, check_version
from aipr_jax.geometry.tracks import Tracks
from aipr_jax.io.atomic import replacing

FORMAT_VERSION = 1


class FrameLinks(NamedTuple):
    frame: int
    numbering: str  # frames that were tracked together share it, and the numbers of their tracks
    rows: Tracks  # at the end of a stretch, those of the frame beyond it as well


def write_links(path: Path, links: FrameLinks) -> None:
    about = {"format_version": FORMAT_VERSION, "place": links.frame, "numbering": links.numbering}
    with replacing(path) as partial, partial.open("wb") as file:
        np.savez(file, **about, **links.rows.arrays())  # type: ignore[arg-type]


def read_links(path: Path) -> FrameLinks:
    try:
        with np.load(path) as file:
            arrays = dict(file)
        check_version(int(arrays.pop("format_version")), FORMAT_VERSION, path)
        return FrameLinks(int(arrays.pop("place")), str(arrays.pop("numbering")), Tracks(**arrays))
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} is damaged: delete it, and run the command again") from error
