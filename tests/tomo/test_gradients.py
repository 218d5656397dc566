"""Derivatives under JAX against finite differences of the plain calls, whose geometry is NumPy's, in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.transform import Rotation

import aipr_jax as ap
from aipr_jax.geometry.camera import euler_axes
from aipr_jax.geometry.particles import render_images

GRID = ap.Grid.centred((12, 40, 52))  # that of docs/differentiable.md, to share its compilations
CAMERAS, SHAPE = ap.make_rig(GRID)
SCENE = ap.make_scene(CAMERAS, GRID, SHAPE, ap.Conditions(ppp=0.02))
RNG = np.random.default_rng(0)


def differences(function, at, step):
    return np.stack([(function(at + d) - function(at - d)) / (2 * step) for d in step * np.eye(len(at))], -1)


def test_euler_axes_are_scipys():
    assert_allclose(euler_axes((20, -50, 110)), Rotation.from_euler("ZXZ", (20, -50, 110), True).as_matrix().T)


def test_cameras_and_rendering():
    weights = RNG.normal(size=GRID.shape), RNG.normal(size=(3, 9, 11))

    def drawn(p):
        cameras = [
            ap.pinhole_camera([p[0], 1, -40], euler_axes(p[1:4] * 5), focal_length=40 + p[4], principal_point=(5, 4)),
            ap.parallel_camera(p[1:4] * 20, pixels_per_unit=1 + p[4], principal_point=4 + p[5:7]).shifted(p[:2]),
            ap.matrix_camera(np.array([[1, 0, 0, 5], [0, 1, 0, 4], [0, 0, 0, 1]]) + p[6] / 50),
        ]
        particles = ap.Particles(p[5:8] * np.array([[1, 2, 3], [-2, 1, 1]]), 1 + p[7:9])
        pictures = ap.render_volume(particles, GRID), render_images(particles, cameras, (9, 11))
        return sum((picture * weight).sum() for picture, weight in zip(pictures, weights, strict=True))

    at = RNG.uniform(0.1, 0.5, 9)
    assert_allclose(jax.jit(jax.grad(drawn))(at), differences(drawn, at, 1e-3), rtol=5e-3, atol=2e-3)


def chain(p, near=None):
    """From a camera, the particles and two settings, through a volume and its images, to SF-MART's result."""
    offset = CAMERAS[0].project(np.zeros(3)) + p[3:5]
    cameras = [ap.parallel_camera(np.array([90, 30, -90]) + p[:3], principal_point=offset), *CAMERAS[1:]]
    projector = ap.make_projector(cameras, GRID, SHAPE, near=near)
    particles = ap.Particles(SCENE.particles.positions + p[5] * np.array([1, -1, 2]), SCENE.particles.intensity)
    images = ap.project(ap.render_volume(particles, GRID), projector) + SCENE.images / 800 + 0.05
    settings = {"smoothing": p[6] / 3, "relaxation": np.array([1, 1, 0]) * p[7] + 0.6, "storage": np.float32}
    return ap.sf_mart(images, projector, iterations=3, **settings)


def test_the_chain_from_a_camera_and_particles_to_sf_mart():
    truth = ap.render_volume(SCENE.particles, GRID).astype(float)
    at = np.array([0.5, -0.7, 0.2, 0.13, 0.21, 0.1, 0.4, 0.3])
    traced = jax.jit(jax.value_and_grad(lambda p: (chain(p, CAMERAS) * truth).sum()))
    value, gradient = traced(at)
    assert float(value) == pytest.approx(np.vdot(chain(at), truth), rel=1e-3)
    assert_allclose(gradient, differences(lambda p: np.vdot(chain(p), truth), at, 0.005), rtol=0.02, atol=0.01)
    value, gradient = traced(at + np.r_[90, 40, -90, [0] * 5])  # 70° from above: too few rows of rays
    assert np.isnan(value) and np.isnan(gradient[:5]).all()


def test_dark_pixels_give_finite_derivatives_for_several_frames():
    projector, lit = ap.make_projector(CAMERAS, GRID, SHAPE), SCENE.images / np.float32(800)

    def light(images):
        return jnp.stack([ap.mart(images, projector).sum(), ap.mlos(images, projector, geometric_mean=True).sum()])

    frames = np.stack([lit, 0 * lit])
    values, changes = jax.jit(lambda frames: jax.jvp(jax.vmap(light), [frames], [frames]))(frames)
    assert values[0].all() and not values[1].any()
    assert_allclose(changes, values, rtol=5e-3)  # Euler's theorem: both scale with the images


