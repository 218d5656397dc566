"""Self-calibration on a recording: chooses and cleans the frames, and keeps a camera that is out of step from it."""

import functools
import logging
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from aipr_jax.calibration.self_calibration import Rematch, SelfCalibration, self_calibrate
from aipr_jax.errors import InputError, OutOfStepError, ReconstructionError
from aipr_jax.geometry.camera import Camera
from aipr_jax.geometry.epipolar import Spots
from aipr_jax.imaging.seeding import APART, Seeding, measure_seeding
from aipr_jax.piv.experiment.experiment import Experiment
from aipr_jax.piv.experiment.synchrony import SpotReader, check_synchrony, spot_reader
from aipr_jax.reconstruction.cleaning import Cleaner, make_cleaner, spread_over, without_fixed_light
from aipr_jax.reconstruction.finders import blob_rig, views_of
from aipr_jax.reconstruction.survey import looks_at_volume, survey_rig
from aipr_jax.triangulation.matcher import learn_odds, match_blobs

log = logging.getLogger(__name__)

_ENOUGH_SPOTS = 40_000  # per camera, over all frames
_FEWEST_FRAMES, _MOST_FRAMES = 4, 200
_AT_REST = 0.1  # pixels
_LONG = 8  # frames, from which few particles stay put throughout
_REMATCHED = 20_000, 8  # blobs per camera, or frames, that refine the result
_LESSON = 2000  # blobs per camera from which the odds are learned each time
_SURE = 0.2  # chance of being a ghost, up to which a particle is used


class CameraCorrection(NamedTuple):
    """A self-calibration, with the frames that it was fitted to and judged on."""

    result: SelfCalibration
    fitted: list[int]  # frames
    judged: list[int]


def _spots(experiment: Experiment, selected: range, cleaner: Cleaner, seeding: Seeding) -> Iterator[tuple[int, Spots]]:
    """Frames spread over the selection, until they hold enough. A spot at rest, such as a glint, counts once."""
    spread = (np.arange(_MOST_FRAMES) * (np.sqrt(5) - 1) / 2 % 1 * len(selected)).astype(int)
    earlier, total, count, spots_of = None, 0, 0, spot_reader(experiment, cleaner, seeding)
    for index in dict.fromkeys(selected[i] for i in spread):
        if (found := spots_of(index)) is None:
            log.warning("passing over frame %d, which is unreadable or blank", index)
            continue
        spots = (
            [own[KDTree(old).query(own)[0] > _AT_REST] for own, old in zip(found, earlier, strict=True)]
            if earlier
            else found
        )
        if min(map(len, spots)):
            earlier, total, count = earlier or found, total + min(map(len, spots)), count + 1
            yield index, spots
        if total > _ENOUGH_SPOTS and count >= _FEWEST_FRAMES:
            return


