"""Where in a large box the particles are, though the cameras may be a few pixels off."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from aipr_jax.calibration.self_calibration import self_calibrate
from aipr_jax.errors import ReconstructionError
from aipr_jax.geometry.camera import Camera
from aipr_jax.geometry.epipolar import Spots, match_spots
from aipr_jax.geometry.grid import Grid
from aipr_jax.geometry.rays import pixels_per_unit

# Pixels within which spots are matched, and the chance of a spot within that of any place, which limits their number.
_LOOSE, _TIGHT = (6.0, 0.15), (1.0, 0.06)
_APART = 4.0  # pixels, within which only the brightest top of a spot is used
_MOST_SPOTS = 2500  # per camera and frame
_DECOY = 3.0  # tolerances by which each camera's spots are moved, to count the matches that chance makes
_FEWEST = 60  # matches above chance
_BINS = 60
_GHOSTS = 1.5  # times the decoys' matches. Real spots that meet in all cameras but one make the rest
_THIN = 0.15  # of the usual excess of matches, below which a slab counts as empty
_AROUND = 0.7  # of each side of a first guess, within which the cameras are corrected
_MARGIN = 0.12  # of each side


class ParticleRegion(NamedTuple):
    """The box that holds the particles, in world units."""

    bounds: np.ndarray  # (3, 2)
    disparity: float  # pixels by which the cameras disagree, in the median


def _outstanding(places: np.ndarray, reach: float) -> np.ndarray:
    """Those with no earlier one within reach. A patch of glare, or a speck in every frame, then counts once."""
    return np.delete(places, KDTree(places).query_pairs(reach, output_type="ndarray")[:, 1], 0)


def _grid(box: np.ndarray) -> Grid:
    return Grid.from_bounds(box[0], box[1], box[2], np.ptp(box, axis=1).min() / 100)


def _census(
    cameras: Sequence[Camera], frames: Sequence[Spots], box: np.ndarray, tolerance: float, chance: float
) -> list[np.ndarray]:
    """(n, 3) points that have a spot in every camera; and the (m, 3) that do so by chance, once the spots are moved."""

    def brightest(spots: np.ndarray) -> np.ndarray:
        area = 12 * spots.std(0).prod()
        return _outstanding(spots, 1.5 * tolerance)[: max(int(chance * area / (np.pi * (1.5 * tolerance) ** 2)), 10)]

    sights, numbers = [camera.direction(box.mean(1)) for camera in cameras], np.arange(len(cameras))
    pair = min(itertools.combinations(range(len(cameras)), 2), key=lambda own: abs(sights[own[0]] @ sights[own[1]]))
    order, found = [*pair, *np.setdiff1d(numbers, pair).tolist()], []
    frames = [[brightest(spots[j]) for j in order] for spots in frames]
    decoy = (_DECOY * tolerance * np.sqrt(1 + numbers) * np.exp(2.4j * numbers)).view(float).reshape(-1, 2)
    for shifts in (0 * decoy, decoy):
        moved = (list(map(np.add, spots, shifts)) for spots in frames)
        points = [match_spots([cameras[j] for j in order], own, _grid(box), tolerance)[0] for own in moved]
        found.append(_outstanding(np.concatenate(points), 2 * tolerance / pixels_per_unit(cameras[0], box.mean(1))))
    return found


def _widened(box: np.ndarray, share: float, limits: np.ndarray) -> np.ndarray:
    return np.clip(box + np.diff(box) * [-share, share], limits[:, :1], limits[:, 1:])


def _inside(points: np.ndarray, box: np.ndarray) -> np.ndarray:
    return (points >= box[:, 0]) & (points <= box[:, 1])


def _occupied(census: Sequence[np.ndarray], box: np.ndarray) -> np.ndarray:
    """The (3, 2) part of the `box` in which the matches stand above chance: the richest run of slabs on each axis."""
    found = box.astype(float)
    for axis in np.tile(np.argsort(-np.ptp(box, axis=1)), 3):
        edges, others = np.linspace(*_widened(found, 0.3, box)[axis], _BINS + 1), np.arange(3) != axis  # type: ignore[call-overload]
        matched, by_chance = (
            np.histogram(own[_inside(own, found)[:, others].all(1), axis], edges)[0] for own in census
        )
        excess = matched - np.convolve(np.pad(by_chance, 2, "edge"), np.full(5, _GHOSTS / 5), "valid")
        if excess.max() > 0:
            gained = np.r_[0, np.cumsum(excess - _THIN * np.quantile(excess[excess > 0], 0.75))]
            last = (gained - np.minimum.accumulate(gained)).argmax()
            found[axis] = edges[[gained[:last].argmin(), last]]
    return found


def locate_particles(cameras: Sequence[Camera], frames: Sequence[Spots], box: np.ndarray) -> ParticleRegion | None:
    """Within (3, 2) bounds, from each frame's and camera's (n, 2) spots, the brightest first. None if it is unclear.

    Loose matches suggest a region. The cameras are brought to agree there, and strict matches then give the bounds.
    """
    frames = [[_outstanding(own[: 8 * _MOST_SPOTS], _APART)[:_MOST_SPOTS] for own in spots] for spots in frames]
    suggested = _widened(_occupied(_census(cameras, frames, box, *_LOOSE), box), _AROUND, box)
    if not (found := _agreeing(cameras, frames, suggested, box) or _agreeing(cameras, frames, box, box)):
        return None
    # In a narrower region fewer spots meet by chance, so the correction reaches corners where the cameras are far off.
    again = _agreeing(cameras, frames, _widened(found.bounds, _AROUND, box), box) or found
    both = np.c_[found.bounds, again.bounds]
    return again._replace(bounds=_widened(np.c_[both.min(1), both.max(1)], _MARGIN, box))


def _agreeing(
    cameras: Sequence[Camera], frames: Sequence[Spots], region: np.ndarray, box: np.ndarray
) -> ParticleRegion | None:
    """The part of the `box` that is occupied, once the cameras are brought to agree in a `region` of it."""
    try:
        agreed = self_calibrate(cameras, _grid(region), frames[1:] or frames, frames[:1])
    except ReconstructionError:
        return None
    bounds = _occupied(census := _census(agreed.cameras, frames, box, *_TIGHT), box)
    matched, by_chance = (_inside(own, bounds).all(1).sum() for own in census)
    clear = matched - by_chance > max(_FEWEST, 6 * np.sqrt(by_chance))
    return ParticleRegion(bounds, float(np.median(np.linalg.norm(agreed.before, axis=2)))) if clear else None
