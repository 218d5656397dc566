"""Ways in which such tools give a plausible wrong answer, where no module's own tests cover them."""

import json
import logging
import re
import tracemalloc
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import h5py
import jax
import numpy as np
import psutil
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import aipr_jax as ap
from aipr_jax.geometry.camera import Camera
from aipr_jax.imaging.levels import remove_background
from aipr_jax.io.folders import find_images
from aipr_jax.io.sequences import match_frames
from aipr_jax.learned.model import save_model
from aipr_jax.synthetic.scenes import photograph
from aipr_jax.tomo.mart import rays_of

STORED = Path(__file__).with_name("stored") / "version_1"


@pytest.fixture
def said(caplog, monkeypatch):
    """The log, which the command keeps from the root logger."""
    monkeypatch.setattr(logging.getLogger("aipr_jax"), "propagate", True)
    caplog.set_level(logging.INFO, "aipr_jax")
    return caplog


def test_outputs_state_their_conventions_settings_and_coverage(experiment):
    experiment.write_text(
        experiment.read_text().replace('markers.csv"', 'markers.csv"\nexclude = [[0, 999, 0, 80]]', 1)
    )
    record = ap.reconstruct(experiment, out := experiment.parent / "out", frames=slice(1), method="mlos")
    assert "(z, y, x)" in record["conventions"] and record["settings"]["grid"]["unit"] == "mm"
    assert record["settings"]["cameras"][0]["exclude"] == [[0, 999, 0, 80]]
    assert record["survey"]["coverage"] == pytest.approx({"two_cameras": 1, "all_cameras": 0.5}, abs=0.03)
    assert all(camera["marker_rms_pixels"] < 1e-3 for camera in record["settings"]["cameras"])
    for path in (out / "volume_000000.nc", STORED / "result/velocity.nc", STORED / "result/velocity_000000.vtkhdf"):
        with h5py.File(path) as file:
            assert "calibration's own axes" in str(file.attrs["comment"])


def test_coordinates_and_vectors_scale_together(scenes):
    points, grid = scenes[0].particles.positions, scenes[0].grid
    millimetres, metres = (
        ap.track_particles(
            k * points, k * (points + np.array([0.05, -0.1, 0.15])), ap.Grid.centred(grid.shape, k * 0.05)
        )[0]
        for k in (1, 1e-3)
    )
    assert_allclose(metres.grid.bounds * 1e3, millimetres.grid.bounds)
    assert_allclose(metres.vectors * 1e3, millimetres.vectors, atol=1e-5)


def test_counts_below_the_background_do_not_wrap(scenes):
    images = np.random.default_rng(0).normal(500, 10, scenes[0].images.shape).astype(np.uint16)
    signal = remove_background(images, np.ones(images.shape, bool), np.full(4, 10, np.float32))
    assert -70 < signal.min() < -20 and signal.max() < 70


def test_a_stack_is_read_a_page_at_a_time(tmp_path):
    tifffile.imwrite(tmp_path / "s.tif", np.arange(200, dtype="u2")[:, None, None] * np.ones((128, 256), "u2"))
    tracemalloc.start()
    pages = ap.list_pages(tmp_path / "s.tif")
    last, (_, peak) = ap.read_image(pages[-1]), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(pages) == 200 and last.max() == 199 and peak < (tmp_path / "s.tif").stat().st_size / 10


def test_piv_ignores_a_photographs_orientation(tmp_path):
    (turned := Image.Exif())[274] = 6
    Image.fromarray(np.zeros((20, 30), "u1")).save(tmp_path / "a.jpg", exif=turned)
    assert ap.read_image(tmp_path / "a.jpg").shape == (20, 30)


def test_a_gap_in_a_long_recording_is_named(said):
    frames = {(n, "", 0): SimpleNamespace(path=n) for n in range(50_000) if n != 777}
    assert match_frames([frames, frames])[1].ticks[776:778] == [776, 778] and "776 to 778" in said.text


def test_leaving_the_calibration_or_its_image_size_is_warned_of(experiment, said):
    experiment.write_text(experiment.read_text().replace("z = [-1.2, 1.2]", "z = [-1.2, 3]"))
    ap.load_experiment(experiment)
    assert "z = -1.2 to 1.2: the cameras are extrapolated" in said.text and said.text.count("pixels rms") == 4
    camera = json.loads((STORED / "cam1.json").read_text()) | {"image_rows_columns": [64, 96]}
    (path := experiment.with_name("c.json")).write_text(json.dumps(camera, sort_keys=True))
    ap.load_camera(path, np.tile([-1, 1], (3, 1)), image_shape=(96, 64))
    assert "(64, 96) rows and columns, but these have (96, 64)" in said.text


def test_a_network_warns_outside_its_training(scenes, tmp_path, said):
    model = ap.load_model("aipr")
    save_model(replace(model, trained_for=model.trained_for | {"ppp": [0.2, 0.3]}), tmp_path / "m")
    for path, warnings in ((None, 0), (tmp_path / "m", 1)):
        ap.prepare(scenes[0].images, scenes[0].cameras, scenes[0].grid, method="aipr", model=path)
        assert said.text.count("the model was trained for") == warnings


