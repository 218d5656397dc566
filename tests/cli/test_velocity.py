import json
import shutil
import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import h5py
import jax
import numpy as np
import pytest
import tifffile
import xarray
from numpy.testing import assert_allclose

import aipr_jax
from aipr_jax.cli import main
from aipr_jax.learned.model import save_model
from aipr_jax.synthetic.scenes import photograph
from aipr_jax.velocimetry.neighbours import particle_spacing

SHIFT = 0.05 * np.array([1, -2, 3])
MLOS = "--method", "mlos", "--pairing", "time-resolved"


@pytest.fixture(scope="module")
def stored(flowing):
    return flowing


def run(experiment, *options, out="out"):
    main(["velocity", str(experiment), "--out", str(experiment.parent / out), *options])
    return xarray.load_dataset(experiment.parent / out / "velocity.nc", engine="h5netcdf")


@pytest.fixture(scope="module")
def whole(stored, tmp_path_factory, hurry):
    """An experiment with all its results in `out`."""
    experiment = shutil.copytree(stored.parent, tmp_path_factory.mktemp("whole") / "e") / stored.name
    with pytest.MonkeyPatch.context() as patch:
        hurry(patch)
        run(experiment, *MLOS)
    return experiment


@pytest.fixture(scope="module")
def unbroken(whole):
    return xarray.load_dataset(whole.parent / "out" / "velocity.nc", engine="h5netcdf")


def copy_without_times(folder, target):
    return shutil.copytree(folder, target, copy_function=shutil.copyfile) / "experiment.toml"


def times(out, pattern):
    return [path.stat().st_mtime_ns for path in sorted(out.glob(pattern))]


def record_of(experiment, name="velocity.json"):
    return json.loads((experiment.parent / "out" / name).read_text())


def test_velocity_has_signs_units_and_a_report(experiment, error_of):
    experiment.write_text(experiment.read_text() + '[timing]\ndt = 0.002\npairing = "Double Frame"\n')
    out = experiment.parent / "<b>out"
    main(["reconstruct", str(experiment), "--out", str(out), "--frames", "0"])
    written = (out / "particles_000000.csv").stat().st_mtime_ns
    data = run(experiment, out=out.name)
    assert (out / "particles_000000.csv").stat().st_mtime_ns == written
    assert data.u.dims == tuple("tzyx") and data.u.units == "mm/s" and data.vorticity_z.units == "1/s"
    assert data.first_frame.values.tolist() == [0, 2] and data.flag.flag_meanings == "measured rejected filled masked"
    assert_allclose([data[f"{name}_mean"].median() for name in "uvw"], [25, -50, 75], atol=0.2)
    assert_allclose(aipr_jax.read_field(out / "velocity_000002.vtkhdf").vectors[..., 1], data.v[1])
    matches = np.loadtxt(out / "matches_000000.csv", delimiter=",", skiprows=1)
    first, second = (
        aipr_jax.read_particles(out / f"particles_00000{i}.csv").positions[matches[:, i].astype(int)] for i in (0, 1)
    )
    assert_allclose(second - first, matches[:, 5:], atol=1e-5)
    page = (out / "report.html").read_text(encoding="utf-8")
    assert "<b>out" not in page and page.count("<img") == page.count('src="data:') == 9
    (out / "report.html").write_text("mine")
    assert "report.html would be replaced" in error_of("report", out)


def test_without_dt_it_is_a_displacement(unbroken):
    assert unbroken.quantity == "displacement" and unbroken.w.units == "mm/frame"
    assert unbroken.handedness == "right" and (unbroken.time_steps == 1).all()
    assert_allclose([unbroken[name].median() for name in "uvw"], SHIFT, atol=0.005)


def test_parts_add_up_and_other_settings_are_refused(experiment, unbroken, error_of, quick):
    assert run(experiment, *MLOS, "--frames", "2:").first_frame.values.tolist() == [2, 3]
    (experiment.parent / "out" / "velocity_000003.vtkhdf").unlink()
    assert run(experiment, "--pairing", "time-resolved").identical(unbroken)
    assert "another spacing" in error_of(
        "velocity", experiment, "--out", experiment.parent / "out", *MLOS, "--spacing", "12"
    )
    out = experiment.parent / "out"
    volumes, fields = times(out, "volume_*"), times(out, "velocity_*")
    assert run(experiment, *MLOS, "--frames", "0", "--overwrite").identical(unbroken)
    assert np.greater(times(out, "velocity_*"), fields).tolist() == [True, False, False, False]
    for other in (("--spacing", "12"), ("--method", "sf-mart")):
        assert "without --frames" in error_of(
            "velocity", experiment, "--out", out, "--frames", "0", "--overwrite", *other
        )
    assert times(out, "volume_*") == volumes and len(times(out, "velocity_*")) == 4


