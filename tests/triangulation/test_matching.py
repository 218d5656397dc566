import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose

from aipr_jax.geometry.doubles import doubles
from aipr_jax.geometry.shifts import camera_shifts
from aipr_jax.imaging.blobs import find_blobs
from aipr_jax.imaging.levels import measure_noise
from aipr_jax.reconstruction.finders import FITTED
from aipr_jax.reconstruction.verdict import believable
from aipr_jax.synthetic.spots import draw_turned_spots
from aipr_jax.triangulation.assignment import share_out, winners


@pytest.mark.parametrize("axes", [(0.6, 0.6), (4, 4), (7, 1.2)])
def test_a_blob_has_its_spots_centre_and_covariance(axes):
    centre, turn = np.array([40.3, 29.6]), np.radians(25)
    image = draw_turned_spots(centre[None], np.ones(1), np.array([axes], float), 25, (64, 80)).astype("f")
    blobs = find_blobs(image, np.ones(image.shape, bool), 1.0, 0.0, 0.01).blobs
    rotation = np.array([[np.cos(turn), -np.sin(turn)], [np.sin(turn), np.cos(turn)]])
    assert_allclose(blobs.centre, [centre], atol=0.03)
    assert_allclose(blobs.spread, [rotation * np.square(axes) @ rotation.T + np.eye(2)], rtol=0.08, atol=0.15)


def test_clipped_noise_is_measured_from_its_tips():
    image = np.rint(np.random.default_rng(0).normal(-8, 5, (400, 500))).clip(0)
    assert measure_noise(image, np.ones(image.shape, bool)) == pytest.approx(5, rel=0.25)


def test_chances_equal_those_of_counting_every_assignment():
    blob = np.array([[0, 3, 6], [0, 3, -1], [-1, 3, 6], [0, 4, 7], [1, 4, -1], [2, 5, 7]])
    odds = np.array([30.0, 2, 1, 12, 0.5, 4])
    totals = np.zeros(len(odds) + 1)
    for chosen in map(np.array, itertools.product([False, True], repeat=len(odds))):
        used = blob[chosen][blob[chosen] >= 0]
        totals += (len(set(used)) == len(used)) * odds[chosen].prod() * np.r_[chosen, 1]
    chance, _ = share_out(blob, np.log(odds), 8)
    assert_allclose(chance, totals[:-1] / totals[-1], atol=1e-3)
    assert winners(blob, chance, 0.1).tolist() == [0, 5, 4]


def test_one_bumped_camera_is_told_from_a_move_of_the_world(rig):
    rng = np.random.default_rng(0)
    points = rng.uniform(*rig[1].bounds.T, (300, 3))
    slope, bump = np.stack([camera.jacobian(points) for camera in rig[0]], 1), [(0, 0), (0, 0), (1.5, -1), (0, 0)]
    miss = bump + (slope @ rng.normal(0, 0.05, (300, 1, 3, 1)))[..., 0] + rng.normal(0, 0.1, (300, 4, 2))
    assert_allclose(camera_shifts(slope, np.tile(100 * np.eye(2), (300, 4, 1, 1)), miss), bump, atol=0.04)


def test_pieces_are_told_from_neighbours():
    rng = np.random.default_rng(0)
    points = rng.uniform(0, 300, (800, 3))
    assert doubles(points, np.full(800, 1.5), spare_first=True).sum() < 2
    chance = doubles(np.r_[points, points[:100] + rng.normal(0, 1, (100, 3))], np.full(900, 1.5), spare_first=True)
    assert chance[800:].mean() > 0.85 and chance[:800].mean() < 0.01


@pytest.mark.parametrize("seed", range(5))
def test_what_is_believed_holds_few_ghosts_and_nothing_likelier_is_dropped(seed):
    chance = np.random.default_rng(seed).beta(0.2, 0.3 + seed, 500)
    kept = believable(chance, FITTED)
    assert 0 < chance[kept].mean() < 0.05 and chance[kept].max() < chance[~kept].min()
