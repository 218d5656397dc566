"""What laboratories' images hold besides round spots. Each must give the particles, or name its cause."""

import json
from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial import KDTree

import aipr_jax as ap
from aipr_jax.cli import main
from aipr_jax.reconstruction.cleaning import make_cleaner, without_fixed_light

PLAIN = ap.Conditions(ppp=0.04, noise=0.05, background=100)
SPARSE = replace(PLAIN, ppp=0.004, noise=0.2, size_spread=0.2, glint=0.3, brightness_spread=0.4)


def stream(points):
    return 0.05 * np.array([3, -1, 0.5]) + 0.1 * np.sin(points[:, [1, 2, 0]])


def film(rig, conditions, frames, flow=stream):
    return ap.make_recording(*rig, conditions, flow, frames, seed=4)


def score(particles, scene, voxels=1.0):
    true = scene.particles.positions[scene.grid.contains(scene.particles.positions)]
    return ap.match_particles(particles.positions, true, voxels * scene.grid.voxel_size)


def prepare(scenes, **options):
    return ap.prepare(np.stack([s.images for s in scenes]), scenes[0].cameras, scenes[0].grid, volume=False, **options)


@pytest.fixture(scope="module")
def plain(rig):
    scenes = film(rig, PLAIN, 2)
    return scenes[1], prepare(scenes[:1])


@pytest.mark.parametrize(
    ("changes", "voxels"),
    [
        (dict(defocus=1.27), 1),
        (dict(sigma=1, blur=((1.6, 0.7),) * 4, turn=45), 1),
        (dict(astigmatism=0.8, turn=45, halo=0.15, shot_noise=2, vibration=0.25), 1),
        pytest.param(dict(sigma=3, ppp=0.004), 2, marks=pytest.mark.long),
        (dict(sigma=0.5), 1),
        (dict(dimmest=0.1), 1),
        (dict(reflections=0.0025), 1),
    ],
    ids=["widening", "diagonal", "astigmatic", "wide", "narrow", "tenfold", "reflections in a single frame"],
)
def test_overlapping_spots_of_any_shape(rig, changes, voxels):
    (scene,) = film(rig, replace(PLAIN, **changes), 1)
    result = prepare([scene])(scene.images)
    matches = score(result.particles, scene, voxels)
    assert matches.found > 0.93 and matches.ghosts < 0.03
    assert result.report["ghost_share"] == pytest.approx(matches.ghosts, abs=0.03)


@pytest.mark.long
def test_a_long_streak_is_one_particle():
    def spread(points):
        return 0.05 * np.c_[16 + 12 * np.sin(points[:, 1] / 3), 3 * np.cos(points[:, 0]), 0 * points[:, 2]]

    grid = ap.Grid.centred((200, 300, 400), 0.05)
    cameras, shape = ap.make_rig(grid, distance=5000)
    scenes = film(
        (cameras, grid, shape), replace(PLAIN, ppp=0.0008, sigma=1.1, exposure=1, peak=4000, ceiling=700), 5, spread
    )
    reconstruct = prepare(scenes)
    matches = [score(reconstruct(scene.images).particles, scene, 2) for scene in scenes]
    assert np.mean([own.found for own in matches]) > 0.85 and np.mean([own.ghosts for own in matches]) < 0.05


def test_sparse_uneven_spots_on_a_clipped_black_level(rig):
    scenes = film(rig, replace(SPARSE, sigma=1.2, background=-12, warp=0.3), 5)
    reconstruct = prepare(scenes)
    results = [reconstruct(scene.images) for scene in scenes]
    matches = [score(result.particles, scene, 2) for result, scene in zip(results, scenes, strict=True)]
    assert np.mean([own.found for own in matches]) > 0.93 and np.mean([own.ghosts for own in matches]) < 0.02
    assert reconstruct.survey.spots.number.mean() == pytest.approx(len(scenes[0].particles), rel=0.25)
    assert reconstruct.survey.levels.peak.mean() == pytest.approx(650, rel=0.35)


def hot(counts):
    def spoil(images):
        images = images.copy()
        images[:, [30, 60, 61], [40, 90, 20]] = counts
        return images

    return spoil


