import json
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from aipr_jax.cli import main
from aipr_jax.errors import InputError
from aipr_jax.geometry.tracks import Tracks, join_tracks, track_spans
from aipr_jax.io.atomic import replacing
from aipr_jax.io.track_files import load_tracks
from aipr_jax.io.tracks import part_path, read_tracks, summarise_tracks, write_tracks
from aipr_jax.piv.results.export import export_tracks

FRAMES = {7: [3, 4, 5, 6, 7, 8], 2: [5, 6], 2**40: [4], 11: [6, 7, 8]}


@pytest.fixture
def tracks():
    track, frame = np.array(sorted([(n, f) for n, own in FRAMES.items() for f in own], key=lambda row: row[1])).T
    position, velocity, acceleration = np.random.default_rng(0).normal(size=(3, len(track), 3))
    velocity[track == 2**40] = acceleration[(track == 2**40) | (track == 2)] = np.nan
    return Tracks(track, frame, frame * 0.002, position + 100, velocity=velocity, acceleration=acceleration)


@pytest.fixture
def result(tracks, tmp_path):
    for first, stop in ((3, 6), (6, 9)):
        own = tracks[(tracks.frame >= first) & (tracks.frame < stop)]
        write_tracks(part_path(tmp_path / "result", first), own, "cm", "s")
    return tmp_path / "result"


def paths_of(tracks, scale=1):
    """What does not depend on the tracks' numbers."""
    rows = np.c_[tracks.frame, scale * tracks.position].round(3)
    return sorted(sorted(rows[tracks.track == number].tolist()) for number in np.unique(tracks.track))


def test_parts_are_one_table_for_pandas_even_during_a_write(tracks, result):
    write_tracks(part_path(result, 0), join_tracks([]), "cm", "s")
    with replacing(part_path(result, 9)) as partial:
        partial.write_bytes(b"PAR1")
        table = pd.read_parquet(result / "tracks")
        write_tracks(partial, tracks[:0], "cm", "s")
    assert list(table)[:12] == ["track", "frame", "t", "x", "y", "z", "u", "v", "w", "ax", "ay", "az"]
    assert_allclose(table[list(tracks.columns())], tracks.to_pandas(), rtol=1e-7)
    assert summarise_tracks(result)[:4] == ("cm", "s", range(3, 9), 12)
    back = read_tracks(result / "tracks")
    assert back.position_sigma is None and repr(back) == "Tracks(4 tracks, 12 rows, frames 3 to 8, with velocities)"
    assert_array_equal(back.position, tracks.position)
    assert track_spans([tracks[:5], tracks[5:]]).rows.tolist() == [2, 6, 3, 1]


