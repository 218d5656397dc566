import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile

from aipr_jax import InputError, evaluate, explain, predict_to_files, train_classifier
from aipr_jax.spray.training.recipe import SprayRecipe

STORED = Path(__file__).parents[1] / "stored" / "version_1"


@pytest.fixture
def shot(tmp_path, draw):
    rng = np.random.default_rng(0)
    tifffile.imwrite(tmp_path / "a.tif", np.stack([draw(name, rng) for name in ["empty"] * 4 + ["wide"] * 5]))
    tifffile.imwrite(tmp_path / "b.tif", draw("wide", rng))
    (tmp_path / "out").mkdir()
    return tmp_path / "a.tif", tmp_path / "b.tif", tmp_path / "out"


def names_in(folder):
    return {path.name for path in folder.glob("[!.]*")}


def test_a_second_prediction_leaves_nothing_of_the_first(trained, shot):
    recording, single, out = shot
    predict_to_files(trained[1], recording, out / "p.csv")
    assert {"p_events.csv", "p_timeline.png"} < names_in(out)
    (out / "p_timeline_2.png").write_text("mine")
    predict_to_files(trained[1], single, out / "p.csv")
    assert names_in(out) == {"p.csv", "p_timeline_2.png"}
    (out / "p.csv").write_text(corrected := (out / "p.csv").read_text().replace(",wide,0", ",empty,0") + "\n")
    with pytest.raises(InputError, match="edited since"):
        predict_to_files(trained[1], single, out / "p.csv")
    assert (out / "p.csv").read_text() == corrected


def test_the_releases_predictions_are_replaced_unless_corrected(trained, shot):
    _, single, out = shot
    table = b"path,frame,label,confidence,empty,wide,doubtful\r\nx.tif,0,%s,0.90000,0.10000,0.90000,\r\n"
    (out / "p_timeline_7.png").touch()
    (out / "p.csv").write_bytes(table % b"empty")
    with pytest.raises(InputError, match="choose another name"):
        predict_to_files(trained[1], single, out / "p.csv")
    (out / "p.csv").write_bytes(table % b"wide")
    predict_to_files(trained[1], single, out / "p.csv")
    assert names_in(out) == {"p.csv"}


@pytest.mark.parametrize(
    "name", ["p_events.csv", "p_timeline.png", "why.png", "scores.json", "scored.csv", "metrics.csv"]
)
def test_no_command_replaces_a_users_file(trained, shot, labelled, tiny_weights, name):
    recording, _, out = shot
    (out / name).write_text("mine")
    with pytest.raises(InputError, match=name):
        if name.startswith("p_"):
            predict_to_files(trained[1], recording, out / "p.csv")
        elif name == "why.png":
            explain(trained[1], recording, out / name)
        elif name == "scores.json":
            evaluate(trained[1], labelled, out)
        else:
            train_classifier(labelled, out, SprayRecipe(weights=tiny_weights, size=64))
    assert names_in(out) == {name} and (out / name).read_text() == "mine"


def test_the_releases_scores_are_replaced(trained, labelled, tmp_path):
    shutil.copy(STORED / "scores.json", tmp_path)
    evaluate(trained[1], labelled, tmp_path)
    assert "=unused" in (tmp_path / "scores.json").read_text()
