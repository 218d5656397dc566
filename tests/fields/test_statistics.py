from dataclasses import replace

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy.signal import lfilter

from aipr_jax.cli import main
from aipr_jax.errors import InputError
from aipr_jax.geometry.tracks import Tracks
from aipr_jax.io.tracks import part_path, write_tracks
from aipr_jax.piv.results.statistics import statistics_warnings, track_statistics, write_statistics
from aipr_jax.tracking.smoothing import smooth_tracks

MIXING = np.array([[1, 0, 0], [-0.4, 0.6, 0], [0.2, 0, 0.8]])
STRESS = (MIXING @ MIXING.T)[[0, 1, 2, 0, 0, 1], [0, 1, 2, 1, 2, 2]]
BINS = 150


def store(folder, tracks, frames_a_part=100):
    for first in range(0, tracks.frame.max() + 1, frames_a_part):
        write_tracks(
            part_path(folder, first), tracks[tracks.frame // frames_a_part == first // frames_a_part], "mm", "s"
        )
    return folder


def layers(frames, each, eddy_time, eddy_share, life):
    """Layers one unit thick with a curved mean flow, unevenly seeded. A layer's particles share its eddy; the rest of a
    particle's fluctuation is its own for life. Each velocity has noise of 0.5, and says so."""
    rng, count = np.random.default_rng(0), BINS * each
    layer, frame, slot = np.arange(count) % BINS, np.arange(frames)[:, None], np.arange(count)
    generation, kept = (frame + rng.integers(life, size=count)) // life, np.exp(-1 / eddy_time)
    kicks = rng.normal(size=(frames, BINS, 3))
    kicks[1:] *= np.sqrt(1 - kept**2)
    eddies = lfilter([1], [1, -kept], kicks, axis=0)[:, layer]
    own = rng.normal(size=(generation.max() + 1, count, 3))[generation, slot]
    velocity = ((np.sqrt(eddy_share) * eddies + np.sqrt(1 - eddy_share) * own) @ MIXING.T).reshape(-1, 3)
    position = rng.random((generation.max() + 1, count, 3))[generation, slot].reshape(-1, 3) ** [1, 0.8, 1]
    velocity[:, 0] += 8 * position[:, 1] + 9 * position[:, 1] ** 2  # 7 on average
    position[:, 1] += np.tile(layer, frames)
    frame, noise = np.arange(frames).repeat(count), np.full(velocity.shape, 0.5)
    track = (generation * count + slot).ravel() if life > 1 else np.arange(len(frame))
    tracks = Tracks(track, frame, frame * 1e-9, position, velocity=velocity + rng.normal(0, noise))
    return replace(tracks, velocity_sigma=noise)


@pytest.mark.parametrize(
    "flow",
    [(60, 5, 1, 0, 1), (400, 3, 4, 0.7, 8), (10, 100, 1, 0, 1000)],
    ids=["independent samples", "eddies", "particles that stay"],
)
def test_known_statistics_and_the_cover_of_the_intervals(tmp_path, flow):
    found = track_statistics(store(tmp_path, layers(*flow)), x=[0, 1], y=np.arange(BINS + 1), z=[0, 1])
    for values, widths, truth in ((found.mean, found.mean_ci95, [7, 0, 0]), (found.stress, found.stress_ci95, STRESS)):
        assert_allclose(values.mean(axis=(0, 1, 2)), truth, atol=0.03)
        assert 0.9 <= (abs(values - truth) <= widths).mean() <= 0.99
    assert not list(statistics_warnings(found))


def test_a_recording_shorter_than_its_eddies_says_so(tmp_path):
    found = track_statistics(store(tmp_path, layers(24, 10, 30, 0.9, 8)), x=1, y=np.arange(BINS + 1), z=1)
    assert "this short recording" in next(statistics_warnings(found))


@pytest.mark.parametrize(("frames", "time", "raw_error"), [(2, 5, 2), (4, 20, 0.5), (40, 2.5, 0.08)])
def test_smoothing_neither_adds_to_the_stresses_nor_takes_from_them(tmp_path, frames, time, raw_error):
    rng, count = np.random.default_rng(1), 16000 // frames
    rate, phase = rng.normal(size=(count, 3, 8)) / time, rng.uniform(0, 7, (count, 3, 8))
    angle, frame = rate * np.arange(frames)[:, None, None, None] + phase, np.arange(frames).repeat(count)
    position = (((np.sin(angle) - np.sin(phase)) / rate).sum(-1) / 2 + rng.uniform(0, 999, (count, 3))).reshape(-1, 3)
    energy, sigma = (
        (np.cos(angle).sum(-1) / 2).var(),
        np.full(position.shape, 1.2 if frames < 40 else 1.5) * (1 + (frames == 4)),
    )
    tracks = smooth_tracks(
        Tracks(np.tile(np.arange(count), frames), frame, frame * 1.0, rng.normal(position, sigma), sigma)
    )
    found = track_statistics(store(tmp_path, tracks, 16), x=1, y=1, z=1)
    assert abs(tracks.velocity.var() / energy - 1) > raw_error
    assert abs(found.stress[..., :3].mean() / energy - 1) < 0.4 * abs(tracks.velocity.var() / energy - 1)


@pytest.fixture
def pulsing(tmp_path):
    """Double frames of an exact flow over a wall at y = 0, whose particles cross several of the thin bins."""
    rng = np.random.default_rng(2)
    middle, t = rng.random((8000, 3)) * [4, 0.1, 2], np.arange(200).repeat(40) * 0.0137
    velocity = np.c_[100 * middle[:, 1] + np.sin(2 * np.pi * (t - 0.1) / 0.5), np.full(8000, 30), 0 * t]
    frame = 2 * np.arange(200).repeat(40)
    pulses = [(np.arange(8000), frame + (s > 0), t + s, middle + s * velocity, velocity) for s in (-5e-4, 5e-4)]
    *columns, velocity = map(np.concatenate, zip(*pulses, strict=True))
    return store(tmp_path / "result", Tracks(*columns, velocity=velocity))


def test_thin_bins_by_phase(pulsing):
    options = "--x 1 --y=-0.01,0,0.01,0.03,0.1 --z 0:2:2 --period 0.5 --phases 8 --phase-zero 0.1"
    main(["statistics", str(pulsing), *options.split()])
    with xr.open_dataset(pulsing / "statistics.nc") as found:
        assert found.u_mean.dims == ("phase", "z", "y", "x") and found.uv.units == "mm^2/s^2"
        assert found.format_version == 1 and found["count"].sum() == 16000
        assert found.u_mean.isel(y=0).isnull().all()
        exact = 100 * found.y + np.sin(np.radians(found.phase)) * np.sinc(1 / 8)
        assert abs(found.u_mean - exact).isel(y=slice(1, None)).max(skipna=False) < 0.02
        assert abs(found.uu).isel(y=slice(2, None)).max() < 1e-3  # about a constant, 0.3 and more
    assert (pulsing / "statistics.png").stat().st_size > 10_000


def test_refusals(pulsing):
    (pulsing / "statistics.png").write_text("mine")
    for options, cause in [
        ({}, r"statistics\.png is not from this command"),
        ({"overwrite": True, "x": [9, 10]}, "The tracks lie in x ="),
        ({"overwrite": True, "y": [1, 0]}, "along y need two or more edges that rise"),
        ({"overwrite": True, "size": 1e-6}, "past the limit"),
        ({"overwrite": True, "phases": 4}, "need a period"),
        ({"overwrite": True, "frames": slice(500, 600)}, "only in frames 0 to 399"),
    ]:
        with pytest.raises(InputError, match=cause):
            write_statistics(pulsing, **options)
    assert (pulsing / "statistics.png").read_text() == "mine"
    assert track_statistics(pulsing).samples.shape == (2, 1, 4)
