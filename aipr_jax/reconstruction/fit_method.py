"""`fit` as a reconstruction method: it returns particles that can be believed, or says why it cannot."""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from aipr_jax.calibration.one_camera import Showing, agreed_by_others, showing
from aipr_jax.geometry.camera import Camera
from aipr_jax.geometry.grid import Grid
from aipr_jax.geometry.particles import render_volume
from aipr_jax.geometry.rays import pixels_per_voxel
from aipr_jax.imaging.seeding import APART, measure_seeding
from aipr_jax.imaging.spot_centres import find_spots
from aipr_jax.reconstruction.cleaning import CleanFrame
from aipr_jax.reconstruction.finders import BlobMatcher, Found, JointFitter, blob_matcher, joint_rig
from aipr_jax.reconstruction.settings import Settings
from aipr_jax.reconstruction.survey import Survey
from aipr_jax.reconstruction.verdict import believable, cause, is_sound, left_share
from aipr_jax.reconstruction.volume_methods import FrameMethod, Reconstruction

Frames = Callable[[], Iterator[tuple[CleanFrame, np.ndarray]]]  # the survey's typical ones, each with its shifts

_MOSTLY_APART = 0.3  # `Seeding.contact` below which matching is tried first
_EXPLAINED = 0.85, 0.2  # share that a joint fit keeps, and light that it leaves, for matching to have nothing to add
_ROUGH = 0.2  # pixels of disparity, from which spots or cameras are too far from the joint fit's model for it to help
_JOINT_BONUS = 1.03  # the joint fit places particles better, which is worth a few of them
_FEWEST_SPOTS = 10  # below which a frame is empty, and has nothing to refuse
_MOVED = 0.7  # pixels
_POOR = 0.6  # of the share that the survey's frame kept, below which a camera may have moved
_DENSER = 2.0  # times the survey's spots, from which a frame may need the other way


class _Trial(NamedTuple):
    finder: JointFitter | BlobMatcher
    frame: CleanFrame
    found: Found
    seconds: float


def _choose(joint: JointFitter, cameras: Sequence[Camera], grid: Grid, survey: Survey, frames: Frames) -> _Trial | None:
    """Tries both ways on the survey's frame, unless the first leaves no doubt. None if the spots overlap too much."""
    if (contact := survey.seeding.contact) > APART:
        return None
    (frame, shifts), trials = next(frames()), []
    for is_joint in (contact > _MOSTLY_APART, contact <= _MOSTLY_APART):
        if not (finder := joint if is_joint else blob_matcher(cameras, grid, survey, frames())):
            continue
        started, found = time.perf_counter(), finder(frame, shifts)
        inside = found.chance[grid.contains(found.particles.positions)]
        worth = (1 - inside[believable(inside, found.standard)]).sum() * (_JOINT_BONUS if is_joint else 1)
        trials.append(((is_sound(found), worth), _Trial(finder, frame, found, time.perf_counter() - started)))
        explained = left_share(found) > _EXPLAINED[0] and found.unexplained < _EXPLAINED[1]
        if explained if is_joint else is_sound(found) and found.disparity > _ROUGH:
            break
    return max(trials, key=lambda trial: trial[0])[1]


def _showings(frame: CleanFrame, cameras: Sequence[Camera], lit: Grid, survey: Survey) -> list[Showing]:
    spots = find_spots(frame.above, survey.cleaner.region, frame.levels, survey.seeding)
    if len(cameras) < 3 or not min(map(len, spots)):
        return []
    return [showing(camera, spots[j], agreed_by_others(cameras, spots, lit, j)) for j, camera in enumerate(cameras)]


