import json
import struct
import sys

import av
import numpy as np
import pytest
import tifffile
from numpy.testing import assert_array_equal
from pims import cine

from aipr_jax import InputError, list_pages, read_image
from aipr_jax.io.folders import find_images
from aipr_jax.io.images import frame_rate, read_picture, unmasked_pixels
from aipr_jax.io.recordings import open_recording
from aipr_jax.io.sequences import find_frames, match_frames


def test_vendors_samples(recordings):
    folder = recordings.parent / "camera_files"
    for expected in json.loads((folder / "expected_first_frame.json").read_text()):
        pages = list_pages(folder / expected["file"])
        image = read_image(pages[0]).astype(int)
        image = image[::-1] if "781" in expected["file"] else image  # pims, the reference, ignores its flip
        found = [len(pages), list(image.shape), image.sum(), list(image[0, :8]), list(image[-1, :8])]
        assert found == [expected[k] for k in ("n_frames", "shape", "sum", "first_row_first_8", "last_row_first_8")]
        assert open_recording(pages[0].path).rate == expected.get("fps") and read_image(pages[-1]).shape == image.shape
    assert [page.index for page in find_frames(folder, "davis/2cameras.im7", slice(2, 4)).values()] == [2, 3]
    for name, cause in (("davis/3C.VC7", "vector field"), ("photron/sample_60k_16bit.cih", "only a header")):
        with pytest.raises(InputError, match=cause):
            list_pages(folder / name)


@pytest.mark.parametrize("name", ["davis/1camera.im7", "davis/2cameras.im7", "phantom/cine_781.cine"])
def test_truncated_samples_are_refused(recordings, tmp_path, name):
    content, path = (recordings.parent / "camera_files" / name).read_bytes(), tmp_path / name.split("/")[1]
    path.write_bytes(content[: len(content) // 3])
    with pytest.raises(InputError, match=path.name):
        read_image(list_pages(path)[-1])


def test_packed_photron_counts(tmp_path):
    header = "Record Rate(fps) : 6000|Save Step : 3|Total Frame : 2|Image Width : 2|Image Height : 1|Color Type : Mono|"
    header += "Color Bit : 12|EffectiveBit Depth : 12|EffectiveBit Side : Lower|"
    (tmp_path / "a.cih").write_bytes(header.replace("|", "\r\n").encode())
    (tmp_path / "a.mraw").write_bytes(bytes.fromhex("123456abcfff"))
    counts, bits = read_picture(list_pages(tmp_path / "a.mraw")[1])
    assert counts.tolist() == [[0xABC, 0xFFF]] and bits == 12 and frame_rate(tmp_path / "a.cih") == 2000
    (tmp_path / "a.mraw").write_bytes(bytes(5))
    with pytest.raises(InputError, match="describes 6"):
        list_pages(tmp_path / "a.mraw")


def test_video_frames_in_any_order_and_a_missing_extra(tmp_path, monkeypatch):
    frames = np.random.default_rng(0).integers(256, size=(5, 16, 32), dtype=np.uint8)
    write_video(tmp_path / "a.avi", frames, "ffv1", "gray")
    pages = list_pages(tmp_path / "a.avi")
    assert_array_equal([read_image(pages[i]) for i in (3, 3, 4, 0)], frames[[3, 3, 4, 0]])
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(InputError, match=r'pip install "aipr_jax\[video\]"'):
        list_pages((tmp_path / "a.avi").rename(tmp_path / "b.avi"))


def write_video(path, frames, codec, pixels, start=0, **options):
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, 25, options, width=32, height=16, pix_fmt=pixels)
        for time, counts in enumerate(frames, start):
            frame = av.VideoFrame.from_ndarray(counts, "gray" if counts.dtype == "u1" else pixels)
            frame.pts = time
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))