def _rematch(experiment: Experiment, sample: Sequence[np.ndarray], fitting: Sequence[int]) -> Rematch:
    """Matches blobs as `fit` does, on images that are cleaned with the help of the cameras as first corrected."""
    grid, first = experiment.grid, list[Sequence[Camera]]()

    @functools.cache
    def prepared() -> tuple:
        survey, frames = survey_rig(sample, first[0], grid, experiment.valid), []
        rig, _ = blob_rig(first[0], grid, survey)
        for index in fitting[:: -(-len(fitting) // _REMATCHED[1])]:
            if views := views_of(survey.cleaner(experiment.read_frame(index)), rig, survey):
                frames.append(views)
            if sum(len(views[0].blobs.height) for views in frames) > _REMATCHED[0]:
                break
        return survey, frames

    def rematch(cameras: Sequence[Camera]) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
        first.append(cameras)
        survey, frames = prepared()
        if not frames:
            return None
        (rig, space), still = blob_rig(cameras, grid, survey), np.zeros((len(cameras), 2))
        lessons = frames[: 1 + _LESSON // len(frames[0][0].blobs.height)]
        odds, found = learn_odds([(views, still) for views in lessons], rig), []
        for matches in (match_blobs(views, still, rig, odds) for views in frames):
            points, has = space.to_world(matches.point), matches.blob >= 0
            used = (matches.ghost_chance < _SURE) & (has.sum(1) >= min(3, len(cameras))) & grid.contains(points)
            pixels = np.where(has[..., None], matches.table.blobs.centre[matches.blob], np.nan)
            found.append((points[used], pixels[used], matches.weight[used]))
        points, pixels, weight = map(np.concatenate, zip(*found, strict=True))
        return (points, pixels, weight / weight.mean()) if len(points) > 50 else None

    return rematch


def _attempt(
    experiment: Experiment, selected: range, cleaner: Cleaner, sample: Sequence[np.ndarray]
) -> CameraCorrection:
    frame = max(map(cleaner, sample[:: -(-len(sample) // 3)]), key=lambda own: own.spots.min())
    seeding = measure_seeding(frame.above, cleaner.valid, cleaner.region, frame.levels)
    cameras, grid = experiment.cameras, experiment.grid
    spots = dict(sorted(_spots(experiment, selected, cleaner, seeding), key=lambda frame: frame[0]))
    if not spots:
        raise InputError("no frame shows particles in every camera")
    judging = list(spots)[::-4]
    fitting = [index for index in spots if index not in judging]
    halves = [spots[index] for index in fitting], [spots[index] for index in judging]
    if not fitting:
        log.warning("there is only one frame: a quarter of the first camera's spots will judge the result")
        first, *others = spots[judging[0]]
        halves = [[np.delete(first, np.s_[::4], 0), *others]], [[first[::4], *others]]
    spots_of, middle = spot_reader(experiment, cleaner, seeding), list(spots)[len(spots) // 2]
    for place in spread_over(len(selected), 3):
        check_synchrony(selected[place], spots_of, cameras, grid)
    rematch = _rematch(experiment, sample, fitting) if fitting and seeding.contact < APART else None
    try:
        result = self_calibrate(cameras, grid, halves[0], halves[1], rematch)
    except ReconstructionError:
        _check_each_left_out(cameras, experiment, halves, middle, spots_of)
        raise
    check_synchrony(middle, spots_of, result.cameras, grid)
    return CameraCorrection(result, fitting, judging)


def _check_each_left_out(
    cameras: Sequence[Camera], experiment: Experiment, halves: tuple, index: int, spots_of: SpotReader
) -> None:
    """After a failure: corrects the others without each camera in turn, to see if that one is out of step."""
    for j in range(len(cameras) * (len(cameras) > 2)):
        fitting, judging = [[[*spots[:j], *spots[j + 1 :]] for spots in half] for half in halves]
        try:
            others = self_calibrate([*cameras[:j], *cameras[j + 1 :]], experiment.grid, fitting, judging).cameras
        except ReconstructionError:
            continue
        check_synchrony(index, spots_of, [*others[:j], cameras[j], *others[j:]], experiment.grid)


def correct_cameras(experiment: Experiment, selected: range) -> CameraCorrection:
    """On the `selected` frames, of which a quarter only judge the result.

    Until the cameras agree, particles at rest cannot be told from fixed light. A long recording loses little with
    both, and a short one may have little else; if the one way fails, the other is tried.
    """
    sample = experiment.sample(within=selected).frames
    plain = make_cleaner(
        sample, experiment.valid, looks_at_volume(experiment.cameras, experiment.grid, sample[0].shape)
    )
    failure = None
    for removes in (len(sample) >= _LONG, len(sample) < _LONG):
        try:
            cleaner = without_fixed_light(plain, sample, None, experiment.grid) if removes else plain
            return _attempt(experiment, selected, cleaner, sample)
        except OutOfStepError:
            raise
        except InputError as error:
            failure = failure or error
    assert failure is not None
    raise failure
