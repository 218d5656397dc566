"""Finds the dots of a flat target with a square grid, and the one that marks its origin."""

from typing import NamedTuple

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from aipr_jax.calibration.targets.dots import FEWEST, Outlines, outlines
from aipr_jax.calibration.targets.lattice import find_lattice, lattice_steps
from aipr_jax.errors import InputError

_LARGER = 1.45  # times its neighbours' area, from which a dot is meant to be larger
_FAINT = 0.3  # of its neighbours' contrast, below which a dot is none: a reflection of the target, or noise
_FRAME = 0.004  # of a dot's contrast: the least that a frame around it shows
_REGULAR = 0.04  # of the spacing, between where a place's row and its column put it
_SIDES = np.array([[1, 0], [-1, 0], [0, 1], [0, -1]])
_CELL = np.stack(np.meshgrid(*[np.linspace(-0.5, 0.5, 35)] * 2), -1)


class Dots(NamedTuple):
    """The dots of a flat target, numbered along its rows and columns."""

    pixels: np.ndarray  # (n, 2) column, row
    indices: np.ndarray  # (n, 2) steps to the right and downwards, from an arbitrary dot
    marked: np.ndarray | None  # (2,) the indices of the one dot that is larger, framed or missing


def find_dots(image: np.ndarray) -> Dots:
    """In a (rows, columns) image of bright or dark dots of any size."""
    blobs, lattice = find_lattice(image)
    near = blobs.pixels[list(lattice.values())]
    indices = _upright(near, np.array(list(lattice)))
    # A much larger dot answers the filter only at its rim, so gaps are looked at too.
    gaps = {place: sides.mean(0) for place, sides in _surrounded(near, indices).items()}
    at = dict(zip(map(tuple, indices.tolist()), near, strict=True)) | gaps
    found = outlines(image, blobs, np.array(list(at.values())), lattice_steps(near, indices))
    places, whole = np.array(list(at)), np.isfinite(found.area)
    if whole.sum() >= FEWEST:
        whole[whole] = found.contrast[whole] > _FAINT * _nearby(found.contrast[whole], places[whole])
    if whole.sum() < FEWEST:
        raise InputError(f"fewer than {FEWEST} dots lie wholly in the image")
    found = Outlines(*(values[whole] for values in found))
    return Dots(found.pixels, places[whole], _marked(blobs.sign * image, found, places[whole]))


def _upright(pixels: np.ndarray, indices: np.ndarray) -> np.ndarray:
    steps = lattice_steps(pixels, indices)
    units = steps / np.maximum(np.linalg.norm(steps, axis=1, keepdims=True), 1e-9)
    turn = np.rint(units * (abs(units) > np.cos(np.radians(28)))).astype(int)
    if abs(np.linalg.det(turn)) != 1:
        raise InputError(
            "the rows of dots do not run along the image's sides; a flat target with a square grid is needed "
            "(for a two-level plate give --step, and for any other target --points)"
        )
    return indices @ turn


def _surrounded(pixels: np.ndarray, indices: np.ndarray) -> dict[tuple[int, ...], np.ndarray]:
    """The places of the grid that have a dot on every side, and those (4, 2) pixels."""
    have = dict(zip(map(tuple, indices.tolist()), pixels, strict=True))
    places = np.unique(indices + _SIDES[0], axis=0)
    sides = {tuple(place.tolist()): list(map(tuple, (place + _SIDES).tolist())) for place in places}
    return {place: np.array([have[side] for side in own]) for place, own in sides.items() if have.keys() >= set(own)}


def _nearby(values: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """The median about each dot, since lighting and perspective vary over a target."""
    return np.median(values[KDTree(indices).query(indices, min(FEWEST, len(indices)))[1]], 1)


def _marked(image: np.ndarray, dots: Outlines, indices: np.ndarray) -> np.ndarray | None:
    """The one place whose dot is larger; else framed; else missing. Dirt is not centred and symmetric, as those are."""
    spacing = np.sqrt(abs(np.linalg.det(lattice_steps(dots.pixels, indices))))
    around = {
        place: sides
        for place, sides in _surrounded(dots.pixels, indices).items()
        if np.linalg.norm([0.5, 0.5, -0.5, -0.5] @ sides) < _REGULAR * spacing  # unlike a row of glints at the edge
    }
    if len(around) < 5:
        return None
    places, sides = np.array(list(around)), np.array(list(around.values()))
    at = sides.mean(1)[:, None, None] + _CELL @ ((sides[:, ::2] - sides[:, 1::2]) / 2)[:, None]
    smooth = ndimage.gaussian_filter(image.astype(float), max(0.7, spacing / 50))
    light = ndimage.map_coordinates(smooth, np.moveaxis(at, -1, 0)[::-1], order=1)
    light -= np.median(light, (1, 2), keepdims=True)
    radii, radius = np.linalg.norm(_CELL, axis=-1), np.sqrt(np.median(dots.area) / np.pi) / spacing
    height = light[:, radii <= max(radius / 2, 0.03)].mean(1)
    light /= np.maximum(usual := _nearby(height, places), 1e-20)[:, None, None]
    excess = ndimage.maximum_filter((light - np.median(light, 0)) * (radii > radius + 0.05), (1, 3, 3))
    symmetric = np.min([np.rot90(excess, turn, (1, 2)) for turn in range(4)], 0)
    area = np.minimum.reduce([np.rot90(light, turn, (1, 2)) > 0.5 for turn in range(4)]).sum((1, 2))
    frame = np.quantile(symmetric, 0.95, axis=(1, 2))
    for marks in (
        (area > _LARGER * _nearby(area, places) + 8) & (height > usual / 2),
        frame > max(_FRAME, 3 * np.sort(frame)[-2]),
        abs(light).max((1, 2)) < _FAINT,
    ):
        if marks.any():
            return places[marks][0] if marks.sum() == 1 else None
    return None