def test_ghosts_do_not_flatten_a_shear(rig):
    conditions, rate = ap.Conditions(ppp=0.15), 0.05
    scene, found = ap.make_scene(*rig, conditions), []
    reconstruct = ap.prepare(scene.images, scene.cameras, scene.grid)
    for half in (-0.5, 0.5):
        at = scene.particles.positions
        moved = replace(scene.particles, positions=at + half * rate * at[:, 2:] * [1, 0, 0])
        images = photograph(moved, scene.cameras, rig[2], conditions, np.random.default_rng(0))
        found.append(reconstruct(images).particles.positions)
    curl = ap.vorticity(ap.track_particles(*found, scene.grid)[0])
    assert_allclose(np.nanmedian(curl, (0, 1, 2)), [0, rate, 0], atol=0.02 * rate)


def test_voxels_past_two_to_the_24_keep_their_place():
    grid = ap.Grid((70, 500, 501), (0.0, 0.0, 0.0))
    true = ap.Particles(np.array([[497.3, 496.1, 68.0]]), np.ones(1))
    volume, (cameras, shape) = ap.render_volume(true, grid), ap.make_rig(grid, [(20, 0), (20, 120)])
    assert_allclose(ap.find_particles(volume, grid).positions, true.positions, atol=1e-3)
    image = np.asarray(ap.project(volume * (volume == volume.max()), ap.make_projector(cameras, grid, shape)))[1]
    centre = (np.indices(shape)[::-1] * image).sum((1, 2)) / image.sum()
    assert_allclose(centre, cameras[1].project(true.positions.round()[0]), atol=0.02)


def test_volumes_past_the_indices_or_the_memory_are_refused_at_once(scenes, monkeypatch):
    (images, cameras), huge = (scenes[0].images, scenes[0].cameras), ap.Grid.centred((512, 2048, 2048), 0.003)
    nothing = np.broadcast_to(np.float32(0), huge.shape)
    for attempt in (
        lambda: ap.prepare(images, cameras, huge),
        lambda: ap.make_projector(cameras, huge, (9, 9)),
        lambda: ap.correlate_volumes(nothing, nothing),
    ):
        with pytest.raises(ap.InputError, match="2048 × 2048 × 512 voxels is past the limit of 2,147,483,647"):
            attempt()
    found = ap.reconstruct_images(images, cameras, huge, volume=False).particles
    inside = scenes[0].particles.positions[huge.contains(scenes[0].particles.positions)]
    assert ap.match_particles(found.positions, inside, 0.01).found > 0.95
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=10**6))
    with pytest.raises(ap.InputError, match="cannot fit in memory"):
        ap.prepare(images, cameras, scenes[0].grid, method="sf-mart")


def test_geometry_never_multiplies_in_tf32_or_captures_an_array(rig):
    cameras, grid, shape = rig
    projector, images = ap.make_projector(cameras, grid, shape), np.zeros((4, *shape), "f")
    lowered = [
        jax.jit(ap.sf_mart).lower(images, projector),
        ap.project.lower(np.zeros(grid.shape, "f"), projector),
        jax.jit(rays_of).lower(images, projector),
        jax.jit(Camera.linearise).lower(cameras[0], np.zeros((3, 9), "f")),
    ]
    text = "".join(one.as_text() for one in lowered)
    products = re.findall(r"stablehlo\.(?:dot_general|convolution).*", text)
    assert products and all("HIGHEST" in line for line in products)
    assert max(map(len, re.findall("stablehlo.constant.*", text))) < 8 * images[0].size  # 8 digits a value


def test_another_number_of_particles_compiles_nothing(rig, scenes):
    reconstruct, events = ap.prepare(scenes[0].images, *rig[:2]), []
    first = reconstruct(scenes[0].images).particles.positions
    ap.track_particles(first, first + 0.05, rig[1], spacing=8)

    def listen(event, *_, **__):
        events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    second = reconstruct(ap.make_scene(*rig, ap.Conditions(ppp=0.045), 9).images).particles.positions
    ap.track_particles(second, second + 0.05, rig[1], spacing=8)
    assert len(first) != len(second) and not [event for event in events if "compile" in event]
    jax.jit(lambda: 1)()
    jax.monitoring.unregister_event_duration_listener(listen)
    assert any("compile" in event for event in events)


def test_skipped_files_are_counted(tmp_path, said):
    for name in ("a.tif", ".DS_Store", "Thumbs.db", "notes.txt"):
        (tmp_path / name).write_text("x")
    assert find_images(tmp_path) == [tmp_path / "a.tif"] and "skipped 3 files (2 hidden or system, 1 not" in said.text


def test_frames_at_once_give_the_same_results(stored, tmp_path):
    for jobs in (1, 3):
        ap.reconstruct(stored, tmp_path / str(jobs), jobs=jobs, volume=False)
    for name in (f"particles_00000{i}.csv" for i in range(3)):
        assert_array_equal(*(ap.read_particles(tmp_path / jobs / name).positions for jobs in "13"))
