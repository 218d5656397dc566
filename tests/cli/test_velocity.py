import json
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import xarray
from numpy.testing import assert_allclose

import aipr_jax
from aipr_jax.cli import main

SHIFT = 0.05 * np.array([1, -2, 3])
MLOS = "--method", "mlos", "--pairing", "time-resolved"


@pytest.fixture(scope="module")
def stored(flowing):
    return flowing


def run(experiment, *options, out="out"):
    main(["velocity", str(experiment), "--out", str(experiment.parent / out), *options])
    return xarray.load_dataset(experiment.parent / out / "velocity.nc", engine="h5netcdf")


@pytest.fixture(scope="module")
def unbroken(stored, tmp_path_factory):
    return run(shutil.copytree(stored.parent, tmp_path_factory.mktemp("whole") / "e") / stored.name, *MLOS)


def test_velocity_has_signs_units_and_a_report(experiment):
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
    assert "<b>" not in page and page.count("<img") == page.count('src="data:') == 8


def test_without_dt_it_is_a_displacement(unbroken):
    assert unbroken.quantity == "displacement" and unbroken.w.units == "mm/frame"
    assert_allclose([unbroken[name].median() for name in "uvw"], SHIFT, atol=0.005)


def test_parts_add_up_and_other_settings_are_refused(experiment, unbroken, error_of):
    assert run(experiment, *MLOS, "--frames", "2:").first_frame.values.tolist() == [2, 3]
    (experiment.parent / "out" / "velocity_000003.vtkhdf").unlink()
    assert run(experiment, "--pairing", "time-resolved").identical(unbroken)
    assert "another spacing" in error_of(
        "velocity", experiment, "--out", experiment.parent / "out", *MLOS, "--spacing", "12"
    )
    written = (experiment.parent / "out" / "volume_000000.nc").stat().st_mtime_ns
    assert run(experiment, *MLOS, "--frames", "0", "--overwrite").sizes["t"] == 1
    assert (experiment.parent / "out" / "volume_000000.nc").stat().st_mtime_ns == written


def test_a_bad_frame_costs_only_its_own_pairs(experiment, error_of):
    (experiment.parent / "cam2" / "frame_0001.tif").write_bytes(b"II*\0")
    assert "frame_0001.tif" in error_of("velocity", experiment, "--out", experiment.parent / "out", *MLOS)
    record = json.loads((experiment.parent / "out" / "velocity.json").read_text())
    assert [pair["index"] for pair in record["pairs"]] == [2, 3] and "1 failed" in (
        experiment.parent / "out" / "report.html"
    ).read_text("utf-8")


def test_no_pair_spans_a_gap_and_uneven_frames_are_not_assumed_even(experiment, error_of):
    for folder in experiment.parent.glob("cam?"):
        (folder / "frame_0002.tif").unlink()
    assert run(experiment, *MLOS).t.values.tolist() == [0.5, 3.5]
    for folder in experiment.parent.glob("cam?"):
        for old in (3, 4):
            (folder / f"frame_000{old}.tif").rename(folder / f"frame_000{old - 1}.tif")
    assert "as double frames would" in error_of(
        "velocity", experiment, "--out", experiment.parent / "b", "--method", "mlos"
    )


def test_two_processes_share_the_frames_and_the_folder(experiment, unbroken):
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
