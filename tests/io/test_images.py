import imagecodecs
import numpy as np
import pytest
import tifffile
from numpy.testing import assert_array_equal
from PIL import Image

from aipr_jax import InputError, read_image
from aipr_jax.io.images import list_pages
from aipr_jax.io.sequences import find_frames, match_frames

DEEP = np.random.default_rng(0).integers(0, 65536, (30, 41)).astype(np.uint16)
BYTE = (DEEP >> 8).astype(np.uint8)
WRITERS = {
    "tiff": (DEEP, lambda path: tifffile.imwrite(path, DEEP)),
    "lzw, big-endian": (DEEP, lambda path: tifffile.imwrite(path, DEEP, compression="lzw", byteorder=">")),
    "12 bits packed": (DEEP >> 4, lambda path: tifffile.imwrite(path, DEEP >> 4, bitspersample=12)),
    "white is zero": (BYTE, lambda path: tifffile.imwrite(path, 255 - BYTE, photometric="miniswhite")),
    "turned by its tag": (DEEP, lambda path: tifffile.imwrite(path, DEEP, extratags=[(274, "H", 1, 3)])),
    "png": (DEEP, lambda path: Image.fromarray(DEEP).save(path, "PNG")),
    "16-bit colour png": (DEEP, lambda path: path.write_bytes(imagecodecs.png_encode(np.dstack([DEEP] * 3)))),
    "bmp": (BYTE, lambda path: Image.fromarray(BYTE).save(path, "BMP")),
}


@pytest.mark.parametrize("kind", WRITERS)
def test_formats_are_known_by_content_and_refused_when_cut(tmp_path, kind):
    expected, write = WRITERS[kind]
    write(path := tmp_path / "cam1.10001")
    assert_array_equal(read_image(path), expected)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(InputError, match=r"cam1\.10001.*truncated"):
        read_image(path)


@pytest.mark.parametrize("options", [{"compression": "lzw"}, {"imagej": True}, {"imagej": True, "truncate": True}])
def test_every_page_of_a_stack_is_read_and_a_cut_stack_is_refused(tmp_path, options):
    stack = np.stack([DEEP // (i + 1) for i in range(5)])
    tifffile.imwrite(path := tmp_path / "stack.tif", stack, **options)
    assert_array_equal([read_image(page) for page in list_pages(path)], stack)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(InputError, match="truncated"):
        [read_image(page) for page in list_pages(path)]


def frames_of(folder, *cameras):
    for j, names in enumerate(cameras):
        (folder / f"c{j}").mkdir()
        for name in names:
            tifffile.imwrite(folder / f"c{j}" / name, BYTE)
    matched, _ = match_frames([find_frames(folder, f"c{j}/*") for j in range(len(cameras))])
    return [[page.path.name for page in pages] for pages in matched]


def test_frames_are_matched_by_number_and_letter(tmp_path):
    first, second = (
        ["A1_10a.tif", "A1_9b.tif", "A1_9a.tif", "Thumbs.db"],
        ["cam2.0009a", "cam2.0010a", "cam2.0009b", ".DS_Store"],
    )
    assert frames_of(tmp_path, first, second) == [
        ["A1_9a.tif", "cam2.0009a"],
        ["A1_9b.tif", "cam2.0009b"],
        ["A1_10a.tif", "cam2.0010a"],
    ]


@pytest.mark.parametrize(
    ("second", "cause"),
    [
        (["1.tif", "3.tif", "4.tif"], r"camera 1 .*missing frame.*4\.tif"),
        (["1.tif", "3.tif"], r"camera 2 .*missing frame.*2\.tif"),
        (["1_1.tif", "1_3.tif", "2_1.tif"], "cannot tell the frame number"),
        (["1.tif", "2.tif", "02.tif"], "same frame number"),
        ([], "no image file matches"),
    ],
)
def test_frames_that_do_not_match_are_named(tmp_path, second, cause):
    with pytest.raises(InputError, match=cause):
        frames_of(tmp_path, ["1.tif", "2.tif", "3.tif"], second)


@pytest.mark.parametrize("photometric", ["miniswhite", "minisblack", "palette"])
def test_a_mask_of_one_bit_reads_as_viewers_show_it(tmp_path, photometric):
    white = BYTE > 100
    tags = [(320, "H", 6, [65535, 0] * 3)] * (photometric == "palette")
    tifffile.imwrite(path := tmp_path / "mask.tif", white ^ (photometric != "minisblack"), extratags=tags)
    with tifffile.TiffFile(path, mode="r+b") as tiff:
        tiff.pages.first.tags[262].overwrite(tifffile.PHOTOMETRIC[photometric.upper()])
    assert_array_equal(np.asarray(Image.open(path).convert("L")) > 0, white)
    assert_array_equal(read_image(path) > read_image(path).max() / 2, white)
