"""What each release stored must open whole. The examples in `stored` are never made again."""

import json
import os
import runpy
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import xarray
from numpy.testing import assert_allclose

import aipr_jax
from aipr_jax import InputError

SHIFT = 0.05 * np.array([1, -0.5, 0.25])  # mm, in 0.002 s


@pytest.fixture
def old(tmp_path):
    folder = shutil.copytree(Path(__file__).with_name("stored") / "version_1", tmp_path / "old")
    for image in folder.glob("cam?/*.tif"):
        os.utime(image, ns=(0, 0))  # as they were; git keeps no times
    return folder


def test_experiment_and_cameras(old):
    experiment = aipr_jax.load_experiment(old / "experiment.toml")
    true, _ = aipr_jax.make_rig(experiment.grid, [(30, 0), (30, 120), (30, 240)], distance=3000)
    assert experiment.grid.shape == (16, 40, 48) and experiment.file.timing.dt == 0.002
    for camera, expected in zip(experiment.cameras, true, strict=True):
        assert_allclose(camera.project(experiment.grid.bounds.T), expected.project(experiment.grid.bounds.T), atol=1e-3)


def test_results_open_and_their_run_goes_on(old):
    out = old / "result"
    (volume, grid), particles = (
        aipr_jax.read_volume(out / "volume_000000.nc"),
        aipr_jax.read_particles(out / "particles_000000.csv"),
    )
    assert aipr_jax.quality(volume, aipr_jax.render_volume(particles, grid)) > 0.99 and particles.uncertainty.all()
    matches = np.loadtxt(out / "matches_000000.csv", delimiter=",", skiprows=1)
    assert_allclose(np.median(matches[:, 5:], 0), SHIFT, atol=1e-3)
    field, series = aipr_jax.read_field(out / "velocity_000000.vtkhdf"), xarray.load_dataset(out / "velocity.nc")
    assert_allclose(np.nanmedian(field.vectors, (0, 1, 2)), SHIFT / 0.002, atol=0.2)

    settings = aipr_jax.VelocitySettings(spacing=8)
    record = json.loads((out / "velocity.json").read_text())
    assert aipr_jax.velocity(old / "experiment.toml", out, settings)["pairs"] == record["pairs"]  # none is done again
    xarray.testing.assert_equal(xarray.load_dataset(out / "velocity.nc")[list(series)], series)
    assert (out / "report.html").exists()


def test_tracks_are_put_together_from_their_stored_links(old, monkeypatch):
    out = shutil.copytree(Path(__file__).with_name("stored") / "tracks_of_version_1", old / "tracked")
    monkeypatch.setattr("aipr_jax.piv.runs.track.TrackWork", None)  # no frame is tracked again
    aipr_jax.track(old / "experiment.toml", out)
    tracks, statistics = aipr_jax.read_tracks(out), xarray.load_dataset(out / "statistics.nc")
    assert len(tracks) == statistics["count"].sum() == 138
    assert_allclose(np.median(tracks.velocity, 0), SHIFT / 0.002, atol=0.2)
    assert_allclose(statistics.u_mean.mean(), SHIFT[0] / 0.002, atol=0.2)


def test_models(old):
    (variables,) = aipr_jax.load_model("aipr", old / "network.safetensors").stages
    found = aipr_jax.predict(variables, np.linspace(0, 1, 120, dtype="f").reshape(4, 5, 6))
    assert_allclose(found[1, 2, ::2], [0.144041, 0.332721, 0.242552], atol=1e-5)

    model, bars = aipr_jax.load_classifier(old / "classifier.safetensors"), np.full((2, 32, 32), 0.05, "f")
    bars[0, :, 6:26] = bars[1, :, 13:19] = 0.75
    assert model.classes == ("wide", "collapse")
    assert_allclose(aipr_jax.classify(model, bars).probabilities[:, 0], [0.989, 0.015], atol=0.005)


def test_a_checkpoint_resumes(old):
    run = runpy.run_path(str(Path(__file__).with_name("training") / "toy.py"))["run"]
    _, history = run(old / "checkpoints")
    assert history[0]["seconds"] == pytest.approx(5.527, abs=1e-3)  # the stored one's, so it did not begin again
    assert_allclose([row["loss"] for row in history], [0.69405, 0.30074, 0.27198], atol=1e-3)


def test_files_of_a_later_release_are_refused(old):
    for name, read in {
        "experiment.toml": aipr_jax.load_experiment,
        "cam1.json": aipr_jax.read_camera_file,
        "result/run.json": lambda path: aipr_jax.write_report(path.parent),
        "result/volume_000000.nc": aipr_jax.read_volume,
        "result/velocity_000000.vtkhdf": aipr_jax.read_field,
    }.items():
        if h5py.is_hdf5(path := old / name):
            with h5py.File(path, "r+") as file:
                file.attrs["format_version"] = 2
        else:
            path.write_text(path.read_text().replace('n": 1', 'n": 2', 1).replace("version = 1", "version = 2"))
        with pytest.raises(InputError, match=rf"{path.name}: format version 2 is from a newer"):
            read(path)
