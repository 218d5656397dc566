"""Two-level plates, targets of any shape, and mistakes that must not give a camera."""

import numpy as np
import pytest
import tifffile
from scipy.spatial.transform import Rotation
from scipy.special import expit

import aipr_jax
from aipr_jax import InputError
from aipr_jax.calibration.markers import fit_camera
from aipr_jax.calibration.targets.flat import find_dots
from aipr_jax.calibration.targets.two_level import find_face
from aipr_jax.io.camera_files.own import write_camera
from aipr_jax.io.markers import Markers
from aipr_jax.piv.rig.camera_checks import FittedCamera, crooked_planes, wrong_scale
from aipr_jax.synthetic.spots import draw_spots

SHAPE, MIDDLE = (300, 340), (169.5, 149.5)
INSIDE = np.random.default_rng(0).uniform(-1, 1, (100, 3)) * [20, 20, 8]


def pinhole(yaw, pitch=6, roll=0, focal=1700):
    """300 mm from the origin, on the side of +z unless the yaw is past 90°."""
    axes = Rotation.from_euler("YXZ", [yaw, pitch, roll], degrees=True).as_matrix().T * [[1], [-1], [-1]]
    return aipr_jax.pinhole_camera(-300 * axes[2], axes, focal_length=focal, principal_point=MIDDLE)


def on_plane(camera, pixels, z):
    """The x and y that a pinhole sees at those pixels."""
    matrix = np.c_[camera.numerator[:4], [1, *camera.denominator]].T
    onto_image = np.c_[matrix[:, 1:3], matrix[:, 0] + matrix[:, 1:] @ ([0, 0, z] - camera.centre)]
    x, y, scale = np.linalg.solve(onto_image, np.c_[pixels, np.ones(len(pixels))].T)
    return x / scale, y / scale


def two_level_plate(camera, square_z, other_z):
    """A pitch of 8 mm. The upper third of every second row of dots lies in a shadow."""
    pixels, image = np.indices(SHAPE).reshape(2, -1)[::-1].T, 0
    for z, shift in ((square_z, 0), (other_z, 4)):
        x, y = on_plane(camera, pixels, z)
        u, v = (x + shift) % 8 - 4, (y + shift + 4) % 8 - 4
        mark = np.minimum(0.5 * (5.5 - x) - 0.87 * abs(y + 4), x - 3.25) if shift else 1.1 - np.maximum(abs(x), abs(y))
        image = (
            image
            + expit((1.3 - np.hypot(u, v)) / 0.07) * (1 - 0.7 * expit((v - 0.5) / 0.07) * (shift > 0))
            + expit(mark / 0.07)
        )
    return (20 + 200 * image.reshape(SHAPE)).astype("f")


@pytest.fixture(scope="module")
def plate(tmp_path_factory):
    """As LaVision's: the square is on a ridge on the side of −z, and in a groove on the other."""
    folder, cameras = tmp_path_factory.mktemp("plate"), [pinhole(25, roll=100), pinhole(150)]
    front, back = two_level_plate(cameras[0], 4.5, 6), two_level_plate(cameras[1], 0, 1.5)
    for name, image in (("front", front), ("back", back), ("mirror", front[:, ::-1])):
        tifffile.imwrite(folder / f"{name}.tif", image)
    return folder, cameras


def test_both_sides_of_a_two_level_plate_give_the_true_cameras(plate, tmp_path):
    folder, cameras = plate
    options = {"pitch": 8, "step": 1.5, "mirrored": [1]}
    results = aipr_jax.calibrate([folder / "mirror.tif", folder / "back.tif"], tmp_path, thickness=6, **options)
    points = INSIDE * [1, 1, 3 / 8] + [0, 0, 3]  # through the plate, which is four steps thick
    found, true = ([camera.project(points) for camera in own] for own in ([r.fit.camera for r in results], cameras))
    assert abs(found[0] * [-1, 1] + [339, 0] - true[0]).max() < 0.3 and abs(found[1] - true[1]).max() < 0.3


