"""Other people's recordings."""

import numpy as np
from scipy.spatial import KDTree

from aipr_jax import load_experiment, reconstruct_images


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
