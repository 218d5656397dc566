"""DaVis's files and DLT coefficients, written here from closed forms, and `init` on other programs' folders."""

import struct

import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose

import aipr_jax
from aipr_jax import InputError, load_camera, read_camera_file
from aipr_jax.io.projects import read_project
from aipr_jax.piv.experiment.schema import read_experiment_file
from aipr_jax.synthetic.spots import draw_spots

BOX = np.array([[-20.0, 20], [-15, 15], [-5, 5]])
POINTS = np.stack(np.meshgrid([-20.0, -5, 20], [-15, 3, 15], [-5, 5]), -1).reshape(-1, 3)
COMMON = """<FitError RMS="0.2"/><OriginalImageSize Width="640" Height="480"/>
<CorrectedImageSize Width="400" Height="300"/>
<PixelPerMmFactor Value="10"/><LinearScaleX FactorMmPerPixel="0.1" OffsetMm="-20"/>
<LinearScaleY FactorMmPerPixel="-0.1" OffsetMm="15"/>"""
PINHOLE = f"""<SensorPixelSizeMm Value="0.01"/><FocalLengthPixel x="40" y="40"/><PrincipalPoint x="320" y="240"/>
<RadialDistortion radialDistortionCoefficient1="0" radialDistortionCoefficient2="0"/>
<TranslationMm Tx="1" Ty="2" Tz="400"/><RotationAngles Rx="{np.pi}" Ry="0" Rz="{np.pi / 2}"/>"""
PIXELS = 4000 * (POINTS[:, [1, 0]] + [1, 2]) / (400 - POINTS[:, 2:]) + [320, 240]


def plane(z):
    terms = "o s s2 s3 t t2 t3 st s2t st2".split()  # noqa: SIM905
    a, b = (
        " ".join(f'{n}_{t}="{own.get(t, 0)}"' for t in terms)
        for n, own in (("a", {"o": 3 * z, "s2t": 2}), ("b", {"t": 4}))
    )
    return f"""<PolynomialMapping><ZPosition Value="{10 * z}"/><Origin s_o="200" t_o="150"/>
    <NormalisationFactor nx="400" ny="300"/><CoefficientsA {a}/><CoefficientsB {b}/></PolynomialMapping>"""


def write_calibration(folder):
    kinds = (1, "PinholeOpenCV", PINHOLE), (2, "Polynomial3rdOrder", plane(-5) + plane(5))
    mappers = (
        f'<CoordinateMapper CameraIdentifier="{j}" Type="{kind}">{COMMON}{own}</CoordinateMapper>'
        for j, kind, own in kinds
    )
    (folder / "Calibration.xml").write_text(f"<Calibration>{''.join(mappers)}</Calibration>")
    return folder / "Calibration.xml"


def write_marks(folder, pixels):
    marks = "".join(
        '<Mark><WorldPos x="{}" y="{}" z="{}"/><RawPos x="{}" y="{}"/></Mark>'.format(*row)
        for row in np.c_[POINTS, pixels]
    )
    (folder / "camera1").mkdir(exist_ok=True)
    (path := folder / "camera1/MarkPositionTable.xml").write_text(
        f'<MarkTable><Camera CameraNumber="1"><View>{marks}</View></Camera></MarkTable>'
    )
    return path


def test_davis_cameras_follow_their_formulas_and_are_held_against_their_marks(tmp_path):
    path, marks = write_calibration(tmp_path), write_marks(tmp_path, PIXELS)
    assert_allclose(load_camera(path, BOX, camera_number=1).camera.project(POINTS), PIXELS, atol=1e-6)
    assert_allclose(load_camera(marks, BOX / 10, unit="cm").camera.project(POINTS / 10), PIXELS, atol=1e-6)
    x, y, z = POINTS.T
    polynomial = np.c_[10 * x + 200 - 3 * z + 2 * (x / 20) ** 2 * y / 15, 150 - 10 * y + 4 * y / 15]
    assert_allclose(load_camera(path, BOX, camera_number=2).camera.project(POINTS), polynomial, atol=0.01)
    with pytest.raises(InputError, match=r"cameras \[1, 2\].*camera_number"):
        load_camera(path, BOX)
    write_marks(tmp_path, PIXELS + np.array([20, 0]))
    with pytest.raises(InputError, match=r"misses its marks by 20\.00"):
        load_camera(path, BOX, camera_number=1)


def test_the_real_davis_file_has_the_scale_that_it_states(recordings):
    camera = read_camera_file(recordings.parent / "camera_files/davis/CameraPinholeCalibration.xml")
    left, right, up = camera.project(np.array([[-1.0, 0, 0], [1, 0, 0], [0, 1, 0]]))
    assert (right - left)[0] / 2 == pytest.approx(10.984, rel=2e-3) and up[1] < left[1] - 10


