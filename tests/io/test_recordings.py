import json
import sys

import av
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from aipr_jax import InputError, list_pages, read_image
from aipr_jax.io.images import frame_rate, read_picture
from aipr_jax.io.recordings import open_recording
from aipr_jax.io.sequences import find_frames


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
    with av.open(str(tmp_path / "a.avi"), "w") as container:
        stream = container.add_stream("ffv1", 25, width=32, height=16, pix_fmt="gray")
        for frame in [*(av.VideoFrame.from_ndarray(f, "gray") for f in frames), None]:
            container.mux(stream.encode(frame))
    pages = list_pages(tmp_path / "a.avi")
    assert_array_equal([read_image(pages[i]) for i in (3, 3, 4, 0)], frames[[3, 3, 4, 0]])
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(InputError, match=r'pip install "aipr_jax\[video\]"'):
        list_pages((tmp_path / "a.avi").rename(tmp_path / "b.avi"))