def test_a_copy_is_known_by_its_content_and_a_changed_frame_costs_its_own_pairs(
    whole, unbroken, tmp_path, error_of, quick
):
    experiment, out = copy_without_times(whole.parent, tmp_path / "e"), tmp_path / "e" / "out"
    (tmp_path / "e" / "cam1").rename(tmp_path / "e" / "left")
    experiment.write_text(experiment.read_text().replace("cam1/", "left/"))
    volumes, fields = times(out, "volume_*"), times(out, "velocity_*")
    assert run(experiment, *MLOS).identical(unbroken) and times(out, "velocity_*") == fields
    tifffile.imwrite(image := tmp_path / "e" / "cam2" / "frame_0004.tif", tifffile.imread(image) + 1)
    assert "--overwrite --frames 3:5 " in error_of("velocity", experiment, "--out", out, *MLOS)
    assert run(experiment, *MLOS, "--overwrite", "--frames", "3:5").sizes["t"] == 4
    assert times(out, "volume_*")[:4] == volumes[:4] and times(out, "velocity_*")[:3] == fields[:3]
    assert times(out, "volume_*")[4] > volumes[4] and times(out, "velocity_*")[3] > fields[3]


def test_a_copy_of_the_first_releases_folder_is_known_by_its_particles(tmp_path, error_of, quick):
    experiment = copy_without_times(Path(__file__).parents[1] / "stored" / "version_1", tmp_path / "e")
    fields = times(out := tmp_path / "e" / "result", "velocity_*")
    assert run(experiment, "--spacing", "8", out="result").sizes["t"] == 1 and times(out, "velocity_*") == fields
    tifffile.imwrite(image := tmp_path / "e" / "cam2" / "frame_0001.tif", tifffile.imread(image)[::-1])
    assert "frame 1 have changed" in error_of("velocity", experiment, "--out", out, "--spacing", "8")


def test_velocity_goes_on_with_the_users_model(experiment, error_of, quick):
    shipped, out = aipr_jax.load_model("aipr"), experiment.parent / "out"
    save_model(
        mine := replace(shipped, stages=jax.tree.map(lambda a: a * 1.001, shipped.stages)), path := out.parent / "m"
    )
    main(["reconstruct", str(experiment), "--out", str(out), "--method", "aipr", "--model", str(path), "--frames", "0"])
    path.unlink()
    options = "--frames", "0", "--technique", "tracking"
    assert run(experiment, *options).sizes["t"] == 1
    assert record_of(experiment)["settings"]["reconstruction"]["model"] == mine.checksum != shipped.checksum
    (copy,) = out.glob("model_*")
    assert f"--model {copy}" in error_of("reconstruct", experiment, "--out", out, "--method", "aipr")
    copy.unlink()  # as in a folder of the first release
    assert run(experiment, *options).sizes["t"] == 1
    assert "the same --model" in error_of("velocity", experiment, "--out", out, *options[2:])


@pytest.mark.parametrize(("route", "apart"), [(["--no-tracks"], 0.8), pytest.param([], 0.5, marks=pytest.mark.long)])
def test_a_troubled_recording(route, apart, scenes, tmp_path, error_of, capsys, quick):
    """Its axes are left-handed, its first frame is nearly empty, one is repeated and one was dropped."""
    scene, conditions, frames = scenes[0], aipr_jax.Conditions(ppp=0.04), []
    for t in (0, 1, 1, 2, 3, 5, 6):
        moved = replace(scene.particles, positions=scene.particles.positions + (t - 3) * SHIFT / 3)
        moved = moved[np.arange(len(moved) if t else 4)]
        images = photograph(moved, scene.cameras, scene.images.shape[1:], conditions, np.random.default_rng(t))
        frames.append(replace(scene, particles=moved, images=images))
    experiment, out = aipr_jax.write_experiment(tmp_path, frames), tmp_path / "out"
    for path in tmp_path.glob("*markers.csv"):
        table = np.loadtxt(path, delimiter=",", skiprows=1) * [1, 1, -1, 1, 1]
        np.savetxt(path, table, delimiter=",", header="X,Y,Z,col,row")
    assert "pair 0" in error_of("velocity", experiment, "--out", out, "--frames", ":1", *route)
    data, said = run(experiment, "--frames", "1:", *route), capsys.readouterr()
    assert 0.7 < float(data.x[1] - data.x[0]) / (apart * particle_spacing(scene.particles.positions)) < 1.02
    assert data.time_steps.values.tolist() == [0, 1, 1, 2, 1] and data["count"].max() == 3
    assert_allclose([data[f"{name}_mean"].median() for name in "uvw"], SHIFT / 3 * [1, 1, -1], atol=0.001)
    assert data.w[[0, 3]].isnull().all() and np.isnan(aipr_jax.read_field(out / "velocity_000004.vtkhdf").vectors).all()
    assert [pair["index"] for pair in record_of(experiment)["uneven_pairs"]] == [
        1,
        4,
    ] and "2 pairs rejected" in said.out
    for text in (said.err, (out / "report.html").read_text("utf-8")):
        assert all(
            words in text for words in ("a frame is repeated", "0005.tif) frames were dropped", "are left-handed")
        )
    with h5py.File(out / "velocity_000002.vtkhdf") as file:
        assert file.attrs["handedness"] == data.handedness == record_of(experiment, "run.json")["handedness"] == "left"
        assert file["VTKHDF/FieldData/TimeValue"][0] == 2.5
    assert record_of(experiment, "velocity.vtkhdf.series")["files"][1] == {
        "name": "velocity_000002.vtkhdf",
        "time": 2.5,
    }
    data = run(experiment, "--frames", "1:", "--no-check-steps", *route)
    assert_allclose(data.w.median(("z", "y", "x")), [0, -0.05, -0.05, -0.1, -0.05], atol=0.002)


