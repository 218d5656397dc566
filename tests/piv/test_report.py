import base64
import json
import re
import runpy
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from aipr_jax.geometry.grid import Grid
from aipr_jax.geometry.tracks import Tracks
from aipr_jax.geometry.vectors import VectorField, node_points
from aipr_jax.io.tracks import part_path, write_tracks
from aipr_jax.piv.results import report
from aipr_jax.piv.results.series import store_field

browser = runpy.run_path(str(Path(__file__).parents[1] / "spray" / "test_labelling.py"))["browser"]
UNIT = "</script><b>mm"
GRID = Grid((9, 12, 15), (-7.0, -5.0, 10.0), 1.0)


def swirl(points):
    """A vortex along z, through x = 2 and y = 1, with a w that tells z."""
    x, y = points[..., 0] - 2, points[..., 1] - 1
    spin = np.exp(-(x**2 + y**2) / 8)
    return np.stack([-y * spin, x * spin, 0.1 * points[..., 2]], axis=-1)


def write_result(out, frames, count, with_fields):
    position, rows = np.random.default_rng(0).uniform(*GRID.bounds.T, (count, 3)), []
    for _ in range(frames):
        rows.append(position := position + swirl(position) / frames)
    position, frame = np.concatenate(rows), np.arange(frames).repeat(count)
    tracks = Tracks(np.tile(np.arange(count), frames), frame, frame / frames, position, velocity=swirl(position))
    write_tracks(part_path(out, 0), tracks, UNIT, "s")
    if with_fields:
        settings = {"technique": "tracking", "pairing": "time-resolved", "dt": 1 / frames, "source": {"name": UNIT}}
        settings["reconstruction"] = {"grid": {"unit": UNIT}}
        pairs = [{"index": i, "tick": i, "stamp": "", "vectors": {"measured": 9}} for i in range(frames - 1)]
        record = {"format_version": 1, "aipr_jax": "1", "handedness": "unknown", "settings": settings}
        (out / "velocity.json").write_text(json.dumps(record | {"pairs": pairs, "failed": []}))
        vectors = swirl(node_points(GRID))
        for pair in pairs:
            store_field(out, record, pair, VectorField(GRID, vectors, 0 * vectors, np.zeros(GRID.shape, np.int8)))
    return tracks


def scene_of(page):
    return json.loads(re.search('<script id="scene"[^>]*>(.*?)</script>', page)[1])


@pytest.fixture
def no_pictures(monkeypatch):
    for name in ("_tracks", "_fields", "_frames"):
        monkeypatch.setattr(report, name, lambda *_: ())


def test_a_folder_of_only_tracks(tmp_path):
    tracks = write_result(tmp_path, 5, 40, with_fields=False)
    page = report.write_report(tmp_path).read_text("utf-8")
    assert "40 in frames 0 to 4" in page and "tracks of 5 frames or more" in page
    assert page.count("<img") == 2 and "<b>" not in page
    shown = scene_of(page)["instants"][3]["tracks"]
    y = shown["position"][1]
    codes = np.frombuffer(base64.b64decode(y["data"]), "<u2")[shown["present"]]
    assert_allclose(
        np.sort(y["low"] + codes / 65534 * (y["high"] - y["low"])), np.sort(tracks.position[120:160, 1]), atol=1e-3
    )


def test_a_long_run_is_thinned_to_the_limit(tmp_path, monkeypatch, no_pictures):
    write_result(tmp_path, 40, 150, with_fields=True)
    monkeypatch.setattr(report, "MAX_BYTES", limit := len(report._plotly()) + 400_000)
    page = report.write_report(tmp_path).read_text("utf-8")
    assert limit - 300_000 < len(page) < limit and "32 of the 39 instants" in page and "one node in 2" in page
    assert [instant["label"] for instant in scene_of(page)["instants"][::31]] == ["frame 0", "frame 38"]


@pytest.mark.long
def test_the_view_turns_and_follows_its_sliders(tmp_path, browser, no_pictures):
    from selenium.webdriver import ActionChains
    from selenium.webdriver.support.wait import WebDriverWait

    def run(script):
        return browser.execute_script(f"const view = document.getElementById('view'); {script}")

    def trace(name, key):
        return np.array(run(f"return view.data.find(own => own.name === '{name}').{key}"), float)

    def choose(name, value):
        run(f"const own = document.getElementById('{name}'); own.value = '{value}';")
        run("document.getElementById('controls').dispatchEvent(new Event('input'))")

    if not run("return Boolean(document.createElement('canvas').getContext('webgl'))"):
        pytest.skip("this browser has no WebGL")
    tracks = write_result(tmp_path, 4, 30, with_fields=True)
    browser.set_window_size(700, 800)
    browser.get(report.write_report(tmp_path).as_uri())
    WebDriverWait(browser, 60).until(lambda _: run("return view.querySelector('canvas')"))
    peak = trace("vortices", "value").argmax()
    assert [trace("vortices", axis)[peak] for axis in "xy"] == [2, 1]

    ActionChains(browser).drag_and_drop_by_offset(browser.find_element("id", "view"), 80, 0).perform()
    turned = WebDriverWait(browser, 60).until(lambda _: (x := run("return view.layout.scene.camera.eye.x")) < 0.8 and x)
    for name, value in {"time": 2, "quantity": "v", "at-z": 7}.items():
        choose(name, value)
    assert_allclose(np.sort(trace("particles", "x")), np.sort(tracks.position[60:90, 0]), atol=1e-3)
    plane = np.stack([trace("slice z", axis) for axis in "xyz"], axis=-1)
    assert (plane[..., 2] == 17).all()
    assert_allclose(trace("slice z", "surfacecolor"), swirl(plane)[..., 1], atol=0.01)
    assert run("return view.layout.scene.camera.eye.x") == pytest.approx(turned, abs=0.3)
    assert not run("return performance.getEntriesByType('resource').length")
    assert not [entry for entry in browser.get_log("browser") if entry["level"] == "SEVERE"]
