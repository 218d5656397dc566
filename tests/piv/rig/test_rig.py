import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile
from scipy import ndimage
from scipy.special import expit

import aipr_jax
from aipr_jax import InputError, ReconstructionError, load_experiment
from aipr_jax.calibration.disparity import CUBIC_DEGREES, cubic_terms
from aipr_jax.cli import main
from aipr_jax.geometry.epipolar import triangulate
from aipr_jax.geometry.rays import intersect
from aipr_jax.piv.rig.photographs import depth_in_name

STORED = Path(__file__).parents[2] / "stored" / "version_1"
VOLUME = aipr_jax.Grid.centred((100, 240, 300), 0.1)


def photograph_target(camera, z, *, dark, mark, radius):
    """Discs every 3 mm, unevenly lit, with noise."""
    pixels = np.indices((240, 300)).reshape(2, -1)[::-1].T
    x, y = intersect(camera, pixels, 2, np.array([0, 0, z]))[:, :2].T
    from_origin = np.maximum(abs(x - 3), abs(y + 3))
    size = radius * np.where(from_origin < 1.5, {"larger": 2.1, "missing": -1}.get(mark, 1), 1)
    ink = expit((size - np.hypot((x + 1.5) % 3 - 1.5, (y + 1.5) % 3 - 1.5)) / 0.05)
    ink += (mark == "framed") * np.exp(-(((from_origin - 1) / 0.08) ** 2)) / 3
    light = (2000 + 40 * x) * (1 - 0.8 * ink if dark else 0.15 + ink)
    return ndimage.gaussian_filter(light.reshape(240, 300), 0.5) + np.random.default_rng(z + 9).normal(
        0, 15, (240, 300)
    )


@pytest.mark.parametrize(
    ("dark", "mark", "radius"),
    [(True, "larger", 0.45), (False, "framed", 0.25), (True, "missing", 0.8), (False, None, 0.4)],
)
def test_target_images_give_the_true_camera(tmp_path, dark, mark, radius):
    (camera,), _ = aipr_jax.make_rig(VOLUME, [(28, 20)], distance=1200)
    camera, depths = camera.shifted([150, 120] - camera.project(np.zeros(3))), (-4, 0, 4)
    (tmp_path / "cam").mkdir()
    for z in depths:
        tifffile.imwrite(
            tmp_path / "cam" / f"z={z}.tif",
            photograph_target(camera, z, dark=dark, mark=mark, radius=radius).astype("u2"),
        )
    options = {"pitch": 3, "axes": ["right,down"]}
    if not mark:
        with pytest.raises(InputError, match="--origins"):
            aipr_jax.calibrate([tmp_path / "cam"], tmp_path, **options)
        for z, name in zip(depths, "cba", strict=True):  # origins go by rising depth, and depths by name
            (tmp_path / "cam" / f"z={z}.tif").rename(tmp_path / "cam" / f"{name}.tif")
        options |= {"origins": [camera.project(np.array([3.0, -3, z])) + 4 for z in depths], "depths": depths[::-1]}
    (result,) = aipr_jax.calibrate([tmp_path / "cam"], tmp_path, **options)
    points = np.random.default_rng(0).uniform(-1, 1, (200, 3)) * [9, 8, 4]
    found = aipr_jax.load_camera(result.path, VOLUME.bounds).camera.project(points - [3, -3, 0])
    assert result.fit.rms < 0.1 and abs(found - camera.project(points)).max() < 0.15


def test_the_public_target_images(recordings, tmp_path):
    (result,) = aipr_jax.calibrate([recordings / "fluidimage_tomo/calibration/cam0"], tmp_path, pitch=3)
    reference = np.loadtxt(recordings / "fluidimage_tomo/points_cam0.csv", delimiter=",", skiprows=1)
    assert (
        result.fit.rms < 0.1
        and abs(result.fit.camera.project(reference[:, :3] * [1, -1, 1]) - reference[:, 3:]).max() < 0.25
    )


def test_depths_in_names():
    names = {"-6mm_cam0": -6, "cam1_z=+2.5": 2.5, "Z-3": -3, "cal_m1p5mm": -1.5, "cam2_2cm": 20, "z_0,5": 0.5}
    assert {name: depth_in_name(Path(f"{name}.tif"), "mm") for name in names} == names
    for name in ("plane1", "cam1-6mm", "3mm_z5_6mm"):
        with pytest.raises(InputError, match="--depths"):
            depth_in_name(Path(f"{name}.tif"), "mm")


def test_outliers_are_named_and_inputs_kept(experiment, capsys, error_of):
    markers, out = experiment.parent / "cam1_markers.csv", experiment.parent / "cameras"
    table = np.loadtxt(markers, delimiter=",", skiprows=1)
    table[:, 3:] += np.random.default_rng(0).normal(0, 0.05, (len(table), 2))
    table[[0, 77], 3] += [30, -1.5]
    np.savetxt(markers, table, "%.4f", ",", header="X,Y,Z,col,row", comments="")
    main(["calibrate", str(markers), "--out", str(out)])
    printed = capsys.readouterr()
    assert "pinhole from 214 markers" in printed.out and all(str(table[i, :3].tolist()) in printed.err for i in (0, 77))
    assert printed.err.count("warning") == 1
    assert "exists" in error_of("calibrate", markers, "--out", experiment.parent, "--overwrite")


