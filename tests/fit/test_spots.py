import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.ndimage import gaussian_filter

from aipr_jax.fit import spots
from aipr_jax.fit.model import SIZE_DIMMING, stiffness
from aipr_jax.synthetic.spots import draw_spots, draw_turned_spots


@pytest.mark.parametrize("window", spots.WINDOWS)
def test_spots_equal_the_scene_renderer_on_both_code_paths(window):
    rng = np.random.default_rng(window)
    pixel = rng.uniform(-30, 60, (2, 2, 200)).astype(np.float32)
    sigma, peak = rng.uniform(0.5, window / 8, pixel.shape).astype(np.float32), rng.random((2, 200), np.float32)
    shape = (2, 30 + 2 * window, 40 + 2 * window)
    placed = jax.jit(spots.place_spots, static_argnums=(3, 4))(pixel, sigma, None, shape, window)
    blank = np.zeros((2 * shape[1], shape[2]), np.float32)
    expected = [draw_spots(pixel[:, j].T, peak[j], sigma[:, j].T, (30, 40)) for j in range(2)]
    scattered = spots._draw_at_once(
        blank, placed.corner, ((placed.profile[1] * peak.ravel())[:, None], placed.profile[0][None])
    )
    for canvas in (jax.jit(spots.draw)(blank, placed, peak.ravel()), scattered):
        assert_allclose(canvas.reshape(shape)[:, window:-window, window:-window], expected, atol=3e-3)


def test_moments_of_a_ramp():
    sigma, area = 1.1, 2 * np.pi * 1.1**2
    placed = spots.place_spots(
        np.array([[[7.3]], [[5.6]]], np.float32), np.full((2, 1, 1), sigma, np.float32), None, (1, 36, 40), 12
    )
    row, column = np.indices((36, 40), np.float32) - 12
    level, shift, spread, _ = spots.read(jax.numpy.asarray(column - 2 * row), placed)
    assert_allclose(level, area * (7.3 - 11.2), rtol=1e-3)
    assert_allclose(shift[:, 0], area * sigma * np.array([1, -2]), rtol=1e-2)
    assert_allclose(spread[:, 0], level[0], rtol=1e-2)


def test_stiffness_equals_its_sums_over_pixels():
    v, u = (np.indices((61, 61)) - 30) / 2.5
    spot = np.exp(-(u**2 + v**2) / 2)
    shapes = spot, spot * u, spot * (u**2 + v**2 - SIZE_DIMMING)
    level, shift, size = stiffness(np.array([2.5, 2.5]), 0.0, 2.0, 0.8)
    assert_allclose(
        [level, shift[0], size], [(g * (g - 0.8 * gaussian_filter(g, 2.0))).sum() for g in shapes], rtol=1e-3
    )

    leaning = np.exp(-(u**2 + v**2) / 2 + 0.6 * u * v)
    expected = (leaning * (leaning - 0.8 * gaussian_filter(leaning, 2.0))).sum()
    assert stiffness(np.array([2.5, 2.5]), 0.6, 2.0, 0.8).level == pytest.approx(expected, rel=1e-3)


def test_a_tilted_spot_is_an_ellipse_and_its_moments_are_its_derivatives():
    turn, axes = np.radians(30), np.array([1.7, 1.1])
    rotation = np.array([[np.cos(turn), -np.sin(turn)], [np.sin(turn), np.cos(turn)]])
    precision = rotation / axes**2 @ rotation.T
    sigma = np.diag(precision) ** -0.5
    start = np.float32([9.3, 7.6, *np.log(sigma), -precision[0, 1] * sigma.prod()])

    def place(x):
        return spots.place_spots(x[:2, None, None], jax.numpy.exp(x[2:4, None, None]), x[4:, None], (1, 40, 44), 12)

    drawn = jax.jit(lambda x: spots.draw(jax.numpy.zeros((40, 44)), place(x), 1.0))
    expected = draw_turned_spots(start[None, :2], np.ones(1), axes[None], 30, (16, 20))
    assert_allclose(drawn(start)[12:-12, 12:-12], expected, atol=0.01)
    image = gaussian_filter(np.random.default_rng(0).normal(size=(40, 44)), 1).astype(np.float32)
    slopes = [(image * (drawn(start + d) - drawn(start - d))).sum() / 0.02 for d in 0.01 * np.eye(5, dtype="f")]
    _, shift, spread, twist = jax.jit(spots.read)(image, place(start))
    assert_allclose(np.r_[shift[:, 0] / sigma, spread[:, 0], twist], slopes, atol=0.05 * np.abs(slopes).max())
