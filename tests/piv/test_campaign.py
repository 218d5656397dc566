import json
import os
import re
import subprocess
import sys

import pytest

from aipr_jax import InputError
from aipr_jax.io.ledger import Kind, Ledger

# Three items can only pass the barrier together, and so must be on three devices at once.
ON_THREE_DEVICES = """
import re, sys, threading, pathlib, jax.numpy as jnp
from aipr_jax.io.ledger import Kind, Ledger
from aipr_jax.piv.campaign import run_campaign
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


def test_simultaneous_runs_merge_but_never_mix(tmp_path):
    kind = Kind(tmp_path / "r.json", "frames", str, lambda i: [tmp_path / f"{i}.out"], re.compile(r"\d\.out"))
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
