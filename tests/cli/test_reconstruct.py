import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile
import xarray
from numpy.testing import assert_allclose
from PIL import Image

from aipr_jax import load_experiment, match_particles, quality, render_volume
from aipr_jax.cli import main
from aipr_jax.piv import demo
from aipr_jax.piv.results import recognition


def run(experiment, *options, method="sf-mart"):
    out = experiment.parent / "out"
    main(["reconstruct", str(experiment), "--out", str(out), "--method", method, *options])
    return out


def failure(capsys, *arguments, **options):
    with pytest.raises(SystemExit) as stop:
        run(*arguments, **options)
    assert stop.value.code == 1
    (message,) = [line for line in capsys.readouterr().err.splitlines() if line.startswith("error: ")]
    return message


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def finished(experiment):
    return [frame["index"] for frame in json.loads((experiment.parent / "out" / "run.json").read_text())["frames"]]


@pytest.mark.parametrize("method", ["sf-mart", "fit"])
def test_result_files(experiment, scenes, method):
    out, scene = run(experiment, "--frames", "1:2", method=method), scenes[1]
    assert {p.name for p in out.glob("[!.]*")} == {
        "run.json",
        "volume_000001.nc",
        "particles_000001.csv",
        "overview_000001.png",
    }
    volume = xarray.load_dataset(out / "volume_000001.nc", engine="h5netcdf")
    assert volume.intensity.dims == ("z", "y", "x") and volume.x.units == "mm" and volume.format_version == 1
    assert_allclose(volume.x[[0, -1]], [-2.975, 2.975])
    assert quality(volume.intensity.values, render_volume(scene.particles, scene.grid)) > 0.95
    table = np.genfromtxt(out / "particles_000001.csv", delimiter=",", names=True)
    assert table.dtype.names[:4] == ("x", "y", "z", "intensity")
    matches = match_particles(np.c_[table["x"], table["y"], table["z"]], scene.particles.positions, 0.05)
    assert matches.found > 0.95 and matches.ghosts < 0.03 and matches.error < 0.01
    assert finished(experiment) == [1]


def written(out):
    return [path.stat().st_mtime_ns for path in sorted(out.glob("particles_*"))]


def test_a_run_resumes_and_never_mixes_or_replaces_results_unasked(experiment, capsys, quick):
    (first,) = written(out := run(experiment, "--frames", "0"))
    before = written(run(experiment))
    assert finished(experiment) == [0, 1, 2] and before[0] == first
    message = failure(capsys, experiment, "--iterations", "3")
    assert "another iterations (10 there, 3 here)" in message and "replace all frames there (3)" in message
    assert "without --frames" in failure(capsys, experiment, "--overwrite", "--no-volume", "--frames", "2:")
    tifffile.imwrite(image := experiment.parent / "cam1" / "frame_0002.tif", tifffile.imread(image) * 2)
    for options in ((), ("--overwrite", "--frames", "0")):
        message = failure(capsys, experiment, *options)
        assert "frame 2 have changed" in message and "--overwrite --frames 2:3 " in message
    assert written(out) == before
    after = written(run(experiment, "--overwrite", "--frames", "2:3"))
    assert after[:2] == before[:2] and after[2] > before[2] and finished(experiment) == [0, 1, 2]
    run(experiment, "--overwrite", "--no-volume")
    assert min(written(out)) > after[2] and not list(out.glob("volume*"))


def test_a_long_copy_is_known_by_a_few_frames(experiment, monkeypatch):
    for folder in experiment.parent.glob("cam?"):
        for index in range(3, 60):
            shutil.copy(folder / f"frame_000{index % 3}.tif", folder / f"frame_{index:04d}.tif")
    loaded, reads = load_experiment(experiment), []
    done = {i: {"stamp": "of the original", "content": recognition.digest(loaded.read_frame(i))} for i in range(60)}
    read = type(loaded).read_frame
    monkeypatch.setattr(type(loaded), "read_frame", lambda self, index: reads.append(index) or read(self, index))
    monkeypatch.setattr(recognition, "MOST_PIXELS", 8 * loaded.valid.size)
    assert recognition.changed_frames(loaded, done, None) == [] and len(reads) <= 8
    other = {index: entry | {"content": "another"} for index, entry in done.items()}
    assert recognition.changed_frames(loaded, other, None) == list(range(60)) and len(reads) <= 16
    tifffile.imwrite(image := experiment.parent / "cam2" / "frame_0033.tif", tifffile.imread(image) + 1)
    assert recognition.changed_frames(loaded, done | {60: done[0]}, None) == [33, 60]


