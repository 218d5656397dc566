"""Physical models and boards, against rays that are traced here through a window and a cylinder."""

import logging

import numpy as np
import pytest
import tifffile
from scipy import ndimage
from scipy.spatial.transform import Rotation

import aipr_jax
from aipr_jax import InputError, fit_camera, load_camera
from aipr_jax.calibration.targets.boards import Corners, checkerboard_corners
from aipr_jax.calibration.targets.bundle import adjust_bundle
from aipr_jax.geometry.handedness import handedness

SHAPE, MIDDLE = (400, 480), np.array([239.5, 199.5])


def window(start, rays):
    for z, ratio in ((70, 1 / 1.49), (60, 1.49 / 1.333)):
        start = start + rays * (z - start[:, 2:]) / rays[:, 2:]
        rays = np.c_[ratio * rays[:, :2], -np.sqrt(1 - ratio**2 * (rays[:, :2] ** 2).sum(1))]
    return start, rays


def cylinder(start, rays):
    for radius, ratio in ((54, 1 / 1.49), (50, 1.49 / 1.333)):
        a, b, c = (
            (u[:, ::2] * v[:, ::2]).sum(1, keepdims=True) for u, v in ((rays, rays), (start, rays), (start, start))
        )
        start = start - rays * (b + np.sqrt(b * b - a * (c - radius**2))) / a
        outward = start * [1, 0, 1] / radius
        along = ratio * (rays - outward * (rays * outward).sum(1, keepdims=True))
        rays = along - outward * np.sqrt(1 - (along**2).sum(1, keepdims=True))
    return start, rays


def crossings(wall, position, focal, pixels, origin, normal):
    """Where the rays of a camera that looks at the world's origin cross a plane."""
    ahead = -np.array(position) / np.linalg.norm(position)
    right = np.cross(ahead, [0, 1, 0]) / np.hypot(ahead[0], ahead[2])
    rays = np.c_[(pixels - MIDDLE) / focal, np.ones(len(pixels))] @ [right, np.cross(ahead, right), ahead]
    with np.errstate(invalid="ignore"):
        start, rays = wall(np.tile(position, (len(rays), 1)), rays / np.linalg.norm(rays, axis=1, keepdims=True))
    return start + rays * (((origin - start) @ normal) / (rays @ normal))[:, None]


def markers(wall, position, focal, depths, count, seed):
    pixels = MIDDLE + focal / 8 * np.random.default_rng(seed).uniform(-1, 1, (len(depths), count, 2))
    points = [
        crossings(wall, position, focal, own, [0, 0, z], [0, 0, 1]) for own, z in zip(pixels, depths, strict=True)
    ]
    points, pixels = np.concatenate(points), np.concatenate(pixels)
    inside = (np.hypot(points[:, 0], points[:, 2]) < 34) & (abs(points[:, 1]) < 30)
    return points[inside], pixels[inside]


@pytest.mark.parametrize(
    ("wall", "depths", "tolerance"), [(cylinder, [-20, 0, 20], 0.3), (window, [-5, 5], 0.1)], ids=["cylinder", "window"]
)
def test_a_wall_is_followed_far_beyond_the_planes(wall, depths, tolerance):
    view = wall, (200.0, 60, 400), 4000
    points, pixels = markers(*view, depths, 300, 0)
    fit = fit_camera(
        points, pixels + np.random.default_rng(1).normal(0, 0.03, pixels.shape), np.tile([-34, 34], (3, 1))
    )
    points, pixels = markers(*view, np.linspace(-33, 33, 12), 100, 2)
    assert fit.model == f"lens + {wall.__name__}" and handedness(fit.camera, np.zeros(3)) >= 0
    assert np.linalg.norm(fit.camera.project(points) - pixels, axis=1).max() < tolerance


def test_a_list_in_an_experiment_loses_its_misplaced_marker(tmp_path, caplog):
    points, pixels = (own[:101] for own in markers(window, (100.0, 0, 400), 4000, np.linspace(-9, 9, 101), 4, 0))
    np.savetxt(path := tmp_path / "m.csv", np.c_[points, pixels + np.eye(101)[:, 7:8] * 20], header="X Y Z col row")
    with caplog.at_level(logging.WARNING):
        camera = load_camera(path, np.c_[points.min(0), points.max(0)]).camera
    assert abs(camera.project(points) - pixels).max() < 0.02
    assert f"left out 1 of 101 markers, which miss the camera (in pixels): {points[7].round(6).tolist()}" in caplog.text


