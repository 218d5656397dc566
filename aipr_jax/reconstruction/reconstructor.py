"""From arrays to a reconstruction: camera counts in, particles and a volume out."""

import functools
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from aipr_jax.calibration.agreement import BRIGHT, measure_agreement, shifts_from_pairs
from aipr_jax.errors import InputError, ReconstructionError
from aipr_jax.geometry.camera import Camera
from aipr_jax.geometry.grid import Grid
from aipr_jax.geometry.rays import depth_axes, pixels_per_voxel
from aipr_jax.geometry.solids import Solid
from aipr_jax.reconstruction.cleaning import CleanFrame
from aipr_jax.reconstruction.finders import BlobMatcher, JointFitter
from aipr_jax.reconstruction.fit_method import fit_method
from aipr_jax.reconstruction.memory import check_memory
from aipr_jax.reconstruction.settings import Settings
from aipr_jax.reconstruction.survey import Survey, check_agreement, survey_rig
from aipr_jax.reconstruction.volume_methods import FrameMethod, Reconstruction, volume_method

_STILL = 0.3  # pixels: a smaller shift is within the error of the quick look for one
_SPOTS_PER_PARTNER = 120  # that the look needs, for each spot that a line of sight passes by chance
_SPOTS = 256, 2048  # fewest and most


@jax.jit
def _capped(above: Array, peak: Array) -> list[Array]:
    return list(jnp.minimum(above / peak[:, None, None], 2))


def measure_shifts(frame: CleanFrame, cameras: Sequence[Camera], grid: Grid, survey: Survey) -> np.ndarray:
    """(cameras, 2) pixels by which a frame's images lie off the calibration, to about a tenth; zero if by little."""
    lit = grid.widened(survey.lit_depth)
    depth = lit.counts[depth_axes(cameras, lit.bounds.mean(1))].max() * pixels_per_voxel(cameras, lit)
    most = int(np.clip(_SPOTS_PER_PARTNER * survey.spots.ppp.mean() * depth, *_SPOTS))
    spots = [own[own[:, 2] > BRIGHT * peak, :2] for own, peak in zip(frame.tops, frame.levels.peak, strict=True)]
    look = functools.partial(measure_agreement, _capped(frame.above, frame.levels.peak), spots, cameras, lit)
    pairs = look(most)
    # A look that is too brief to find every pair's partners may take a chance peak for them.
    if any(pair.apart for pair in pairs) and any(pair.offset is None for pair in pairs):
        pairs = look()
    shifts = shifts_from_pairs(pairs, cameras, lit)
    return shifts * (np.linalg.norm(shifts, axis=1).max() > _STILL)


@dataclass(frozen=True)
class Reconstructor:
    """A method set up for one rig. Call it with each frame's (cameras, rows, columns) counts."""

    cameras: Sequence[Camera]
    grid: Grid
    settings: Settings
    survey: Survey
    method: FrameMethod
    finder: JointFitter | BlobMatcher | None = None  # of `fit`

    @property
    def coverage(self) -> dict[str, float]:
        """The shares of the volume that two, and all, cameras see."""
        return self.survey.coverage

    def clean(self, images: np.ndarray) -> CleanFrame:
        """The particles' light. Refuses a frame in which one camera shows none."""
        spots = (frame := self.survey.cleaner(_as_counts(images, self.survey.valid.shape))).spots
        if spots.min() < 0.02 * np.median(spots[spots > spots.min()] if np.ptp(spots) else 0) - 0.2:
            raise InputError(
                f"the image of camera {spots.argmin() + 1} is blank: "
                f"it shows {spots.min()} particles, and another {spots.max()}"
            )
        return frame

    def attempt(self, images: np.ndarray) -> Reconstruction:
        """The result, even if it has a `doubt`."""
        started, frame = time.perf_counter(), self.clean(images)
        return self.method(frame, measure_shifts(frame, self.cameras, self.grid, self.survey), started)

    def __call__(self, images: np.ndarray) -> Reconstruction:
        if (result := self.attempt(images)).doubt and not self.settings.keep_doubtful:
            raise ReconstructionError(result.doubt)
        return result


def _as_counts(images: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    images = np.asarray(images, np.float32)
    if images.shape != tuple(shape):
        raise InputError(f"expected images of shape {tuple(shape)} (cameras, rows, columns), not {images.shape}")
    if not np.isfinite(images).all():
        raise InputError("the images hold values that are not finite; mask such pixels with `valid` and set them to 0")
    return images


def survey_frames(
    frames: Sequence[np.ndarray],
    cameras: Sequence[Camera],
    grid: Grid,
    valid: np.ndarray,
    settings: Settings,
    solids: Sequence[Solid] = (),
) -> Survey:
    """Refuses a job that cannot be done, before it surveys the float32 frames."""
    check_memory(grid, settings.work, valid.size)
    return survey_rig(frames, cameras, grid, valid, solids)


def set_up(
    frames: Sequence[np.ndarray], cameras: Sequence[Camera], grid: Grid, survey: Survey, settings: Settings
) -> Reconstructor:
    """The method, for the frames that were surveyed and others like them."""
    if settings.check_cameras:
        check_agreement(survey.agreement)

    def typical() -> Iterator[tuple[CleanFrame, np.ndarray]]:
        for frame in (survey.cleaner(frames[index]) for index in survey.typical):
            yield frame, measure_shifts(frame, cameras, grid, survey)

    if settings.method == "fit":
        return Reconstructor(cameras, grid, settings, survey, *fit_method(cameras, grid, survey, settings, typical))
    return Reconstructor(cameras, grid, settings, survey, volume_method(cameras, grid, survey, settings))


def prepare(
    images: np.ndarray,
    cameras: Sequence[Camera],
    grid: Grid,
    *,
    valid: np.ndarray | None = None,
    solids: Sequence[Solid] = (),
    **settings: Any,
) -> Reconstructor:
    """Sets a method up for a rig, measuring all that it needs on one or more frames.

    Args:
        images: (cameras, rows, columns) raw counts; or (frames, cameras, rows, columns), spread over the recording,
            from which fixed light is found as well. Some 8 to 24 are enough.
        cameras: two or more.
        grid: the voxels wanted.
        valid: a mask shaped like one frame, true on the pixels to use.
        solids: bodies that hide particles from the cameras behind them.
        settings: the fields of `Settings`: method, iterations, model, volume, check_cameras, keep_doubtful.
    """
    chosen, shape = Settings(**settings), np.shape(images)
    if len(cameras) < 2 or len(shape) not in (3, 4) or not shape[0]:
        raise InputError(f"expected two or more cameras with a 2D image each, not {len(cameras)} and {shape}")
    shape = len(cameras), *shape[-2:]
    frames = [_as_counts(own, shape) for own in ([images] if np.ndim(images) == 3 else images)]
    valid = np.broadcast_to(True if valid is None else np.asarray(valid, bool), shape)
    return set_up(frames, cameras, grid, survey_frames(frames, cameras, grid, valid, chosen, solids), chosen)


def reconstruct_images(images: np.ndarray, cameras: Sequence[Camera], grid: Grid, **options: Any) -> Reconstruction:
    """One frame, with the arguments of `prepare`. For several frames, `prepare` once and call the result."""
    return prepare(images, cameras, grid, **options)(images)