def test_a_hole_is_reported(whole, tmp_path, capsys, quick):
    experiment = shutil.copytree(whole.parent, tmp_path / "e") / whole.name
    for index in (1, 2):
        with h5py.File(tmp_path / "e" / "out" / f"velocity_00000{index}.vtkhdf", "r+") as file:
            file["VTKHDF/PointData/flag"][...] = 0
            file["VTKHDF/PointData/flag"][2:4, 5:7, 3:12] = 1
    data, said = run(experiment, *MLOS), capsys.readouterr()
    assert record_of(experiment)["holes"] == [
        {"pairs": [1, 2], "share": round(36 / data.u[0].size, 6), "x": [-1.8, 1.8], "y": [-0.4, 0.4], "z": [-0.4, 0.4]}
    ]
    for text in (said.err, (tmp_path / "e" / "out" / "report.html").read_text("utf-8")):
        assert "hole at x = -1.8 to 1.8, y = -0.4 to 0.4, z = -0.4 to 0.4 mm, in 2 of 4 pairs: 3.33 %" in text
    assert "1 hole" in said.out


def test_solids_count_among_the_settings(whole, tmp_path, error_of):
    experiment = shutil.copytree(whole.parent, tmp_path / "e") / whole.name
    solid = experiment.read_text() + "[[solid]]\nshape = 'box'\nx = [0, 1]\ny = [0, 1]\nz = [0, 1]\n"
    for text, redone in ((solid, "frames"), (solid + "transparent = true", "pairs")):
        experiment.write_text(text)
        message = error_of("velocity", experiment, "--out", tmp_path / "e" / "out", *MLOS)
        assert "another solids" in message and f"all {redone}" in message


def test_pressure_is_refused_before_any_work_where_there_can_be_none(experiment, error_of):
    bare, out = experiment.read_text(), experiment.parent / "out"
    timing, water = (
        '[timing]\ndt = 0.002\npairing = "time-resolved"\n',
        "[Fluid]\nDensity = 1000\nkinematic_viscosity = 1e-6\n",
    )
    for words, text, *options in [
        ("needs [fluid]", timing),
        ("needs [fluid]", timing + "[fluid]"),
        ("did you mean 'kinematic_viscosity'", timing + water.replace("kinematic_", "")),
        ("greater than 0", timing + water.replace("1000", "-1")),
        ("needs dt", water),
        ("double frames give no pressure", timing + water, "--pairing", "double-frame"),
        ("are for --method fit", timing + water, "--method", "mlos"),
    ]:
        experiment.write_text(bare + text)
        assert words in error_of("velocity", experiment, "--out", out, "--pressure", *options) and not out.exists()


def test_a_bad_frame_costs_only_its_own_pairs(experiment, error_of, quick):
    (experiment.parent / "cam2" / "frame_0001.tif").write_bytes(b"II*\0")
    assert "frame_0001.tif" in error_of("velocity", experiment, "--out", experiment.parent / "out", *MLOS)
    record = json.loads((experiment.parent / "out" / "velocity.json").read_text())
    assert [pair["index"] for pair in record["pairs"]] == [2, 3] and "1 failed" in (
        experiment.parent / "out" / "report.html"
    ).read_text("utf-8")


def test_no_pair_spans_a_gap_and_uneven_frames_are_not_assumed_even(experiment, error_of, quick):
    for folder in experiment.parent.glob("cam?"):
        (folder / "frame_0002.tif").unlink()
    assert run(experiment, *MLOS).t.values.tolist() == [0.5, 3.5]
    for folder in experiment.parent.glob("cam?"):
        for old in (3, 4):
            (folder / f"frame_000{old}.tif").rename(folder / f"frame_000{old - 1}.tif")
    assert "as double frames would" in error_of(
        "velocity", experiment, "--out", experiment.parent / "b", "--method", "mlos"
    )


@pytest.mark.long
def test_two_processes_share_the_frames_and_the_folder(experiment, unbroken, quick):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [
        sys.executable,
        Path(__file__).with_name("two_processes.py"),
        experiment,
        experiment.parent / "out",
        str(port),
    ]
    main(
        ["reconstruct", str(experiment), "--out", str(experiment.parent / "out"), "--method", "mlos", "--frames", "2:"]
    )
    processes = [subprocess.Popen([*command, rank]) for rank in "01"]
    assert [process.wait(300) for process in processes] == [0, 0]
    xarray.testing.assert_allclose(
        xarray.load_dataset(experiment.parent / "out" / "velocity.nc", engine="h5netcdf"), unbroken, atol=1e-4
    )
