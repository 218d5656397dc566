from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import ndimage

from aipr_jax import Conditions, clean_images, make_scene, measure_levels
from aipr_jax.imaging import filters, sampling
from aipr_jax.imaging.levels import remove_background
from aipr_jax.imaging.spot_statistics import measure_spots

RNG = np.random.default_rng(0)


def test_filters_and_sampling_match_scipy():
    image = RNG.random((13, 17), np.float32)
    assert_allclose(
        filters.gaussian_blur(image, 1.3, 3), ndimage.gaussian_filter(image, 1.3, mode="constant", radius=3), atol=1e-6
    )
    assert_allclose(filters.erode(image, 2), ndimage.minimum_filter(image, 5, mode="nearest"))
    row, column = RNG.uniform(-6, 22, (2, 300)).astype(np.float32)
    for sample, order in ((sampling.nearest, 0), (sampling.bilinear, 1)):
        expected = ndimage.map_coordinates(image, [row, column], order=order, mode="grid-constant")
        assert_allclose(sample(image, column, row), expected, atol=1e-5)


def test_bicubic_is_exact_on_a_quadratic():
    y, x = np.indices((12, 15), np.float32)
    row, column = RNG.uniform(2, 9, (2, 40)).astype(np.float32)
    assert_allclose(sampling.bicubic(x * x - 2 * x * y, column, row), column**2 - 2 * column * row, atol=1e-3)


def test_uneven_background_goes_and_particles_stay(rig):
    particles = make_scene(*rig, Conditions(ppp=0.005)).images.astype(np.float32)
    y, x = np.indices(particles.shape[1:])
    images = particles + 300 + 0.8 * x + 40 * np.sin(y / 30) + RNG.normal(0, 10, particles.shape)
    valid = np.ones(images.shape, bool)
    levels = measure_levels(images, valid)
    assert_allclose(levels.noise, 10, rtol=0.1)
    error = np.asarray(remove_background(images, valid, levels.noise) - particles)
    assert abs(error.mean()) < 3 and error.std() < 11.5
    assert abs(error[particles > 400].mean()) < 8


def test_cameras_are_equalised_and_an_empty_frame_stays_dark(scenes):
    images, valid = scenes[0].images.astype(np.float32), np.ones(scenes[0].images.shape, bool)
    unequal = images * np.array([1, 4, 0.25, 9], np.float32)[:, None, None] + 50 + RNG.normal(0, 2, images.shape)
    levels = measure_levels(unequal, valid)
    totals = np.asarray(clean_images(unequal, valid, levels)).sum((1, 2))
    assert np.ptp(totals) < 0.12 * totals.mean()
    assert np.asarray(clean_images(50 + RNG.normal(0, 2, images.shape), valid, levels)).max() < 0.1


def test_saturation_is_found_only_where_there_is_some(rig):
    for ceiling, expected in ((600, 600), (65535, np.inf)):
        images = make_scene(*rig, Conditions(ceiling=ceiling)).images
        assert_allclose(measure_levels(images, np.ones(images.shape, bool)).ceiling, expected)


@pytest.mark.parametrize(("ppp", "sigma"), [(0.02, 0.6), (0.2, 0.75), (0.03, 1.3)])
def test_spot_statistics_hold_for_overlapping_spots(rig, ppp, sigma):
    conditions = Conditions(ppp=ppp, sigma=sigma, dimmest=1, overfill=80)
    images = make_scene(*rig, replace(conditions, blur=((1.1, 0.9),) * 4)).images
    valid = np.ones(images.shape, bool)
    levels = measure_levels(images, valid)
    spots = measure_spots(remove_background(images, valid, levels.noise), valid, valid, levels)
    assert_allclose(spots.sigma.mean(1), (1.1 * sigma, 0.9 * sigma), rtol=0.06)
    assert (spots.peak * levels.peak).mean() == pytest.approx(800, rel=0.15)
    assert spots.ppp.mean() == pytest.approx(ppp, rel=0.25)