def test_only_the_parts_that_are_needed_are_read(tracks, result):
    assert read_tracks(result, range(5, 9, 2)).frame.tolist() == [5, 5, 7, 7]
    part_path(result, 3).write_bytes(b"PAR1")
    assert_array_equal(read_tracks(result, range(6, 8)).position, tracks.position[tracks.frame // 2 == 3])
    with pytest.raises(InputError, match=r"frames_000003\.parquet is damaged"):
        read_tracks(result)


def test_stored_tracks_open_and_later_ones_are_refused(tmp_path):
    stored = Path(__file__).parents[1] / "stored" / "tracked"
    old = read_tracks(stored)
    assert summarise_tracks(stored)[:2] == ("mm", "s") and len(old.arrays()) == 11
    assert_allclose([old.position[1], old.velocity[1], old.measured[1]], [[4, 5, 6], [24, 25, 26], [74, 75, 76]])
    table = pq.read_table(part_path(stored, 0))
    about = json.loads(table.schema.metadata[b"aipr_jax"]) | {"format_version": 2}
    pq.write_table(table.replace_schema_metadata({"aipr_jax": json.dumps(about)}), tmp_path / "frames_000000.parquet")
    with pytest.raises(InputError, match="format version 2 is from a newer"):
        read_tracks(tmp_path)


def test_our_own_are_loaded_in_other_units(tracks, result):
    loaded = load_tracks(result, unit="mm", dt=0.002)
    assert_allclose(loaded.tracks.velocity, 10 * tracks.velocity, rtol=1e-6)
    with pytest.raises(InputError, match=r"0\.002 s apart, and not 0\.001"):
        load_tracks(result, dt=0.001)
    write_tracks(part_path(result / "b", 3), replace(tracks, t=tracks.frame * 1.0), "cm", "frame")
    assert_allclose(load_tracks(result / "b", dt=0.5).tracks.acceleration, 4 * tracks.acceleration, rtol=1e-6)


@pytest.mark.parametrize(("to", "scale", "dt"), [("csv", 1, 1), ("tecplot", 10, 0.002), ("ptv_is", 10, 1)])
def test_exports_come_back_and_replace_nothing_unasked(tracks, result, to, scale, dt):
    main(["export", str(result), "--to", to, "--out", str(out := result / "out")])
    back = load_tracks(out)
    assert paths_of(back.tracks) == paths_of(tracks, scale) and back.tracks.time_step() == pytest.approx(dt)
    with pytest.raises(InputError, match=r"exists; choose another"):
        export_tracks(result, out, to=to)
    export_tracks(result, out, to=to, frames=slice(6, 8), overwrite=True)
    assert set(load_tracks(out).tracks.frame) == {6, 7}
    with pytest.raises(InputError, match="among the stored tracks"):
        export_tracks(result, result / "tracks" / "a", to=to)


def test_exports_are_as_their_programs_write_them(tracks, result):
    rows = np.loadtxt(export_tracks(result, result / "res", to="ptv_is") / "ptv_is.6", skiprows=1)
    assert rows[:, :2].tolist() == [[0, 0], [1, -2], [-1, 1]]
    lines = export_tracks(result, result / "a.dat", to="tecplot").read_text().splitlines()
    assert lines[1].startswith('VARIABLES = "x[mm]" "y[mm]" "z[mm]" "I" "Vx[m/s]"') and "nan" not in "".join(lines)
    assert_allclose(np.array(lines[6].split(), float)[4:7], tracks.velocity[0] / 100, rtol=1e-6)
    table = pd.read_csv(export_tracks(result, result / "a.csv", to="CSV"))
    assert_allclose(table, tracks.to_pandas(), rtol=1e-6)


def test_polylines_run_through_the_parts(tracks, result):
    found = {}
    with h5py.File(export_tracks(result, result / "a.vtkhdf", to="paraview")) as file:
        root = file["VTKHDF"]
        assert root.attrs["Type"] == b"PolyData" and root["Polygons/NumberOfCells"][0] == 0
        assert_array_equal(root["Points"], tracks.position)
        for kind in ("Vertices", "Lines"):
            for cell in np.split(root[kind]["Connectivity"][:], root[kind]["Offsets"][1:-1]):
                (number,) = set(root["PointData/track"][:][cell])
                found[number] = root["PointData/frame"][:][cell].tolist()
        assert found == FRAMES and list(found) == root["CellData/track"][:].tolist()


ROWS = [(n, f, n + f / 4, -2.5 * n, 0.125 + f) for f in range(3) for n in (1, 2)]
PATHS = [[[f, *place] for own, f, *place in ROWS if own == n] for n in (1, 2)]


def lines(form):
    return "".join(form.format(n=n, f=f, x=x, y=y, z=z, t=f / 3000, ms=f / 3) + "\n" for n, f, x, y, z in ROWS)


def zones(head, form):
    rows = lines(form).splitlines(keepends=True)
    return "".join(head.format(f=f, t=f / 3000) + "".join(rows[2 * f : 2 * f + 2]) for f in range(3))


DAVIS = 'TITLE = "a"\nVARIABLES = "x[mm]" "y[mm]" "z[mm]" "I"\n"|V|[m/s]" "trackID"\n' + zones(
    'ZONE T="Snapshot 000{f}"\nSTRANDID=1, SOLUTIONTIME={t:.6f}\n'
    "I=2, J=1, K=1, ZONETYPE = Ordered\nDATAPACKING = POINT\n",
    "{x} {y} {z} 9 1e-3 {n}",
)
TEXTS = {
    "trackpy": (",z,y,x,mass,frame,particle\n" + lines("0,{z},{y},{x},5,{f},{n}"), None, 1),
    "spreadsheet": (
        "\ufeffRun 3;;;;\r\n\r\nTrack ID;FRAME;X [mm];Y [mm];Z [mm];\r\n;;;;\r\n"
        + lines("{n};{f};{x};{y};{z};").replace(".", ",").replace("-", "−"),
        "mm",
        1,
    ),
    "units row": (
        "TRACK_ID,FRAME,POSITION_X,POSITION_Y,POSITION_Z\n,,(micron),(micron),(micron)\n"
        + lines("{n},{f},{x},{y},{z}"),
        "um",
        1,
    ),
    "savetxt": ("# id frame x y z\n" + lines("{n:e} {f:e}  {x:e} {y:e} {z:e}") + "# end\n", None, 1),
    "times and names": ("particle\ttime (ms)\tx_m\ty_m\tz_m\n" + lines("p{n}\t{ms:.4f}\t{x}\t{y}\t{z}"), "m", 1 / 3000),
    "gaps and strays": (
        "track,frame,x,y,z\n1,3,NaN,NaN,NaN\n-1,0,1,1,1\n-1,0,2,2,2\n" + lines("{n},{f},{x},{y},{z}"),
        None,
        1,
    ),
    "myptv": (lines("{n}\t{x}\t{y}\t{z}\t4\t5\t6\t0.02\t{f}.000") + "-1\t1.5\t2\t3\t4\t5\t6\t0.02\t0.000\n", None, 1),
    "davis": (DAVIS, "mm", 1 / 3000),
    "a zone a track": (
        "variables = x, y, z, frame\n"
        + "".join(f"zone i=3, f=block\n{np.roll(path, -1, axis=1).T.tolist()}\n" for path in PATHS).translate(
            {91: "", 93: ""}
        ),
        None,
        1,
    ),
}


@pytest.mark.parametrize("name", TEXTS)
def test_files_as_people_save_them(tmp_path, name):
    text, unit, dt = TEXTS[name]
    (tmp_path / "a").write_bytes(text.encode())
    loaded = load_tracks(tmp_path / "a")
    assert paths_of(loaded.tracks) == PATHS and loaded[1:] == (unit, "frame" if dt == 1 else "s")
    assert loaded.tracks.time_step() == pytest.approx(dt, rel=2e-3)


def test_parquet_and_a_file_a_frame(tmp_path):
    table = pd.DataFrame(ROWS, columns=["particle", "frame", *"xyz"])
    table.set_index("frame").to_parquet(tmp_path / "a.parquet")
    loaded = load_tracks(tmp_path / "a.parquet", unit="Millimetres", dt=0.5)
    assert paths_of(loaded.tracks) == PATHS and loaded[1:] == ("mm", "s") and loaded.tracks.t.max() == 1
    for frame, own in table.groupby("frame"):
        rows = own[[*"xyz", "particle"]].to_csv(sep=" ", header=False, index=False)
        head = "Title = case 2\nVariables = X Y Z PartID\nZone I=2, F=POINT\n"
        (tmp_path / f"ppp_0_005_field_{frame}.dat").write_text(head + rows)
    assert paths_of(load_tracks(tmp_path).tracks) == PATHS
    with pytest.raises(InputError, match="give a folder"):
        load_tracks(tmp_path / "ppp_0_005_field_1.dat")


CLEAN = "track,frame,x,y,z\n" + lines("{n},{f},{x},{y},{z}")


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        (CLEAN.replace("1,0,1.0", "1,0,about 1"), {}, "'about 1' in the column of x is not a number"),
        (CLEAN.replace("1,0,1.0", "1,0,"), {}, "a row of track 1 has no finite x"),
        (CLEAN.replace(".", ","), {}, "more values than the 5 columns|Expected 6 fields"),
        (CLEAN.replace("1,0,1.0", '1,0,"1,000"'), {}, "'1,000' is ambiguous"),
        (CLEAN + "2,1,0,0,0\n", {}, "track 2 has two rows at frame 1"),
        (CLEAN + "2,2.5,0,0,0\n", {}, "frame 2.5 is no whole number"),
        (CLEAN.replace(",z", ",mass"), {}, "no column z"),
        (CLEAN.replace("track", "mass"), {}, "which rows are of one particle"),
        (CLEAN.replace(",x", ",x [cm]"), {"unit": "mm"}, "only some of x, y and z"),
        (CLEAN.replace("frame", "t") + "2,3.6,0,0,0\n", {}, "not evenly spaced"),
        (lines("{n} {f} {x} {y} {z}"), {}, "name the columns"),
        (DAVIS, {"dt": 0.001}, r"0\.0003335 s apart, and not 0\.001"),
        (DAVIS[:-8], {}, "cut short"),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "",
)
def test_what_cannot_be_read_is_named(tmp_path, text, options, cause):
    (tmp_path / "a.txt").write_text(text)
    with pytest.raises(InputError, match=rf"a\.txt: .*({cause})"):
        load_tracks(tmp_path / "a.txt", **options)


def test_other_programs_own_samples(recordings):
    cavity, myptv = load_tracks(recordings / "openptv_cavity"), load_tracks(recordings / "myptv_example/trajectories")
    onward = sum((np.loadtxt(p, skiprows=1)[:, 1] >= 0).sum() for p in recordings.glob("openptv_cavity/res/ptv_is.*"))
    assert (track_spans([cavity.tracks]).rows - 1).sum() == onward and cavity.unit == "mm"
    assert repr(myptv.tracks) == "Tracks(36 tracks, 248 rows, frames 0 to 6)"
