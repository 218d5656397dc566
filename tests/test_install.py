import os
import subprocess
import sys
import zipfile
from pathlib import Path

from hatchling.builders.wheel import WheelBuilder

from aipr_jax import reconstruct

# Help needs no JAX; importing the library changes no setting; classical reconstruction needs no Flax or Orbax.
FROM_THE_WHEEL = """
import contextlib, logging, os, sys
from aipr_jax.cli import main
with contextlib.suppress(SystemExit):
    main(["--help"])
assert not {"jax", "numpy"} & set(sys.modules)
import jax, aipr_jax
before = dict(jax.config.values), dict(os.environ), list(logging.root.handlers)
aipr_jax.velocity
assert before == (dict(jax.config.values), dict(os.environ), list(logging.root.handlers))
misses = []
jax.monitoring.register_event_listener(lambda event, **_: misses.extend([event] * event.endswith("cache_misses")))
main(["reconstruct", sys.argv[1], "--out", "résultat", "--method", "sf-mart", "--frames", "0"])
assert aipr_jax.__file__.startswith(os.getcwd()) and not {"flax", "orbax"} & set(sys.modules)
print(len(misses), "compiled")
"""


def test_the_wheel_runs_outside_the_checkout_and_a_second_run_compiles_nothing(tmp_path, stored):
    (wheel,) = WheelBuilder(str(Path(__file__).parents[1])).build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path)
    assert wheel.endswith("py3-none-any.whl") and len(list(tmp_path.glob("aipr_jax/weights/*.safetensors"))) == 3
    command, plain = [sys.executable, "-c", FROM_THE_WHEEL, stored], os.environ | {"PYTHONIOENCODING": "ascii"}
    reconstruct(stored, tmp_path / "first", frames=slice(1), method="sf-mart")
    printed = subprocess.check_output(command, cwd=tmp_path, env=plain, text=True)
    assert printed.endswith("\n0 compiled\n") and "r\\xe9sultat: 1 frame" in printed
