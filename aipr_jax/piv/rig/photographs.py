"""Each camera's photographs of a target, and the depths at which they were taken."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from aipr_jax.errors import InputError
from aipr_jax.io.folders import find_images, natural_order, without_side_files
from aipr_jax.io.images import Page, looks_like_image, read_image
from aipr_jax.io.markers import Markers
from aipr_jax.io.patterns import match_pattern
from aipr_jax.io.units import unit_factor

_NUMBER = r"(?:(?<![a-y\d])(-|m|minus|neg)|[+p]?)(\d+(?:[.,p]\d+)?)"


@dataclass(frozen=True)
class Photographs:
    """One camera's."""

    source: str  # as it was given
    paths: list[Path]  # in the natural order of their names; none for a marker list
    crop: Sequence[int] | None = None  # row from, row to, column from, column to
    mirrored: bool = False

    def read(self, page: Path | Page) -> np.ndarray:
        image = read_image(page)
        if not self.crop:
            return image
        top, bottom, left, right = self.crop
        if not (0 <= top < bottom <= len(image) and 0 <= left < right <= image.shape[1]):
            raise InputError(f"{page}: the crop {list(self.crop)} is not within its {image.shape} rows and columns")
        return image[top:bottom, left:right]

    def unmirrored(self, image: np.ndarray) -> np.ndarray:
        return image[:, ::-1] if self.mirrored else image

    def as_taken(self, pixels: np.ndarray, image: np.ndarray) -> np.ndarray:
        """From (n, 2) pixels of the `unmirrored` image."""
        return np.c_[image.shape[1] - 1 - pixels[:, 0], pixels[:, 1]] if self.mirrored else pixels


@dataclass(frozen=True)
class Sighting:
    """What one camera saw of the target."""

    markers: Markers
    image: np.ndarray | None = None  # one of its photographs
    shown: np.ndarray | None = None  # (n,) the markers that are in that one


def photograph_paths(source: Path) -> list[Path]:
    """Of a file, folder or pattern. Empty for a file that is no image."""
    if source.is_file():
        return [source] * looks_like_image(source)
    paths = find_images(source) if source.is_dir() else without_side_files(match_pattern(Path(), str(source)))
    if not paths:
        raise InputError(
            f"{source}: found no images. Give each camera as a marker list, or as an image, folder or pattern"
        )
    return sorted(paths, key=natural_order)


def depth_in_name(path: Path, unit: str) -> float:
    """From a name such as -6mm_cam0.tif, z=+2.5.png or cam1_zm3.tif."""
    name = path.stem.lower().replace("−", "-")
    found = re.findall(_NUMBER + r"[ _]?(mm|cm|um|µm)(?![a-z])", name) or [
        (*parts, unit) for parts in re.findall(r"(?<![a-z])z[ _=]?" + _NUMBER, name)
    ]
    if len(found) != 1 or re.search(r"[a-y\d]-\d[\d.,p]*[ _]?(mm|cm|um|µm)", name):  # is that a dash or a minus?
        raise InputError(f"{path}: cannot tell the depth from its name; name it like z=-6.tif, or give --depths")
    minus, digits, own = found[0]
    return float(re.sub("[,p]", ".", digits)) * (-1 if minus else 1) * unit_factor(own, unit)


def by_depth(paths: Sequence[Path], given: Sequence[float] | None, unit: str) -> dict[float, Path]:
    """By rising depth. Where the names state the very depths that were `given`, they also say which is which."""
    try:
        named = [depth_in_name(path, unit) for path in paths]
    except InputError:
        if not given:
            raise
        named = []
    depths = given if given and sorted(given) != sorted(named) else named
    if len(set(depths)) != len(paths) or len(depths) != len(paths):
        raise InputError(f"{paths[0].parent}: {len(paths)} images need as many different depths, not {list(depths)}")
    return dict(sorted(zip(depths, paths, strict=True)))