def fit_method(
    cameras: Sequence[Camera], grid: Grid, survey: Survey, settings: Settings, frames: Frames
) -> tuple[FrameMethod, JointFitter | BlobMatcher]:
    """The method, and the way of finding particles that suits the recording."""
    joint, lit = JointFitter(joint_rig(cameras, grid, survey), survey), grid.widened(survey.lit_depth)
    trial, usual_spots = _choose(joint, cameras, grid, survey, frames), next(frames())[0].spots.mean()
    finder, unclaimed = (trial.finder, {0: trial}) if trial else (joint, {})

    usual_share = left_share(trial.found) if trial else 1.0

    def moved(frame: CleanFrame, shifts: np.ndarray, showings: Sequence[Showing]) -> Found | None:
        """With a camera moved as the others place it, which pairs of cameras cannot see along their lines."""
        off = [j for j, own in enumerate(showings) if own.is_clear and np.linalg.norm(own.offset - shifts[j]) > _MOVED]
        j = max(off, key=lambda j: showings[j].shown, default=None)
        return None if j is None else finder(frame, np.eye(len(cameras))[:, j, None] * showings[j].offset)

    def other_way(frame: CleanFrame, shifts: np.ndarray) -> Found | None:
        """For a frame that is unlike the survey's."""
        if finder is not joint:
            return joint(frame, shifts) if frame.spots.mean() > _DENSER * usual_spots else None
        if measure_seeding(frame.above, survey.valid, survey.cleaner.region, frame.levels).contact > APART:
            return None
        matcher = blob_matcher(cameras, grid, survey, [(frame, shifts)])
        return matcher(frame, shifts) if matcher else None

    def reconstruct(frame: CleanFrame, shifts: np.ndarray, started: float) -> Reconstruction:
        tried = unclaimed.get(0)
        if tried and np.array_equal(frame.above, tried.frame.above) and unclaimed.pop(0, None):
            found, started = tried.found, started - tried.seconds
        else:
            found = finder(frame, shifts)
        if (is_sound(found) and left_share(found) > _POOR * usual_share) or frame.spots.mean() < _FEWEST_SPOTS:
            return _reconstruction(found, None, cameras, grid, settings, started)
        showings = _showings(frame, cameras, lit, survey)
        found = _better(found, moved(frame, found.shifts, showings))
        if not is_sound(found):
            found = _better(found, other_way(frame, shifts))
        contrast = float((frame.levels.peak / frame.levels.noise).min())
        doubt = None if is_sound(found) else cause(found, showings, survey, contrast)
        return _reconstruction(found, doubt, cameras, grid, settings, started)

    return reconstruct, finder


def _better(found: Found, other: Found | None) -> Found:
    return max(found, other or found, key=lambda own: (is_sound(own), left_share(own)))


def _reconstruction(
    found: Found, doubt: str | None, cameras: Sequence[Camera], grid: Grid, settings: Settings, started: float
) -> Reconstruction:
    inside = grid.contains(found.particles.positions)
    kept = np.ones(len(inside), bool)  # a doubtful frame keeps all, each with its chance
    for part in () if doubt else (inside, ~inside):
        kept[part] = believable(found.chance[part], found.standard)
    return as_reconstruction(found, kept, doubt, cameras, grid, settings, time.perf_counter() - started)


def as_reconstruction(
    found: Found,
    kept: np.ndarray,
    doubt: str | None,
    cameras: Sequence[Camera],
    grid: Grid,
    settings: Settings,
    seconds: float,
) -> Reconstruction:
    """Of the particles that an (n,) mask has `kept`, those in the grid."""
    inside = grid.contains(found.particles.positions)
    sigma = max(float(found.sigma.mean()) / pixels_per_voxel(cameras, grid), 0.5)
    touching = kept & grid.widened(np.full((3, 2), np.ceil(4 * sigma))).contains(found.particles.positions)
    volume = render_volume(found.particles[touching], grid, sigma) if settings.volume else None
    reported = kept & inside
    report = {
        "ghost_share": round(float(found.chance[reported].sum() / max(reported.sum(), 1)), 4),
        "dropped": int((inside & ~kept).sum()),
        "ppp": round(found.ppp, 5),
        "unexplained": round(found.unexplained, 4),
        "spot_sigma_pixels": found.sigma.astype(float).round(3).tolist(),
        **found.report,
    }
    return Reconstruction(found.particles[reported], volume, seconds, found.residual, found.shifts, report, doubt)
