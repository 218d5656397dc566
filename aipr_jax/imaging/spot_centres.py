"""Where the clearest particle spots of an image lie."""

import jax
import numpy as np
from jax import Array

from aipr_jax.imaging.filters import dilate, erode, gaussian_blur
from aipr_jax.imaging.levels import Levels, spot_mask
from aipr_jax.imaging.seeding import APART, CERTAIN, Seeding, frame_blobs
from aipr_jax.imaging.spot_statistics import find_light
from aipr_jax.imaging.vertex import vertex

_DENSEST = 0.02  # spots per pixel that are kept
_DIMMEST = 0.2  # of a typical particle's peak


@jax.jit
def _peaks(signal: Array, valid: Array, usable: Array, levels: Levels) -> tuple[Array, Array]:
    smooth = gaussian_blur(signal, 0.5, 2)  # gives a saturated spot one top
    clear = (erode(valid * 1.0, 2) > 0) & usable & (dilate(signal) > _DIMMEST)
    return smooth, spot_mask(smooth, levels.noise / levels.peak) & clear


def find_spots(above: Array, valid: np.ndarray, levels: Levels, seeding: Seeding) -> list[np.ndarray]:
    """Per camera, (n, 2) column and row, brightest first, from (cameras, rows, columns) counts above the background."""
    if seeding.contact < APART and seeding.spots.sigma.mean() > 0.9:  # such spots' tops are flat or grainy
        views = frame_blobs(above, valid, levels, seeding.smoothing, seeding.haze)
        clear = [
            view.blobs.take((view.blobs.contrast > CERTAIN) & (view.blobs.height > _DIMMEST / 5)) for view in views
        ]
        return [own.centre[np.argsort(-own.flux)] for own in clear]
    spots, (signal, without_glare, _) = [], find_light(above, valid, levels)
    for image, peaks, usable in zip(*map(np.asarray, _peaks(signal, valid, without_glare, levels)), valid, strict=True):
        row, column = (index + 1 for index in np.nonzero(peaks[1:-1, 1:-1]))
        order = np.argsort(-image[row, column])[: int(_DENSEST * usable.sum())]
        row, column, shifts = row[order], column[order], []
        for down, right in ((0, 1), (1, 0)):
            samples = np.array([image[row + k * down, column + k * right] for k in (-1, 0, 1)])
            shifts.append(vertex(*np.log(np.maximum(samples, 0.01))))
        spots.append(np.c_[column + shifts[0], row + shifts[1]])
    return spots
