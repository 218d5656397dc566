import json
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import aipr_jax
from aipr_jax.cli import main
from aipr_jax.piv.runs import track as track_run
from aipr_jax.synthetic.scenes import LAB
from aipr_jax.tracking import detectors

SHIFT = 0.05 * np.array([1, -2, 3])  # of `flowing`


@pytest.fixture(scope="module", autouse=True)
def _quick(hurry):
    with pytest.MonkeyPatch.context() as patch:
        hurry(patch)
        patch.setattr(track_run, "write_report", lambda *_, **__: None)
        yield


def track(experiment, out, *options):
    main(["track", str(experiment), "--out", str(out), *options])
    return pd.read_parquet(out / "tracks")


def found_and_ghosts(table, scenes):
    scores = [
        aipr_jax.match_particles(rows[["x", "y", "z"]].to_numpy(), scenes[frame].particles.positions, 0.05)
        for frame, rows in table.groupby("frame")
    ]
    return np.mean([own.found for own in scores]), np.mean([own.ghosts for own in scores])


@pytest.fixture(scope="module")
def tracked(flowing, tmp_path_factory):
    return track(flowing, out := tmp_path_factory.mktemp("tracked")), out


def test_tracks_have_the_flows_velocity_and_the_lists_their_positions(tracked, scenes):
    table, out = tracked
    assert (table.groupby("frame").size() > 0.85 * len(scenes[0].particles)).all() and table.frame.nunique() == 5
    errors = np.linalg.norm(table[["u", "v", "w"]] - SHIFT, axis=1) / 0.05
    assert np.quantile(errors, 0.9) < 0.04 and errors.max() < 1  # the rest are pairs whose spots merge
    listed = aipr_jax.read_particles(out / "particles_000002.csv").positions
    measured = table[table.frame == 2][["x_measured", "y_measured", "z_measured"]].dropna()
    assert_allclose(np.sort(listed, 0), np.sort(measured, 0), atol=1e-6)
    assert all(frame["ghost_share"] < 0.01 for frame in json.loads((out / "run.json").read_text())["frames"])


def test_a_stopped_run_resumes_to_the_same_tracks_and_keeps_its_lists(tracked, flowing, tmp_path):
    out = shutil.copytree(tracked[1], tmp_path / "out")
    shutil.rmtree(out / "tracks")
    for lost in ("links_000003.npz", "links_000004.npz", "particles_000004.csv"):
        (out / lost).unlink()
    (kept := out / "particles_000003.csv").write_text(edited := "x,y,z,intensity\n0,0,0,1\n")
    pd.testing.assert_frame_equal(track(flowing, out), tracked[0])
    assert kept.read_text() == edited and (out / "particles_000004.csv").exists()


@pytest.mark.long
def test_runs_on_parts_of_a_recording_join_their_tracks(tracked, flowing, tmp_path):
    track(flowing, tmp_path, "--frames", "3:")
    lengths = [
        table.groupby("track").size().value_counts()[5]
        for table in (track(flowing, tmp_path, "--frames", ":3"), tracked[0])
    ]
    assert lengths[0] == pytest.approx(lengths[1], rel=0.01)


def test_frames_that_have_nothing_in_common(stored, tmp_path, error_of):
    assert "too far apart in time" in error_of("track", stored, "--out", tmp_path)
    assert not (tmp_path / "tracks").exists() and len(aipr_jax.read_particles(tmp_path / "particles_000001.csv")) > 300


@pytest.mark.long
def test_a_damaged_frame_is_named_and_bridged(flowing, tmp_path, error_of):
    folder = shutil.copytree(flowing.parent, tmp_path / "in")
    (folder / "cam2" / "frame_0002.tif").write_bytes(b"II*\0")
    assert "frame_0002.tif" in error_of("track", folder / flowing.name, "--out", tmp_path / "out")
    table = pd.read_parquet(tmp_path / "out" / "tracks")
    assert 2 not in set(table.frame) and len({*table.track[table.frame == 1]} & {*table.track[table.frame == 3]}) > 280


def swirling(points):
    return 0.05 * np.array([3, -1, 0.5]) + 0.04 * np.cross([0, 0, 1], points)


@pytest.mark.long
@pytest.mark.parametrize(("frames", "pairing"), [(6, "time-resolved"), (2, "double-frame")])
def test_frames_help_each_other_in_crowded_noisy_images(frames, pairing, rig, tmp_path):
    scenes = aipr_jax.make_recording(
        *rig, replace(LAB, ppp=0.25), lambda points: SHIFT / 3 + 0.01 * np.cross([0, 0, 1], points), frames
    )
    table = track(aipr_jax.write_experiment(tmp_path, scenes), tmp_path / "out", "--pairing", pairing)
    found, ghosts = found_and_ghosts(table, scenes)
    assert found > 0.9 and ghosts < 0.01


@pytest.mark.long
def test_the_exposure_is_learned_from_the_streaks(rig, tmp_path, monkeypatch):
    exposures, carried_from = [], detectors.carried_from
    monkeypatch.setattr(detectors, "carried_from", lambda *given: exposures.append(own := carried_from(*given)) or own)
    scenes = aipr_jax.make_recording(*rig, replace(LAB, ppp=0.05, exposure=0.6), swirling, 6)
    found, ghosts = found_and_ghosts(track(aipr_jax.write_experiment(tmp_path, scenes), tmp_path / "out"), scenes)
    assert exposures[-1].exposure == pytest.approx(0.6, abs=0.1) and found > 0.88 and ghosts < 0.01