@pytest.mark.parametrize(
    ("names", "options", "cause"),
    [
        (["mirror"], {}, "pass --mirrored 1"),
        (["front", "back"], {}, "--thickness"),
        (["back"], {"pitch": 12}, "about 1.5 times as deep"),
        (["back"], {"points": "p.txt"}, "--pitch goes only with"),
    ],
)
def test_a_plate_that_is_not_as_stated_gives_no_camera(plate, tmp_path, names, options, cause):
    with pytest.raises(InputError, match=cause):
        aipr_jax.calibrate(
            [plate[0] / f"{name}.tif" for name in names], tmp_path, **{"pitch": 8, "step": 1.5} | options
        )
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(("third", "scale", "doubts"), [(0, 1, []), (5, 1, ["line up"]), (0, 2, ["2 times as deep"])])
def test_planes_out_of_line_or_scale_are_noticed(third, scale, doubts):
    points = np.stack(np.meshgrid(*[np.arange(-20.0, 21, 5)] * 2, [-6, 0, 6]), -1).reshape(-1, 3)
    pixels = pinhole(25).project(points) + np.random.default_rng(0).normal(0, 0.05, (len(points), 2))
    points = points * [scale, scale, 1] + np.outer(points[:, 2] == 6, [third, 0, 0])  # a wrong origin, or pitch
    cameras = [FittedCamera("cam", fit_camera(points, pixels), Markers(points, pixels), SHAPE, False)]
    found = list(crooked_planes(cameras)) or list(wrong_scale(cameras, "--pitch"))
    assert len(found) == len(doubts) and all(words in text for words, text in zip(doubts, found, strict=True))


@pytest.fixture(scope="module")
def steps(tmp_path_factory):
    """A staircase of 9 × 5 dots among specks, and its list of points."""
    folder, camera, rng = tmp_path_factory.mktemp("steps"), pinhole(20, 10, 8), np.random.default_rng(0)
    points = np.array(
        [(x, y, z) for y, z in zip(range(-18, 19, 9), (6, 0, -6, 0, 6), strict=True) for x in range(-20, 21, 5)]
    )
    pixels = np.r_[camera.project(points * 1.0), rng.uniform(0, 300, (150, 2))]
    sigma = np.where(np.arange(len(pixels)) < len(points), 2.0, 0.6)[:, None] * [1, 1]
    tifffile.imwrite(
        folder / "cam.tif",
        (draw_spots(pixels, np.full(len(pixels), 200), sigma, SHAPE) + rng.normal(30, 2, SHAPE)).astype("f"),
    )
    np.savetxt(folder / "points.txt", np.c_[np.arange(101, 146), points], "%d", "\t")
    return folder, camera, pixels


def calibrate_steps(folder, out, **options):
    return aipr_jax.calibrate([folder / "cam.tif"], out, points=folder / "points.txt", **options)[0]


def test_a_rough_camera_over_a_dot_away_leads_to_the_true_one(steps, tmp_path):
    rough = pinhole(23, 8, 11, 1800).shifted([35, -20])
    write_camera(tmp_path / "rough.json", rough, unit="mm", bounds=np.tile([-9, 9], (3, 1)), image_shape=None, made={})
    result = calibrate_steps(steps[0], tmp_path, near=[tmp_path / "rough.json"])
    assert abs(result.fit.camera.project(INSIDE) - steps[1].project(INSIDE)).max() < 0.2


@pytest.mark.parametrize("form", ["table", "OpenPTV", "mislabelled"])
def test_four_picks_in_one_plane_lead_to_the_true_camera(steps, tmp_path, form):
    (folder, camera, pixels), corners = steps, np.array([0, 8, 36, 44])
    clicks, ids = pixels[corners].round() + 1, corners + 101 + np.array([form == "mislabelled", 0, 0, 0])
    if form == "OpenPTV":
        np.savetxt(picks := tmp_path / "man_ori.dat", clicks)
        np.savetxt(tmp_path / "man_ori.par", ids, "%d")
    else:
        np.savetxt(
            picks := tmp_path / "p.csv", np.c_[ids, clicks, [1] * 4], "%d", ";", header="Point;x;y;Cam", comments=""
        )
    if form == "mislabelled":
        with pytest.raises(InputError, match="pick"):
            calibrate_steps(folder, tmp_path, picks=picks)
    else:
        assert (
            abs(
                calibrate_steps(folder, tmp_path, picks=picks).fit.camera.project(INSIDE) - camera.project(INSIDE)
            ).max()
            < 0.2
        )


def test_the_real_plates(recordings):
    targets = recordings.parent / "targets"
    image = aipr_jax.read_image(targets / "dot_plate/calib_b_cam1.tif")[330:700, 400:760]
    dots = find_dots(image)
    steps = abs(dots.indices - dots.marked).sum(1)
    assert abs(dots.pixels[steps == 0] - [179, 191]).max() < 1  # the central dot, of 4.3 times its neighbours' area
    assert abs(dots.pixels[steps == 0] - dots.pixels[steps == 1].mean(0)).max() < 0.2
    assert find_dots(image[:, :150]).marked is None
    face = find_face(aipr_jax.read_image(targets / "two_level_plate/cal/cam3.tif")[200:750, 300:850], 0.2)
    published = aipr_jax.read_camera_file(targets / "two_level_plate/cal/cam3.tif.ori")
    points = np.c_[15 * face.places, 11.8 + 3 * face.raised]
    assert len(points) > 55 and abs(published.project(points) - [300, 200] - face.pixels).max() < 2
