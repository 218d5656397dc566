"""A first volume for a rig: what all cameras see, narrowed to where their particles are."""

from collections.abc import Sequence

import numpy as np
from scipy.optimize import least_squares

from aipr_jax.calibration.approximation import approximate
from aipr_jax.calibration.markers import surroundings
from aipr_jax.calibration.particle_region import ParticleRegion, locate_particles
from aipr_jax.errors import InputError
from aipr_jax.geometry.epipolar import Spots
from aipr_jax.geometry.grid import box_lattice
from aipr_jax.io.camera_files.parts import CameraFile
from aipr_jax.reconstruction.cleaning import make_cleaner

Shapes = Sequence[tuple[int, ...]]
_BEYOND = 1.8  # times the surroundings of the markers, within which particles are looked for
_ROUGHLY = 0.3  # pixels to which the cameras are followed for that
_AGREED = 1.5  # pixels of disparity
_MOSTLY = 0.6  # of a side of what the cameras see, from which all of it is taken where they disagree by more
_FILLED = -0.1, 0.35  # of a side. Particles whose bounds lie so far beyond the markers' are taken to just fill those


def calibrated_box(cameras: Sequence[CameraFile]) -> np.ndarray | None:
    """(3, 2) bounds within which all cameras that say so were calibrated, if they share any."""
    known = np.array([camera.bounds for camera in cameras if camera.bounds is not None])
    if not len(known):
        return None
    shared, whole = np.c_[known[..., 0].max(0), known[..., 1].min(0)], np.c_[known[..., 0].min(0), known[..., 1].max(0)]
    return np.array([own if own[1] > own[0] else wider for own, wider in zip(shared, whole, strict=True)])


def common_volume(
    cameras: Sequence[CameraFile], shapes: Shapes, box: np.ndarray | None, cut: float = 0.02
) -> np.ndarray:
    """(3, 2) bounds around what all cameras see, within a `box` if there is one, less a `cut` off each side."""

    def off_centre(points: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            return np.concatenate([c.project(points) / s[::-1] - 0.5 for c, s in zip(cameras, shapes, strict=True)], 1)

    if box is None:
        middle = least_squares(lambda point: off_centre(point[None])[0], np.zeros(3))
        reach = 0.7 / np.maximum(abs(middle.jac).max(0), 0.3 * abs(middle.jac).max())
        box = middle.x[:, None] + np.outer(reach, [-1, 1])
    points = box_lattice(box, 31)
    seen = points[(abs(off_centre(points)) < 0.5).all(1)]
    if len(seen) < 10 or not np.ptp(seen, axis=0).all():
        raise InputError("the cameras see no volume in common: check that each has its own images and calibration")
    return np.quantile(seen, [cut, 1 - cut], axis=0).T


def brightest_spots(frames: Sequence[Sequence[np.ndarray]]) -> list[Spots]:
    """From each frame's images, each camera's (n, 2) spots, the brightest first."""
    largest = np.max([image.shape for image in frames[0]], 0)

    def stacked(images: Sequence[np.ndarray]) -> np.ndarray:
        return np.array([np.pad(own, np.c_[[0, 0], largest - own.shape]) for own in images])

    valid, stacks = stacked([np.ones(image.shape, bool) for image in frames[0]]), list(map(stacked, frames))
    tops = (frame.tops for frame in map(make_cleaner(stacks, valid, valid), stacks))
    return [[own[np.argsort(-own[:, 2]), :2].astype(float) for own in frame] for frame in tops if min(map(len, frame))]


def particle_volume(cameras: Sequence[CameraFile], shapes: Shapes, frames: Sequence[Spots]) -> ParticleRegion | None:
    """Where the particles are, if the cameras plainly see the same ones."""
    box = calibrated = calibrated_box(cameras)
    if box is not None:
        box = box.mean(1, keepdims=True) + _BEYOND * (surroundings(box.T) - box.mean(1, keepdims=True))
    box = common_volume(cameras, shapes, box, cut=0)
    followed = [
        own.camera or approximate(own.project, box, image_shape=shape, within=_ROUGHLY).camera
        for own, shape in zip(cameras, shapes, strict=True)
    ]
    found = locate_particles(followed, frames, box)
    if found and found.disparity > _AGREED:  # particles are then missed at the edges of the views
        return found._replace(bounds=np.where(np.diff(found.bounds) > _MOSTLY * np.diff(box), box, found.bounds))
    if found and calibrated is not None:
        beyond = (found.bounds - calibrated) * [-1, 1] / np.diff(calibrated)
        filled = ((beyond > _FILLED[0]) & (beyond < _FILLED[1])).all(1, keepdims=True)
        return found._replace(bounds=np.where(filled, calibrated, found.bounds))
    return found
