import re
import runpy
import sys
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parents[2]


def test_library_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for block in re.findall("```python\n(.*?)```", (ROOT / "docs" / "library.md").read_text("utf-8"), re.DOTALL):
        exec(block, names)
    assert len(names["result"].particles) > 0.98 * len(names["scene"].particles)
    assert names["volumes"].shape == (2, 48, 96, 120)


def test_the_papers_figures_are_drawn(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "experiments")
    monkeypatch.setattr(sys, "argv", ["", "--quick", "--out", str(tmp_path), "--methods", "mlos"])
    for script in ("fig4_slices", "fig5_density", "fig6_noise", "table1_time"):
        runpy.run_path(str(ROOT / "experiments" / f"{script}.py"), run_name="__main__")
    assert len(list(tmp_path.glob("fig?.png"))) == 3 and (tmp_path / "table1.csv").exists()
    assert (np.diff(np.loadtxt(tmp_path / "fig5.csv", delimiter=",", skiprows=1, usecols=2)) < 0).all()
