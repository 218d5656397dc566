import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.transform import Rotation

from aipr_jax import Camera, Grid, InputError, Particles, parallel_camera, pinhole_camera, render_volume
from aipr_jax.geometry.sightlines import cross_box, lines_in_grid

POINTS = np.random.default_rng(0).uniform(-10, 10, (50, 3))


def turn(degrees, axis):
    c, s = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    return np.array([[c, s, 0], [-s, c, 0], [0, 0, 1]] if axis == "z" else [[1, 0, 0], [0, c, s], [0, -s, c]])


def test_parallel_camera_turns_the_axes_about_z_x_z():
    camera = parallel_camera((20, 35, -50), pixels_per_unit=3, principal_point=(7, 9))
    axes = turn(-50, "z") @ turn(35, "x") @ turn(20, "z")
    assert_allclose(camera.project(POINTS), 3 * (POINTS @ axes.T)[:, :2] + (7, 9), atol=1e-12)


@pytest.mark.parametrize("position", [(30, -80, 200), (0, 0, 0)])
def test_pinhole_divides_by_depth_on_the_host_and_under_jit(position):
    rotation = Rotation.random(rng=1).as_matrix()
    points = POINTS + position + 150 * rotation[2]
    camera = pinhole_camera(position, rotation, focal_length=900, principal_point=(320, 240))
    own = (points - position) @ rotation.T
    expected = 900 * own[:, :2] / own[:, 2:] + (320, 240)
    assert_allclose(camera.project(points), expected, atol=1e-9)
    assert_allclose(jax.jit(lambda c, p: c.project(p))(camera, points), expected, atol=2e-3)
    assert_allclose(camera.shifted((2, -3)).project(points) - expected, np.tile((2, -3), (50, 1)), atol=1e-9)


@pytest.mark.parametrize("terms", [35, 41, 165])
def test_pixels_and_slopes_of_a_general_camera(terms):
    rng = np.random.default_rng(terms)
    camera = Camera(rng.random(3), 12 + rng.random(3), rng.normal(size=(terms, 2)), rng.random(3) / 9)
    pixels, slopes = jax.jit(Camera.linearise)(camera, POINTS.T)
    assert_allclose([pixels.T, camera.project(POINTS)], [camera.design(POINTS) @ camera.numerator] * 2, atol=1e-4)
    assert_allclose(slopes.transpose(2, 0, 1), camera.jacobian(POINTS), atol=1e-4)


def test_lines_of_sight_keep_their_pixel_and_end_on_the_faces(rig):
    cameras, grid, _ = rig
    pixels = cameras[1].project(POINTS / 10)
    near, far, hits = cross_box(*lines_in_grid(cameras[1], pixels, grid), grid.voxel_bounds)
    assert hits[:50].all() and not hits[50:].any()
    for end in (near, far):
        assert_allclose(cameras[1].project(grid.to_world(end.T[:50])), pixels, atol=5e-3)
        assert_allclose(abs(end[2, :50] - 23.5), 24, atol=1e-3)


def test_bounds_are_outer_faces():
    grid = Grid.from_bounds((-6.4, 6.4), (0, 1), (2, 2.5), 0.05)
    assert grid.shape == (10, 20, 256)
    assert_allclose(grid.origin, (-6.375, 0.025, 2.025))
    wide = grid.widened([[1, 2], [3, 4], [5, 6]])
    assert wide.slices_of(grid) == (slice(5, 15), slice(3, 23), slice(1, 257))
    with pytest.raises(InputError, match="upwards"):
        Grid.from_bounds((1, 0), (0, 1), (0, 1), 0.1)


def test_rendered_particle_is_a_gaussian_and_is_cut_at_the_faces():
    grid = Grid((7, 9, 11), (1.0, 2.0, 3.0), 0.5)
    volume = render_volume(Particles(grid.to_world([[0.3, 4.6, 2.2]]), np.array([2.0])), grid, 0.8)
    z, y, x = np.indices(grid.shape)
    assert_allclose(volume, 2 * np.exp(-((x - 0.3) ** 2 + (y - 4.6) ** 2 + (z - 2.2) ** 2) / 1.28), atol=3e-3)