@pytest.mark.parametrize(
    ("command", "name"),
    [("reconstruct", name) for name in ("run.json", "particles_000001.csv", "refused_000000.png")]
    + [("velocity", name) for name in ("run.json", "velocity.json", "report.html", "velocity.nc")]
    + [("velocity", "velocity.vtkhdf.series"), ("demo", "demo.png"), ("demo", "scene/truth_000000.csv")]
    + [("train", name) for name in ("model.safetensors", "metrics.csv", "learning_curve.png")],
)
def test_a_users_own_file_is_not_replaced(stored, tmp_path, error_of, command, name):
    (mine := tmp_path / name).parent.mkdir(exist_ok=True)
    mine.write_text('{"mine": 1}')
    message = error_of(command, *[stored] * (command in ("reconstruct", "velocity")), "--out", tmp_path)
    assert name.split("/")[0] in message and mine.read_text() == '{"mine": 1}'
    assert [Path(folder, file) for folder, _, files in os.walk(tmp_path) for file in files] == [mine]


DAMAGE = {
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:5000]),
    "is blank": lambda path: tifffile.imwrite(path, tifffile.imread(path) * 0 + 7),
    "blank: it shows": lambda path: tifffile.imwrite(
        path, np.random.default_rng(0).integers(5, 8, tifffile.imread(path).shape, "u2")
    ),
    "50 columns": lambda path: tifffile.imwrite(path, tifffile.imread(path)[:, :50]),
}


@pytest.mark.parametrize("index", [0, 1])
@pytest.mark.parametrize("cause", DAMAGE)
def test_a_bad_frame_is_named_and_the_others_are_done(experiment, capsys, cause, index, quick):
    DAMAGE[cause](path := experiment.parent / "cam3" / f"frame_000{index}.tif")
    message = failure(capsys, experiment)
    assert str(path) in message and cause in message
    assert finished(experiment) == [1 - index, 2]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("voxel_size", "voxelsize", "unknown key 'voxelsize' in volume; did you mean 'voxel_size'?"),
        ('calibration = "cam2', 'callibration = "cam2', "in camera 2; did you mean 'calibration'?"),
        ('unit = "mm"', "", "'unit' is missing"),
        ("x = [-3, 3]", "x = [3, -3]", "from lower to higher"),
        ("x = [-3, 3]", "x = [30, 36]", "no camera sees the volume"),
        ("0.05", "0.00005", "past the limit of 2,147,483,647"),
        ("0.05", "0,05", "not valid TOML"),
        ("cam1/*", r"cam1\*", "write paths with /"),
        ("cam2/*", "cam1/*", "cameras 1 and 2 are given the same images"),
        ('cam4_markers.csv"', 'cam4_markers.csv"\ncrop = [0, 999, 0, 50]', "leaves its image"),
    ],
)
def test_mistakes_in_the_experiment_file(experiment, capsys, old, new, cause):
    edit(experiment, old, new)
    message = failure(capsys, experiment)
    assert str(experiment) in message and cause in message


def test_markers_in_one_plane_name_their_file(experiment, capsys):
    path = experiment.parent / "cam2_markers.csv"
    table = np.loadtxt(path, delimiter=",", skiprows=1)
    np.savetxt(path, table[table[:, 2] == table[0, 2]], delimiter=",", header="X,Y,Z,col,row")
    assert f"{path}: the markers lie in one plane" in failure(capsys, experiment)


def test_one_stack_with_crops_masks_and_windows_habits(experiment, scenes):
    folder, (rows, columns) = experiment.parent, scenes[0].images.shape[1:]
    tifffile.imwrite(folder / "all.tif", np.stack([np.hstack(s.images) for s in scenes]), photometric="minisblack")
    mask = np.ones((rows, 4 * columns), bool)
    mask[:5, columns : columns + 9] = False
    Image.fromarray(mask).save(folder / "mask.png")
    for j in range(4):
        crop = f"Crop = [0, {rows}, {j * columns}, {(j + 1) * columns}]\nexclude = [[20, 22, 30, 33]]"
        edit(experiment, f'images = "cam{j + 1}/*.tif"', f"IMAGES = '.\\all.tif'\nmask = 'mask.png'\n{crop}")
    edit(experiment, "voxel_size = 0.05", "")
    experiment.write_text(experiment.read_text(), encoding="utf-8-sig", newline="\r\n")
    loaded = load_experiment(experiment)
    assert_allclose(loaded.read_frame(2), scenes[2].images)
    assert (~loaded.valid).sum((1, 2)).tolist() == [6, 51, 6, 6] and not loaded.valid[1, 4, 8]
    assert loaded.grid == scenes[0].grid


def test_a_second_demo_keeps_edits_and_a_shorter_training_keeps_the_model(scenes, tmp_path, error_of):
    demo._store(scenes[0], scene := tmp_path / "scene")
    (scene / "experiment.toml").write_text("edited")
    (scene / "cam2" / "frame_0000.tif").unlink()
    demo._store(scenes[0], scene)
    assert (scene / "experiment.toml").read_text() == "edited" and len(list(scene.glob("cam?/*.tif"))) == 4
    for stage in "123":
        (tmp_path / "checkpoints" / f"stage_{stage}" / "10").mkdir(parents=True)
    (tmp_path / "model.safetensors").touch()
    assert "a training of 3 stages" in error_of("train", "--out", tmp_path, "--stages", "2")
