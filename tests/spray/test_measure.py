import csv

import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose
from scipy import ndimage

from aipr_jax import InputError, MeasureSettings, measure_spray
from aipr_jax.cli import main
from aipr_jax.spray.measure.contrast import smooth
from aipr_jax.synthetic.sprays import draw_cone

SHAPE = (270, 300)


def cone(path, direction, angle, lengths, kind, **options):
    """Writes a recording whose spray crosses the middle of the frame, and returns its nozzle."""
    nozzle = np.array([150, 135]) - 115 * np.array([np.cos(np.radians(direction)), np.sin(np.radians(direction))])
    tifffile.imwrite(
        path, draw_cone(SHAPE, nozzle, direction, angle, lengths, kind, **options), photometric="minisblack"
    )
    return nozzle


def test_smoothing_is_scipys():
    image = np.random.default_rng(0).random((30, 41), "f")
    assert_allclose(smooth(image, 2), ndimage.gaussian_filter(image, 2, mode="nearest", radius=4), atol=1e-6)


@pytest.mark.parametrize(
    ("kind", "direction", "angle", "lengths"),
    [
        ("bright", 90, 20, [0, 0, 50, 140, 180, 220, 600]),
        ("dark", 233, 65, [0, 50, 140, 180, 220, 600]),
        ("schlieren", 350, 30, [0, 0, 50, 180, 220, 600]),
        ("dark", 180, 14, [140, 180, 220, 0]),  # empty only afterwards
        ("bright", 300, 40, [60, 140, 180, 220]),  # never empty
        ("dark", 20, 30, [220]),
    ],
)
def test_cones_of_known_shape(tmp_path, kind, direction, angle, lengths):
    nozzle, lengths = cone(tmp_path / "a.tif", direction, angle, lengths, kind), np.array(lengths)
    (found,) = measure_spray(tmp_path / "a.tif")
    whole, half = (lengths > 100) & (lengths < 600), np.radians(angle / 2)
    assert found.kind == kind and np.hypot(*(found.nozzle - nozzle)) < 3 and abs(found.direction - direction) < 1
    assert_allclose(found.penetration[whole], lengths[whole], rtol=0.02)
    assert_allclose(found.cone_angle[lengths > 100], angle, atol=1)
    radius = lengths[whole] * np.sin(half) / (1 + np.sin(half))
    assert_allclose(found.area[whole], radius**2 * (1 / np.tan(half) + np.pi / 2 + half), rtol=0.06)
    assert not found.penetration[lengths == 0].any() and np.isnan(found.penetration[lengths == 600]).all()


def test_the_command_takes_a_scale_a_rate_and_a_gap_and_knows_a_windows_rim(tmp_path, error_of):
    y, x = np.indices(SHAPE)
    window, folder = np.hypot(x - 140, y - 135) < 128, tmp_path / "shot"
    folder.mkdir()
    frames = draw_cone(SHAPE, (30, 135), 0, 24, [0, 0, 150, 200, 255], "dark") * window + 40
    for name, frame in zip(["Img-000001", "Img0000000", "Img0000001", "Img0000003", "Img0000004"], frames, strict=True):
        tifffile.imwrite(folder / f"{name}.tif", frame)
    options = "--fps", "1000", "--scale", "0.1", "--between", "3", "9", "--count", "1"
    main(["spray", "measure", str(folder), "--out", str(tmp_path / "m.csv"), *options])
    with (tmp_path / "m.csv").open() as file:
        header, *rows = csv.reader(file)
    assert header == ["path", "frame", "time", "penetration", "cone_angle", "area", "note"]
    assert [(row[1], float(row[2])) for row in rows] == [(str(i), i / 1000) for i in (0, 1, 2, 4, 5)]
    assert_allclose(np.array([row[3:5] for row in rows[2:4]], float), [[15, 24], [20, 24]], rtol=0.04)
    assert (rows[4][3], rows[4][5:]) == ("", ["", "leaves the view"]) and (tmp_path / "m_outlines.png").exists()
    assert "choose another name" in error_of("spray", "measure", folder, "--out", folder / "Img0000000.tif")


def test_a_short_injection_is_found_in_a_long_recording(tmp_path):
    cone(tmp_path / "a.tif", 120, 25, [0, 0, 0, 120, 200], "bright")
    frames = tifffile.imread(tmp_path / "a.tif")[[*np.arange(38) % 3, 3, 4, *np.arange(56) % 3]]
    tifffile.imwrite(tmp_path / "a.tif", frames)
    assert_allclose(measure_spray(tmp_path / "a.tif")[0].penetration[37:41], [0, 120, 200, 0], rtol=0.02)


def test_what_is_stated_is_followed(tmp_path):
    nozzle = cone(tmp_path / "a.tif", 90, 25, [200, 200, 200, 200], "schlieren")
    with pytest.raises(InputError, match="--background"):
        measure_spray(tmp_path / "a.tif")
    cone(tmp_path / "b.tif", 90, 25, [0, 0], "schlieren")
    settings = MeasureSettings(tmp_path / "b.tif", nozzle=(nozzle[0], nozzle[1] - 10), direction=90)
    assert_allclose(measure_spray(tmp_path / "a.tif", settings)[0].penetration, 210, rtol=0.02)
    tifffile.imwrite(tmp_path / "mask.tif", np.uint8(np.indices(SHAPE)[0] < 180))
    (masked,) = measure_spray(tmp_path / "a.tif", MeasureSettings(tmp_path / "b.tif", tmp_path / "mask.tif"))
    assert set(masked.notes) == {"leaves the view"}


@pytest.mark.parametrize("kind", ["bright", "dark"])
def test_noise_is_no_spray(tmp_path, kind):
    cone(tmp_path / "a.tif", 0, 20, [0] * 5, kind, seed=2)
    (found,) = measure_spray(tmp_path / "a.tif")
    assert found.kind is None and np.isnan(found.penetration).all()


def test_real_shadowgraphs_have_an_angle_and_no_penetration(recordings):
    found = measure_spray(recordings.parent / "images" / "spray_shadowgraphs")
    assert [(one.kind, one.notes) for one in found] == [("dark", ["leaves the view"])] * 4
    assert all(260 < one.direction < 285 and 10 < one.cone_angle[0] < 22 for one in found)