SENSORS = {
    "hot pixels": hot(4095),
    "hotter": hot(65535),
    "dark particles": lambda images: 3000.0 - images,
    "colour mosaic": lambda images: images * np.tile([[0.3, 1], [1, 0.55]], np.array(images.shape[1:]) // 2),
    "one dim camera": lambda images: np.rint(images * np.array([1, 0.1, 1, 1])[:, None, None]),
}


@pytest.mark.parametrize("sensor", SENSORS)
def test_the_sensor_changes_nothing(plain, sensor):
    scene = replace(plain[0], images=SENSORS[sensor](plain[0].images))
    matches = score(prepare([scene])(scene.images).particles, scene)
    assert matches.found > 0.98 and matches.ghosts < 0.01


def test_a_dim_frame_gives_its_particles_on_the_recordings_scale(plain):
    scene, reconstruct = plain
    usual, dim = (reconstruct(np.rint(scene.images / by)).particles for by in (1, 12))
    assert score(dim, scene).found > 0.98
    assert np.median(usual.intensity) / np.median(dim.intensity) == pytest.approx(12, rel=0.1)


@pytest.mark.parametrize("method", ["fit", "sf-mart"])
@pytest.mark.parametrize("moved", [(2, 0), (-3, 4)])
def test_a_bumped_camera_is_corrected_and_the_world_stays(plain, moved, method):
    scene, images = plain[0], plain[0].images.copy()
    images[1] = np.roll(images[1], moved, (1, 0))
    result = (plain[1] if method == "fit" else prepare([scene], method=method))(images)
    matches = score(result.particles, scene)
    assert matches.found > 0.95 and matches.ghosts < 0.03 and matches.error < 0.3 * 0.05
    assert abs(result.shifts - [(0, 0), moved, (0, 0), (0, 0)]).max() < (0.06 if method == "fit" else 0.3)


def test_a_bump_along_a_line_of_cameras(rig):
    cameras, shape = ap.make_rig(rig[1], [(30, 0), (10, 0), (10, 180), (30, 180)], 3000)
    scenes = ap.make_recording(
        [c.shifted((0, (rig[2][0] - shape[0]) / 2)) for c in cameras], *rig[1:], PLAIN, stream, 2
    )
    scenes[1].images[1] = np.roll(scenes[1].images[1], 4, 1)
    matches = score(prepare(scenes[:1])(scenes[1].images).particles, scenes[1])
    assert matches.found > 0.95 and matches.ghosts < 0.02


@pytest.mark.parametrize(
    ("conditions", "frames"), [(PLAIN, 10), (PLAIN, 3), (SPARSE, 10)], ids=["long", "short", "sparse"]
)
def test_fixed_light_goes_and_particles_at_rest_stay(rig, conditions, frames):
    def half_still(points):
        return (points[:, 1:2] > 0) * 0.05 * np.array([5, 0, 0])

    scenes = film(rig, replace(conditions, reflections=0.003), frames, half_still)
    reconstruct, scene = prepare(scenes), scenes[1]
    found = reconstruct(scene.images).particles
    missed = KDTree(found.positions).query(scene.particles.positions)[0] > 0.05
    at_rest = scene.particles.positions[:, 1] < 0
    assert missed[~at_rest].mean() < 0.06 and missed[at_rest].mean() < 0.15  # a tenth of those lie on glare
    assert score(found, scene).ghosts * len(found) <= max(2, 0.03 * len(found))


def test_a_grainy_reflection_is_hidden_from_the_voxel_methods_too(rig):
    scenes, grain = film(rig, PLAIN, 8), np.zeros(rig[2], np.uint16)
    grain[30:90, 40:110] = np.random.default_rng(0).integers(75, 325, (60, 70))
    images = np.stack([scene.images for scene in scenes])
    clean, spoilt = (ap.prepare(own, *rig[:2], method="sf-mart")(own[3]).volume for own in (images, images + grain))
    assert ap.quality(clean, spoilt) > 0.96


@pytest.mark.parametrize("frames", [2, 12])
def test_passing_particles_are_not_taken_for_fixed_light(rig, frames):
    scenes = film(rig, replace(PLAIN, ppp=0.15), frames, lambda points: 0.2 + 0.05 * points[:, ::-1] * [1, 0, 0])
    fixed = prepare(scenes, method="mlos").survey.cleaner.fixed
    assert fixed is None or abs(fixed.image).sum() < 1e-3 * (scenes[0].images - 100.0).sum()


def test_a_still_fluid_keeps_every_particle(rig):
    scenes = film(rig, replace(PLAIN, ppp=0.08), 6, lambda points: 0 * points)
    matches = score(prepare(scenes)(scenes[0].images).particles, scenes[0])
    assert matches.found > 0.98 and matches.ghosts < 0.01


def test_the_survey_does_not_rest_on_an_empty_first_frame(rig):
    scenes = [*film(rig, replace(PLAIN, ppp=0.0005, peak=100), 1), *film(rig, PLAIN, 4)]
    survey = prepare(scenes, method="mlos").survey
    assert survey.spots.number.mean() == pytest.approx(len(scenes[1].particles), rel=0.25)


def with_camera_3_ahead(scenes, start):
    def late(t):
        return np.stack([scenes[t + (j == 2 and t >= start)].images[j] for j in range(4)])

    return [replace(scenes[t], images=late(t)) for t in range(len(scenes) - 1)]


def test_a_camera_out_of_step_is_named_and_never_calibrated_away(rig, tmp_path, error_of):
    path = ap.write_experiment(tmp_path, with_camera_3_ahead(film(rig, PLAIN, 6), 0))
    for command, out in (("check", "c.png"), ("selfcal", "new"), ("reconstruct", "result")):
        assert "camera 3 is 1 frame ahead of the others" in error_of(command, path, "--out", tmp_path / out)
    assert not list(tmp_path.glob("*/cam?.json"))


def test_a_camera_that_slips_part_way_in_a_slow_flow_is_named(rig, tmp_path, error_of):
    scenes = with_camera_3_ahead(film(rig, PLAIN, 6, lambda points: 0 * points + [0, 0.05, 0]), 3)
    message = error_of("reconstruct", ap.write_experiment(tmp_path, scenes), "--out", tmp_path / "out", "--no-volume")
    record = json.loads((tmp_path / "out" / "run.json").read_text())
    assert "camera 3 is 1 frame ahead" in message and [frame["index"] for frame in record["failed"]] == [3, 4]


def test_a_refused_frame_is_told_at_once_drawn_and_kept_if_asked(rig, tmp_path, capsys):
    scenes = film(rig, PLAIN, 3)
    scenes[2] = ap.make_scene(*rig, ap.Conditions(ppp=0.9, overfill=60))
    command = ["reconstruct", str(ap.write_experiment(tmp_path, scenes)), "--out", str(out := tmp_path / "out")]
    with pytest.raises(SystemExit):
        main(command)
    early, last = capsys.readouterr().err.split("error: ")
    assert "frame 2 failed" in early and "too dense" in last and "--keep-doubtful" in last
    assert (out / "refused_000002.png").stat().st_size > 10_000 and not (out / "particles_000002.csv").exists()
    main([*command, "--keep-doubtful"])
    frames = json.loads((out / "run.json").read_text())["frames"]
    assert ["doubtful" in frame for frame in frames] == [False, False, True]
    assert frames[0]["ghost_share"] < 0.03 < 0.05 < frames[2]["ghost_share"]
    assert ap.read_particles(out / "particles_000002.csv").ghost_chance.mean() == pytest.approx(
        frames[2]["ghost_share"], abs=1e-3
    )
    assert not (out / "refused_000002.png").exists()


def test_a_blank_camera_is_bad_input(plain):
    images = plain[0].images * np.array([1, 1, 0, 1], np.uint16)[:, None, None]
    with pytest.raises(ap.InputError, match="camera 3 is blank"):
        ap.reconstruct_images(images, plain[0].cameras, plain[0].grid)


def test_the_edge_of_crowded_seeding_is_no_fixed_light(rig):
    frames = [ap.make_scene(*rig, ap.Conditions(ppp=0.35), seed).images.astype("f") for seed in range(24)]
    valid = np.ones(frames[0].shape, bool)
    assert without_fixed_light(make_cleaner(frames, valid, valid), frames, *rig[:2]).fixed is None
