import os
from pathlib import Path

import numpy as np
import pytest
import tifffile

from aipr_jax import InputError
from aipr_jax.io.folders import find_images
from aipr_jax.io.names import order_frames
from aipr_jax.io.sequences import find_frames, match_frames
from aipr_jax.io.stated_order import check_order, order_as_stated

SINGLE = {  # in order of time
    "Phantom": "Img-000002.tif Img-000001.tif Img0000000.tif Img0000001.tif",
    "before a trigger, unpadded": "c1_-10.tif c1_-9.tif c1_-8.tif",
    "only a sign": "-3.png -2.png -1.png",
    "with a plus": "f-02.tif f-01.tif f+00.tif f+01.tif",
    "a dash and a sign": "shot--2.tif shot--1.tif shot-0.tif shot-1.tif",
    "a sign behind a number": "C001S0001-00002.tif C001S0001-00001.tif C001S0001000000.tif C001S0001000001.tif",
    "a mere dash": "frame-0001.png frame-0002.png frame-0003.png",
    "a mere dash, later": "run-2-9.png run-2-10.png run-2-11.png",
    "a mere dash, from zero": "Img-000000.tif Img-000001.tif Img-000002.tif",
    "OpenPTV": "cam1.9999 cam1.10000 cam1.10001",
    "OpenPTV, camera 0": "cam_0.9999 cam_0.10000 cam_0.10001",
    "counter and time": "000009_0.91.tiff 000010_1.0.tiff 000011_1.09.tiff",
    "counter and time from a trigger": "1_-0.2ms.tif 2_-0.1ms.tif 3_0.0ms.tif",
    "time and counter": "a__20240531_235959950_9.tiff a__20240601_000000050_10.tiff a__20240601_000000151_11.tiff",
    "a reading and a counter": "T23.4_007.tif T22.9_008.tif T23.1_009.tif",
    "only a time": "t0.1.tif t0.15.tif t0.2.tif t0.25.tif",
    "only a time, from a trigger": "t_-1.0.tif t_-0.5.tif t_0.0.tif t_0.5.tif",
    "only a clock": "2024-05-31_23-59-59.933.bmp 2024-05-31_23-59-59.967.bmp 2024-06-01_00-00-00.000.bmp",
    "only a clock, by seconds": "c2_11-59-58.bmp c2_11-59-59.bmp c2_12-00-00.bmp c2_12-00-01.bmp",
    "folders of a thousand": "0/0998.tif 0/0999.tif 1/1000.tif",
    "a folder a frame": "9/cam1.tif 10/cam1.tif 11/cam1.tif",
    "PCO's parts": "rec1.tif rec1@0001.tif rec1@0002.tif",
    "Micro-Manager's parts": "x_Pos0.ome.tif x_Pos0_1.ome.tif x_Pos0_2.ome.tif",
    "letter case": "IMG_8.TIF img_9.tif Img_10.tiff",
}
DOUBLE = {
    "letters": "A1_{n}{letter}.tif",
    "TSI": "jet{n:06}.T000.D000.P000.H000.L{LETTER}.TIF",
    "a letter first": "frame{LETTER}_{n:04}.png",
    "a folder each": "{LETTER}/{n}.bmp",
    "1 and 2": "im_{n:03}_{one}.tif",
    "0 and 1": "im-{n:03}-{zero}.tif",
    "after a point": "{n:03}.{one}.tif",
    "with a time": "{n}_{one}_{n}.00{one}.tif",
    "letters with a counter that runs on": "{count}{letter}.tif",
    "letters with a time": "{n}{letter}_{n}00{one}.tif",
}


def timeline(names):
    ordered = order_frames(sorted(map(Path, names)))
    assert [path.as_posix() for path in ordered] == names
    return match_frames([{(own.number, 0, own.exposure): path for path, own in ordered.items()}] * 2)[1]


@pytest.mark.parametrize("kind", SINGLE)
def test_single_frames(kind):
    names = SINGLE[kind].split()
    assert timeline(names)[:2] == (list(range(len(names))), False)


@pytest.mark.parametrize("numbers", [(1, 2), (9, 10, 11), (7,)])
@pytest.mark.parametrize("kind", DOUBLE)
def test_double_frames(kind, numbers):
    form = DOUBLE[kind].format
    names = [
        form(n=n, count=2 * n + i, letter="ab"[i], LETTER="AB"[i], zero=i, one=i + 1) for n in numbers for i in (0, 1)
    ]
    ticks, in_twos, _ = timeline(names)
    assert ticks == list(range(len(names))) and (in_twos or len(numbers) == 1)


@pytest.mark.parametrize(
    "names",
    [
        "run1_1.tif run1_2.tif run1_3.tif run2_1.tif run2_2.tif run2_3.tif",
        "cam1.10001 cam1.10002 cam2.10001 cam2.10002",
        "j0.LA.TIF j0.LB.TIF j0.RA.TIF j0.RB.TIF",
        "f_1.tif f_2.tif f_2(1).tif",
        "Img-000005.tif Img-000004.tif Img-000003.tif",
    ],
)
def test_names_that_do_not_tell_ask_for_the_key(names):
    with pytest.raises(InputError, match="order"):
        order_frames([Path(name) for name in names.split()])