def test_a_davis_project_gives_each_camera_its_pages(tmp_path):
    (folder := tmp_path / "Properties/Calibration").mkdir(parents=True)
    path = write_calibration(folder)
    for name in ("run 1", "run 2"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "B00001.im7").write_bytes(
            struct.pack("<4h4i", 0, 0, -4, 0, 640, 480, 1, 4).ljust(256, b"\0")
        )
    with pytest.raises(InputError, match="run 1, run 2"):
        read_project(tmp_path)
    pytest.importorskip("readim7")
    project = read_project(tmp_path / "run 2")
    assert project.pairing == "double-frame"
    assert project.cameras[1] == {
        "images": tmp_path / "run 2/*.im7",
        "pages": "2:4",
        "calibration": path,
        "camera_number": 2,
    }


def dlt(camera, rows):
    """With MATLAB's pixels, from the bottom of so many rows, if there are any."""
    pixels = camera.project(POINTS / 10) + 1
    pixels[:, 1] = rows + 1 - pixels[:, 1] if rows else pixels[:, 1]
    affine = np.c_[POINTS / 10, np.ones(len(POINTS))]
    design = np.concatenate([np.c_[np.kron(np.eye(2)[c], affine), -pixels[:, c : c + 1] * POINTS / 10] for c in (0, 1)])
    return np.linalg.lstsq(design, pixels.T.ravel(), rcond=None)[0]


@pytest.mark.parametrize("from_bottom", [False, True])
def test_dlt_coefficients_count_pixels_from_either_corner(rig, tmp_path, from_bottom):
    cameras, grid, shape = rig
    np.savetxt(
        path := tmp_path / "dlt.csv", np.transpose([dlt(own, shape[0] * from_bottom) for own in cameras]), delimiter=","
    )
    found = load_camera(path, grid.bounds, camera_number=3, image_shape=shape).camera
    assert_allclose(found.project(POINTS / 10), cameras[2].project(POINTS / 10), atol=1e-4)


def test_old_scx_leaves_the_rows_unscaled(tmp_path):
    (path := tmp_path / "c.ori").write_text("0 0 500 0 0 0 1 0 0 0 1 0 0 0 1 0 0 50 0 0 100")
    (tmp_path / "c.addpar").write_text("0 0 0 0 0 1.1 0")
    (parameters := tmp_path / "ptv.par").write_text("1 a b 1 0 1 640 480 0.01 0.01 0 1 1 1 5")
    for old, rows in ((True, 50), (False, 55)):
        camera = read_camera_file(path, parameters=parameters, old_scx=old)
        assert_allclose(camera.project(np.array([[10.0, 5, 0]])), [[319.5 + 110, 239.5 - rows]])


def test_an_openptv_folder_that_was_renamed_and_one_with_a_splitter(recordings):
    cavity, splitter = (read_project(recordings / f"openptv_{name}").cameras for name in ("cavity", "splitter"))
    assert [own.relative_to(recordings).parts[1:] for own in cavity[1].values()] == [
        ("img", "cam2.*"),
        ("cal", "cam2.tif.ori"),
    ]
    assert splitter[2]["crop"] == (512, 1024, 512, 1024) and splitter[2]["images"] == splitter[0]["images"]


def test_init_finds_a_light_sheet_with_cameras_that_are_off(rig, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (cameras, _, shape), rng = rig, np.random.default_rng(0)
    for k in range(3):
        points = rng.uniform([-3, -2.4, 0.5], [3, 2.4, 1.5], (150, 3))
        for j, camera in enumerate(cameras):
            image = draw_spots(camera.project(points), np.linspace(400, 900, 150), np.full((150, 2), 0.7), shape)
            tifffile.imwrite(f"cam{j}_{k}.tif", (image + rng.normal(50, 3, shape)).astype("u2"))
    np.savetxt(
        "dlt.csv", np.transpose([dlt(own.shifted(rng.normal(0, 1, 2)), shape[0]) for own in cameras]), delimiter=","
    )
    file = read_experiment_file(aipr_jax.start_experiment("a.toml", [f"cam{j}_*.tif" for j in range(4)], ["dlt.csv"]))
    assert [(own.camera_number, own.dlt_origin) for own in file.camera] == [(j, "bottom-left") for j in (1, 2, 3, 4)]
    assert 0.1 < file.volume.z[0] < 0.6 and 1.4 < file.volume.z[1] < 1.9
