"""The tracker on given detections, so that nothing is compiled. Lengths are pixels."""

from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose

from aipr_jax.fit.model import streaked
from aipr_jax.geometry.tracks import Tracks
from aipr_jax.io.links import FrameLinks
from aipr_jax.piv.runs.spans import spans_of
from aipr_jax.tracking.joining import numbered
from aipr_jax.tracking.linking import Detections
from aipr_jax.tracking.passes import pass_to_and_fro
from aipr_jax.tracking.selection import believed
from aipr_jax.tracking.steadying import common_offsets, shaking_variance

SIGMA = np.array([0.05, 0.05, 0.12])


def swirl(start, t):
    """A rigid rotation about z, on a stream along it."""
    turned = (start[:, 0] + 1j * start[:, 1]) * np.exp(0.04j * t)
    return np.c_[turned.real, turned.imag, start[:, 2] + 2 * t]


def jet(start, t):
    """A core that moves a particle spacing a frame, in fluid that hardly moves."""
    return start + t * np.outer(0.3 + 18 * np.exp(-(start[:, :2] ** 2).sum(1) / 30**2), [0, 0, 1])


def follow(flow, times, missed=0.0, ghosts=0.0, specks=0):
    """For each frame, the true and the found number of each believed detection; and the breaks. Ghosts are −1."""
    rng, frames = np.random.default_rng(0), []
    start, fixed = rng.uniform(-90, 90, (1000, 3)), rng.uniform(-60, 60, (specks, 3))
    for t in times:
        seen, count = np.flatnonzero(rng.random(len(start)) >= missed), int(ghosts * len(start))
        position = np.r_[flow(start[seen], t), flow(rng.uniform(-90, 90, (count, 3)), t), fixed]
        position = np.float32(position + SIGMA * rng.normal(size=position.shape))
        sigma, real = np.float32(SIGMA + 0 * position), np.full(len(position), 0.98 / (1 + ghosts), np.float32)
        frames.append((Detections(position, sigma, real, real[:, None]), np.r_[seen, np.full(count + specks, -1)]))
    box = np.array([[-1e3, 1e3]] * 3)
    detector = SimpleNamespace(
        least_gain=0.003, box=box, plan=lambda _: None, detect=lambda frame, *_: (frames[frame][0], False)
    )
    stretch = pass_to_and_fro(detector, len(frames), None, lambda _: None)
    kept = believed(stretch)
    return [(true[kept[i]], stretch.linked[i].track[kept[i]]) for i, (_, true) in enumerate(frames)], stretch.breaks


def whole_share(frames, particles):
    """Of some particles, those that have one track in all frames that show them, and no other has."""
    pairs = np.unique(np.concatenate([np.c_[own] for own in frames]), axis=0)
    alone = [np.unique(column, return_inverse=True, return_counts=True) for column in pairs.T]
    return np.isin(particles, pairs[np.all([counts[at] == 1 for _, at, counts in alone], 0), 0]).mean()


def test_gaps_are_bridged_and_ghosts_and_specks_left_out():
    frames, breaks = follow(swirl, range(10), missed=0.1, ghosts=0.3, specks=15)
    true = np.concatenate([true for true, _ in frames])
    assert not breaks and (true < 0).mean() < 0.002 and len(true) > 0.985 * 9000
    assert whole_share(frames, np.arange(1000)) > 0.98


def test_fast_and_slow_particles_side_by_side():
    start = np.random.default_rng(0).uniform(-90, 90, (1000, 3))
    fast = np.flatnonzero((jet(start, 1) - start)[:, 2] > 9)
    frames, breaks = follow(jet, range(8))
    assert not breaks and len(fast) > 40 and whole_share(frames, fast) > 0.9


@pytest.mark.parametrize(
    "times", [[0, 1, 2, 3, 4, 6, 7, 8, 9, 10], [0, 1, 2, 3, 4, 4, 5, 6, 7, 8]], ids=["dropped", "repeated"]
)
def test_all_tracks_end_at_a_wrong_time_step(times):
    frames, breaks = follow(swirl, times)
    assert breaks == {4} and not np.intersect1d(frames[4][1], frames[5][1]).size
    assert min(len(true) for true, _ in frames) > 980


