"""Runs the examples of the README and the manual, with their trainings cut short. `.ci/run` runs the README's first."""

import functools
import os
import re
import runpy
import shutil
import subprocess
import sys
import tomllib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tifffile
from scipy.spatial import KDTree

import aipr_jax
from aipr_jax.cli import main, options, spray, training
from aipr_jax.learned import recipes
from aipr_jax.piv.experiment.schema import TimingTable, read_experiment_file
from aipr_jax.spray import demo
from aipr_jax.spray.labels import read_labels
from aipr_jax.synthetic.spots import draw_spots

ROOT = Path(__file__).parents[1]
PAGES = {path.stem: path for path in (ROOT / "README.md", *ROOT.glob("docs/*.md"))}
EXAMPLES = {
    "sh": "README calibration running velocity clusters training real-recording spray-tutorial install speed"
    " jet-tutorial tracks formats statistics",
    "toml": "experiment-file velocity real-recording jet-tutorial",
    "python": "library differentiable own-network",
    "csv": "sprays",
}


def blocks(page, language):
    return re.findall(f"^```{language}\n(.*?)^```", PAGES[page].read_text("utf-8"), re.DOTALL | re.MULTILINE)


def words_of(line):
    """As a shell splits and expands it."""
    variables = os.environ | {"SLURM_ARRAY_TASK_ID": "0", "SCRATCH": "scratch"}
    printed = subprocess.check_output(["bash", "-uc", f'printf "%s\\n" {line}'], env=variables, text=True)
    return printed.strip().removeprefix("srun\n").splitlines()


def run_page(page, skip=0):
    for line in "".join(blocks(page, "sh")[skip:]).splitlines():
        if not (words := words_of(line)):
            continue
        assert words[0] == "aipr"
        if "# fails" in line:
            with pytest.raises(SystemExit, match="1"):
                main(words[1:])
        else:
            main(words[1:])


def run_script(monkeypatch, script, *arguments):
    monkeypatch.syspath_prepend((ROOT / script).parent)
    monkeypatch.setattr(sys, "argv", [script, *map(str, arguments)])
    runpy.run_path(str(ROOT / script), run_name="__main__")


@pytest.fixture
def lab(flowing, tmp_path, monkeypatch):
    """A recording in the current folder, whose path has a space, brackets and an accent."""
    monkeypatch.chdir(shutil.copytree(flowing.parent, tmp_path / "Messung [é] 1"))
    for module in (options, training):
        monkeypatch.setattr(module, "join_job", lambda: None)  # a job of one process; other tests join two
    for late in Path().glob("cam?/frame_000[34].tif"):
        late.unlink()


@pytest.fixture
def short_trainings(monkeypatch, rig, tiny_weights):
    for key, schedule in aipr_jax.SCHEDULES.items():
        stages = min(schedule.stages, 2) if key[1] == "rig" else 1
        short = replace(schedule, steps=40, batch=2, fields=1, checkpoint_every=20, stages=stages, block=(8, 16, 16))
        monkeypatch.setitem(aipr_jax.SCHEDULES, key, replace(short, learning_rate=3e-3))
    monkeypatch.setattr(recipes, "preset_recipe", lambda *_: aipr_jax.rig_recipe("experiment.toml"))
    monkeypatch.setitem(spray.PRESETS, "features", replace(spray.PRESETS["features"], weights=tiny_weights, size=64))


def speeds(folder):
    return np.nanmedian(aipr_jax.read_field(f"{folder}/velocity_000000.vtkhdf").vectors, (0, 1, 2))


def test_every_example_is_of_a_kind_that_is_run():
    for page, path in PAGES.items():
        for language in re.findall("^```(.*)$", path.read_text("utf-8"), re.MULTILINE)[::2]:
            assert page in EXAMPLES[language].split()


def test_links_lead_somewhere_and_every_name_is_listed():
    for path in PAGES.values():
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", path.read_text("utf-8")):
            target = path.parent / name if name else path
            headings = re.findall("^#+ (.*)", target.read_text("utf-8"), re.MULTILINE) if anchor else [""]
            assert target.exists() and anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
    listed = re.findall(r"`(\w+)`", PAGES["library"].read_text("utf-8").split("## All names")[1])
    assert set(listed) - {"init"} == set(aipr_jax.__all__)


def test_readme(lab):
    Path("experiment.toml").unlink()
    run_page("README", skip=1)
    assert speeds("flow") == pytest.approx([0.05, -0.1, 0.15], abs=0.002) and Path("flow/report.html").exists()


def test_setting_up_a_rig(lab, rig):
    (cameras, _, shape), dots = rig, np.indices((11, 9)).reshape(2, -1).T * 0.5 - [2.5, 2]
    for j, camera in enumerate(cameras, 1):
        Path(f"targets/cam{j}").mkdir(parents=True)
        for z in (-1, 0, 1):
            pixels = camera.project(np.c_[dots, np.full(len(dots), z)][dots.any(1)])  # the missing dot is the origin
            image = draw_spots(pixels, np.full(len(pixels), 900), np.full(pixels.shape, 1.2), shape)
            tifffile.imwrite(f"targets/cam{j}/z={-z}.tif", (image + 50).astype("u2"))
    run_page("calibration")
    found = aipr_jax.load_experiment("agreed/experiment.toml").cameras
    for camera, true in zip(found, cameras, strict=True):  # y is up in the images, and z so towards the cameras
        assert camera.project(np.array([1, -1.5, -0.5])) == pytest.approx(
            true.project(np.array([1, 1.5, 0.5])), abs=0.1
        )


