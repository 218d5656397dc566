import json
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.transform import Rotation

from aipr_jax.errors import InputError
from aipr_jax.geometry.tracks import Tracks
from aipr_jax.tracking.smoothing import Smoothing, choose_smoothing, smooth_tracks
from aipr_jax.tracking.smoothing_filter import Paths, log_likelihoods, motion_model, smooth, surprises

KINDS = ("position", "velocity", "acceleration")
DEPTH = Rotation.from_rotvec([0.5, -0.6, 0.2]).as_matrix()  # its last row is the direction of most noise
DT = 2e-3


def waves(rng, count, frames, time, speed):
    """Tracks whose velocities are sums of cosines that change over `time` frames, with their exact derivatives."""
    time, speed = (np.broadcast_to(own, count)[:, None, None] for own in (time, speed))
    rate, phase = rng.normal(size=(count, 3, 8)) / time, rng.uniform(0, 7, (count, 3, 8))
    angle, frame = rate * np.arange(frames)[:, None, None, None] + phase, np.arange(frames).repeat(count)
    terms = (np.sin(angle) - np.sin(phase)) / rate, np.cos(angle) / DT, -rate * np.sin(angle) / DT**2
    exact = {kind: (speed / 2 * own).sum(-1).reshape(-1, 3) for kind, own in zip(KINDS, terms, strict=True)}
    return Tracks(np.tile(np.arange(count), frames), frame, frame * DT, **exact)


def measure(rng, truth, scale=1.0):
    noise = scale * (rng.normal(size=(len(truth), 3)) * [0.03, 0.04, 0.12]) @ DEPTH
    return Tracks(truth.track, truth.frame, truth.t, truth.position + noise)


def rms(values):
    return np.sqrt(np.mean(np.square(values)))


def error(found, truth, kind, rows=slice(None)):
    return rms((getattr(found, kind) - getattr(truth, kind))[rows])


def over_sigma(found, truth, kind, rows=slice(None)):
    return rms(((getattr(found, kind) - getattr(truth, kind)) / getattr(found, f"{kind}_sigma"))[rows])


@pytest.fixture(scope="module")
def turbulent():
    rng = np.random.default_rng(0)
    truth = waves(rng, 120, 24, 7, 1.0)
    raw = measure(rng, truth)
    return truth, raw, choose_smoothing(raw)


def test_the_filter_is_the_gaussian_process():
    """Against dense algebra on a covariance that is integrated from Matérn's, with uneven steps and a gap."""
    t, noise, memory = np.array([0, 1, 2, 4.5, 5.5, 6.5, 7.5]), np.array([1, 2, 1, 3, np.inf, 1, 2]) / 10, 2.0
    value, fine = np.array([0, 0, 0.7, 2, 0, 9, 11]), np.arange(0.005, 7.5, 0.01)
    lag, since = abs(np.r_[fine, t][:, None] - np.r_[fine, t]) / memory, np.maximum(t[:, None] - fine, 0)
    operator = np.block(
        [[since / 100, np.zeros((7, 7))], [(since > 0) / 100, np.zeros((7, 7))], [0 * since, np.eye(7)]]
    )
    line = np.r_[np.c_[t**0, t], np.c_[0 * t, t**0], np.zeros((7, 2))]
    prior = 0.5 * operator @ ((1 + lag) * np.exp(-lag)) @ operator.T + 1e6 * line @ line.T
    seen = np.flatnonzero(np.isfinite(noise))
    marginal = prior[np.ix_(seen, seen)] + np.diag(noise[seen])
    gain, inverse = np.linalg.solve(marginal, prior[seen]).T, np.linalg.inv(marginal)

    paths = Paths(value[:, None], noise[:, None], np.array([[0, 0, 0, 1, 0, 0, 0]]).T)
    given = paths, motion_model(np.array([1, 2.5]), memory), np.full((7, 1), 0.5)
    found = smooth(*given)
    assert_allclose(found.state[..., 0].T.ravel(), gain @ value[seen], atol=2e-3)
    assert_allclose(found.variance[..., 0].T.ravel(), np.diag(prior - gain @ prior[seen]), rtol=2e-3)
    assert_allclose(surprises(*given)[seen, 0], (inverse @ value[seen]) ** 2 / np.diag(inverse), atol=0.01)
    logdets = np.linalg.slogdet(marginal)[1] - np.linalg.slogdet(marginal[:2, :2])[1]
    assert_allclose(log_likelihoods(*given).sum(), -(value[seen] @ inverse @ value[seen] + logdets) / 2, atol=0.01)


