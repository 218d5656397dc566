import os
import shutil
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict
from safetensors.numpy import save_file

import aipr_jax
from aipr_jax.cli import main
from aipr_jax.spray.pretrained import torch_name
from aipr_jax.synthetic.scenes import photograph

SHARED = Path(__file__).parents[2] / "shared" / "data" / "piv"


def pytest_configure():
    """Each worker keeps to its own cores, or their waiting threads slow one another."""
    if (worker := os.environ.get("PYTEST_XDIST_WORKER")) and hasattr(os, "sched_setaffinity"):
        cores, count = sorted(os.sched_getaffinity(0)), int(os.environ["PYTEST_XDIST_WORKER_COUNT"])
        os.sched_setaffinity(0, cores[int(worker[2:]) % count :: count] or cores)


@pytest.fixture(scope="session", autouse=True)
def compilation_cache(tmp_path_factory):
    """One cache for this run's workers and subprocesses, away from the user's own unless they name it."""
    base = tmp_path_factory.getbasetemp()
    folder = str((base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "xla")
    folder = os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", folder)
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.fixture(scope="session")
def rig():
    """Cameras, grid and image shape, with a different length on each axis. Shared, so that tests share compilations."""
    grid = aipr_jax.Grid.centred((48, 96, 120), 0.05)
    cameras, image_shape = aipr_jax.make_rig(grid, distance=3000)
    return cameras, grid, image_shape


@pytest.fixture(scope="session")
def scenes(rig):
    return [aipr_jax.make_scene(*rig, aipr_jax.Conditions(ppp=0.04), seed) for seed in range(3)]


@pytest.fixture(scope="session")
def stored(tmp_path_factory, scenes):
    return aipr_jax.write_experiment(tmp_path_factory.mktemp("stored"), scenes)


@pytest.fixture(scope="session")
def flowing(tmp_path_factory, scenes):
    """Five frames of a uniform flow, which wraps around the volume."""
    scene, frames = scenes[0], []
    shift, conditions = 0.05 * np.array([1, -2, 3]), aipr_jax.Conditions(ppp=0.04)
    low, size = scene.grid.bounds[:, 0] + 0.1, np.ptp(scene.grid.bounds, axis=1) - 0.2
    for t in range(5):
        moved = replace(scene.particles, positions=(scene.particles.positions + t * shift - low) % size + low)
        images = photograph(moved, scene.cameras, scene.images.shape[1:], conditions, np.random.default_rng(t))
        frames.append(replace(scene, particles=moved, images=images))
    return aipr_jax.write_experiment(tmp_path_factory.mktemp("flow"), frames)


@pytest.fixture
def experiment(stored, tmp_path):
    """A three-frame experiment file that a test may damage."""
    return shutil.copytree(stored.parent, tmp_path / "Messung [é] 1") / stored.name


@pytest.fixture
def recordings():
    if not SHARED.is_dir():
        pytest.skip("other people's recordings are not part of the project; they belong in ../shared/data/piv")
    return SHARED


@pytest.fixture
def error_of(capsys):
    """Runs the command, which must fail, and returns its one error."""

    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        assert stop.value.code == 1
        _, message = capsys.readouterr().err.split("error: ")
        return message

    return run


@pytest.fixture(scope="session")
def tiny_weights(tmp_path_factory):
    """A very narrow, random ResNet in PyTorch's layout."""
    network, rng, arrays = aipr_jax.ResNet((1, 1, 1, 2), width=4, classes=5), np.random.default_rng(0), {}
    shapes = jax.eval_shape(network.init, jax.random.key(0), np.zeros((1, 32, 32, 3), "f"))
    for key, leaf in flatten_dict(shapes).items():
        shape = (*leaf.shape[:-3:-1], *leaf.shape[:-2])
        spread = np.sqrt(2 / np.prod(shape[1:])) if leaf.ndim > 1 else 0.1
        arrays[torch_name(key)] = (rng.normal(0, spread, shape) + (key[-1] in ("scale", "var"))).astype("f")
    save_file(arrays, path := tmp_path_factory.mktemp("weights") / "tiny.safetensors")
    return str(path)
