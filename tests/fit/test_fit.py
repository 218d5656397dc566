from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial import KDTree

from aipr_jax import (
    Conditions,
    Particles,
    ReconstructionError,
    make_scene,
    match_particles,
    prepare,
    quality,
    reconstruct_images,
    render_volume,
)
from aipr_jax.synthetic.scenes import LAB, photograph
from aipr_jax.synthetic.spots import draw_spots


def score(result, scene):
    true = scene.particles.positions[scene.grid.contains(scene.particles.positions)]
    return match_particles(result.particles.positions, true, scene.grid.voxel_size), true


def fit(scene, **options):
    return reconstruct_images(scene.images, scene.cameras, scene.grid, **options)


# At 0.25 ppp this thin volume has 33 pairs, 1.4 % of its particles, that lie within 0.8 pixel rms in the images. With a
# sigma of 0.75 each looks like one spot, merged or not, so the strict bounds there are on all the other particles.
@pytest.mark.parametrize(("ppp", "found", "error"), [(0.01, 0.985, 0.03), (0.25, 0.975, 0.04)])
def test_clean_images_give_every_particle_and_no_ghosts(rig, ppp, found, error):
    scene = make_scene(*rig, Conditions(ppp=ppp), seed=1)
    result = fit(scene)
    matches, true = score(result, scene)
    assert matches.found > found and matches.ghosts < 0.005 and matches.error < error * scene.grid.voxel_size
    spots = np.hstack([camera.project(true) for camera in scene.cameras]) / 2
    apart = true[KDTree(spots).query(spots, 2)[0][:, 1] > 0.8]
    resolved = match_particles(result.particles.positions, apart, scene.grid.voxel_size)
    assert len(apart) > 0.97 * len(true) and resolved.found > 0.985 and resolved.error < 0.03 * scene.grid.voxel_size
    assert quality(result.volume, render_volume(scene.particles, scene.grid)) > 0.99


def test_laboratory_images_with_honest_uncertainty(rig):
    scene = make_scene(*rig, replace(LAB, ppp=0.07, sigma=0.7, overfill=60), seed=2)
    result = fit(scene)
    matches, true = score(result, scene)
    assert matches.found > 0.93 and matches.ghosts < 0.02
    found = result.particles[matches.found_index]
    in_sigmas = (found.positions - true[matches.true_index]) / found.uncertainty
    assert np.median(abs(in_sigmas), 0) / 0.6745 == pytest.approx(1, abs=0.35)
    images, residual = result.residual()
    assert residual[:, 30:-30, 40:-40].std() < 0.15 * images[:, 30:-30, 40:-40].std()


def test_saturated_pixels_are_lower_bounds(rig):
    scene = make_scene(*rig, replace(LAB, ppp=0.03, sigma=0.7, noise=0.03, dimmest=0.2, ceiling=400), seed=3)
    result = fit(scene)
    matches, _ = score(result, scene)
    assert matches.found > 0.96 and matches.ghosts < 0.02
    brightness = result.particles.intensity[matches.found_index], scene.particles.intensity[matches.true_index]
    assert np.corrcoef(*brightness)[0, 1] > 0.9


def test_masked_rubbish_is_ignored_and_three_cameras_suffice(scenes):
    scene = replace(scenes[0], images=scenes[0].images.copy())
    valid = np.ones(scene.images.shape, bool)
    valid[2, 40:90, 50:110] = False
    scene.images[~valid] = np.random.default_rng(0).integers(0, 5000, (~valid).sum())
    result = fit(scene, valid=valid, volume=False)
    matches, _ = score(result, scene)
    assert result.volume is None and matches.found > 0.97 and matches.ghosts < 0.01


def test_spot_width_may_vary_over_the_image(scenes):
    scene = scenes[0]
    pixels = [camera.project(scene.particles.positions) for camera in scene.cameras]
    images = [
        draw_spots(p, 800 * scene.particles.intensity, 0.55 + 0.4 * p / 160, scene.images.shape[1:]) for p in pixels
    ]
    result = fit(replace(scene, images=np.rint(images)))
    matches, _ = score(result, scene)
    assert matches.found > 0.98 and matches.ghosts < 0.01 and result.report["unexplained"] < 0.03


def test_a_frame_without_particles_gives_none(rig):
    cameras, grid, shape = rig
    conditions = replace(LAB, ppp=0.02, sigma=0.7)
    reconstruct = prepare(make_scene(*rig, conditions).images, cameras, grid)
    nothing = Particles(np.zeros((0, 3)), np.zeros(0))
    result = reconstruct(photograph(nothing, cameras, shape, conditions, np.random.default_rng(0)))
    assert len(result.particles) == 0 and not result.volume.any()


# Past the survey, a plain shift is corrected as a bump is.
@pytest.mark.parametrize(("fault", "check_cameras"), [("swapped", True), ("swapped", False), ("shifted", True)])
def test_cameras_that_disagree_are_named(scenes, fault, check_cameras):
    scene = scenes[0]
    cameras = list(scene.cameras)
    if fault == "swapped":
        cameras[:2] = cameras[1::-1]
    else:
        cameras[2] = cameras[2].shifted((2, 3))
    with pytest.raises(ReconstructionError, match="cameras disagree"):
        fit(replace(scene, cameras=cameras), check_cameras=check_cameras)


def test_a_later_frame_out_of_step_is_refused(scenes):
    reconstruct = prepare(scenes[0].images, scenes[0].cameras, scenes[0].grid)
    with pytest.raises(ReconstructionError, match="cameras disagree"):
        reconstruct(np.concatenate([scenes[1].images[:3], scenes[2].images[3:]]))


def test_a_later_frame_may_be_far_denser_than_the_first(rig):
    cameras, grid, _ = rig
    reconstruct = prepare(make_scene(*rig, Conditions(ppp=0.005)).images, cameras, grid)
    scene = make_scene(*rig, Conditions(ppp=0.2), seed=5)
    matches, _ = score(reconstruct(scene.images), scene)
    assert matches.found > 0.98 and matches.ghosts < 0.01


def test_seeding_too_dense_is_refused(rig):
    with pytest.raises(ReconstructionError, match="too dense"):
        fit(make_scene(*rig, Conditions(ppp=0.7, overfill=60)))
