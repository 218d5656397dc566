"""The examples in docstrings, and on the manual's pages for those who build on the library."""

import doctest
import importlib
import re
from pathlib import Path

import numpy as np
import pytest

import aipr_jax as ap

ROOT = Path(__file__).parents[1]
WITH_EXAMPLES = [path for path in sorted(ROOT.glob("aipr_jax/**/*.py")) if ">>> " in path.read_text("utf-8")]


def run_page(page):
    names = {"__name__": page}
    for block in re.findall("^```python\n(.*?)^```", (ROOT / f"docs/{page}.md").read_text("utf-8"), re.S | re.M):
        exec(block, names)
    return names


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("module", [".".join(path.relative_to(ROOT).with_suffix("").parts) for path in WITH_EXAMPLES])
def test_docstring_examples(module):
    failed, attempted = doctest.testmod(importlib.import_module(module), optionflags=doctest.NORMALIZE_WHITESPACE)
    assert attempted and not failed


@pytest.mark.long
def test_gradient_descent_refines_a_camera_and_learns_settings():
    names = run_page("differentiable")
    assert abs(names["errors"]).max() < 0.1
    assert 1 - names["scores"][-1] < 0.7 * (1 - names["scores"][0])


@pytest.mark.long
def test_an_own_network_trains_resumes_and_runs_as_a_method():
    names = run_page("own-network")
    scene, model = names["scene"], names["model"]
    assert ap.quality(names["result"].volume, ap.render_volume(scene.particles, scene.grid)) > 0.85  # MLOS has 0.55
    again = ap.train_model(names["recipe"], "sharpener", names["schedule"], network=names["Sharpener"]())
    assert again.checksum == model.checksum and list(Path("sharpener/checkpoints/stage_1").glob("60"))
    ap.reconstruct(ap.write_experiment("scene", [scene]), "result", method="aipr", model=model)
    assert np.allclose(ap.read_volume("result/volume_000000.nc")[0], names["result"].volume, atol=0.01)
