"""Full disks, folders that cannot be written, Ctrl-C and kills lose nothing that was finished."""

import contextlib
import json
import os
import resource
import runpy
import signal
import time
from pathlib import Path

import numpy as np
import pytest

from aipr_jax import Grid, read_particles, read_volume, write_experiment
from aipr_jax.cli import main
from aipr_jax.io.results import write_volume


@contextlib.contextmanager
def no_room_past(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.fixture
def begun(experiment):
    """The arguments of a run whose first frame is finished, and its folder."""
    arguments = ["reconstruct", str(experiment), "--out", str(out := experiment.parent / "out"), "--method", "mlos"]
    main([*arguments, "--frames", "0"])
    return arguments, out


def whole_frames(out):
    listed = [frame["index"] for frame in json.loads((out / "run.json").read_text())["frames"]]
    assert all(len(read_particles(out / f"particles_00000{i}.csv")) for i in listed)
    assert all(read_volume(path)[0].any() for path in out.glob("volume_*")) and not list(out.glob(".partial*"))
    return listed


def test_a_full_disk(begun, error_of):
    arguments, out = begun
    with no_room_past(2**20):
        assert f"{out / 'volume_00000'}" in error_of(*arguments)
    assert whole_frames(out) == [0]
    (out / ".partial-0123abcd.volume_000001.nc").write_text("as a kill leaves it")
    main(arguments)
    assert whole_frames(out) == [0, 1, 2]


@pytest.mark.parametrize("room", [0, 700, 5000, 12_000, 60_000])
def test_a_disk_that_fills_anywhere_in_a_volume(tmp_path, room):
    grid = Grid.centred((20, 30, 40))
    with no_room_past(room), pytest.raises(OSError, match=r"v\.nc: cannot write it: File too large"):
        write_volume(tmp_path / "v.nc", np.ones(grid.shape, "f"), grid, "mm", "mlos", 0)
    assert not list(tmp_path.iterdir())


def test_a_scene_is_written_whole_or_not_at_all(tmp_path, scenes):
    with no_room_past(5000), pytest.raises(OSError, match=r"frame_0000\.tif: cannot write it"):
        write_experiment(str(tmp_path), scenes)
    assert not list(tmp_path.rglob("*.*"))
    assert write_experiment(str(tmp_path), scenes) == tmp_path / "experiment.toml"


def test_ctrl_c_during_a_save(begun, monkeypatch, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts deaf to it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    (arguments, out), save = begun, np.savetxt

    def interrupted(path, *rest, **options):
        if "000001" in path.name:
            path.write_text("half")
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(0.2)
        save(path, *rest, **options)

    monkeypatch.setattr(np, "savetxt", interrupted)
    with pytest.raises(SystemExit, match="130"):
        main(arguments)
    assert whole_frames(out)[:2] == [0, 1]


@pytest.mark.parametrize("command", ["reconstruct", "velocity", "selfcal", "check", "calibrate", "demo", "train"])
def test_a_folder_that_cannot_be_written(experiment, error_of, command):
    inputs = {"calibrate": [experiment.parent / "cam1_markers.csv"], "demo": [], "train": []}.get(command, [experiment])
    assert str(experiment / "out.png") in error_of(command, *inputs, "--out", experiment / "out.png")


def test_a_checkpoint_without_room_leaves_the_last_good_one(tmp_path):
    run = runpy.run_path(str(Path(__file__).parents[1] / "training" / "toy.py"))["run"]
    run(tmp_path)
    (tmp_path / "6").rename(tmp_path / "aside")
    with no_room_past(300), pytest.raises(OSError, match="step 6 was not saved: File too large"):
        run(tmp_path)
    assert [row["step"] for row in run(tmp_path)[1]] == [2, 4, 6]