RAMP = np.array(
    [np.roll(np.tile(np.arange(32, dtype="u1") * 4, (16, 1)), t, 1) + t // 32 * 9 for t in range(300)], "u1"
)


@pytest.mark.parametrize(("name", "start"), [("a.mp4", 0), ("a.mp4", -17), ("a.avi", 0)])
def test_video_that_is_trimmed_or_read_in_any_order(tmp_path, name, start):
    """Frames before time 0 are what `ffmpeg -ss -c copy` leaves."""
    write_video(path := tmp_path / name, RAMP, "mpeg4", "yuv420p", start, g="30", bf="2")
    with av.open(str(path)) as container:
        expected = [frame.to_ndarray(format="rgb24").mean(-1, np.float32) for frame in container.decode(video=0)]
    pages = list_pages(path)
    assert len(pages) == len(expected) == 300 + start
    for index in (-1, 0, 200, 3, 45, -2, 13, 170, 12):
        assert_array_equal(read_image(pages[index]), expected[index])


def test_threads_that_read_out_of_turn_decode_a_video_once(tmp_path, monkeypatch):
    write_video(path := tmp_path / "a.mp4", RAMP, "mpeg4", "yuv420p", g="600")
    pages, opened, plain = list_pages(path), [], av.open
    monkeypatch.setattr(av, "open", lambda *name, **options: opened.append(name) or plain(*name, **options))
    for index in np.random.default_rng(0).permuted(np.arange(300).reshape(-1, 10), axis=1).ravel():
        read_image(pages[index])
    assert len(opened) == 1


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("bits", [10, 12, 16])
def test_deep_video_keeps_its_counts(tmp_path, bits):
    frames = np.random.default_rng(0).integers(2**bits, size=(2, 16, 32), dtype=np.uint16)
    write_video(tmp_path / "a.avi", frames, "ffv1", f"gray{bits}le")
    counts, depth = read_picture(list_pages(tmp_path / "a.avi")[1])
    assert (counts == frames[1]).all() and depth == bits


def test_a_photron_export(tmp_path):
    for name in ("S1", "S10"):
        header = "Record Rate(fps) : 6000|Save Step : 2|File Format : Tiff|Digits Of File Number : 6|"
        (tmp_path / f"{name}.cih").write_text(header.replace("|", "\n"))
        for number in (1, 2, 3):
            tifffile.imwrite(tmp_path / f"{name}00000{number}.tif", np.full((2, 3), number, "u2"))
    images = [tmp_path / f"S100000{number}.tif" for number in (1, 2, 3)]
    assert [page.path for page in list_pages(tmp_path / "S1.cih")] == images == find_images(tmp_path)[:3]
    assert [page.path for page in find_frames(tmp_path, "S1.cih").values()] == images
    assert len(find_images(tmp_path)) == 6 and frame_rate(images[1]) == frame_rate(tmp_path / "S1.cih") == 3000


def write_cine(path, stored, rate, times, compression=0, **setup):
    """`stored` has the bottom row first."""

    def pack(fields, **values):
        blank = {name: bytes(struct.calcsize(f"<{form}")) for name, form in fields}
        return b"".join(struct.pack(f"<{f}", values[n]) if n in values else blank[n] for n, f in fields)

    (count, rows, columns), length = stored.shape, len(pack(cine.SETUP_FIELDS))
    body = pack(cine.BITMAP_INFO_FIELDS, bi_width=columns, bi_height=rows, bi_bit_count=16)
    body += pack(cine.SETUP_FIELDS, length=length, frame_rate=rate, software_version=781, real_bpp=12, **setup)
    body += struct.pack("<IHH", 8 + 8 * count, 1002, 1) + ((1e5 + times.round(6)) * 2**32).astype("<u8").tobytes()
    body += struct.pack("<IHH", 8 + 4 * count, 1003, 0) + bytes(4 * count)
    places = {"off_image_header": 44, "off_setup": 84, "off_image_offsets": 44 + len(body)}
    header = pack(cine.HEADER_FIELDS, image_count=count, compression=compression, trigger_time=10**5 << 32, **places)
    images = [struct.pack("<II", 8, image.nbytes) + image.tobytes() for image in stored]
    offsets = 44 + len(body) + 8 * count + len(images[0]) * np.arange(count, dtype="<u8")
    path.write_bytes(header + body + offsets.tobytes() + b"".join(images))


STORED = np.random.default_rng(0).integers(4096, size=(20, 4, 6), dtype=np.uint16)


@pytest.mark.parametrize(
    ("setup", "shown"),
    [
        ({}, STORED[1, ::-1]),
        ({"b_flip_v": 1}, STORED[1]),
        ({"b_flip_h": 1}, STORED[1, ::-1, ::-1]),
        ({"rotate": -90}, STORED[1].T),
        ({"cfa": 3, "compression": 2}, STORED[1, ::-1]),
    ],
)
def test_a_cine_is_flipped_and_turned_as_its_header_says(tmp_path, setup, shown):
    write_cine(tmp_path / "a.cine", STORED, 1000, np.arange(20) / 1000, **setup)
    assert_array_equal(read_image(list_pages(tmp_path / "a.cine")[1]), shown)


@pytest.mark.parametrize(("rate", "pause"), [(9000, 0), (10_000, 0), (2500, 0), (12_000, 0), (10_000, 0.01)])
def test_a_cines_rate_is_that_of_its_time_stamps(tmp_path, rate, pause):
    write_cine(tmp_path / "a.cine", STORED, 10_000, np.arange(20) / rate + pause * (np.arange(20) > 9))
    assert frame_rate(tmp_path / "a.cine") == (None if pause else pytest.approx(rate, 1e-3))


def test_the_flipped_sample_is_as_ffmpeg_shows_it(recordings):
    path = recordings.parent / "camera_files" / "phantom" / "cine_781.cine"
    with av.open(str(path)) as container:
        assert abs(read_image(path) - next(container.decode(video=0)).to_ndarray() / 65535 * 4095).max() < 0.5


def davis_buffer(stored):
    """Frame i is scaled by 2 + i, has an offset of 5, and is masked in column i."""
    lvpyio = pytest.importorskip("lvpyio")
    buffer, shown = lvpyio.arrays_to_buffer(list(stored)), stored * (2.0 + np.arange(len(stored)))[:, None, None] + 5
    for i, frame in enumerate(buffer.frames):
        frame.scales.i.slope, frame.scales.i.offset, shown[i, :, i] = 2.0 + i, 5.0, 0
        frame.components["MASK"] = lvpyio.Component(lvpyio.Scale(), [(shown[i] > 0).astype("u1")])
    return lvpyio, buffer, shown


@pytest.mark.parametrize("kind", ["u2", "f4", "i4", "f8"])
def test_an_im7_is_scaled_and_masked(tmp_path, kind, monkeypatch):
    lvpyio, buffer, shown = davis_buffer(STORED[:2].astype(kind))
    lvpyio.write_buffer(buffer, str(path := tmp_path / "a.im7"))
    assert_array_equal([read_image(page) for page in list_pages(path)], shown)
    assert_array_equal([unmasked_pixels(page) for page in list_pages(path)], shown > 0)
    monkeypatch.setitem(sys.modules, "lvpyio", None)
    if kind in ("i4", "f8"):
        with pytest.raises(InputError, match=r"float64, int32.*aipr_jax\[lavision\]"):
            list_pages(path.rename(tmp_path / "b.im7"))


def test_a_davis_set_of_two_double_frame_cameras(tmp_path):
    triggers = [davis_buffer(STORED[4 * t : 4 * t + 4]) for t in range(3)]
    triggers[0][0].write_set([buffer for _, buffer, _ in triggers], str(tmp_path / "dt=0.5.set"))
    frames, timeline = match_frames([find_frames(tmp_path, "dt=0.5.set", slice(j, j + 2)) for j in (0, 2)])
    assert timeline.in_twos and timeline.ticks == list(range(6))
    assert_array_equal([read_image(pages[1]) for pages in frames], np.concatenate([own[2][2:] for own in triggers]))
    for name in ("Camera1-0.ims", "Camera1-1.ims"):
        (tmp_path / "dt=0.5" / name).touch()
    assert {page.path.name for page in find_frames(tmp_path, "*/*.ims").values()} == {"dt=0.5.set"}
    (tmp_path / "dt=0.5.set").rename(tmp_path / "other.set")
    for name, cause in (
        ("other.set", "its folder other is missing"),
        ("dt=0.5/Camera1-0.ims", "set, which is missing"),
    ):
        with pytest.raises(InputError, match=cause):
            list_pages(tmp_path / name)
