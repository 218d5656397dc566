import errno
import fcntl
import json
import os
import re
import subprocess
import sys
import threading

import pytest

from aipr_jax import InputError, ReconstructionError
from aipr_jax.io import presence
from aipr_jax.io.ledger import Kind, Ledger
from aipr_jax.piv.runs.scheduler import run_campaign

# Three items can only pass the barrier together, and so must be on three devices at once.
ON_THREE_DEVICES = """
import re, sys, threading, pathlib, jax.numpy as jnp
from aipr_jax.io.ledger import Kind, Ledger
from aipr_jax.piv.runs.scheduler import run_campaign
barrier = threading.Barrier(3, timeout=60)
def compute(index, item, device):
    barrier.wait()
    return {"device": (jnp.ones(2) * item).device.id}, lambda first: None
with Ledger(Kind(pathlib.Path(sys.argv[1]), "frames", str, lambda i: [], re.compile("x")), {}) as ledger:
    run_campaign(ledger, range(6), float, compute, print)
"""


def test_frames_spread_over_local_devices(tmp_path):
    devices = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "3"}
    subprocess.run([sys.executable, "-c", ON_THREE_DEVICES, tmp_path / "r.json"], check=True, env=os.environ | devices)
    assert sorted(f["device"] for f in json.loads((tmp_path / "r.json").read_text())["frames"]) == [0, 0, 1, 1, 2, 2]


@pytest.fixture
def kind(tmp_path, monkeypatch):
    """On a file system without locks."""

    def no_flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", no_flock)
    return Kind(tmp_path / "r.json", "frames", str, lambda i: [tmp_path / f"{i}.out"], re.compile(r"\d\.out"))


def campaign(kind, compute, read=int, on_progress=lambda *_: None):
    with Ledger(kind, {}) as ledger:
        run_campaign(ledger, range(20), read, compute, on_progress)
    return ledger


def test_reading_and_writing_run_beside_the_work_but_never_far_ahead(kind):
    read, progress, together = [], [], threading.Barrier(3, timeout=60)

    def meet(index, own):
        if index == own:
            together.wait()
        return index

    def compute(index, item, _):
        assert item == index and max(read) <= len(progress) + 2
        return {"item": meet(index, 6)}, lambda _: meet(index, 5)

    ledger = campaign(kind, compute, lambda i: read.append(i) or meet(i, 7), lambda done, _: progress.append(done))
    assert list(ledger.done) == read == list(range(20)) and progress == list(range(1, 21))


def test_a_bad_item_fails_alone_at_any_stage(kind):
    def refuse(index, own):
        if index == own:
            raise InputError("bad")

    ledger = campaign(kind, lambda i, *_: ({"a": refuse(i, 4)}, lambda _: refuse(i, 9)), lambda i: refuse(i, 0))
    assert sorted(ledger.failed) == [0, 4, 9] and len(ledger.done) == 17


def test_a_hopeless_run_stops_after_five(kind):
    def refuse(*_):
        raise ReconstructionError("too dense")

    assert sorted(campaign(kind, refuse).failed) == list(range(5))


@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
def test_other_errors_stop_the_run_and_what_is_computed_is_kept(kind, error):
    computed = []

    def stop_at(done, _):
        if done == 3:
            raise error

    with pytest.raises(error):
        campaign(kind, lambda index, *_: (computed.append(index) or {}, lambda _: None), on_progress=stop_at)
    assert [frame["index"] for frame in json.loads(kind.path.read_text())["frames"]] == computed and len(computed) <= 5


def finish(run, *indices):
    with run:
        for index in indices:
            run.commit(index, {}, lambda _, index=index: run.kind.files(index)[0].touch())
    return run


def test_simultaneous_runs_merge_but_never_mix(kind):
    first, second, stranger = (Ledger(kind, {"method": method}) for method in "aab")
    with first, second:
        assert [run.settle("spacing", lambda run=run: 8 if run is first else 6) for run in (first, second)] == [8, 8]
        for index, run in enumerate([first, second, second, first]):
            run.commit(index, {}, lambda _, index=index: kind.files(index)[0].touch())
        with pytest.raises(InputError, match="another method"), stranger:
            stranger.commit(9, {}, lambda _: kind.files(9)[0].touch())
        with pytest.raises(InputError, match="another run"), Ledger(kind, {}, overwrite=True):
            pass
    assert Ledger(kind, {"method": "a"}).pending(range(5)) == [4] and len(kind.all_files()) == 4


def test_a_living_run_is_waited_for_and_a_killed_one_is_not(kind, monkeypatch):
    with Ledger(kind, {}), finish(Ledger(kind, {}), 0).last_to_leave() as is_last:
        assert not is_last
    monkeypatch.setattr(presence, "PATIENCE", 0.1)
    run = finish(Ledger(kind, {}), 1)
    (marker := kind.path.with_name(".r.json.0123.running")).write_text("4242\nanother-host\n")
    with run.last_to_leave() as is_last:
        assert is_last and not marker.exists()


def test_each_item_says_which_release_made_it(kind):
    ours = finish(Ledger(kind, {}), 0).record["aipr_jax"]
    older = {"aipr_jax": "0.0.1", "frames": [{"index": 0, "stamp": "0"}]}
    kind.path.write_text(json.dumps(json.loads(kind.path.read_text()) | older))
    assert finish(Ledger(kind, {})).record["aipr_jax"] == "0.0.1"
    first, second = Ledger(kind, {}), Ledger(kind, {})
    finish(first, 1), finish(second, 2)
    assert [frame["aipr_jax"] for frame in json.loads(kind.path.read_text())["frames"]] == ["0.0.1", ours, ours]


@pytest.mark.parametrize("asked", [None, [1]])
def test_nothing_is_overwritten_until_there_is_something_better(kind, asked):
    finish(Ledger(kind, {}), 0, 1)
    before = kind.path.read_text()
    with Ledger(kind, {}, overwrite=True, asked=asked) as run:
        run.fail(1, InputError("bad"))
    assert kind.path.read_text() == before and len(kind.all_files()) == 2
    finish(Ledger(kind, {}, overwrite=True, asked=asked), 1)
    assert Ledger(kind, {}).pending([0, 1]) == ([] if asked else [0])


def test_keys_at_their_defaults_are_no_other_settings(kind):
    finish(Ledger(kind, {"cameras": [{"crop": None, "exclude": []}], "solids": None}), 0)
    assert Ledger(kind, {"cameras": [{}]}).pending([0]) == []
    for other in ({"cameras": [{"pages": 0}]}, {"cameras": [{}], "solids": "a"}, {}):
        with pytest.raises(InputError, match="another"):
            Ledger(kind, other)
