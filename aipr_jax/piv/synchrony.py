"""Finds a camera that is out of step: its image of another instant suits the other cameras better than its own."""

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

    return read


def _suits_better(other: Showing, own: Showing, shaking: float) -> bool:
    """In a smooth flow a frame of another instant looks like a moved camera, and only the offset gives it away."""
    if other.count > _MORE * own.count + 2 * np.sqrt(max(other.count, 0)):
        return other.is_clear
    off, other_off = np.linalg.norm(own.offset), np.linalg.norm(other.offset)
    return bool(
        other.is_clear and other.count > 0.9 * own.count and max(other_off, shaking, _NEARER * MOVED) < _NEARER * off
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
    points = [agreed_by_others(cameras, spots, grid, j) for j in range(len(cameras))]
    own = [showing(*each) for each in zip(cameras, spots, points, strict=True)]
    found = [
        (other.count, j, lag)
        for lag in _LAGS
        if (others := spots_of(index + lag)) is not None
        for j, camera in enumerate(cameras)
        if _suits_better(other := showing(camera, others[j], points[j]), own[j], shaking)
    ]
    if found:
        _, j, lag = max(found)
        raise OutOfStepError(
            f"camera {j + 1} is {abs(lag)} frame{'s' * (abs(lag) > 1)} {'ahead of' if lag < 0 else 'behind'} the "
            f"others: what they show in frame {index}, it shows in frame {index + lag}. Renumber its files so that "
            "frames of one number are of one instant; a calibration cannot correct this"
        )
