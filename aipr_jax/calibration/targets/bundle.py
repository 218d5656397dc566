"""Adjusts all cameras and all poses of a hand-held board together."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from aipr_jax.calibration.least_squares import Prior, fit_with_priors
from aipr_jax.calibration.outliers import outlier_limit
from aipr_jax.calibration.physical_camera import SPREAD, USUAL, PhysicalCamera
from aipr_jax.calibration.physical_fit import EXACT, free_parameters, physical_cameras, some_of
from aipr_jax.calibration.targets.boards import Corners
from aipr_jax.calibration.targets.poses import FEWEST_POSES, first_poses
from aipr_jax.errors import InputError

_ROUNDS = 8  # at most, of choosing each camera's wall afresh and adjusting all
_SETTLED = 0.95  # of the last round's residual
_SHARP = 0.1  # pixels, below which no cylinder is looked for
_EARNED = 30.0  # fall of −2 log likelihood for which a camera gets the next kind of wall
_FOR_WALLS = 400  # corners on which that is chosen
_ASTRAY = 3.0  # times the median view's residual, past which a view is not of the same pose as the others
_STEP = 1e-6  # radians and squares, for derivatives
_FREE = 1e3  # a pose's prior standard deviation


class Sightings(NamedTuple):
    """One camera's corners over all poses."""

    pose: np.ndarray  # (n,) places in the array of poses
    places: np.ndarray  # (n, 3) on the board
    pixels: np.ndarray  # (n, 2)

    def points(self, poses: np.ndarray) -> np.ndarray:
        """(n, 3) in the world, for (poses, 6) rotation vectors and translations."""
        turns = Rotation.from_rotvec(poses[:, :3]).as_matrix()[self.pose]
        return (turns @ self.places[..., None])[..., 0] + poses[self.pose, 3:]

    def take(self, which: np.ndarray) -> "Sightings":
        return Sightings(*(values[which] for values in self))


class Bundle(NamedTuple):
    """A hand-held board's corners in all its poses, as markers for each camera."""

    points: list[np.ndarray]  # per camera, (n, 3) corners in squares, on the axes of the first pose's board
    pixels: list[np.ndarray]  # and their (n, 2) pixels
    poses: list[np.ndarray]  # and the (n,) numbers of their poses
    first: int  # the pose that gives the axes
    astray: list[tuple[int, int]]  # the camera and pose of views that were left out


def _adjusted(
    cameras: list[PhysicalCamera], poses: np.ndarray, seen: list[Sightings]
) -> tuple[list[PhysicalCamera], np.ndarray]:
    """The first pose stays, and so holds the world's axes."""
    free = [free_parameters(optics) for optics in cameras]
    ends = np.cumsum([len(own) for own in free])

    def unpack(values: np.ndarray) -> tuple[list[PhysicalCamera], np.ndarray]:
        *own, rest = np.split(values, ends)
        moved = list(map(PhysicalCamera.with_free, cameras, free, own))
        return moved, np.r_[poses[:1], rest.reshape(-1, 6)]

    def misses(values: np.ndarray) -> np.ndarray:
        optics, at = unpack(values)
        return np.concatenate([c.misses(s.points(at), s.pixels).ravel() for c, s in zip(optics, seen, strict=True)])

    def slopes(values: np.ndarray) -> np.ndarray:
        (optics, at), blocks = unpack(values), []
        for camera, own, end, sightings in zip(optics, free, ends, seen, strict=True):
            points, pixels, count = sightings.points(at), sightings.pixels, len(sightings.pose)
            by_camera, by_pose = np.zeros((2 * count, ends[-1])), np.zeros((count, 2, len(at), 6))
            by_camera[:, end - len(own) : end] = camera.slopes(points, pixels, own)
            nudged = np.array([camera.misses(sightings.points(at + step), pixels)[0] for step in _STEP * np.eye(6)])
            by_pose[np.arange(count), :, sightings.pose] = (
                np.moveaxis(nudged - camera.misses(points, pixels), 0, -1) / _STEP
            )
            blocks.append(np.c_[by_camera, by_pose[:, :, 1:].reshape(2 * count, -1)])
        return np.concatenate(blocks)

    every, moving = np.concatenate(free), poses[1:].ravel()
    prior = Prior(np.r_[USUAL[every], moving], np.r_[SPREAD[every], np.full(len(moving), _FREE)])
    start = np.concatenate([*(c.values[own] for c, own in zip(cameras, free, strict=True)), moving])
    return unpack(fit_with_priors(misses, slopes, start, prior, EXACT)[0])


def _likeliest(points: np.ndarray, pixels: np.ndarray, shape: tuple[int, ...], curved: bool) -> PhysicalCamera:
    few = some_of(len(points), _FOR_WALLS)
    models = enumerate(itertools.islice(physical_cameras(points[few], pixels[few], shape), 2 + curved))
    return min(models, key=lambda own: own[1][1] + _EARNED * own[0])[1][0]


def adjust_bundle(views: Sequence[dict[int, Corners]], shapes: Sequence[tuple[int, ...]], symmetric: bool) -> Bundle:
    """Where the corners were, from each camera's `views` by pose and its images' (rows, columns).

    A `symmetric` board may have been counted from any end in each view.
    """
    motions, counted = first_poses(views, shapes, symmetric)
    numbers = list(motions)
    poses = np.array([np.r_[Rotation.from_matrix(m[:3, :3]).as_rotvec(), m[:3, 3]] for m in motions.values()])
    seen = [
        Sightings(
            np.concatenate([np.full(len(view.places), numbers.index(k)) for k, view in own.items()]),
            np.pad(np.concatenate([view.places for view in own.values()]), ((0, 0), (0, 1))),
            np.concatenate([view.pixels for view in own.values()]),
        )
        for own in counted
    ]
    astray, last, curved = [], np.inf, False
    for done in range(_ROUNDS):
        cameras = [_likeliest(s.points(poses), s.pixels, shape, curved) for s, shape in zip(seen, shapes, strict=True)]
        cameras, poses = _adjusted(cameras, poses, seen)
        misses = [
            np.linalg.norm(c.misses(s.points(poses), s.pixels)[0], axis=1) for c, s in zip(cameras, seen, strict=True)
        ]
        by_view = {(j, k): np.median(misses[j][s.pose == k]) for j, s in enumerate(seen) for k in np.unique(s.pose)}
        limit = max(_ASTRAY * np.median(list(by_view.values())), max(by_view.values()) / 2, outlier_limit(np.zeros(1)))
        # One view that is astray drags its whole pose, so each pose loses only its worst in a round.
        worst = {k: (j, k) for (j, k), miss in sorted(by_view.items(), key=lambda own: own[1]) if done and miss > limit}
        astray += [(j, numbers[k]) for j, k in worst.values()]
        for j, (own, miss) in enumerate(zip(seen, misses, strict=True)):
            sound = ~np.isin(own.pose, [k for camera, k in worst.values() if camera == j])
            seen[j] = own.take(sound & ((miss < 2 * outlier_limit(miss)) | (bool(worst) or not done)))
            if len(np.unique(seen[j].pose)) < max(FEWEST_POSES, 0.6 * len(views[j])):
                raise InputError(f"camera {j + 1} does not see the others' poses: are its images of the same instants?")
        last, before = np.sqrt((np.concatenate(misses) ** 2).mean()), last
        if not worst and last > _SETTLED * before:
            break
        curved = last > _SHARP
    return Bundle(
        [own.points(poses) for own in seen],
        [own.pixels for own in seen],
        [np.take(numbers, own.pose) for own in seen],
        numbers[0],
        astray,
    )