def test_cleaning(rig):
    images = ap.make_scene(*rig, ap.Conditions(ppp=0.02, noise=0.1, background=100)).images.astype("f")
    valid = np.ones(images.shape, bool)
    valid[0, :30] = False
    levels = ap.measure_levels(images, valid)
    gradient = jax.jit(jax.grad(lambda images: ap.clean_images(images, valid, levels).sum()))(images)
    peak = np.zeros_like(images)
    peak.flat[(images * valid).argmax()] = 20
    change = (ap.clean_images(images + peak, valid, levels) - ap.clean_images(images - peak, valid, levels)).sum() / 2
    assert np.isfinite(gradient).all() and np.vdot(gradient, peak) == pytest.approx(float(change), rel=0.01)


def test_plain_grad_knows_the_values_that_set_shapes():
    one = ap.Particles(np.zeros((1, 3)), np.ones(1))
    slope = jax.grad(lambda sigma: ap.render_volume(one, GRID, sigma).sum())(1.1)
    assert float(slope) == pytest.approx(3 * (2 * np.pi) ** 1.5 * 1.1**2, rel=0.01)


@pytest.mark.long
def test_plain_grad_through_a_symmetric_rig_with_a_solid():
    """Its rays lie on the interpolation's kinks."""
    volume, weights = ap.render_volume(SCENE.particles, GRID), np.roll(SCENE.images, (1, 1), (1, 2)) / 800
    shadows = ap.cast_shadows([ap.Solid.box((-5, 5), (-5, 5), (-9, -3))], CAMERAS, GRID, SHAPE)

    def overlap(shift):
        projector = ap.make_projector([CAMERAS[0].shifted(shift), *CAMERAS[1:]], GRID, SHAPE, shadows=shadows)
        return (ap.project(volume, projector) * weights).sum()

    assert_allclose(jax.grad(overlap)(jnp.zeros(2)), differences(overlap, np.zeros(2), 0.005), rtol=0.02)


def test_several_rigs_at_once_have_a_volume_each():
    def volume(shift):
        cameras = [camera.shifted(shift) for camera in CAMERAS]
        return ap.sf_mart(SCENE.images, ap.make_projector(cameras, GRID, SHAPE, near=CAMERAS))

    assert jax.eval_shape(jax.vmap(volume), np.zeros((5, 2), "f")).shape == (5, *GRID.shape)


def test_jit_needs_near_cameras():
    with pytest.raises(ap.InputError, match="needs near="):
        jax.eval_shape(lambda cameras: ap.make_projector(cameras, GRID, SHAPE), CAMERAS)


@pytest.mark.parametrize("function", [ap.project, ap.back_project, ap.mlos, ap.mart, ap.sf_mart])
def test_a_wrong_shape_is_bad_input(function):
    with pytest.raises(ap.InputError, match=r"expected .* of shape .*, not \(2, 3, 4\)"):
        function(np.ones((2, 3, 4)), ap.make_projector(CAMERAS, GRID, SHAPE))


@pytest.mark.parametrize(
    "call",
    [
        lambda: ap.quality(np.ones((2, 3, 4)), np.ones((4, 3, 2))),
        lambda: ap.make_projector(CAMERAS, GRID, np.ones((3, *SHAPE), bool)),
        lambda: ap.pinhole_camera((0, 0, 9), np.eye(4), focal_length=1),
        lambda: ap.matrix_camera(np.eye(3)),
        lambda: ap.render_volume(ap.Particles(np.ones((3, 5)), np.ones(5)), GRID),
        lambda: ap.render_volume(ap.Particles(np.ones((5, 3)), np.ones(4)), GRID),
        lambda: ap.find_particles(np.ones((2, 3, 4)), GRID),
        lambda: ap.measure_levels(np.ones((20, 20)), np.ones((20, 20), bool)),
        lambda: ap.clean_images(np.ones((2, 9, 9)), np.ones((2, 9, 8), bool), None),
        lambda: ap.sf_mart(None, None, iterations=3, relaxation=np.ones(4)),
    ],
)
def test_other_wrong_shapes(call):
    with pytest.raises(ap.InputError, match=r"shape|for each"):
        call()
