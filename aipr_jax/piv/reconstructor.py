"""From arrays to a reconstruction: camera counts in, particles and a volume out."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from aipr_jax.errors import InputError
from aipr_jax.geometry.camera import Camera
from aipr_jax.geometry.grid import Grid
from aipr_jax.imaging.levels import remove_background, spot_mask
from aipr_jax.piv.capacity import check_memory
from aipr_jax.piv.fit_method import fit_method
from aipr_jax.piv.methods import FrameMethod, Reconstruction, volume_method
from aipr_jax.piv.settings import Settings
from aipr_jax.piv.survey import Survey, check_agreement, check_coverage, survey_rig


@dataclass(frozen=True)
class Reconstructor:
    """A method set up for one rig. Call it with each frame's (cameras, rows, columns) counts."""

    survey: Survey
    coverage: dict[str, float]  # the shares of the volume that two, and all, cameras see
    method: FrameMethod

    def __call__(self, images: np.ndarray) -> Reconstruction:
        images, noise = _as_counts(images, self.survey.valid.shape), self.survey.levels.noise
        started, above = time.perf_counter(), remove_background(images, self.survey.valid, noise)
        spots = np.array([np.count_nonzero(mask) for mask in np.asarray(spot_mask(above, noise))])
        if spots.min() < 0.02 * np.median(spots[spots > spots.min()] if np.ptp(spots) else 0) - 0.2:
            raise InputError(
                f"the image of camera {spots.argmin() + 1} is blank: "
                f"it shows {spots.min()} particles, and another {spots.max()}"
            )
        return self.method(images, above, started)


def _as_counts(images: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    images = np.asarray(images, np.float32)
    if images.shape != tuple(shape):
        raise InputError(f"expected images of shape {tuple(shape)} (cameras, rows, columns), not {images.shape}")
    if not np.isfinite(images).all():
        raise InputError("the images hold values that are not finite; mask such pixels with `valid` and set them to 0")
    return images


def prepare(
    images: np.ndarray, cameras: Sequence[Camera], grid: Grid, *, valid: np.ndarray | None = None, **settings: Any
) -> Reconstructor:
    """Sets a method up for a rig, measuring all that it needs on one typical frame.

    Args:
        images: (cameras, rows, columns) raw counts.
        cameras: two or more.
        grid: the voxels wanted.
        valid: a mask shaped like the images, true on the pixels to use.
        settings: the fields of `Settings`: method, iterations, model, volume, check_cameras.
    """
    chosen = Settings(**settings)
    if len(cameras) < 2 or np.ndim(images) != 3:
        raise InputError(
            f"expected two or more cameras with a 2D image each, not {len(cameras)} and {np.shape(images)}"
        )
    images = _as_counts(images, (len(cameras), *np.shape(images)[1:]))
    valid = np.broadcast_to(True if valid is None else np.asarray(valid, bool), images.shape)
    check_memory(grid, chosen.work)
    coverage = check_coverage(cameras, grid, valid)
    survey = survey_rig(images, cameras, grid, valid)
    if chosen.check_cameras:
        check_agreement(survey.agreement)
    method = fit_method if chosen.method == "fit" else volume_method
    return Reconstructor(survey, coverage, method(cameras, grid, survey, chosen))


def reconstruct_images(images: np.ndarray, cameras: Sequence[Camera], grid: Grid, **options: Any) -> Reconstruction:
    """One frame, with the arguments of `prepare`. For several frames, `prepare` once and call the result."""
    return prepare(images, cameras, grid, **options)(images)