def test_noise_is_measured_along_its_own_axes_and_the_sigmas_hold(turbulent):
    truth, raw, smoothing = turbulent
    assert_allclose(smoothing.noise, [0.03, 0.04, 0.12], rtol=0.08)
    assert abs(np.dot(smoothing.axes[2], DEPTH[2])) > 0.995
    found = smooth_tracks(raw, smoothing)
    assert_array_equal(found.measured, raw.position)
    assert [over_sigma(found, truth, kind) for kind in KINDS[:2]] == pytest.approx([1, 1], abs=0.2)
    assert 0.6 < over_sigma(found, truth, "acceleration") < 1.1  # cosines are smoother than the model expects
    differences = np.gradient(raw.position.reshape(24, -1, 3), DT, axis=0).reshape(-1, 3)
    assert error(found, truth, "velocity") < 0.5 * rms(differences - truth.velocity)
    assert error(found, truth, "acceleration") < 0.25 * rms(truth.acceleration)
    assert Smoothing.from_json(json.loads(json.dumps(smoothing.to_json()))) == smoothing


def test_neither_order_nor_company_matters(turbulent):
    _, raw, smoothing = turbulent
    rows = np.random.default_rng(1).permutation(np.flatnonzero(raw.track % 3 == 0))
    alone, together = smooth_tracks(raw[rows], smoothing), smooth_tracks(raw, smoothing)[rows]
    for name, values in together.arrays().items():
        assert_allclose(getattr(alone, name), values, rtol=1e-5, atol=1e-7 * abs(values).max())


def test_outliers_and_gaps_do_not_spoil_a_track(turbulent):
    truth, raw, smoothing = turbulent
    wrong = (raw.frame == raw.track % 24) | ((raw.track < 20) & (raw.frame == raw.track % 24 + 2))
    bridged = raw.frame == (raw.track + 12) % 24
    sigma = np.where(bridged[:, None], np.inf, np.full((len(raw), 3), 0.05))
    spoilt = replace(raw, position=raw.position + (2 * wrong + 50 * bridged)[:, None], position_sigma=sigma)
    kept = raw.frame != (raw.track + 7) % 24
    found, clean = smooth_tracks(spoilt[kept], smoothing), smooth_tracks(raw, smoothing)
    assert error(found, truth[kept], "velocity") < 1.5 * error(clean, truth, "velocity")
    assert over_sigma(found, truth[kept], "position", (wrong | bridged)[kept]) < 1.3
    assert_array_equal(np.isnan(found.measured[:, 0]), bridged[kept])


def test_the_two_sides_of_a_jump_or_a_long_gap_are_smoothed_apart(turbulent):
    truth, raw, smoothing = turbulent
    later = raw.frame > 4 + raw.track % 14
    jumps, pauses = later & (raw.track % 2 == 0), later & (raw.track % 2 == 1)
    found = smooth_tracks(replace(raw, position=raw.position + 20 * jumps[:, None], t=raw.t + 100 * pauses), smoothing)
    apart = smooth_tracks(replace(raw, track=raw.track + 1000 * later), smoothing)
    assert error(found, apart, "velocity") < 1e-3 * error(apart, truth, "velocity")


def test_a_particle_unlike_the_sample_is_followed(turbulent):
    """At rest, and then swept up as by a jet."""
    frame, rng = np.arange(60), np.random.default_rng(2)
    late = np.maximum(frame - 30, 0) * 0.6
    path = np.c_[20 * (late - np.sin(late)), 0 * late, 0 * late]
    truth = Tracks(0 * frame, frame, frame * DT, path, velocity=np.c_[12 * (1 - np.cos(late)), path[:, 1:]] / DT)
    found = smooth_tracks(measure(rng, truth), turbulent[2])
    assert error(found, truth, "velocity", slice(0, 24)) * DT < 0.04
    assert error(found, truth, "velocity", slice(24, None)) * DT < 0.4


