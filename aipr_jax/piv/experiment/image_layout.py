"""Notices images that are not laid out as the experiment file says, and would give a plausible wrong answer."""

from collections.abc import Sequence

import numpy as np

from aipr_jax.calibration.markers import MarkerFit
from aipr_jax.errors import InputError
from aipr_jax.geometry.grid import Grid, box_lattice
from aipr_jax.geometry.rays import sees
from aipr_jax.imaging.stacking import halves_match, is_lit_below
from aipr_jax.io.images import Page, read_image
from aipr_jax.piv.experiment.schema import CameraTable

_MORE_SEEN = 0.1  # share of the volume, by which a calibration must suit the whole frame better than the crop
_UPPER = 0.4  # of an image's height, above which the middle of the volume lies if it is stacked
_FILLED = 0.5, 1.2  # of the upper half's height, which the calibrated region then spans


def check_crops(tables: Sequence[CameraTable], fits: Sequence[MarkerFit], grid: Grid) -> None:
    """A calibration of the whole frame, taken for one of the crop, can pass for a volume in another place."""
    gains, points = {}, grid.lattice(12)
    for j, (table, fit) in enumerate(zip(tables, fits, strict=True), 1):
        if table.crop and not table.calibrated_on and not table.sensor_corner and any(table.crop[::2]):
            view = np.ones(np.diff(table.crop)[::2], bool)
            of_frame = fit.camera.shifted([-table.crop[2], -table.crop[0]])
            gains[j] = sees(of_frame, view, points).mean() - sees(fit.camera, view, points).mean()
    if gains and np.mean(list(gains.values())) > _MORE_SEEN:
        raise InputError(
            f"the calibration of camera {max(gains, key=gains.__getitem__)} seems to count pixels from the corner of "
            'the whole frame, not of its `crop`: for each cropped camera, state calibrated_on = "frame" or "crop"'
        )


def check_not_stacked(
    tables: Sequence[CameraTable],
    fits: Sequence[MarkerFit],
    grid: Grid,
    shapes: Sequence[tuple[int, ...]],
    frames: Sequence[Sequence[Page]],
) -> None:
    """Refuses images that hold the volume in their upper half, and a second exposure in the lower.

    That shows in the same particles below or, where they move too far to tell, in the shape: all images are taller
    than wide, calibrated on just their upper half, and lit below.
    """
    suspects, shaped = [], 0
    for j, (table, fit, (height, width)) in enumerate(zip(tables, fits, shapes, strict=True)):
        top = table.crop[0] if table.crop else 0
        middle = fit.camera.project(grid.bounds.mean(1))[1] + top
        if table.stacked is None and height % 2 == 0 and middle < _UPPER * height:
            suspects.append(j)
            span = np.ptp(fit.camera.project(box_lattice(fit.bounds, 3))[:, 1]) / (height / 2)
            shaped += height > width and not table.crop and _FILLED[0] < span < _FILLED[1]
    # The views of an image splitter that lie below others are of the same particles, too.
    below = {frames[0][j] for j in range(len(tables)) if j not in suspects}
    suspects = [j for j in suspects if frames[0][j] not in below]
    for pages in frames if suspects else ():
        try:
            images = [read_image(page) for page in dict.fromkeys(pages[j] for j in suspects)]
        except InputError:
            continue
        if any(len(image) % 2 for image in images):
            continue
        if (shaped == len(tables) and all(map(is_lit_below, images))) or halves_match(images):
            raise InputError(
                f"the lower half of {pages[suspects[0]]} seems to be a second exposure of its upper half. For each "
                'camera, state stacked = "A above B" (or "B above A") to read two frames from an image, or '
                "stacked = false if it is one"
            )
