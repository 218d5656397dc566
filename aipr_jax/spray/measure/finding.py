"""Finds the background and the kind of image in a sample of a recording's frames."""

import typing
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from aipr_jax.spray.measure import shape
from aipr_jax.spray.measure.contrast import (
    Background,
    Outline,
    binned,
    contrast_of,
    grown,
    lit_region,
    relative_light,
    smooth,
    trace,
)
from aipr_jax.spray.measure.settings import Kind
from aipr_jax.spray.measure.shape import Axis

_SMOOTHINGS = (1.0, 2.0, 4.0)  # sigmas in pixels; the least that gives...
_CLEAR_CONTRAST = 10.0  # ...this many sigmas of the noise
_MOVED_BEAM = 0.2  # of the contrast: how far the light is off where a beam has moved
_COARSE = 64  # pixels along a side at which speckle is gone and a spray is not
_WEDGE = 0.3  # the most `wedge_misfit` of what is taken for a spray without an empty frame
_LIT = 0.5  # of the usual light; a flash may have failed


@dataclass(frozen=True)
class Hints:
    """What the user says, where it is not to be found. Lengths are in the pixels of the frames surveyed."""

    background: np.ndarray | None = None
    mask: np.ndarray | None = None  # true where pixels are used
    kind: Kind | None = None
    nozzle: np.ndarray | None = None
    direction: float | None = None  # radians
    threshold: float = 0.1


class FoundSpray(NamedTuple):
    """A spray's outline, with the background that it was found against."""

    background: Background
    contrast: float
    noise: float
    outline: Outline

    @property
    def area(self) -> float:
        return max(map(shape.area_of, self.outline.polygons), default=0.0)


def find_spray(frames: Sequence[np.ndarray], hints: Hints) -> FoundSpray | None:
    """The spray of a typical frame, against the best background there is."""
    if hints.background is not None:
        typical = _typical(frames, hints.background)
        found = _find(typical, hints.background, hints)
        return _in_moved_beam(found, typical, hints) if found and _has_moved(found.background, typical) else found
    usual = np.median([frame[::4, ::4] for frame in frames], 0)
    lights = [relative_light(frame[::4, ::4], usual) for frame in frames]
    frames = [frame / np.float32(light) for frame, light in zip(frames, lights, strict=True) if light > _LIT]
    empty = _with_fewest_edges(frames)
    found = _find(_typical(frames, empty), empty, hints)
    if found and (emptier := _with_least_spray(frames, found)) is not empty:
        found = _find(_typical(frames, empty := emptier), empty, hints)
    typical = _typical(frames, empty)
    return _with_own_spray(found, empty, typical, hints) or (found and _averaged(found, frames, typical, hints))


