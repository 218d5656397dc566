"""Other people's recordings, through the experiment files of the manual."""

import re
from pathlib import Path

import numpy as np
import pytest
from scipy.spatial import KDTree

from aipr_jax import ReconstructionError, load_experiment, reconstruct_images, selfcal


def particles_of(experiment, frame, cameras=None, **options):
    images, cameras = experiment.read_frame(frame), cameras or experiment.cameras
    return reconstruct_images(
        images, cameras, experiment.grid, valid=experiment.valid, volume=False, **options
    ).particles


def test_image_splitter_and_its_shifted_control(recordings, tmp_path):
    manual = (Path(__file__).parents[2] / "docs" / "real-recording.md").read_text(encoding="utf-8")
    (tmp_path / "splitter.toml").write_text(re.search("```toml\n(.*?)```", manual, re.DOTALL)[1])
    for name in ("img", "cal", "parameters"):
        (tmp_path / name).symlink_to(recordings / "openptv_splitter" / name)
    with pytest.raises(ReconstructionError, match="aipr selfcal"):
        particles_of(load_experiment(tmp_path / "splitter.toml"), 3)
    selfcal(tmp_path / "splitter.toml", tmp_path / "corrected")
    experiment = load_experiment(tmp_path / "corrected" / "experiment.toml")
    strict = np.loadtxt(recordings / "openptv_splitter/selfcal/particles_1000004.csv", delimiter=",", skiprows=1)[:, 4:]
    found = particles_of(experiment, 3)
    assert 2000 < len(found) < 6000
    pixels = np.concatenate([camera.project(found.positions) for camera in experiment.cameras], 1)
    assert (KDTree(pixels).query(strict)[0] / 2 < 1).mean() > 0.85
    shifted = [c.shifted(12 * np.array([np.cos(2.2 * j), np.sin(2.2 * j)])) for j, c in enumerate(experiment.cameras)]
    for check_cameras in (True, False):
        with pytest.raises(ReconstructionError, match="cameras disagree"):
            particles_of(experiment, 3, shifted, check_cameras=check_cameras)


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
