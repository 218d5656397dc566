import numpy as np
import pytest
from scipy.optimize import brentq
from scipy.spatial.transform import Rotation

from aipr_jax import InputError, fit_camera

RNG = np.random.default_rng(3)
INSIDE = RNG.uniform((-20, -20, -5), (20, 20, 5), (100, 3))


def plate(depths):
    return np.stack(np.meshgrid(np.linspace(-20, 20, 11), np.linspace(-20, 20, 9), depths), -1).reshape(-1, 3)


def through_water(points):
    """A pinhole 300 mm from a water surface, by Snell's law."""
    offset = points[:, :2] - (150, 120)
    radius = np.linalg.norm(offset, axis=1)

    def miss(angle, r, z):
        return 300 * np.tan(angle) + (z + 60) * np.tan(np.arcsin(np.sin(angle) / 1.33)) - r

    slope = np.tan([brentq(miss, 0, 1.2, (r, z)) for r, z in zip(radius, points[:, 2], strict=True)])
    ray = Rotation.from_rotvec((-0.3, 0.38, 0)).apply(np.c_[offset * (slope / radius)[:, None], np.ones(len(points))])
    return 7000 * ray[:, :2] / ray[:, 2:]


@pytest.mark.parametrize(
    ("points", "tolerance"),
    [(plate([-5, 5]), 0.03), (plate([-5, 0, 5]), 0.005), (RNG.uniform((-22, -22, -6), (22, 22, 6), (300, 3)), 0.005)],
    ids=["two planes", "three planes", "scattered"],
)
@pytest.mark.parametrize("angles", [(0, 0, 0), (40, 25, 70)], ids=["upright", "tilted plate"])
def test_refracting_camera_is_right_between_the_markers(points, tolerance, angles):
    world = Rotation.from_euler("xyz", angles, degrees=True)
    fit = fit_camera(world.apply(points) + 500, through_water(points))
    assert abs(fit.camera.project(world.apply(INSIDE) + 500) - through_water(INSIDE)).max() < tolerance


def test_noise_is_reported_and_not_fitted():
    points = plate([-5, 0, 5])
    exact = 4000 * points[:, :2] / (points[:, 2:] + 0.3 * points[:, :1] + 300)
    fit = fit_camera(points, exact + RNG.normal(0, 0.3, exact.shape), np.array([[-20, 20], [-20, 20], [-20, 20]]))
    assert fit.model == "pinhole"
    assert fit.rms == pytest.approx(0.3 * 2**0.5, rel=0.1)


@pytest.mark.parametrize(
    ("points", "cause"),
    [
        (plate([2]), "one plane"),
        (Rotation.random(rng=0).apply(plate([0])).round(3), "one plane"),
        (INSIDE[:5], "too few"),
    ],
)
def test_markers_that_cannot_calibrate_are_refused(points, cause):
    with pytest.raises(InputError, match=cause):
        fit_camera(points, points[:, :2] * 10)