def test_calm_and_violent_tracks_side_by_side_with_stated_sigmas():
    rng, fast = np.random.default_rng(3), np.arange(120) < 20
    truth = waves(rng, 120, 20, np.where(fast, 2, 30), np.where(fast, 3, 0.05))
    stated = rng.choice([0.1, 1.0], (len(truth), 1))
    raw = replace(measure(rng, truth, np.hypot(stated, 0.3)), position_sigma=7 * stated.repeat(3, 1))
    found = smooth_tracks(raw)
    assert error(found, truth, "velocity", ~fast[truth.track]) * DT < 0.015  # central differences: 0.05
    assert error(found, truth, "velocity", fast[truth.track]) * DT < 0.12
    for rows in (stated[:, 0] < 1, stated[:, 0] == 1, fast[truth.track]):
        assert over_sigma(found, truth, "position", rows) == pytest.approx(1, abs=0.2)


def test_errors_that_last_are_known_from_their_sigmas(turbulent):
    truth, rng = turbulent[0][turbulent[0].track < 50], np.random.default_rng(7)
    white = rng.normal(0, 0.05, (26, 50, 3))
    lasting = (white[:-2] + 2 * white[1:-1] + white[2:]).reshape(-1, 3) / np.sqrt(6)
    raw = Tracks(truth.track, truth.frame, truth.t, truth.position + lasting, np.full(lasting.shape, 0.05))
    assert 0.8 < over_sigma(smooth_tracks(raw, choose_smoothing(raw, least_factor=1)), truth, "velocity") < 1.5


@pytest.mark.parametrize("spread", [0, 0.1])
def test_uniform_acceleration_is_unbiased_to_the_ends(spread):
    rng, frame, track = np.random.default_rng(4), np.arange(10).repeat(150), np.tile(np.arange(150), 10)
    pull, t = ([0, -0.2, 0] + spread * rng.normal(size=(150, 3)))[track], frame[:, None] * 1.0
    found = smooth_tracks(measure(rng, Tracks(track, frame, t[:, 0], t + pull * t**2 / 2)))
    for rows in (frame == 0, frame == 5, frame == 9):
        assert np.sum(found.acceleration[rows] * pull[rows]) / np.sum(pull[rows] ** 2) == pytest.approx(1, abs=0.01)
        assert abs((found.velocity - 1 - pull * t)[rows].mean(axis=0)).max() < 0.01


def test_a_long_track_has_no_seams(turbulent):
    rng = np.random.default_rng(5)
    truth = waves(rng, 1, 1000, 7, 1.0)
    raw = measure(rng, truth)
    whole, middle = smooth_tracks(raw, turbulent[2]), smooth_tracks(raw[250:750], turbulent[2])
    assert abs((whole.velocity[300:700] - middle.velocity[50:-50]) / whole.velocity_sigma[300:700]).max() < 0.05


def test_short_tracks_give_what_they_support(turbulent):
    _, raw, smoothing = turbulent
    found = smooth_tracks(raw[raw.frame <= raw.track % 3], smoothing)
    assert_array_equal(np.isfinite(found.velocity[:, 0]), found.track % 3 > 0)
    assert_array_equal(np.isfinite(found.acceleration[:, 0]), found.track % 3 > 1)
    assert len(smooth_tracks(raw[:0])) == 0

    pairs = raw[raw.frame < 2]
    found = smooth_tracks(replace(pairs, position_sigma=np.full((240, 3), 0.1)))
    assert_allclose(found.velocity, np.tile(pairs.position[120:] - pairs.position[:120], (2, 1)) / DT)
    assert_allclose(found.velocity_sigma, 0.1 * np.sqrt(2) / DT, rtol=1e-3)
    assert np.isnan(found.acceleration).all() and smooth_tracks(pairs).velocity_sigma is None
    with pytest.raises(InputError, match="track 0 has two rows at one time, in frame 0"):
        smooth_tracks(raw[[0, 0, 1]])


def test_exact_tracks_in_a_plane_stay_exact():
    truth = waves(np.random.default_rng(6), 20, 12, 7, 1.0)
    found = smooth_tracks(Tracks(truth.track, truth.frame, truth.t, truth.position * [1, 1, 0] + 1000))
    assert rms(found.velocity - truth.velocity * [1, 1, 0]) < 0.002 * rms(truth.velocity)
    assert (found.velocity_sigma > 0).all()