@pytest.mark.parametrize(
    "views",
    [
        [(30, 0), (30, 90), (30, 180), (30, 270)],
        [(30, 0), (10, 0), (25, 180)],
        [(20, 0), (160, 180), (20, 180), (160, 0)],
    ],
    ids=["cross", "line", "facing"],
)
@pytest.mark.long
def test_errors_of_five_pixels_that_vary_are_removed(views):
    cameras, _ = aipr_jax.make_rig(VOLUME, views, distance=3000)
    rng, half = np.random.default_rng(1), VOLUME.bounds[:, 1]
    fields = rng.normal(size=(len(views), 20, 2)) * np.array([2, 1, 0.5, 0])[CUBIC_DEGREES, None]
    fields *= 5 / np.linalg.norm(cubic_terms(VOLUME.lattice(5) / half) @ fields, axis=-1).max(1)[:, None, None]

    def spots(points, noise=0.1):
        exact = [c.project(points) + cubic_terms(points / half) @ f for c, f in zip(cameras, fields, strict=True)]
        return [own + rng.normal(0, noise, own.shape) for own in exact]

    frames = [spots(rng.uniform(-half, half, (700, 3))) for _ in range(4)]
    result, points = aipr_jax.self_calibrate(cameras, VOLUME, frames[1:], frames[:1]), 0.95 * VOLUME.lattice(4)
    assert abs(triangulate(result.cameras, np.stack(spots(points, 0), 1), points)[1]).max() < 0.15
    with pytest.raises(ReconstructionError, match="not fitted to"):
        aipr_jax.self_calibrate(
            cameras, VOLUME, frames[1:2], [[frame[j] for j, frame in enumerate(frames[: len(views)])]]
        )


@pytest.mark.parametrize("seed", range(3))
def test_cameras_that_agree_stay_where_they_are(seed):
    (cameras, _), rng = aipr_jax.make_rig(VOLUME, distance=30_000), np.random.default_rng(seed)
    clouds = rng.uniform(*VOLUME.bounds.T, (3, 150, 3))
    frames = [[camera.project(points) + rng.normal(0, 0.15, (150, 2)) for camera in cameras] for points in clouds]
    corrected, points = aipr_jax.self_calibrate(cameras, VOLUME, frames[1:], frames[:1]).cameras, VOLUME.lattice(3)
    assert max(abs(a.project(points) - b.project(points)).max() for a, b in zip(corrected, cameras, strict=True)) < 0.1


def test_selfcal_mends_an_experiment_that_check_refuses(experiment, scenes, error_of, capsys):
    folder, markers = experiment.parent, experiment.parent / "cam2_markers.csv"
    table = np.loadtxt(markers, delimiter=",", skiprows=1) + np.array([0, 0, 0, 3, -2])
    np.savetxt(markers, table, "%.4f", ",", header="X,Y,Z,col,row", comments="")
    before = {path: path.read_bytes() for path in folder.rglob("*.*")}
    assert "aipr selfcal" in error_of("check", experiment, "--out", folder / "check.png", "--method", "mlos")
    assert "is an input" in error_of("selfcal", experiment, "--out", folder, "--overwrite")
    main(["selfcal", str(experiment), "--out", str(folder.parent / "new")])
    assert all(path.read_bytes() == content for path, content in before.items())
    mended, points = load_experiment(folder.parent / "new" / "experiment.toml"), scenes[0].particles.positions
    assert (
        abs(triangulate(mended.cameras, np.stack([c.project(points) for c in scenes[0].cameras], 1), points)[1]).mean()
        < 0.05
    )
    written, released = (json.loads((own / "selfcal.json").read_text()) for own in (mended.path.parent, STORED))
    assert written.keys() >= released.keys()
    main(["check", str(mended.path), "--out", str(folder / "check.png"), "--method", "mlos"])
    assert "Frames: 3" in capsys.readouterr().out and mended.grid == scenes[0].grid


def test_init_finds_the_common_volume(stored, tmp_path, monkeypatch, error_of):
    monkeypatch.chdir(shutil.copytree(stored.parent, tmp_path / "rig"))
    cameras = [
        "--images",
        *(f"cam{j}/*.tif" for j in (1, 2, 3)),
        "--calibrations",
        *(f"cam{j}_markers.csv" for j in (1, 2, 3)),
    ]
    main(["init", "runs/a.toml", *cameras])
    assert abs(load_experiment("runs/a.toml").grid.bounds - load_experiment(stored).grid.bounds).max() < 0.05
    assert "exists" in error_of("init")
