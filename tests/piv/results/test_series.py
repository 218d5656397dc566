"""What is found in a series of fields. Nothing here compiles."""

import h5py
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from aipr_jax import Grid, InputError, read_field
from aipr_jax.geometry.vectors import Flag, VectorField
from aipr_jax.io.vectors import write_field
from aipr_jax.piv.experiment.pairing import check_evenly_spaced
from aipr_jax.piv.results.holes import Holes
from aipr_jax.piv.results.series import field_file, uneven_pairs, write_series
from aipr_jax.piv.results.time_steps import count_steps, has_noise

Z, Y, X = np.indices((6, 12, 15))
SHAPES = {
    "uniform": lambda t: np.ones((*X.shape, 3)) * [2, -1, 0.5],
    "jet in still fluid": lambda t: ((Y - 6) ** 2 + (Z - 3) ** 2 < 2)[..., None] * [5.0, 0, 0],
    "passing vortices": lambda t: np.stack([np.sin(Y / 2 + t / 4), np.cos(X / 2 - t / 3), np.sin(X / 3 + Y)], -1),
}
SPEEDS = {
    "steady": lambda t: 1 + 0 * t,
    "still": lambda t: 0 * t,
    "starting at once": lambda t: t / 4,
    "starting late": lambda t: np.clip((t - 3) / 2, 0, 1),
    "starting with a jerk": lambda t: 1.0 * (t > 4),
    "stopping": lambda t: np.exp(-t),
    "doubling": lambda t: 1.0 + (t > 5),
    "pulsating": lambda t: 1 + 0.4 * np.sin(t / 2),
    "pulsating down to zero": lambda t: 1 - np.cos((t - 4.5) * np.pi / 4),
    "pulsating in four frames": lambda t: 1 - np.cos((t - 0.5) * np.pi / 2),
    "reversing": lambda t: (t - 4.5) / 3,
    "oscillating": lambda t: np.sin((t - 0.5) * np.pi / 3),
}


def found_in(steps, shape, speed):
    times, rng, fields = np.cumsum([0, *steps]), np.random.default_rng(0), []
    for start, count in zip(times, steps, strict=False):
        instants = start + (np.arange(4 * count) + 0.5) / 4
        fields.append(
            sum(SPEEDS[speed](t) * SHAPES[shape](t) / 4 for t in instants) + rng.normal(0, 0.05, (*X.shape, 3))
        )
        fields[-1][rng.random(X.shape) < 0.01] = rng.normal(0, 50, 3)
        fields[-1][rng.random(X.shape) < 0.2] = np.nan
    return count_steps(range(len(steps)), fields.__getitem__)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("speed", SPEEDS)
def test_an_unsteady_or_still_flow_is_kept(shape, speed):
    assert found_in([1] * 7, shape, speed) == found_in([1] * 12, shape, speed) == {}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(
    "steps",
    ["101", "121", "1121", "0111", "1112", "21111", "11110", "113111", "110211", "1100111", "1211121", "112" * 5],
)
def test_repeated_and_dropped_frames_are_found(shape, steps):
    steps = list(map(int, steps))
    assert found_in(steps, shape, "steady") == {i: count for i, count in enumerate(steps) if count != 1}


@pytest.mark.parametrize("speed", ["pulsating", "starting at once"])
@pytest.mark.parametrize("count", [0, 2, 3])
def test_they_are_found_in_an_unsteady_flow_too(speed, count):
    assert found_in([*[1] * 6, count, *[1] * 4], "jet in still fluid", speed) == {6: count}


def test_only_alternating_shifts_are_taken_for_double_frames():
    for shifts in ([2, 0, 2, 2], [0.01, 2, 2], [2, 4, 2, 2], [4, 2, 2], [1, 2, 3], [None, 2, 2], [None, None]):
        check_evenly_spaced(range(len(shifts)), shifts.__getitem__)
    for shifts in ([2, 4], [2, 9, 2, 9, 2, 9], [2, None, 3, None], [None, 2, None]):
        with pytest.raises(InputError, match="as double frames would"):
            check_evenly_spaced(range(len(shifts)), shifts.__getitem__)


def stored_series(out, shape, contents, pairing="time-resolved"):
    """The record of a flow of random vectors, whose frames have these digests."""
    grid, pairs = Grid(shape, (1.0, 2.0, 3.0), 0.5), []
    for index in range(len(contents) - 1):
        vectors = np.random.default_rng(index).random((*shape, 3), "f")
        write_field(field_file(out, index), VectorField(grid, vectors, vectors / 9, np.zeros(shape, "i1")), "v", {}, "")
        pairs.append({"index": index, "tick": index, "content": contents[index : index + 2]})
    settings = {"dt": 0.1, "pairing": pairing, "technique": "tracking"}
    settings["reconstruction"] = {"grid": {"unit": "mm", "voxel_size": 0.05}}
    return {"aipr_jax": "1", "handedness": "right", "settings": settings, "pairs": pairs}


def test_noisy_images_that_are_identical_are_repeated_however_many(tmp_path, scenes):
    images, valid = scenes[0].images.astype("f"), np.ones(scenes[0].images.shape, bool)
    assert not has_noise(images, valid)
    assert has_noise(np.random.default_rng(0).normal(images + 100, 3).round(), valid)
    record = stored_series(tmp_path, (3, 4, 5), "aaaaab")
    assert uneven_pairs(tmp_path, record, lambda _: True) == dict.fromkeys(range(4), 0)
    assert uneven_pairs(tmp_path, record, lambda _: False) == {}
    assert uneven_pairs(tmp_path, stored_series(tmp_path, (3, 4, 5), "abb", "double-frame"), None) == {1: 0}


@pytest.mark.parametrize(
    ("shape", "stored"),
    [((2, 3, 4), (2, 3, 4)), ((1, 3, 4), (3, 4)), ((2, 1, 4), (2, 4)), ((2, 3, 1), (2, 3)), ((1, 1, 4), (4,))],
)
def test_a_thin_field_has_the_shape_that_vtk_reads_and_comes_back_whole(tmp_path, shape, stored):
    write_series(tmp_path, stored_series(tmp_path, shape, "abc"), {})
    with h5py.File(field_file(tmp_path, 1)) as file:
        assert file["VTKHDF/PointData/flag"].shape == stored and file["VTKHDF/PointData/v"].shape == (*stored, 3)
    for field in (read_field(field_file(tmp_path, 1)), read_field(tmp_path / "velocity.nc", 1)):
        assert field.grid == Grid(shape, (1, 2, 3), 0.5)
        assert_array_equal(field.vectors, np.random.default_rng(1).random((*shape, 3), "f"))


@pytest.mark.parametrize("technique", ["tracking", "correlation"])
@pytest.mark.parametrize("strays", [0, 0.01, 0.08])
def test_a_thin_jet_is_a_hole_and_stray_outliers_are_none(technique, strays):
    holes = Holes(Grid((20, 40, 50), (0.0, 0.0, 0.0), 2.0), technique)
    for index in range(6):
        flag = np.where(np.random.default_rng(index + 1).random((20, 40, 50)) < strays, Flag.REJECTED, Flag.MEASURED)
        flag[:, :, 40:] = Flag.MASKED
        flag[5:7, 10:12, :30] = Flag.REJECTED if index else Flag.MEASURED
        holes.add(index, flag)
    (hole,) = holes.listed()
    assert hole["pairs"] == [1, 2, 3, 4, 5] and hole["share"] == pytest.approx(120 / 32_000, rel=0.001 + 4 * strays)
    assert [hole["x"], hole["y"], hole["z"]] == [[-1, 59], [19, 23], [9, 13]]
