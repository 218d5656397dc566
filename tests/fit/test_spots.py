import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.ndimage import gaussian_filter

from aipr_jax.fit import spots
from aipr_jax.fit.model import SIZE_DIMMING, stiffness
from aipr_jax.synthetic.scenes import draw_spots


@pytest.mark.parametrize("window", spots.WINDOWS)
def test_spots_equal_the_scene_renderer_on_both_code_paths(window):
    rng = np.random.default_rng(window)
    pixel = rng.uniform(-30, 60, (2, 2, 200)).astype(np.float32)
    sigma, peak = rng.uniform(0.5, window / 8, pixel.shape).astype(np.float32), rng.random((2, 200), np.float32)
    shape = (2, 30 + 2 * window, 40 + 2 * window)
    placed = jax.jit(spots.place_spots, static_argnums=(2, 3))(pixel, sigma, shape, window)
    blank = np.zeros((2 * shape[1], shape[2]), np.float32)
    expected = [draw_spots(pixel[:, j].T, peak[j], sigma[:, j].T, (30, 40)) for j in range(2)]
    scattered = spots._draw_at_once(blank, placed.corner, placed.profile[0], placed.profile[1] * peak.ravel())
    for canvas in (jax.jit(spots.draw)(blank, placed, peak.ravel()), scattered):
        assert_allclose(canvas.reshape(shape)[:, window:-window, window:-window], expected, atol=3e-3)


def test_moments_of_a_ramp():
    sigma, area = 1.1, 2 * np.pi * 1.1**2
    placed = spots.place_spots(
        np.array([[[7.3]], [[5.6]]], np.float32), np.full((2, 1, 1), sigma, np.float32), (1, 36, 40), 12
    )
    row, column = np.indices((36, 40), np.float32) - 12
    level, shift, spread = spots.read(jax.numpy.asarray(column - 2 * row), placed)
    assert_allclose(level, area * (7.3 - 11.2), rtol=1e-3)
    assert_allclose(shift[:, 0], area * sigma * np.array([1, -2]), rtol=1e-2)
    assert_allclose(spread[:, 0], level[0], rtol=1e-2)


def test_stiffness_equals_its_sums_over_pixels():
    v, u = (np.indices((61, 61)) - 30) / 2.5
    spot = np.exp(-(u**2 + v**2) / 2)
    shapes = spot, spot * u, spot * (u**2 + v**2 - SIZE_DIMMING)
    level, shift, size = stiffness(np.array([2.5, 2.5]), 2.0, 0.8)
    assert_allclose(
        [level, shift[0], size], [(g * (g - 0.8 * gaussian_filter(g, 2.0))).sum() for g in shapes], rtol=1e-3
    )