def _coarse(image: np.ndarray) -> np.ndarray:
    return smooth(binned(image, max(1, min(image.shape) // _COARSE)), 1)


def amount_of_change(frame: np.ndarray, empty: np.ndarray) -> float:
    """Their mean square difference at equal light, in which a small spray outweighs much noise."""
    light = np.float32(relative_light(frame[::8, ::8], empty[::8, ::8]))
    return float(np.mean(smooth(np.abs(frame - light * empty)[::2, ::2], 1) ** 2))


def _typical(frames: Sequence[np.ndarray], empty: np.ndarray) -> np.ndarray:
    """One with a well-grown spray. The largest may fill the view."""
    changes = np.array([amount_of_change(frame, empty) for frame in frames])
    changes -= np.sort(changes)[min(1, max(len(frames) - 2, 0))]  # noise, which the empty frame itself has none of
    return frames[int(np.argmin(np.where(changes >= 0.3 * changes.max(), changes, np.inf)))]


def _with_fewest_edges(frames: Sequence[np.ndarray]) -> np.ndarray:
    """Of those that come and go: whatever the kind of image, a spray adds them."""
    slopes = np.array([np.gradient(_coarse(frame)) for frame in frames])
    return frames[int(np.argmin(((slopes**2).sum(1) * slopes.var(0).sum(0)).sum((1, 2))))]


def _with_least_spray(frames: Sequence[np.ndarray], found: FoundSpray) -> np.ndarray:
    def spray(frame: np.ndarray) -> float:
        if found.background.kind == "schlieren":
            return float(np.square(frame - smooth(frame, 4))[found.outline.inside].sum())
        return float(frame[found.outline.inside].sum()) * (1 if found.background.kind == "bright" else -1)

    return min(frames, key=spray)


def _try(frame: np.ndarray, background: Background, threshold: float) -> FoundSpray | None:
    """The spray in one frame. A second pass leaves it out of the estimates of light and noise."""
    found = None
    for _ in range(2):
        signal = background.signal(frame)
        if not (contrast := contrast_of(signal, background)):
            return None
        found = FoundSpray(background, contrast, signal.noise, trace(signal, contrast, threshold, background.smoothing))
        if not found.outline.polygons:
            return None
        texture = float(np.median(np.abs(frame - background.image)[found.outline.inside]))
        background = replace(background, clear=~grown(found.outline.inside, 2 * background.smoothing), texture=texture)
    return found


def _as_kind(frame: np.ndarray, empty: np.ndarray, kind: Kind, hints: Hints) -> FoundSpray | None:
    view = lit_region(empty) if kind == "dark" else np.ones(empty.shape, bool)
    view = view if hints.mask is None else view & hints.mask
    tries = []
    for smoothing in _SMOOTHINGS[kind == "schlieren" :] if view.any() else ():
        if found := _try(frame, Background(empty, kind, smoothing, view, view), hints.threshold):
            if found.contrast > _CLEAR_CONTRAST * found.noise:
                return found
            tries.append(found)
    return max(tries, key=lambda found: found.contrast / found.noise, default=None)


def _find(frame: np.ndarray, empty: np.ndarray, hints: Hints) -> FoundSpray | None:
    """As the kind that shows the largest body. A bright or dark spray also shows as schlieren, but less sharply."""
    kinds = [hints.kind] if hints.kind else typing.get_args(Kind)
    tries = filter(None, (_as_kind(frame, empty, kind, hints) for kind in kinds))
    return max(tries, key=lambda found: found.area / (1 + 0.5 * (found.background.kind == "schlieren")), default=None)


def _averaged(found: FoundSpray, frames: Sequence[np.ndarray], typical: np.ndarray, hints: Hints) -> FoundSpray | None:
    """With the mean of all the empty frames for a background."""
    background, place = found.background, grown(found.outline.inside, 3)
    empties = [
        frame
        for frame in frames
        if not trace(background.signal(frame), found.contrast, hints.threshold, background.smoothing, place).polygons
    ]
    return _as_kind(typical, np.mean(empties, 0), background.kind, hints) if len(empties) > 1 else found


def _surroundings(image: np.ndarray, kind: Kind) -> np.ndarray:
    """An image without what is brighter, or darker, and narrower than half of it."""
    remove = ndimage.grey_opening if kind == "bright" else ndimage.grey_closing
    reach = max(image.shape) // 4
    padded = np.pad(smooth(image, 3), reach, "edge")
    return smooth(remove(padded, 2 * reach + 1, mode="nearest")[reach:-reach, reach:-reach], 3)


def _has_moved(background: Background, frame: np.ndarray) -> bool:
    """Whether the light differs over distances at which noise and speckle average out."""
    broad = replace(background, smoothing=max(frame.shape) / 50)
    return background.kind == "dark" and broad.signal(frame).noise > _MOVED_BEAM / 4


def _in_moved_beam(found: FoundSpray, frame: np.ndarray, hints: Hints) -> FoundSpray | None:
    """Where the light is not what it was, a shadow must be deep, and darker than its own surroundings as well."""
    before = found.background.light(frame) * smooth(found.background.image, _SMOOTHINGS[-1])
    again = _as_kind(frame, np.minimum(before, _surroundings(frame, "dark")), "dark", hints)
    return again and _try(frame, replace(again.background, mismatch=_MOVED_BEAM * again.contrast), hints.threshold)


def _wedges(frame: np.ndarray, hints: Hints) -> Iterator[tuple[float, Axis, FoundSpray]]:
    """What stands out from its surroundings in one frame and has a spray's shape, with its misfit."""
    for kind in typing.get_args(Kind)[:2]:
        if hints.kind in (None, kind) and (found := _as_kind(frame, _surroundings(frame, kind), kind, hints)):
            direction = shape.opening_direction(found.outline.polygons) if hints.direction is None else hints.direction
            if (misfit := shape.wedge_misfit(found.outline.polygons, direction)) < _WEDGE:
                yield misfit, shape.find_axis(found.outline.polygons, direction), found


def _with_own_spray(
    change: FoundSpray | None, emptiest: np.ndarray, typical: np.ndarray, hints: Hints
) -> FoundSpray | None:
    """If even the emptiest frame shows a wedge, and whatever changes lies in its path: with that wedge painted out."""
    for _, axis, own in sorted(_wedges(emptiest, hints), key=lambda wedge: wedge[0]):
        if change is not None:
            along, across = axis.to_spray(change.outline.middle)
            if abs(across) > 0.3 * along or change.background.kind not in (own.background.kind, "schlieren"):
                continue
        if typical is emptiest:
            return own
        covered = grown(own.outline.inside, 3 * own.background.smoothing)
        painted = own.background.image * np.float32(own.background.light(emptiest))
        return _as_kind(typical, np.where(covered, painted, emptiest), own.background.kind, hints)
    return None
