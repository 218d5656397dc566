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
from aipr_jax.piv.cleaning import CleanFrame
from aipr_jax.piv.finders import Finder, Found, blob_matcher, joint_fitter
from aipr_jax.piv.methods import FrameMethod, Reconstruction
from aipr_jax.piv.settings import Settings
from aipr_jax.piv.survey import Survey
from aipr_jax.piv.verdict import believable, cause, is_sound, left_share

Frames = Callable[[], Iterator[tuple[CleanFrame, np.ndarray]]]  # the survey's typical ones, each with its shifts

_MOSTLY_APART = 0.3  # `Seeding.contact` below which matching is tried first
_EXPLAINED = 0.85, 0.2  # share that a joint fit keeps, and light that it leaves, for matching to have nothing to add
_ROUGH = 0.2  # pixels of disparity, from which spots or cameras are too far from the joint fit's model for it to help
_JOINT_BONUS = 1.03  # the joint fit places particles better, which is worth a few of them
_FEWEST_SPOTS = 10  # below which a frame is empty, and has nothing to refuse
_MOVED = 0.7  # pixels
_DENSER = 2.0  # times the survey's spots, from which a frame may need the other way


class _Trial(NamedTuple):
    finder: Finder
    frame: CleanFrame
    found: Found
    seconds: float


def _choose(joint: Finder, cameras: Sequence[Camera], grid: Grid, survey: Survey, frames: Frames) -> _Trial | None:
    """Tries both ways on the survey's frame, unless the first leaves no doubt. None if the spots overlap too much."""
    if (contact := survey.seeding.contact) > APART:
        return None
    (frame, shifts), trials = next(frames()), []
    for is_joint in (contact > _MOSTLY_APART, contact <= _MOSTLY_APART):
        if not (finder := joint if is_joint else blob_matcher(cameras, grid, survey, frames())):
            continue
        started, found = time.perf_counter(), finder(frame, shifts)
        inside = found.chance[grid.contains(found.particles.positions)]
        worth = (1 - inside[believable(inside)]).sum() * (_JOINT_BONUS if is_joint else 1)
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
) -> FrameMethod:
    joint, lit = joint_fitter(cameras, grid, survey), grid.widened(survey.lit_depth)
    trial, usual_spots = _choose(joint, cameras, grid, survey, frames), next(frames())[0].spots.mean()
    finder, unclaimed = (trial.finder, {0: trial}) if trial else (joint, {})

    def second_tries(frame: CleanFrame, shifts: np.ndarray, showings: Sequence[Showing]) -> Iterator[Found]:
        """With a camera moved as the others place it, which the pairs cannot see along their lines; the other way."""
        moved = [
            j for j, own in enumerate(showings) if own.is_clear and np.linalg.norm(own.offset - shifts[j]) > _MOVED
        ]
        if moved:
            j = max(moved, key=lambda j: showings[j].count / showings[j].error)
            yield finder(frame, np.where(np.arange(len(cameras))[:, None] == j, showings[j].offset, 0))
        if finder is not joint:
            if frame.spots.mean() > _DENSER * usual_spots:
                yield joint(frame, shifts)
        elif measure_seeding(frame.above, survey.valid, survey.cleaner.region, frame.levels).contact < APART and (
            matcher := blob_matcher(cameras, grid, survey, [(frame, shifts)])
        ):
            yield matcher(frame, shifts)

    def reconstruct(frame: CleanFrame, shifts: np.ndarray, started: float) -> Reconstruction:
        tried = unclaimed.get(0)
        if tried and np.array_equal(frame.above, tried.frame.above) and unclaimed.pop(0, None):
            found, started = tried.found, started - tried.seconds
        else:
            found = finder(frame, shifts)
        doubt = None
        if not is_sound(found) and frame.spots.mean() >= _FEWEST_SPOTS:
            showings, tries = _showings(frame, cameras, lit, survey), [found]
            for other in second_tries(frame, shifts, showings):
                tries.append(other)
                if is_sound(other):
                    break
            found = max(tries, key=lambda own: (is_sound(own), left_share(own)))
            contrast = float((frame.levels.peak / frame.levels.noise).min())
            doubt = None if is_sound(found) else cause(found, showings, survey, contrast)
        return _reconstruction(found, doubt, cameras, grid, settings, started)

    return reconstruct


def _reconstruction(
    found: Found, doubt: str | None, cameras: Sequence[Camera], grid: Grid, settings: Settings, started: float
) -> Reconstruction:
    inside = grid.contains(found.particles.positions)
    kept = np.ones(len(inside), bool)  # a doubtful frame keeps all, each with its chance
    for part in () if doubt else (inside, ~inside):
        kept[part] = believable(found.chance[part])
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
    seconds = time.perf_counter() - started
    return Reconstruction(found.particles[reported], volume, seconds, found.residual, found.shifts, report, doubt)
