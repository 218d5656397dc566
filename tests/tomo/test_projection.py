import chex
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.ndimage import convolve1d

from aipr_jax import (
    Conditions,
    Grid,
    Particles,
    back_project,
    find_particles,
    make_projector,
    make_rig,
    make_scene,
    mart,
    match_particles,
    mlos,
    parallel_camera,
    project,
    quality,
    render_volume,
    sf_mart,
)
from aipr_jax.tomo.mart import rays_of

RNG = np.random.default_rng(0)
GRID = Grid((18, 26, 70), (1.0, -2.0, 3.0), 0.2)


def bent(camera):
    numerator = np.array(camera.numerator)
    numerator[4:10] += np.random.default_rng(1).normal(0, 0.004, (6, 2))
    return camera._replace(numerator=numerator)


def named_rig(name):
    views, distance = {
        "parallel": (((30, 0), (25, 130), (35, 250)), None),
        "wide angle, bent": (((30, 45), (30, 135), (30, 225)), 200),
        "all sides": (((10, 20), (85, 5), (95, 95), (170, 200)), 600),
    }[name]
    cameras, shape = make_rig(GRID, views, distance)
    return [bent(camera) for camera in cameras] if "bent" in name else cameras, shape


@pytest.fixture(scope="module", params=["parallel", "wide angle, bent", "all sides"])
def setup(request):
    cameras, shape = named_rig(request.param)
    return cameras, shape, make_projector(cameras, GRID, shape)


def test_adjoint_identity_with_voxels_out_of_view(setup):
    cameras, shape, _ = setup
    projector = make_projector([camera.shifted((-25, 12)) for camera in cameras], GRID, shape)
    volume = RNG.normal(size=GRID.shape).astype(np.float32)
    images = np.asarray(project(volume, projector)) + RNG.normal(size=projector.images_shape).astype(np.float32)
    forward, backward = np.vdot(project(volume, projector), images), np.vdot(volume, back_project(images, projector))
    assert forward == pytest.approx(backward, rel=2e-3)


@pytest.mark.parametrize("voxel", [(0, 0, 0), (69, 25, 17), (63, 3, 9), (20, 19, 1)])
def test_a_voxel_lands_whole_where_the_camera_puts_it(setup, voxel):
    cameras, shape, projector = setup
    volume = np.zeros(GRID.shape, np.float32)
    volume[voxel[::-1]] = 1
    for camera, image in zip(cameras, np.asarray(project(volume, projector)), strict=True):
        assert image.sum() == pytest.approx(1, abs=0.02)
        centroid = (np.indices(shape)[::-1] * image).sum((1, 2)) / image.sum()
        assert_allclose(centroid, camera.project(GRID.to_world(voxel)), atol=0.02)


def test_back_projecting_a_ramp_gives_each_voxel_its_pixel(setup):
    cameras, shape, projector = setup
    row, column = np.indices(shape)
    images = np.zeros(projector.images_shape, np.float32)
    images[1] = column - 2 * row
    pixels = cameras[1].project(GRID.to_world(np.indices(GRID.shape)[::-1].transpose(1, 2, 3, 0)))
    assert_allclose(back_project(images, projector), pixels[..., 0] - 2 * pixels[..., 1], atol=0.03)


def test_sf_mart_finds_independently_drawn_particles(setup):
    cameras, shape, projector = setup
    scene = make_scene(cameras, GRID, shape, Conditions(ppp=0.02))
    volume = sf_mart(scene.images.astype(np.float32), projector)
    assert quality(volume, render_volume(scene.particles, GRID)) > 0.9
    matches = match_particles(find_particles(volume, GRID).positions, scene.particles.positions, GRID.voxel_size)
    assert matches.found > 0.85 and matches.ghosts < 0.1 and matches.error < 0.3 * GRID.voxel_size


@pytest.fixture(scope="module")
def sheared():
    """Views in which rays and pixels coincide, with their dense (cameras, pixels, voxels) weights."""
    grid, shape = Grid.centred((5, 6, 7)), (14, 15)
    z, y, x = (axis.ravel() for axis in np.indices(grid.shape))
    cameras, weights = [], []
    for slope_x, slope_y in ((0.4, 0.1), (-0.3, 0.35), (0.05, -0.45)):
        camera = parallel_camera((0, 0, 0), principal_point=(7, 6.5))
        camera.numerator[3] = slope_x, slope_y
        row, column = (axis.reshape(-1, 1) for axis in np.indices(shape))
        hats = (
            np.maximum(1 - abs(d), 0) for d in (column - x - 4 - slope_x * (z - 2), row - y - 4 - slope_y * (z - 2))
        )
        cameras.append(camera)
        weights.append(np.prod(list(hats), 0))
    return make_projector(cameras, grid, shape), np.array(weights)


def test_projection_equals_the_dense_matrix(sheared):
    projector, weights = sheared
    volume = RNG.random(projector.shape, np.float32)
    assert_allclose(project(volume, projector).reshape(3, -1), weights @ volume.ravel(), atol=1e-4)