POSITIONS = (170.0, 0, 380), (-150.0, 60, 380)


def poses(count):
    """Board to world, for a board of 8 × 7 squares of 9 mm. The first faces +z."""
    rng = np.random.default_rng(0)
    for k in range(count):
        turn = Rotation.from_rotvec(rng.uniform(-0.45, 0.45, 3) * (k > 0)).as_matrix() * [1, -1, -1]
        yield turn, rng.uniform(-1, 1, 3) * [8, 6, 18] * (k > 0) + [0, 0, 15] - turn @ [36, 31.5, 0]


def photograph(pattern, position, turn, corner):
    pixels = np.indices(SHAPE).reshape(2, -1)[::-1].T
    places = (crossings(window, position, 1650, pixels, corner, turn[:, 2]) - corner) @ turn[:, :2] / 9 * 48 + 47.5
    smooth = ndimage.gaussian_filter(np.pad(pattern * 1.0, 48, constant_values=255), 0.7)
    return 20 + 0.8 * ndimage.map_coordinates(smooth, places.T[::-1], order=1, cval=120).reshape(SHAPE)


def test_charuco_poses_behind_a_window_give_the_true_cameras(tmp_path):
    aruco = pytest.importorskip("cv2").aruco
    pattern = aruco.CharucoBoard((8, 7), 1, 0.65, aruco.getPredefinedDictionary(aruco.DICT_4X4_50)).generateImage(
        (384, 336)
    )
    for j, position in enumerate(POSITIONS):
        images = [photograph(pattern, position, *pose) for pose in poses(7)]
        tifffile.imwrite(tmp_path / f"{j}.tif", (200 * np.array(images)).astype("u2"), photometric="minisblack")
    results = aipr_jax.calibrate([tmp_path / "0.tif", tmp_path / "1.tif"], tmp_path, charuco="8x7", pitch=9)
    turn, corner = next(poses(1))
    for result, position in zip(results, POSITIONS, strict=True):
        points, pixels = markers(window, position, 1650, [0, 15, 30], 100, 0)
        assert np.linalg.norm(result.fit.camera.project((points - corner) @ turn) - pixels, axis=1).max() < 0.1


def test_checkerboard_corners_are_exact():
    pytest.importorskip("cv2")
    *_, (turn, corner) = poses(3)
    image = photograph(np.kron(np.indices((7, 8)).sum(0) % 2 * 255, np.ones((48, 48))), POSITIONS[0], turn, corner)
    found = checkerboard_corners(image, (8, 7))
    on_board = (crossings(window, POSITIONS[0], 1650, found.pixels, corner, turn[:, 2]) - corner) @ turn[:, :2] / 9
    assert len(on_board) == 42 and abs(on_board - 1 - found.places).max() < 0.003


def test_a_board_may_be_counted_from_either_end_and_a_stray_view_is_left_out():
    pytest.importorskip("cv2")
    places, views = np.indices((7, 6)).reshape(2, -1).T * 1.0, [{}, {}, {}]
    cameras, _ = aipr_jax.make_rig(
        aipr_jax.Grid.centred((400, 400, 400), 0.2), [(20, 0), (20, 120), (25, 240)], distance=2500
    )
    for k, (turn, corner) in enumerate(poses(6)):
        for j, camera in enumerate(cameras):
            world = (9 * (places + 1) @ turn[:, :2].T + corner + [2 * ((j, k) == (1, 3)), 0, 0]) * [1, -1, -1]
            pixels = camera.project(world) - camera.project(np.zeros(3)) + MIDDLE
            pixels += np.random.default_rng([j, k]).normal(0, 0.02, pixels.shape)
            views[j][k] = Corners(places, pixels[:: (-1) ** (j * k)])
    bundle = adjust_bundle(views, [SHAPE] * 3, symmetric=True)
    (first, origin), *_, (turn, corner) = poses(6)
    true = ((9 * (places + 1) @ turn[:, :2].T + corner - origin) @ first) / 9 - [1, 1, 0]
    assert bundle.astray == [(1, 3)] and abs(bundle.points[1][bundle.poses[1] == 5] - true[::-1]).max() < 0.005
    with pytest.raises(InputError, match="parallel"):
        adjust_bundle([dict.fromkeys(range(4), own[0]) for own in views], [SHAPE] * 3, symmetric=True)
