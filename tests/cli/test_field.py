"""`aipr field`, on tables of tracks through flows that are known."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import xarray
from numpy.testing import assert_allclose

import aipr_jax
from aipr_jax.cli import main
from aipr_jax.fields.assimilation.result import Assimilated, Verdict
from aipr_jax.geometry.vectors import node_points
from aipr_jax.piv.runs import given_tracks, measuring, track_fields

from ..fields import flows

SPIN, STREAM = np.array([0.5, -1, 2]), np.array([10, -20, 5])
TURNING = flows.Flow(lambda points: STREAM + np.cross(SPIN, points), None, 0)
UNITS = "--dt", "0.001", "--unit", "mm"  # the frames are numbered 105, 115, ...


def run(table, out, *options):
    main(["field", str(table), "--out", str(out), *options])
    return xarray.load_dataset(out / "velocity.nc", engine="h5netcdf")


def write(path, tracks):
    replace(tracks, frame=105 + 10 * tracks.frame).to_pandas().drop(columns="t").to_csv(path, index=False)
    return path


@pytest.fixture(scope="module")
def tracks():
    return flows.tracks_through(TURNING, frames=4, spacing=2.6)


@pytest.fixture(scope="module")
def whole(tracks, tmp_path_factory, hurry):
    table = write(tmp_path_factory.mktemp("field") / "tracks.csv", tracks)
    with pytest.MonkeyPatch.context() as patch:
        hurry(patch)
        return table, run(table, table.parent / "out", *UNITS)


@pytest.fixture
def no_report(monkeypatch):
    monkeypatch.setattr(measuring, "write_report", lambda *_, **__: None)


def test_a_table_gives_fields_with_signs_units_and_times(whole, tracks):
    table, data = whole
    out, field = table.parent / "out", aipr_jax.read_field(table.parent / "out" / "velocity_000115.vtkhdf")
    assert_allclose(data.t, [0.11, 0.12, 0.13])
    assert data.first_frame.values.tolist() == [105, 115, 125] and data.u.units == "mm/s" and data.delta_t == 0.01
    assert np.isfinite(field.vectors).mean() > 0.8
    assert np.nanmax(abs(field.vectors - TURNING.velocity(node_points(field.grid)))) < 0.5
    assert_allclose([data[f"vorticity_{axis}"].median() for axis in "xyz"], 2 * SPIN, atol=0.05)
    assert_allclose(aipr_jax.vorticity(field)[..., 2], data.vorticity_z[1], rtol=1e-5)
    assert_allclose(field.grid.bounds, flows.BOUNDS, atol=0.8)
    smoothed = pd.read_parquet(out / "tracks")
    assert len(smoothed) == len(tracks) and (out / "report.html").exists()
    assert np.nanmedian(abs(smoothed[["u", "v", "w"]] - TURNING.velocity(smoothed[["x", "y", "z"]].values))) < 0.2


def test_parts_add_up_and_other_tracks_are_refused(whole, tracks, tmp_path, error_of, no_report, monkeypatch):
    (table, unbroken), out = whole, tmp_path / "out"
    assert run(table, out, *UNITS, "--frames", "120:").first_frame.values.tolist() == [125]
    shutil.rmtree(out / "tracks")
    monkeypatch.setattr(given_tracks, "_MARGIN", 3)
    monkeypatch.setattr(given_tracks, "_PART_ROWS", 1)
    written = (out / "velocity_000125.vtkhdf").stat().st_mtime_ns
    xarray.testing.assert_allclose(run(table, out, *UNITS), unbroken, atol=1e-3)
    assert (out / "velocity_000125.vtkhdf").stat().st_mtime_ns == written and len([*out.glob("tracks/*")]) == 2
    mirrored = write(tmp_path / "mirrored.csv", replace(tracks, position=-tracks.position))
    assert "another checksum_of_tracks" in error_of("field", mirrored, "--out", out, *UNITS)
    bounds = "--bounds", "-3", "3", "-2", "2", "-1", "1", "--spacing", "1"
    data = run(mirrored, out, *UNITS, *bounds, "--overwrite")
    assert data.u.shape == (3, 2, 4, 6) and abs(data.v.mean() - 20) < 0.2
    assert pd.read_parquet(out / "tracks").v.median() > 0


def test_tracks_are_cut_at_periodic_faces(tracks):
    streaming = replace(tracks, position=(tracks.position + tracks.frame[:, None] * [1, 0, 0] + 6) % 12 - 6)
    cut = given_tracks.GivenTracks(streaming).tracks
    steps = [own.to_pandas().groupby("track").x.diff().dropna() for own in (streaming, cut)]
    assert (steps[0] < 0).sum() > 5 and steps[1].equals(steps[0][steps[0] > 0])


def test_what_gives_no_field_is_named_and_nothing_is_lost(whole, tracks, tmp_path, error_of):
    table, out, water = whole[0], tmp_path / "out", ("--pressure", "--density", "1000", "--viscosity", "1e-6")
    doubles = write(tmp_path / "doubles.csv", replace(tracks, track=2 * tracks.track + tracks.frame // 2))
    flat = write(tmp_path / "flat.csv", replace(tracks, position=tracks.position * [1, 1, 0]))
    few = write(tmp_path / "few.csv", tracks[np.isin(tracks.track, tracks.track[:9])])
    for words, *arguments in [
        ("--unit", table),
        ("needs --density", table, *UNITS, "--pressure"),
        ("needs --dt", table, "--unit", "mm", *water),
        ("they are in 'pixels'", table, "--dt", "1", "--unit", "pixels", *water),
        ("double frames give no pressure", doubles, *UNITS, *water),
        ("one plane", flat, *UNITS),
        ("a field needs 13", few, *UNITS),
        ("no track lies within --bounds", table, *UNITS, "--bounds", "10", "20", "0", "1", "0", "1"),
        ("past the limit", table, *UNITS, "--spacing", "0.001"),
    ]:
        assert words in error_of("field", *arguments, "--out", out) and not out.exists()
    (out / "tracks").mkdir(parents=True)
    mine = shutil.copy(table, out / "tracks")
    assert "would be replaced" in error_of("field", table, "--out", out, *UNITS, "--overwrite")
    assert "choose another --out" in error_of("field", mine, "--out", out, *UNITS)
    assert "choose another --out" in error_of("field", table.parent / "out", "--out", table.parent / "out")


def test_pressure_is_in_pascals_and_withheld_with_its_reason(whole, tmp_path, capsys, no_report, monkeypatch):
    """The assimilation has tests of its own. This one stands in for it, and accepts only the second pair."""

    def assimilate(tracks, nodes, times, *, viscosity, density, plain, solids):
        assert viscosity == pytest.approx(2)  # mm²/s
        for t in times:
            scalar = np.full(nodes.shape, 1.0 if t == pytest.approx(0.12) else np.nan)
            vector, verdict = scalar[..., None] * [1, 2, 3], Verdict(1, 2, np.nan, 2, "buoyancy" if t < 0.115 else "")
            yield Assimilated(
                t, vector, vector, vector[..., None] * np.eye(3), vector, density * scalar, scalar, verdict
            )

    monkeypatch.setattr(track_fields, "assimilate", assimilate)
    monkeypatch.setattr(track_fields, "obstacle", lambda _: None)
    data = run(whole[0], tmp_path, *UNITS, "--no-check-steps", "--pressure", "--density", "800", "--viscosity", "2e-6")
    assert data.pressure.dims == tuple("tzyx") and data.pressure.units == data.pressure_sigma.units == "Pa"
    assert data.pressure[1].median() == pytest.approx(800e-6) and data.v[1].median() == 2
    assert (data.pressure[1].isnull() == data.u[1].isnull()).all() and data.vorticity_z_sigma.units == "1/s"
    assert data.pressure[0].isnull().all() and abs(data.v[0].median() + 20) < 1
    assert_allclose(aipr_jax.read_field(tmp_path / "velocity_000115.vtkhdf").pressure, data.pressure[1])
    said, record = capsys.readouterr(), json.loads((tmp_path / "velocity.json").read_text())
    assert "no pressure in 2 of 3 pairs (105, 125): buoyancy" in said.err and "given in 1 of 3 pairs" in said.out
    assert record["pairs"][0]["pressure"]["doubt"] == "buoyancy" and record["pairs"][0]["divergence_free"]