@pytest.mark.parametrize(("smoothing", "relaxation"), [(0.0, 0.7), (0.16, 1.0)])
def test_mlos_and_mart_equal_dense_loops(sheared, smoothing, relaxation):
    projector, weights = sheared
    images = (weights @ RNG.random(weights.shape[-1]) + 0.5).reshape(projector.images_shape).astype(np.float32)
    sharpened = convolve1d(images, [-0.1, 1.2, -0.1], axis=1, mode="constant")
    measured = np.maximum(convolve1d(sharpened, [-0.1, 1.2, -0.1], axis=2, mode="constant"), 0).reshape(3, -1)
    product = np.prod([w.T @ m for w, m in zip(weights, measured, strict=True)], 0)
    assert_allclose(mlos(images, projector).ravel(), product, rtol=1e-3)

    volume = np.prod([w.T @ m ** (1 / 3) for w, m in zip(weights, measured, strict=True)], 0)
    for iteration in range(3):
        for axis in (1, 2) if iteration else ():
            taps = [smoothing, 1 - 2 * smoothing, smoothing]
            volume = convolve1d(volume.reshape(projector.shape), taps, axis, mode="constant").ravel()
        for w, m in zip(weights, measured, strict=True):
            volume = volume * (w.T @ (m / (w @ volume + 1e-12)) ** relaxation)
    options = {"iterations": 3, "smoothing": smoothing, "relaxation": relaxation}
    assert_allclose(sf_mart(images, projector, storage=np.float32, **options).ravel(), volume, rtol=2e-3)
    assert_allclose(sf_mart(images, projector, **options).ravel(), volume, rtol=6e-3)


def test_vmap_over_frames_equals_one_by_one(sheared):
    projector, _ = sheared
    frames = RNG.random((2, *projector.images_shape), np.float32)
    for method in (mlos, mart, back_project):
        together = jax.vmap(method, (0, None))(frames, projector)
        assert_allclose(together, [method(frame, projector) for frame in frames], rtol=5e-3, atol=1e-6)


def test_bad_pixels_count_as_dark_and_scale_is_kept(sheared):
    projector, _ = sheared
    images = RNG.random(projector.images_shape, np.float32)
    dark, damaged = images.copy(), images.copy()
    dark[:, 6, 5:8], damaged[:, 6, 5:8] = 0, (np.nan, np.inf, -5)
    assert_allclose(rays_of(damaged, projector)[0], rays_of(dark, projector)[0])
    assert_allclose(mart(images * 1e9, projector), 1e9 * mart(images, projector), rtol=1e-2, atol=1e3)
    assert not mart(0 * images, projector).any()


def test_new_calibration_values_do_not_recompile():
    chex.clear_trace_counter()
    traced = jax.jit(chex.assert_max_traces(lambda images, projector: mlos(images, projector), n=1))
    images, volumes = RNG.random((3, 64, 96), np.float32), []
    for tilt in (24, 27, 31):
        cameras, _ = make_rig(GRID, [(tilt, azimuth + tilt) for azimuth in (0, 120, 240)], distance=100 * tilt)
        volumes.append(traced(images, make_projector(cameras, GRID, (64, 96))))
    assert not np.allclose(volumes[0], volumes[2])


def test_a_masked_camera_does_not_erase_what_the_others_see(rig, scenes):
    cameras, grid, _ = rig
    valid = np.ones(scenes[0].images.shape, bool)
    valid[0, :, :80] = False
    volume = sf_mart(np.where(valid, scenes[0].images, 0).astype(np.float32), make_projector(cameras, grid, valid))
    assert quality(volume[..., :40], render_volume(scenes[0].particles, grid)[..., :40]) > 0.85


def test_quality_is_a_cosine():
    a, b = np.zeros((2, 3, 4), np.float32), np.zeros((2, 3, 4), np.float32)
    a[0, 0, :2], b[0, 0, :2] = (3e20, 4e20), (1e-20, 0)
    assert quality(a, b) == pytest.approx(0.6)
    assert quality(a, 0 * b) == 0


def test_gaussian_peaks_are_located_exactly():
    true = Particles(GRID.to_world([[10.3, 5.8, 4.45], [40.0, 20.5, 12.1]]), np.array([1.0, 0.6]))
    found = find_particles(render_volume(true, GRID), GRID)
    assert_allclose(found.positions, true.positions, atol=1e-4)
    assert_allclose(found.intensity, true.intensity, rtol=1e-3)
    assert len(find_particles(np.zeros(GRID.shape, np.float32), GRID)) == 0


def test_a_second_report_of_a_particle_is_a_ghost():
    matches = match_particles(np.array([[0.5, 0, 0], [0.1, 0, 0]]), np.array([[0.0, 0, 0], [9, 9, 9]]), 1)
    assert (matches.found, matches.ghosts, matches.error) == (0.5, 0.5, 0.1)