def write(folder, names):
    for second, name in enumerate(names):
        (folder / name).parent.mkdir(exist_ok=True)
        tifffile.imwrite(folder / name, np.eye(4, dtype="u1"))
        os.utime(folder / name, (second, second))
    return [folder / name for name in names]


def found(folder, pattern, **options):
    return [page.path for page in find_frames(folder, pattern, **options).values()]


def test_frames_that_all_precede_the_trigger(tmp_path):
    paths = write(tmp_path, [f"a/Img-00000{n}.tif" for n in (5, 4, 3)])
    assert found(tmp_path, "a/*.tif") == find_images(tmp_path) == paths
    paths = write(tmp_path, [f"b/shot-{n}.tif" for n in (5, 4, 3)])
    with pytest.raises(InputError, match='order = "falling"'):
        found(tmp_path, "b/*")
    assert found(tmp_path, "b/*", order="falling") == found(tmp_path, "b/*", order="rising")[::-1] == paths


def test_a_folder_keeps_its_sequences_apart_and_in_time(tmp_path):
    paths = write(
        tmp_path, [*SINGLE["Phantom"].split(), "xA_9.tif", "xA_10.tif", "xB_9.tif", "y1_1.tif", "y1_2.tif", "y2_3.tif"]
    )
    assert find_images(tmp_path) == paths


@pytest.mark.parametrize(
    ("order", "names", "keys"),
    [
        ("rising", "r1_9.tif r1_10.tif r2_1.tif", [(0, ""), (1, ""), (2, "")]),
        ("Falling", "f5.tif f4.tif f2.tif", [(-5, ""), (-4, ""), (-2, "")]),
        ("alphabetical", "09.tif 0a.tif 10.tif", [(0, ""), (1, ""), (2, "")]),
        ("P{exposure}_*_{frame}", "p1_77_3.tif p2_15_3.tif p1_20_4.tif", [(3, "a"), (3, "b"), (4, "a")]),
        ("{frame}/*", "-2/x5.tif -1/y1.tif", [(-2, ""), (-1, "")]),
        (["start.tif", "middle.tif", "end.tif"], "start.tif middle.tif end.tif", [(0, ""), (1, ""), (2, "")]),
    ],
)
def test_a_stated_order(order, names, keys):
    paths = [Path("cam", name) for name in names.split()]
    assert list(order_as_stated(sorted(paths), check_order(order)).items()) == list(zip(paths, keys, strict=True))


def test_side_files_letter_case_and_brackets(tmp_path):
    paths = write(tmp_path, ["cam [1]/c1.10001", "cam [1]/c1.10002", "cam [1]/c1.10003"])
    paths[1].write_bytes(b"")  # a damaged frame keeps its place
    for name in ("c1.10001_targets", "c1.10002_targets", "c1.txt", "c1.10001.xml"):
        (tmp_path / "cam [1]" / name).write_text("3\n")
    write(tmp_path, ["cam [1]/c1.mask.tif", "cam 1/c1.5"])
    assert found(tmp_path, "cam [[]1]/c1.*") == found(tmp_path, "cam [1]/c1.*") == paths
    assert found(Path(), f"{tmp_path}/CAM [1]/C1.1000[12]") == paths[:2]
    paths = write(tmp_path, ["d/a1.TIF", "d/a2.tif", "d/A3.tif"])
    assert found(tmp_path, "d/a*.tif") == paths[:2] or (tmp_path / "D").exists()


def matched(*cameras, offsets=()):
    pages, line = match_frames([{(n, 0, ""): n for n in numbers} for numbers in cameras], offsets)
    return pages, line.ticks


def test_counters_that_start_apart_are_matched_by_place():
    assert matched([17, 18, 20], [20, 21, 23], [112, 113, 115]) == (
        [(17, 20, 112), (18, 21, 113), (20, 23, 115)],
        [0, 1, 3],
    )


@pytest.mark.parametrize(
    ("second", "offset", "pages"),
    [
        (range(4), {0: 1}, [(0, 1), (1, 2), (2, 3)]),
        (range(2, 6), {0: -2}, [(2, 2), (3, 3)]),
        ([0, 1, 3], {0: 0}, [(0, 0), (1, 1), (3, 3)]),
        (range(4), {2: -1}, [(0, 0), (2, 1), (3, 2)]),  # it dropped instant 1
        (range(4), {2: 1}, [(0, 0), (1, 1), (2, 3)]),  # it holds instant 1 twice
    ],
)
def test_offsets(second, offset, pages):
    assert matched(range(4), second, offsets=[None, offset]) == (pages, [first for first, _ in pages])
