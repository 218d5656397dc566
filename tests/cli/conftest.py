import hashlib
import pickle

import pytest

from aipr_jax.piv.results import report
from aipr_jax.piv.runs import frame_work
from aipr_jax.reconstruction import reconstructor


@pytest.fixture(scope="session")
def hurry():
    """Makes a MonkeyPatch leave out the pictures, and survey the same images only once. Both outlast the rest."""
    surveys, survey_rig = {}, reconstructor.survey_rig

    def survey_once(*inputs):
        key = hashlib.sha256(pickle.dumps(inputs)).digest()
        return surveys.get(key) or surveys.setdefault(key, survey_rig(*inputs))

    def apply(patch):
        patch.setattr(reconstructor, "survey_rig", survey_once)
        patch.setattr(frame_work, "draw_overview", lambda *_: None)
        patch.setattr(report, "_fields", lambda *_: ())
        patch.setattr(report, "draw_series", lambda *_: b"")

    return apply


@pytest.fixture
def quick(hurry, monkeypatch):
    hurry(monkeypatch)
