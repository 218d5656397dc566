import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from aipr_jax import InputError, load_camera
from aipr_jax.spray.labels import read_labels


def test_damaged_files_never_crash_hang_or_misread(tmp_path):
    command = [sys.executable, Path(__file__).with_name("fuzz.py"), tmp_path, "120"]
    assert subprocess.check_output(command, text=True) == ""


def test_a_camera_that_overflows_is_refused(tmp_path):
    (path := tmp_path / "c.json").write_text(
        '{"K": [1e29,0,0, 0,1e29,0, 0,0,1], "dist": [1e29,0,0,0,1e29], "R": [0,0,0], "T": [1e29,0,100]}'
    )
    with pytest.raises(InputError, match="no pixels"):
        load_camera(path, np.tile([-1, 1], (3, 1)))


def test_an_open_quote_cannot_swallow_labels_but_a_note_may_have_lines(tmp_path):
    (path := tmp_path / "l.csv").write_text('path,label,note\n1.tif,a,"two\nlines"\n2.tif,b,\n')
    assert [entry.label for entry in read_labels(path)[0]] == ["a", "b"]
    path.write_text('path,label,note\n1.tif,a,"5 inch\n2.tif,b,\n')
    with pytest.raises(InputError, match="quotation mark"):
        read_labels(path)
