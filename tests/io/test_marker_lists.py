import numpy as np
import pytest
from numpy.testing import assert_allclose

from aipr_jax import InputError, read_markers

POINTS = np.stack(np.meshgrid([-1.5, 0, 1.5], [2.25, 4, 6], [-3, 3.5]), -1).reshape(-1, 3)
TABLE = np.c_[POINTS, np.random.default_rng(0).uniform(0, 1200, (18, 2)).round(3)]


def rows(separator=",", order=range(5), form="{}"):
    return "".join(separator.join(form.format(row[i]) for i in order) + "\n" for row in TABLE)


PIXELS_FIRST = (3, 4, 0, 1, 2)
SAME = {
    "clean": "X,Y,Z,col,row\n" + rows(),
    "German spreadsheet": "\ufeffKamera 1;;;;\r\n;;;;\r\nx;y;z;COL;ROW\r\n" + rows(";").replace(".", ",") + ";;;;\r\n",
    "quoted decimal commas": "X,Y,Z,col,row\n" + rows("|", form='"{}"').replace(".", ",").replace("|", ","),
    "other order, units": "Row (px)\tZ [mm]\tColumn (px)\tY [mm]\tX [mm]\n" + rows("\t", (4, 2, 3, 1, 0)),
    "aligned": "# plate 3\n X  Y  Z  u  v\n\n" + rows("  ", form="{:10.4f}"),
    "proPTV": "# x,y,X,Y,Z\n" + rows(" ", PIXELS_FIRST, "{:e}"),
    "MyPTV": rows("\t", PIXELS_FIRST),
    "bare": rows(),
    "with an index": ",X,Y,Z,col,row,note\n" + "".join(f"{i},{line},ok\n" for i, line in enumerate(rows().split())),
}


@pytest.mark.parametrize("kind", SAME)
def test_lists_read_the_same_however_they_are_saved(tmp_path, kind):
    (path := tmp_path / "m.csv").write_text(SAME[kind], encoding="utf-8")
    markers = read_markers(path, unit="mm")
    assert_allclose(np.c_[markers.points, markers.pixels], TABLE)


def test_stated_columns_and_units_are_obeyed(tmp_path):
    (path := tmp_path / "m.csv").write_text(rows(order=(4, 3, 0, 1, 2)))
    markers = read_markers(path, columns="row col X[cm] Y[cm] Z[cm]", unit="mm")
    assert_allclose(np.c_[markers.points / 10, markers.pixels], TABLE)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("\n".join(",".join(map(str, row)) for row in np.random.default_rng(0).random((20, 5))), "ambiguous"),
        ("a,b,c,d,e\n" + rows(), "cannot tell"),
        ("X Y Z line sample\n" + rows(" "), "cannot tell"),
        ("X,Y,Z,col,row\n" + rows() + "1,2,3,4\n", "line 20"),
        ("X,Y,Z,col,row\n" + rows() + "1,2,3,4,n/a\n", "line 20: 'n/a'"),
        ("X,Y,Z,col,row\n1,2,3,4,n/a\n" + rows(), "line 2: 'n/a'"),
        ("X,Y,Z,col,row\n" + rows(form="{:.1f}").replace(".", ","), "line 2"),
        ("X;Y;Z;col;row\n" + rows(";") + "1;2;3;1,024;5\n", "'1,024' is ambiguous"),
        ("X,Y,Z,col,row\n" + rows() + "#DIV/0!,2,3,4,5\n", "line 20: '#DIV/0!'"),
        ("", "not a marker list"),
    ],
)
def test_doubtful_lists_are_refused_with_the_cause(tmp_path, text, cause):
    (path := tmp_path / "m.csv").write_text(text)
    with pytest.raises(InputError, match=rf"m\.csv.*{cause}"):
        read_markers(path)


@pytest.mark.parametrize(
    ("header", "unit", "factor"),
    [
        ("[cm]", "millimeter", 10),
        ("(Centimetres)", "Millimetres", 10),
        ("in cm", "MM", 10),
        ("[microns]", "mm", 1e-3),
        ("/ µm", "micro-metre", 1),
        ("[in]", "metres", 0.0254),
        ("(inches)", "mm.", 25.4),
    ],
)
def test_units_are_converted_however_they_are_spelt(tmp_path, header, unit, factor):
    (path := tmp_path / "m.csv").write_text(f"X {header},Y {header},Z {header},col,row\n" + rows(), encoding="utf-8")
    assert_allclose(read_markers(path, unit=unit).points, POINTS * factor)


@pytest.mark.parametrize(
    ("header", "unit", "cause"),
    [("X [cm],Y [cm],Z [cm]", "D", "cannot be converted"), ("X,Y,Z [cm]", "mm", "only some")],
)
def test_units_that_leave_a_doubt_are_refused(tmp_path, header, unit, cause):
    (path := tmp_path / "m.csv").write_text(f"{header},col,row\n" + rows())
    with pytest.raises(InputError, match=cause):
        read_markers(path, unit=unit)
