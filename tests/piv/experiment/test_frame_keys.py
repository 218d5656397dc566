"""The keys that say which images are whose, and where they lie: each error's advice is followed."""

import re
import shutil

import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal

from aipr_jax import InputError, load_experiment
from aipr_jax.imaging.stacking import halves_match
from aipr_jax.piv.experiment.pairing import choose_pairing, find_pairs
from aipr_jax.piv.experiment.schema import experiment_text, read_experiment_file


@pytest.fixture
def flow(flowing, tmp_path):
    return shutil.copytree(flowing.parent, tmp_path / "flow") / flowing.name


def state(path, keys, cameras="1234"):
    path.write_text(re.sub(rf'(images = "cam[{cameras}].*\n)', rf"\1{keys}\n", path.read_text()))


def all_frames(path):
    experiment = load_experiment(path)
    return np.array([experiment.read_frame(index) for index in range(len(experiment.frames))])


def rewrite(path, frames):
    """From (frames, cameras, rows, columns)."""
    for old in path.parent.glob("cam?/*"):
        old.unlink()
    for index, j in np.ndindex(frames.shape[:2]):
        tifffile.imwrite(path.parent / f"cam{j + 1}" / f"{index}.tif", frames[index, j].astype("u2"))


def test_stacked_exposures_are_noticed_and_read_as_double_frames(flow):
    frames = all_frames(flow)[:4]
    rewrite(flow, np.concatenate([frames[::2], frames[1::2]], 2))
    with pytest.raises(InputError, match="lower half") as error:
        load_experiment(flow)
    state(flow, re.search('stacked = ".*?"', str(error.value))[0])
    assert_array_equal(all_frames(flow), frames)
    experiment = load_experiment(flow)
    assert find_pairs(experiment, choose_pairing(experiment, None)[0]) == [0, 2]
    flow.write_text(flow.read_text().replace("A above B", "B above A"))
    assert_array_equal(all_frames(flow), frames[[1, 0, 3, 2]])
    flow.write_text(flow.read_text().replace('"B above A"', "false"))
    assert len(all_frames(flow)) == 2


def test_stacked_exposures_of_a_flow_too_fast_to_follow_are_noticed_by_their_shape(experiment):
    frames = all_frames(experiment)
    rewrite(experiment, np.concatenate([frames[:2], frames[1:]], 2))
    with pytest.raises(InputError, match="stacked"):
        load_experiment(experiment)
    rewrite(experiment, np.concatenate([frames, 0 * frames], 2))
    assert len(all_frames(experiment)) == 3


def test_halves_match_only_if_they_show_the_same_particles(scenes, flowing):
    tall = np.concatenate([scenes[0].images, scenes[1].images], 1).astype("f")
    tall[:, :, ::17] += 500  # a wall, or the sensor's columns
    assert not halves_match(list(tall)) and halves_match(list(np.concatenate(all_frames(flowing)[:2], 1)))


@pytest.mark.parametrize("by_camera", [False, True])
def test_a_part_of_the_frame_with_a_calibration_of_the_whole(flow, by_camera):
    whole, frames = load_experiment(flow), all_frames(flow)[..., 30:90, 40:110]
    if by_camera:
        rewrite(flow, frames)
        state(flow, "sensor_corner = [30, 40]")
    else:
        state(flow, "crop = [30, 90, 40, 110]\ncalibrated_on = 'Frame'")
    part, points = load_experiment(flow), whole.grid.lattice(3)
    assert_array_equal(all_frames(flow), frames)
    for cropped, camera in zip(part.cameras, whole.cameras, strict=True):
        assert_allclose(cropped.project(points), camera.project(points) - [40, 30], atol=1e-6)
    assert part.file.camera[0].recalibrated("new.json").view_corner == (0, 0)


def test_a_crop_that_does_not_suit_its_calibration_asks_for_the_key(flow):
    frames = all_frames(flow)
    rewrite(flow, np.pad(frames, [(0, 0), (0, 0), (25, 0), (30, 0)]))
    state(flow, f"crop = [25, {25 + frames.shape[2]}, 30, {30 + frames.shape[3]}]")
    assert_array_equal(all_frames(flow), frames)
    for markers in flow.parent.glob("*_markers.csv"):
        rows = np.loadtxt(markers, delimiter=",", skiprows=1) + np.array([0, 0, 0, 30, 25])
        np.savetxt(markers, rows, "%.6f", ",", header="X,Y,Z,col,row", comments="")
    with pytest.raises(InputError, match='calibrated_on = "frame"'):
        load_experiment(flow)


def test_a_camera_that_began_late(flow):
    frames = all_frames(flow)
    for name in ("frame_0000.tif", "frame_0001.tif"):
        (flow.parent / "cam2" / name).unlink()
    with pytest.raises(InputError, match="-2 if it began two frames later"):
        load_experiment(flow)
    state(flow, "offset = -2", "2")
    assert_array_equal(all_frames(flow), frames[2:])


def test_the_mask_of_an_im7_is_the_cameras_mask(flow):
    lvpyio, images = pytest.importorskip("lvpyio"), all_frames(flow)[0]
    buffer, valid = lvpyio.arrays_to_buffer(list(images)), np.ones(images.shape, "u1")
    valid[1, :20, 50:] = 0
    for frame, own in zip(buffer.frames, valid, strict=True):
        frame.components["MASK"] = lvpyio.Component(lvpyio.Scale(), [own])
    lvpyio.write_buffer(buffer, str(flow.with_name("B00001.im7")))
    flow.write_text(re.sub(r'"cam(\d)/\*.tif"', lambda j: f'"*.im7"\npages = {int(j[1]) - 1}', flow.read_text()))
    assert_array_equal(load_experiment(flow).valid, valid)


def test_every_key_is_written_back(flow):
    state(flow, 'offset = { 0 = 1, 20 = -1 }\norder = ["b", "a"]\nstacked = true\nsensor_corner = [0, 8]', "12")
    state(flow, 'offset = 0\norder = "*_{frame}"\nstacked = false\ncalibrated_on = "frame"', "3")
    flow.write_text(flow.read_text() + '[solid]\nshape = "box"\nx = [0, 1]\ny = [0, 1]\nz = [0, 1]\n')
    flow.write_text(experiment_text(file := read_experiment_file(flow)))
    assert read_experiment_file(flow) == file and file.camera[1].offsets == {0: 1, 20: -1} and len(file.solid) == 1


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ("offset = 0.5", "whole number of frames"),
        ("offset = true", "whole number of frames"),
        ("offset = 9", "no frame in common"),
        ("order = 'backwards'", "camera 2 order = 'backwards'.*\"falling\""),
        ("order = 'x{frame}'", "does not fit"),
        ("order = ['frame_0001.tif', 'x.tif']", "'x.tif'"),
        ("stacked = 'side by side'", "A above B"),
        ("sensor_corner = [1, 1]\ncalibrated_on = 'crop'", "camera 2: `sensor_corner`"),
    ],
)
def test_keys_that_cannot_be_meant(flow, keys, cause):
    state(flow, keys, "2")
    with pytest.raises(InputError, match=cause):
        load_experiment(flow)
