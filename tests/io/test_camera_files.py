import json

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize

from aipr_jax import InputError, load_camera, read_camera_file
from aipr_jax.io.camera_files.own import write_camera
from aipr_jax.io.camera_files.parts import refracted_rays

BOX = np.array([[-20.0, 20], [-15, 15], [-10, 10]])
MATRIX, POINT = [2000, 0, 500, 0, 2100, 400, 0, 0, 1], np.array([[10.0, 5, 0]])
PIXEL = [[500 - 2000 * 0.05 * 1.00625, 400 + 2100 * 0.1 * 1.00625]]  # a quarter turn about z, 100 away, k1 = 0.5
ENTRIES = {"K": MATRIX, "dist": [0.5, 0, 0, 0, 0], "rvec": [0, 0, np.pi / 2], "tvec": [0, 0, 100]}
GOLDEN = [
    ("openptv_splitter", "cal/cam_2.tif.ori", "golden_cam2.csv"),
    ("openptv_splitter/stress", "tilted.ori", "golden_tilted.csv"),
    ("openlpt_synthetic", "camFile/cam1.txt", "golden_cam1.csv"),
    *[("openlpt_synthetic/other_models", f"{n}.txt", f"golden_{n}.csv") for n in ("cam3_poly", "cam5", "cam6_refract")],
    ("markers_four_models/myptv_tsai", "cam0", "golden_cam0.csv"),
    ("markers_four_models/myptv_extended_soloff", "cam1", "golden_cam1.csv"),
    ("markers_four_models/proptv_soloff", "soloff_c2x.txt", "golden_cam2.csv"),
    *[("markers_four_models/opencv", f"cam0.{suffix}", "golden_cam0.csv") for suffix in ("yml", "npz")],
]


@pytest.mark.parametrize(("folder", "name", "golden"), GOLDEN)
def test_the_owners_projections(recordings, folder, name, golden):
    points, pixels = np.split(np.loadtxt(recordings / folder / golden, delimiter=",", skiprows=1), [3], 1)
    fit = load_camera(recordings / folder / name, np.c_[points.min(0), points.max(0)])
    assert abs(fit.camera.project(points) - pixels).max() < 0.01


def write_opencv(path, entries):
    if path.suffix == ".npz":
        np.savez(path, **entries)
    elif path.suffix == ".xml":
        nodes = "".join(f"<{k}><data>{' '.join(map(str, v))}</data></{k}>" for k, v in entries.items())
        path.write_text(f'<?xml version="1.0"?>\n<opencv_storage>{nodes}</opencv_storage>')
    else:
        tagged = "%YAML:1.0\n" + "".join(f"{k}: !!opencv-matrix\n   dt: d\n   data: {v}\n" for k, v in entries.items())
        path.write_text(json.dumps(entries) if path.suffix == ".json" else tagged)
    return path


@pytest.mark.parametrize("suffix", ["npz", "xml", "json", "YML"])
def test_opencv_against_a_closed_form(tmp_path, suffix):
    assert_allclose(
        load_camera(write_opencv(tmp_path / f"c.{suffix}", ENTRIES), BOX).camera.project(POINT), PIXEL, atol=0.01
    )


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"dist": [0.1] * 4}, "fisheye"),
        ({"tvec": [1] * 6}, "2 poses"),
        ({"K": MATRIX[::-1]}, "transposed"),
        ({"rvec": np.array([{}], object)}, "allow_pickle"),
    ],
)
def test_doubtful_opencv_files_are_refused(tmp_path, change, cause):
    with pytest.raises(InputError, match=cause):
        read_camera_file(write_opencv(tmp_path / "c.npz", ENTRIES | change))


def test_openptv_finds_its_files_and_converts_units(tmp_path):
    for name, text in {
        "cal/c.tif.ori": "0 0 500\n0 0 0\n\n1 0 0 0 1 0 0 0 1\n0 0\n50\n0 0 100",
        "cal/c.tif.addpar": "0 0 0 0 0 1 0",
        "parameters/ptv.par": "1\nmy image\ncal/c.tif\n1\n0\n1\n640\n480\n0.01\n0.01\n0\n1\n1\n1\n5",
    }.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    camera = load_camera(tmp_path / "cal/c.tif.ori", BOX / 10, unit="cm").camera
    assert_allclose(camera.project(POINT / 10), [[319.5 + 100, 239.5 - 50]], atol=1e-6)
    (tmp_path / "parameters/ptv.par").unlink()
    with pytest.raises(InputError, match=r"ptv\.par"):
        read_camera_file(tmp_path / "cal/c.tif.ori")


def test_refraction_follows_fermats_principle():
    centre, point, normal = np.array([0.0, 0, 300]), np.array([120.0, 0, -40]), np.array([0.0, 0, 1])
    quickest = minimize(
        lambda x: np.hypot(x[0], 240) + 1.5 * np.hypot(x[1] - x[0], 10) + 1.33 * np.hypot(120 - x[1], 90),
        [90, 95],
        tol=1e-12,
    )
    assert_allclose(
        refracted_rays(point[None], centre, normal, 50, [10], [1, 1.5, 1.33]), [[quickest.x[0] / 240, 0, -1]], atol=1e-5
    )


def test_our_own_file_keeps_a_camera_of_high_degree(tmp_path):
    camera = load_camera(write_opencv(tmp_path / "c.json", ENTRIES | {"dist": [0.5, -3, 0, 0, 0]}), BOX).camera
    write_camera(
        tmp_path / "own.json", camera, unit="mm", bounds=BOX, image_shape=(8, 9), made={"outliers": [[1, 2.5e-3]]}
    )
    assert len(camera.numerator) > 35
    assert_allclose(
        load_camera(tmp_path / "own.json", BOX, unit="m").camera.project(POINT / 1000), camera.project(POINT)
    )


def test_damaged_files_never_crash(recordings, tmp_path):
    rng = np.random.default_rng(0)
    for folder, name, _ in GOLDEN[1:]:
        content, path = (recordings / folder / name).read_bytes(), tmp_path / name.split("/")[-1]
        for cut in rng.integers(len(content) * 3 // 10, size=8):
            path.write_bytes(content[:cut])
            with pytest.raises(InputError, match=str(tmp_path)):
                load_camera(path, BOX)


def test_json_may_hold_comments(tmp_path):
    text = json.dumps({"from": "http://a/*b"} | ENTRIES, indent=1).replace(' "K"', ' // the "lens\n /* 1\n2 */ "K"')
    (path := tmp_path / "c.json").write_text(text)
    assert_allclose(read_camera_file(path).project(POINT), PIXEL)


@pytest.mark.parametrize("top", ["cam1", "Tsai model camera\ncam1"])
def test_myptv_files_without_an_image_size_take_the_images(tmp_path, top):
    (path := tmp_path / "cam1").write_text(f"{top}\n0 0 -100 \n0 0 0 \n2000\n3 4 \n" + "0 0 0 0 0 \n" * 3)
    assert_allclose(load_camera(path, BOX, image_shape=(480, 640)).camera.project(POINT), [[523, 344]])
    with pytest.raises(InputError, match="older MyPTV"):
        read_camera_file(path)