@pytest.mark.long
def test_running_velocity_and_clusters(lab, short_trainings):
    timing, solids = blocks("velocity", "toml")
    assert TimingTable(**tomllib.loads(timing)["timing"]).pairing == "double-frame"
    Path("solids.toml").write_text(Path("experiment.toml").read_text() + solids)
    assert [solid.transparent for solid in aipr_jax.load_experiment("solids.toml").solids] == [False, True]
    with Path("experiment.toml").open("a") as file:
        file.write(timing)
    for page in ("running", "tracks", "velocity", "formats", "statistics", "clusters"):
        run_page(page)
    assert speeds("result") == pytest.approx([25, -50, 75], abs=0.3)
    assert aipr_jax.load_model("aipr", "scratch/paper").training["steps"] == 40


@pytest.mark.long
def test_training(lab, short_trainings):
    run_page("training")
    for folder, rows in (("model", 4), ("aipr", 2)):
        scores = np.genfromtxt(f"{folder}/metrics.csv", delimiter=",", names=True)["validation_q"]
        assert len(scores) == rows and scores[-1] > scores[0]
    model = aipr_jax.load_model("aipr-loop", "model")
    assert len(model.stages) == 2 and model.trained_for["cameras"] == [4, 4]
    assert model.trained_for["sigma"][0] == pytest.approx(0.75, abs=0.04)
    assert model.trained_for["ppp"][0] < 0.04 < model.trained_for["ppp"][1]
    truth = aipr_jax.read_particles("truth_000000.csv")
    volume, grid = aipr_jax.read_volume("looped/volume_000000.nc")
    assert aipr_jax.quality(volume, aipr_jax.render_volume(truth, grid)) > 0.85


@pytest.mark.long
def test_real_recording(recordings, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("splitter.toml").write_text(*blocks("real-recording", "toml"))
    for name in ("img", "cal", "parameters"):
        Path(name).symlink_to(recordings / "openptv_splitter" / name)
    run_page("real-recording")
    experiment = aipr_jax.load_experiment("corrected/experiment.toml")
    strict = np.loadtxt(recordings / "openptv_splitter/selfcal/particles_1000004.csv", delimiter=",", skiprows=1)[:, 4:]
    found = aipr_jax.read_particles("result/particles_000003.csv")
    pixels = np.concatenate([camera.project(found.positions) for camera in experiment.cameras], 1)
    assert 2000 < len(found) < 6000 and (KDTree(pixels).query(strict)[0] / 2 < 1).mean() > 0.85

    shifted = [c.shifted(12 * np.array([np.cos(2.2 * j), np.sin(2.2 * j)])) for j, c in enumerate(experiment.cameras)]
    for check_cameras in (True, False):
        options = {"valid": experiment.valid, "volume": False, "check_cameras": check_cameras}
        with pytest.raises(aipr_jax.ReconstructionError, match="cameras disagree"):
            aipr_jax.reconstruct_images(experiment.read_frame(3), shifted, experiment.grid, **options)


@pytest.mark.long
def test_jet_tutorial(recordings, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("jet.toml").write_text(*blocks("jet-tutorial", "toml"))
    for name in ("img", "cal", "parameters"):
        Path(name).symlink_to(recordings / "openptv_jet" / name)
    run_page("jet-tutorial")
    table = aipr_jax.read_tracks("result").to_pandas().dropna(subset="x_measured")
    long = table[table.groupby("track").x.transform("size") >= 6]
    assert len(long) >= 550 * 20 and (long.u < -700).sum() > 100 and (long.u > 700).sum() < 5
    assert long.y[long.u < -700].median() == pytest.approx(13, abs=3)


def test_spray_tutorial(lab, short_trainings, monkeypatch):
    monkeypatch.setattr(demo, "write_sprays", functools.partial(aipr_jax.write_sprays, recordings=9, frames=8))
    run_page("spray-tutorial")
    assert len(Path("labels.csv").read_text().splitlines()) == 101
    for name in ("spray-demo/predictions_timeline.png", "sorter/confusion.png", "labels_events.csv", "why.png"):
        assert Path(name).stat().st_size


def test_example_files(lab):
    Path("e.toml").write_text(*blocks("experiment-file", "toml"))
    assert read_experiment_file(Path("e.toml")).volume.z == (-3.2, 3.2)
    Path("l.csv").write_text(*blocks("sprays", "csv"))
    assert read_labels(Path("l.csv"))[1] == ["collapse"]


def test_library(lab, short_trainings):
    names = {}
    for block in blocks("library", "python"):
        exec(block, names)
    assert len(names["result"].particles) > 0.98 * len(names["scene"].particles)
    assert names["volumes"].shape == (2, 48, 96, 120) and names["predictions"].probabilities.shape == (72, 4)
    assert np.allclose(np.nanmedian(names["speed"].vectors, (0, 1, 2)), [25, -50, 75], atol=0.01)


@pytest.mark.long
def test_listing_devices_and_benchmarks(monkeypatch, capsys):
    exec(words_of(*blocks("install", "sh"))[2])
    assert "Device" in capsys.readouterr().out
    _, script = words_of(*blocks("speed", "sh"))
    run_script(monkeypatch, script, "commands", "--sizes", "small", "--only", "calibrate")
    assert re.search(r"\| small \| `calibrate` \| [\d.]+ \| [\d.]+ ", capsys.readouterr().out)


@pytest.mark.long
def test_the_papers_figures_are_drawn(tmp_path, monkeypatch):
    for script in ("fig4_slices", "fig5_density", "fig6_noise", "table1_time"):
        run_script(monkeypatch, f"experiments/{script}.py", "--quick", "--out", tmp_path, "--methods", "mlos")
    assert len(list(tmp_path.glob("fig?.png"))) == 3 and (tmp_path / "table1.csv").exists()
    assert (np.diff(np.loadtxt(tmp_path / "fig5.csv", delimiter=",", skiprows=1, usecols=2)) < 0).all()
