"""Other people's recordings."""

import numpy as np
import pytest
from scipy.spatial import KDTree

from aipr_jax import load_experiment, read_tracks, reconstruct_images, track
from aipr_jax.cli import main


def particles_of(experiment, frame, cameras=None, **options):
    images, cameras = experiment.read_frame(frame), cameras or experiment.cameras
    return reconstruct_images(
        images, cameras, experiment.grid, valid=experiment.valid, volume=False, **options
    ).particles


def test_sparse_three_camera_recording(recordings, tmp_path):
    folder = recordings / "myptv_example"
    text = "".join(
        f'[[camera]]\nimages = "{folder}/Images_cam{j}/*.tif"\ncalibration = "{folder}/cam{j}"\n' for j in (1, 2, 3)
    )
    (tmp_path / "e.toml").write_text(text + '[volume]\nunit = "mm"\nx = [0, 70]\ny = [-3, 70]\nz = [-55, 30]\n')
    found = particles_of(load_experiment(tmp_path / "e.toml"), 0)
    authors = np.loadtxt(folder / "particles")
    assert len(found) <= 150
    assert (KDTree(found.positions).query(authors[authors[:, -1] == 0, :3])[0] < 0.3).mean() >= 0.85


@pytest.mark.long
def test_tracks_in_the_cavity(recordings, tmp_path):
    main(["selfcal", str(recordings / "openptv_cavity/experiment.toml"), "--out", str(tmp_path)])
    track(tmp_path / "experiment.toml", tmp_path / "result", pairing="time-resolved")
    table = read_tracks(tmp_path / "result").to_pandas().dropna(subset="x_measured")
    assert table[table.groupby("track").x.transform("size") >= 4].groupby("frame").size().min() >= 700
