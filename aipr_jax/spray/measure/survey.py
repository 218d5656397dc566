"""Finds a recording's nozzle, direction and view, from a sample of its frames."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from aipr_jax.errors import InputError
from aipr_jax.spray.measure import shape
from aipr_jax.spray.measure.contrast import (
    Background,
    Outline,
    Signal,
    grown,
    lit_region,
    trace,
)
from aipr_jax.spray.measure.finding import Hints, find_spray
from aipr_jax.spray.measure.shape import Axis

_SMALLEST = 16
_EARLY = 0.02  # of the largest spray's area, below which one says little
_GROWN = 0.5  # the most that an early spray's area is of the largest's, for their places to give the direction


class SpraySurvey(NamedTuple):
    """What is measured once for a spray recording, and shared by all its frames."""

    background: Background
    contrast: float
    axis: Axis
    largest: Outline  # of the sampled sprays
    sprays: int  # how many of the sampled frames showed one


def survey(frames: Sequence[np.ndarray], hints: Hints) -> SpraySurvey | None:
    """From (rows, columns) frames in order of time. None if they show no spray."""
    if min(frames[0].shape) < _SMALLEST:
        raise InputError(f"frames need {_SMALLEST} pixels along each side to be measured")
    if (found := find_spray(frames, hints)) is None:
        return None
    background, contrast = found.background, found.contrast
    signals = [background.signal(frame) for frame in frames]
    outlines = [trace(own, contrast, hints.threshold, background.smoothing, found.outline.inside) for own in signals]
    areas = np.array([outline.inside.sum() for outline in outlines])
    if not areas.any():
        return None
    is_steady = len(frames) > 3 and np.sort(areas)[1] > _GROWN * areas.max()
    if is_steady and background.kind == "schlieren" and hints.background is None:
        raise InputError("schlieren need an empty frame, and none was found: give one as --background")
    ever = np.any([outline.inside for outline in outlines], 0)
    background = replace(background, clear=~grown(ever, 3 * background.smoothing), view=_view(background, ever))
    # The sprays as far as the largest are attached to the nozzle, and their mean shows it through less noise.
    largest = int(areas.argmax())
    attached = np.flatnonzero(areas[: largest + 1] > _EARLY * areas.max())
    earlier = [outlines[i] for i in attached if areas[i] < _GROWN * areas.max()]
    axis = _axis(earlier, outlines[largest], found.outline, hints)
    if hints.nozzle is None:
        mean = Signal(np.mean([signals[i].values for i in attached], 0), found.noise / len(attached) ** 0.5)
        usual = trace(mean, contrast, hints.threshold, background.smoothing, found.outline.inside)
        blur = background.smoothing / (2 if background.kind == "schlieren" else 1)  # which count in full even if thin
        axis = shape.from_nozzle(axis, usual.polygons if earlier and usual.polygons else _main(found.outline), blur)
    return SpraySurvey(background, contrast, axis, outlines[largest], int(np.count_nonzero(areas)))


def _view(background: Background, ever: np.ndarray) -> np.ndarray:
    """Any kind of image ends at a window's dark rim, unless sprays are seen there, as on a black background."""
    lit = lit_region(background.image)
    is_rim = (ever & ~grown(lit, 4 * background.smoothing)).sum() < 0.01 * ever.sum()
    return background.view & lit if is_rim else background.view


def _main(outline: Outline) -> list[np.ndarray]:
    return [max(outline.polygons, key=shape.area_of)]


def _axis(earlier: Sequence[Outline], largest: Outline, typical: Outline, hints: Hints) -> Axis:
    """A spray points away from where it was earlier, or else the way it opens."""
    body = typical.polygons if earlier else _main(typical)
    if hints.direction is not None:
        guess = hints.direction
    elif hints.nozzle is not None or earlier:
        start = np.median([outline.middle for outline in earlier], 0) if hints.nozzle is None else hints.nozzle
        guess = float(np.arctan2(*(largest.middle - start)[::-1]))
    else:
        guess = shape.opening_direction(body)
    axis = shape.find_axis(body, guess, turn=hints.direction is None)
    if hints.nozzle is None:
        return axis
    axis = axis._replace(nozzle=hints.nozzle)
    if axis.to_spray(largest.middle)[0] <= 0:
        raise InputError("the spray lies behind the nozzle: check --nozzle and --direction")
    return axis