def test_a_flow_that_turns_round_is_no_wrong_time_step():
    frames, breaks = follow(swirl, 8 * np.cos(np.arange(-7, 7) * 2 * np.pi / 40))
    assert not breaks and whole_share(frames, np.arange(1000)) > 0.97


@pytest.mark.parametrize("flow", [swirl, jet])
def test_shuffled_frames_give_next_to_no_tracks(flow):
    frames, _ = follow(flow, [5, 0, 7, 2, 1, 4, 3, 6])
    assert sum(len(true) for true, _ in frames) < 0.03 * 8000


def test_stretches_cover_the_frames_and_overlap_only_where_time_runs_on():
    spans = spans_of(range(2, 110), [i for i in range(119) if i != 70])
    assert [(own.start, own.stop, tracked.start, tracked.stop) for own, tracked in spans] == [
        (2, 48, 0, 51),
        (48, 71, 45, 71),
        (71, 96, 71, 99),
        (96, 110, 93, 113),
    ]


def test_a_track_keeps_its_number_from_one_stretch_to_the_next():
    rng = np.random.default_rng(0)
    start, renamed = rng.uniform(-90, 90, (200, 3)), rng.permutation(200)

    def links(frame, name, numbers, frames):
        at = np.repeat(frames, 200)
        position = np.concatenate([swirl(start, t) for t in frames]) + rng.normal(0, 0.1, (len(at), 3))
        return FrameLinks(frame, name, Tracks(np.tile(numbers, len(frames)), at, at, position))

    same = np.arange(200)
    given = (
        links(3, "a", same, [3]),
        links(4, "a", same, [4]),
        links(5, "b", renamed, [4, 5]),
        links(7, "b", renamed, [7]),
    )
    first, second, third, after_gap = (rows.track for rows in numbered(given, 1.0))
    assert len(set(first)) == 200 and (first == second).all() and (first == third).all()
    assert not np.intersect1d(first, after_gap).size


@pytest.mark.parametrize("shaking", [0.25, 0.0])
def test_the_cameras_common_shaking_is_found_but_a_jerking_flow_is_left(shaking):
    rng, angles = np.random.default_rng(0), np.radians([30, -30])
    slopes = np.array(
        [
            own
            for a in angles
            for own in ([[np.cos(a), 0, np.sin(a)], [0, 1, 0]], [[1, 0, 0], [0, np.cos(a), np.sin(a)]])
        ]
    )
    shifts, start = rng.normal(0, 0.25, (30, 4, 2)), rng.uniform(-90, 90, (300, 3))
    common, frame = shifts.reshape(30, 8) @ np.linalg.pinv(slopes.reshape(8, 3)).T, np.arange(30).repeat(300)
    rows = Tracks(
        np.tile(np.arange(300), 30), frame, frame, np.concatenate([swirl(start, t) for t in range(30)]) + common[frame]
    )
    found = common_offsets(rows, range(30), shaking_variance(shifts * shaking / 0.25, slopes))
    if shaking:
        assert np.diff(found - common, axis=0).std() < 0.1 * np.diff(common, axis=0).std()
    else:
        assert not found.any()


def test_a_streak_adds_its_covariance_to_the_spots_and_keeps_its_light():
    def covariance(sigma, tilt):
        return np.linalg.inv(np.array([[1, -tilt], [-tilt, 1]]) / np.outer(sigma, sigma))

    sigma, tilt, streak = np.array([0.7, 1.1]), 0.3, np.array([0.9, -0.5])
    *shape, dimming = streaked(sigma, tilt, streak)
    assert_allclose(covariance(*shape), covariance(sigma, tilt) + np.outer(streak, streak))
    assert_allclose(dimming**2 * np.linalg.det(covariance(*shape)), np.linalg.det(covariance(sigma, tilt)))
