"""Each method behind one signature: a surveyed rig in, and out a function from a frame's counts to its result."""

import functools
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from aipr_jax.geometry.camera import Camera
from aipr_jax.geometry.grid import Grid
from aipr_jax.geometry.particles import Particles
from aipr_jax.geometry.rays import pixels_per_voxel
from aipr_jax.imaging.levels import clean_signal
from aipr_jax.imaging.sampling import bicubic
from aipr_jax.reconstruction.cleaning import CleanFrame
from aipr_jax.reconstruction.memory import check_memory
from aipr_jax.reconstruction.settings import Settings
from aipr_jax.reconstruction.survey import Survey
from aipr_jax.tomo.mart import mart, mlos, sf_mart
from aipr_jax.tomo.peaks import find_particles
from aipr_jax.tomo.projection import project
from aipr_jax.tomo.projector import Projector, make_projector
from aipr_jax.xla import wide_jit

log = logging.getLogger(__name__)

_SIDE_MARGIN = 0.25  # of the distance that a line of sight moves sideways; the rays' shares do the rest
_NEGLIGIBLE_CROWDING = 0.02
_mlos, _mart, _sf_mart = wide_jit()(mlos), wide_jit()(mart), wide_jit()(sf_mart)

Solver = Callable[[Array, Projector], Array]  # from cleaned images to a volume


@dataclass(frozen=True)
class Reconstruction:
    """One frame's result."""

    particles: Particles  # those within the requested grid
    volume: np.ndarray | None  # (z, y, x) on the requested grid
    seconds: float  # from counts in memory to the finished reconstruction
    # Computes the (cameras, rows, columns) images as the method saw them, and what the result leaves of them.
    residual: Callable[[], tuple[np.ndarray, np.ndarray]]
    shifts: np.ndarray  # (cameras, 2) pixels by which the images lay off the calibration, which was allowed for
    report: dict[str, Any] = field(default_factory=dict)
    doubt: str | None = None  # why the frame is refused, unless `keep_doubtful` is set


# From a frame, the (cameras, 2) shifts of its images, and the `perf_counter` time at which it was begun.
FrameMethod = Callable[[CleanFrame, np.ndarray, float], Reconstruction]


def _solver(settings: Settings, survey: Survey, magnification: float) -> Solver:
    if settings.method == "mlos":
        return _mlos
    if not settings.is_learned:
        return functools.partial(_mart if settings.method == "mart" else _sf_mart, iterations=settings.mart_iterations)
    from aipr_jax.reconstruction import networks  # only these methods need Flax

    return networks.solver(settings, survey, magnification)


@jax.jit
def _moved_back(images: Array, shifts: Array) -> Array:
    row, column = jnp.indices(images.shape[1:], jnp.float32)
    return jax.vmap(lambda image, shift: bicubic(image, column + shift[0], row + shift[1]))(images, shifts)


def volume_method(cameras: Sequence[Camera], grid: Grid, survey: Survey, settings: Settings) -> FrameMethod:
    """The methods that reconstruct voxels, and find the particles in those."""
    # MLOS looks at each voxel alone. MART must put a ray's light somewhere, so it needs the outside as well.
    widens = settings.method not in ("mlos", "aipr") and survey.crowding > _NEGLIGIBLE_CROWDING
    working = grid.widened(survey.margins(_SIDE_MARGIN) * widens)
    if working != grid:
        log.info("particles go on outside the volume: working on %s voxels (z, y, x)", working.shape)
    check_memory(working, settings.work)
    solve = _solver(settings, survey, pixels_per_voxel(cameras, grid))
    projector = make_projector(
        cameras, working, survey.valid, lit_beyond=survey.lit_sides & widens, shadows=survey.shadows
    )
    # MLOS goes with a particle's brightness to the power of the number of cameras.
    threshold = 0.3 ** (len(cameras) / 2 if settings.method == "mlos" else 1)

    def reconstruct(frame: CleanFrame, shifts: np.ndarray, started: float) -> Reconstruction:
        cleaned = clean_signal(_moved_back(frame.above, shifts) if shifts.any() else frame.above, frame.levels)
        on_device = solve(cleaned, projector).block_until_ready()
        seconds = time.perf_counter() - started
        volume = np.asarray(on_device)
        # The methods see every frame at one brightness, and the results go back to the recording's scale.
        if (gains := frame.levels.peak / survey.levels.peak).tolist() != [1] * len(cameras):
            volume = volume * gains.prod() ** (1 if settings.method == "mlos" else 1 / len(cameras))
        particles = find_particles(volume, working, threshold=threshold)
        return Reconstruction(
            particles[grid.contains(particles.positions)],
            volume[working.slices_of(grid)] if settings.volume else None,
            seconds,
            functools.partial(_reprojection_residual, cleaned, on_device, projector),
            shifts,
        )

    return reconstruct


def _reprojection_residual(images: Array, volume: Array, projector: Projector) -> tuple[np.ndarray, np.ndarray]:
    """Volumes have no absolute scale, so each reprojection is first scaled to fit its image."""
    measured, drawn = np.asarray(images), np.asarray(project(volume, projector))
    gain = (measured * drawn).sum((1, 2)) / np.maximum((drawn**2).sum((1, 2)), 1e-30)
    return measured, measured - gain[:, None, None] * drawn
