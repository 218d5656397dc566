import runpy
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import orbax.checkpoint as ocp
import pytest
from numpy.testing import assert_allclose

from aipr_jax import InputError

TOY = Path(__file__).with_name("toy.py")
FUNCTIONS = runpy.run_path(str(TOY))
run_here = FUNCTIONS["run"]


def launch(*commands):
    processes = [subprocess.Popen([sys.executable, TOY, *map(str, command)]) for command in commands]
    try:
        return [process.wait(120) for process in processes]
    finally:
        for process in processes:
            process.kill()


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("training") / "run"
    return FUNCTIONS["flatten"](*run_here(folder))


def test_a_run_killed_on_four_devices_ends_on_two_as_it_would_on_one(tmp_path, unbroken):
    assert launch((tmp_path / "run", 4, 3)) == [9]
    assert launch((tmp_path / "run", 2, 1)) == [0]  # it would die at step 1 if it began again
    assert_allclose(np.load(tmp_path / "run.npy"), unbroken, atol=1e-4)
    assert unbroken[-1] < unbroken[-3]


@pytest.mark.long
def test_two_processes_train_save_and_restore(tmp_path, unbroken):
    for stop_after in (99, 1):
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            port = free.getsockname()[1]
        assert launch(*((tmp_path / "run", 2, stop_after, port, process) for process in (0, 1))) == [0, 0]
        assert_allclose(np.load(tmp_path / "run.npy"), unbroken, atol=1e-4)
        shutil.rmtree(tmp_path / "run" / "6")


def test_other_settings_and_damaged_checkpoints_are_refused(tmp_path):
    run_here(tmp_path, settings={"rate": 1})
    with pytest.raises(InputError, match="another rate"):
        run_here(tmp_path, settings={"rate": 2})
    shutil.rmtree(tmp_path / "6" / "state")
    with pytest.raises(InputError, match="checkpoint 6 is damaged"):
        run_here(tmp_path, settings={"rate": 1})


def test_a_failed_save_fails_the_run(tmp_path, monkeypatch):
    monkeypatch.setattr(ocp.CheckpointManager, "save", lambda *args, **kwargs: False)
    with pytest.raises(OSError, match="not saved"):
        run_here(tmp_path)
