"""Finds a camera that is out of step: its image of another instant suits the other cameras better than its own."""

import functools
import itertools
from collections.abc import Callable, Sequence

import numpy as np

from aipr_jax.calibration.one_camera import Showing, agreed_by_others, showing
from aipr_jax.errors import InputError, OutOfStepError
from aipr_jax.geometry.camera import Camera
from aipr_jax.geometry.epipolar import Spots
from aipr_jax.geometry.grid import Grid
from aipr_jax.imaging.seeding import Seeding
from aipr_jax.imaging.spot_centres import find_spots
from aipr_jax.piv.cleaning import Cleaner
from aipr_jax.piv.recording import Experiment

_LAGS = (-1, 1, -2, 2)  # frames
MOVED = 0.35  # pixels by which a camera must seem to have moved, for a slow flow to be the reason
_MORE = 1.3  # times as many particles that another frame must show
_NEARER = 0.3  # or as many, at this share of the offset

SpotReader = Callable[[int], Spots | None]


def spot_reader(experiment: Experiment, cleaner: Cleaner, seeding: Seeding) -> SpotReader:
    """From a frame's place to each camera's (n, 2) spots, the brightest first. None if it is absent, bad or blank."""

    def read(index: int) -> Spots | None:
        if not 0 <= index < len(experiment.frames):
            return None
        try:
            frame = cleaner(experiment.read_frame(index))
        except InputError:
            return None
        spots = find_spots(frame.above, cleaner.valid, frame.levels, seeding)
        return spots if min(map(len, spots)) else None

    return functools.lru_cache(8)(read)


def _suits_better(other: Showing, own: Showing, shaking: float) -> bool:
    """In a smooth flow a frame of another instant looks like a moved camera, and only the offset gives it away."""
    if other.shown > _MORE * own.shown + 2 * np.sqrt(max(other.shown, 0)):
        return other.is_clear
    off, other_off = np.linalg.norm(own.offset), np.linalg.norm(other.offset)
    return bool(
        other.is_clear and other.shown > 0.9 * own.shown and max(other_off, shaking, _NEARER * MOVED) < _NEARER * off
    )


def check_synchrony(
    index: int, spots_of: SpotReader, cameras: Sequence[Camera], grid: Grid, shaking: float = 0.0
) -> None:
    """Raises `OutOfStepError` if a camera is up to two frames out of step at frame `index`. It takes three cameras.

    Args:
        index: the frame's place in the sequence.
        spots_of: from `spot_reader`.
        cameras: of which all others than the one at fault must agree.
        grid: where the particles are.
        shaking: pixels by which the cameras move from frame to frame anyway.
    """
    if len(cameras) < 3 or (spots := spots_of(index)) is None:
        return

    @functools.cache
    def points(frame: int, j: int) -> np.ndarray:
        return agreed_by_others(cameras, spots_of(frame) or (), grid, j)

    own = [showing(camera, spots[j], points(index, j)) for j, camera in enumerate(cameras)]
    found = []
    for j, lag in itertools.product(range(len(cameras)), _LAGS):
        # At a recording's ends, and where a frame was dropped, only one of the two instants is on film.
        for theirs, its in ((index, index + lag), (index - lag, index)):
            if spots_of(theirs) and (shown := spots_of(its)):
                other = showing(cameras[j], shown[j], points(theirs, j))
                if _suits_better(other, own[j], shaking):
                    found.append((other.shown / (1 + np.linalg.norm(other.offset)), j, theirs, its))
    if found:
        _, j, theirs, its = max(found)
        lag = its - theirs
        raise OutOfStepError(
            f"camera {j + 1} is {abs(lag)} frame{'s' * (abs(lag) > 1)} {'ahead of' if lag < 0 else 'behind'} the "
            f"others: what they show in frame {theirs}, it shows in frame {its}. Renumber its files so that "
            "frames of one number are of one instant; a calibration cannot correct this"
        )
