import numpy as np
import pytest

from aipr_jax.errors import OutOfStepError
from aipr_jax.io.sequences import Timeline
from aipr_jax.piv.synchrony import SpotReader, check_synchrony

FRAMES = 8


def reader(frames):
    return SpotReader(frames.__getitem__, Timeline(list(range(len(frames))), False), [None] * 4)


def named(rig, speed, shifts, lag=0):
    """What is said of each frame, where camera 2 shows the instant `lag` frames on."""
    (cameras, grid, _), rng, said = rig, np.random.default_rng(0), []
    points = rng.uniform(*grid.bounds.T, (200, 3))
    frames = [
        [
            camera.project(points + (t + lag * (j == 1)) * np.array(speed))
            + shifts[t, j]
            + rng.normal(0, 0.1, (200, 2))
            for j, camera in enumerate(cameras)
        ]
        for t in range(FRAMES)
    ]
    for index in range(FRAMES):
        try:
            check_synchrony(index, reader(frames), cameras, grid)
        except OutOfStepError as error:
            said.append(str(error).split(" the others")[0])
    return said


@pytest.mark.parametrize(("lag", "words"), [(-1, "camera 2 is 1 frame behind"), (1, "camera 2 is 1 frame ahead of")])
def test_the_camera_and_its_lag_are_named_in_every_frame(rig, lag, words):
    assert named(rig, [0.05, 0.02, 0], np.zeros((FRAMES, 4, 2)), lag) == [words] * FRAMES


def test_a_bump_or_shaking_in_a_still_fluid_is_not_taken_for_it(rig):
    bump = np.zeros((FRAMES, 4, 2))
    bump[4:, 1] = 2, 1
    assert not named(rig, [0, 0, 0], bump)
    assert not named(rig, [0, 0, 0], np.random.default_rng(1).normal(0, 0.25, (FRAMES, 4, 2)))
