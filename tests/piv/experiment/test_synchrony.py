import re
import tomllib

import numpy as np
import pytest

from aipr_jax.errors import OutOfStepError
from aipr_jax.io.sequences import FrameNumbering, match_frames
from aipr_jax.piv.experiment.schema import CameraTable
from aipr_jax.piv.experiment.synchrony import SpotReader, check_synchrony

FRAMES = 8


def reader(frames):
    return SpotReader(frames.__getitem__, FrameNumbering(list(range(len(frames))), False), [None] * 4)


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
    for seed in range(1, 4):
        assert not named(rig, [0, 0, 0], np.random.default_rng(seed).normal(0, 0.25, (FRAMES, 4, 2)))


@pytest.mark.parametrize(
    ("instants", "stated", "first_number"),
    [
        ([1, 2, 3, 4, 5, 6, 7, 8], None, 0),
        ([-2, -1, 0, 1, 2, 3, 4, 5], None, 0),
        ([0, 1, 2, 4, 5, 6, 7, 8], None, 0),  # a frame was dropped
        ([0, 1, 2, 2, 3, 4, 5, 6], None, 0),  # or stored twice
        ([1, 2, 3, 5, 6, 7, 8, 9], {0: -1}, 0),
        ([3, 4, 5, 6, 7, 8, 9, 10], None, 3),  # the counters were right, and the places are not
    ],
)
def test_the_advised_offset_brings_the_camera_into_step(rig, instants, stated, first_number):
    (cameras, grid, _), points = rig, np.random.default_rng(0).uniform(*rig[1].bounds.T, (200, 3))
    files = [{(n, 0, ""): n for n in range(FRAMES)}] * 4
    files[1] = {(n, 0, ""): t for n, t in enumerate(instants, first_number)}
    shown, timeline = match_frames(files, offsets := [None, stated, None, None])
    frames = [
        [c.project(points + np.array([0.1, 0.05, 0]) * t) for c, t in zip(cameras, own, strict=True)] for own in shown
    ]
    with pytest.raises(OutOfStepError, match="camera 2") as error:
        check_synchrony(4, SpotReader(frames.__getitem__, timeline, offsets), cameras, grid)
    advice = tomllib.loads(re.search("State (.*?) in ", str(error.value))[1])
    offsets[1] = CameraTable(images="a", calibration="b", **advice).offsets
    assert match_frames(files, offsets)[0] == [(t,) * 4 for t in range(FRAMES) if t in instants]


@pytest.mark.parametrize("speed", [0.02, 0.5])
def test_two_cameras_tell_whether_numbers_or_places_match(rig, speed):
    (cameras, grid, _), points = rig, np.random.default_rng(0).uniform(*rig[1].bounds.T, (200, 3))
    timeline = match_frames([{(n, 0, ""): n for n in range(first, first + 4)} for first in (17, 20)])[1]

    def check(lag):
        frames = [
            [cameras[j].project(points + np.array([speed, 0, 0]) * (t + lag * j)) for j in (0, 1)] for t in range(4)
        ]
        check_synchrony(0, SpotReader(frames.__getitem__, timeline, [None] * 2), cameras[:2], grid)

    check(0)
    with pytest.raises(OutOfStepError, match="offset = -3 in camera 2"):
        check(3)
