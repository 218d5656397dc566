import re
import runpy
import sys
from pathlib import Path

import numpy as np

import aipr_jax
from aipr_jax.spray.recipe import Recipe

ROOT = Path(__file__).parents[2]


def test_library_examples_run(tmp_path, monkeypatch, tiny_weights):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(aipr_jax.PRESETS, "features", Recipe(weights=tiny_weights))  # to spare a download
    names = {}
    for block in re.findall("```python\n(.*?)```", (ROOT / "docs" / "library.md").read_text("utf-8"), re.DOTALL):
        exec(block, names)
    assert len(names["result"].particles) > 0.98 * len(names["scene"].particles)
    assert names["volumes"].shape == (2, 48, 96, 120) and names["predictions"].probabilities.shape == (64, 4)
    assert np.allclose(np.nanmedian(names["speed"].vectors, (0, 1, 2)), [25, -50, 75], atol=0.01)


def test_the_papers_figures_are_drawn(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "experiments")
    monkeypatch.setattr(sys, "argv", ["", "--quick", "--out", str(tmp_path), "--methods", "mlos"])
    for script in ("fig4_slices", "fig5_density", "fig6_noise", "table1_time"):
        runpy.run_path(str(ROOT / "experiments" / f"{script}.py"), run_name="__main__")
    assert len(list(tmp_path.glob("fig?.png"))) == 3 and (tmp_path / "table1.csv").exists()
    assert (np.diff(np.loadtxt(tmp_path / "fig5.csv", delimiter=",", skiprows=1, usecols=2)) < 0).all()
