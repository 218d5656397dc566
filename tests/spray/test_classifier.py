import csv
import json
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from scipy import ndimage

from aipr_jax import (
    PRESETS,
    InputError,
    classify,
    evaluate,
    load_classifier,
    load_dataset,
    load_resnet,
    predict_frames,
    predict_to_files,
    train_classifier,
)
from aipr_jax.cli import main
from aipr_jax.spray.classifier import class_activation
from aipr_jax.spray.data.frames import Crop, read_correction
from aipr_jax.spray.model_file import save_classifier
from aipr_jax.spray.training.fitting import class_bias
from aipr_jax.spray.training.recipe import SprayRecipe

STORED = Path(__file__).parents[1] / "stored" / "version_1"


def rows_of(path):
    with path.open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_training_scores_whole_recordings_and_keeps_an_empty_class(trained):
    out, model, scores = trained
    assert model.classes == ("=unused", "collapse", "empty", "wide") and model.bits == 12
    assert scores.confusion.sum() == 72 and scores.accuracy.value > 0.9 and not scores.doubts
    assert scores.recall[0] is None and scores.accuracy.low < 0.96
    written, released = (json.loads((folder / "scores.json").read_text()) for folder in (out, STORED))
    assert written.keys() >= released.keys() and written["trustworthy"] and (out / "confusion.png").exists()


def test_a_training_of_the_first_release_is_kept_whole_beside_the_new_one(trained, labelled, tiny_weights, tmp_path):
    out = shutil.copytree(trained[0], tmp_path / "model")
    for path in out.glob("checkpoints/**/record/metadata"):
        record = json.loads(path.read_text())
        del record["settings"]["release of this program"]
        path.write_text(json.dumps(record))
    before = {path.relative_to(out): path.read_bytes() for path in out.rglob("[!.]*") if path.is_file()}
    _, scores = train_classifier(labelled, out, SprayRecipe(weights=tiny_weights, size=64))
    assert scores.accuracy.value > 0.9 and (out / "model.safetensors").exists()
    assert all((out / "version_1" / name).read_bytes() == content for name, content in before.items())


def test_a_recording_gets_labels_events_and_pictures(trained, draw, tmp_path):
    names, rng = ["empty"] * 6 + ["wide"] * 7 + ["collapse"] * 8 + ["empty"] * 5, np.random.default_rng(1)
    tifffile.imwrite(tmp_path / "shot $1$.tif", np.stack([draw(name, rng) for name in names]))
    moved = shutil.copy(trained[0] / "model.safetensors", tmp_path)
    main(["spray", "predict", moved, str(tmp_path / "shot $1$.tif"), "--out", str(tmp_path / "p.csv"), "--fps", "1e4"])
    rows = rows_of(tmp_path / "p.csv")
    assert list(rows[0]) == [
        "path",
        "frame",
        "label",
        "confidence",
        "'=unused",
        "collapse",
        "empty",
        "wide",
        "doubtful",
        "novelty",
        "time",
    ]
    assert [row["label"] for row in rows] == names and {float(row["'=unused"]) for row in rows} == {0}
    (events,) = rows_of(tmp_path / "p_events.csv")
    assert list(events.values())[1:7] == ["6", "20", "13", "0.0006", "0.002", "0.0013"] and not events["doubt"]
    main(
        ["spray", "explain", moved, str(tmp_path / "shot $1$.tif"), "--out", str(tmp_path / "why.png"), "--count", "3"]
    )
    assert (tmp_path / "p_timeline.png").exists() and (tmp_path / "why.png").exists()


def test_a_folder_of_recordings_is_numbered_named_and_summed_up(trained, draw, tmp_path):
    rng, shots = np.random.default_rng(3), tmp_path / "shots"
    (shots / "day 1").mkdir(parents=True)
    for number in (3, 4, 5, 6, 7, 8, 10, 11, 12):
        tifffile.imwrite(shots / "day 1" / f"{number}.tif", draw("wide" if number > 6 else "empty", rng))
    chequers = np.uint16(np.indices((5, 64, 64)).sum(0) // 3 % 2 * 4095)
    tifffile.imwrite(shots / "odd.tif", chequers, photometric="minisblack")
    predict_to_files(trained[1], shots, tmp_path / "p.csv", rate=100)
    assert [(row["frame"], row["time"]) for row in rows_of(tmp_path / "p.csv")[5:7]] == [("5", "0.05"), ("7", "0.07")]
    assert {path.name for path in tmp_path.glob("*.png")} == {"p_timeline_day_1.png", "p_timeline_odd.png"}
    sound, odd = rows_of(tmp_path / "p_summary.csv")
    assert (sound["verdict"], sound["start_frame"], sound["seconds_wide"]) == ("sound", "4", "0.06")
    assert odd["verdict"] == "unfamiliar" and float(odd["novelty"]) > 1 > float(sound["novelty"])
    change = rows_of(tmp_path / "p_changes.csv")[1]
    assert [change[name] for name in ("previous", "label", "first", "last")] == ["empty", "wide", "4", "9"]


def test_another_day_in_the_lab_changes_neither_labels_nor_flags(trained, draw):
    model, rng, names = trained[1], np.random.default_rng(4), ["empty", "wide", "collapse"] * 10
    frames = np.float32([draw(name, rng) for name in names])
    shifted = ndimage.shift(frames, (0, 1, 2), order=0, mode="nearest")
    noisy = (frames + rng.normal(0, 0.02 * 4095, frames.shape)).clip(0, 4095)
    for changed in (shifted, frames / 2, ndimage.gaussian_filter(frames, (0, 0.45, 0.45)), noisy):
        assert (np.array(model.classes)[classify(model, changed).probabilities.argmax(1)] == names).mean() >= 0.95
    assert classify(model, 0.96 * shifted).unfamiliar.mean() <= 0.1


def test_frames_are_classified_as_they_are_read(trained, draw, tmp_path):
    model, frame = trained[1], draw("collapse", np.random.default_rng(5))
    tifffile.imwrite(tmp_path / "a.tif", frame)
    eight_bits = np.rint(frame / 4095 * 255).astype(np.uint8)
    forms = frame, np.float32(frame), frame / 4095, eight_bits, np.dstack([eight_bits] * 3)
    expected = predict_frames(model, tmp_path / "a.tif").probabilities
    assert_allclose(classify(model, forms).probabilities, expected.repeat(5, 0), atol=0.02)
    with pytest.raises(InputError, match="frame 1: counts reach"):
        classify(model, [frame, frame * 16])
    assert len(repr(model)) < 100


def test_a_model_remembers_its_crop_and_mask(trained, draw, tmp_path):
    frame, crop = draw("wide", np.random.default_rng(6)), Crop(10, 5, 90, 70, 120, 80)
    whole, mask = np.full((80, 120), 4095, np.uint16), np.ones((80, 120), np.uint8)
    whole[5:75, 10:100], mask[70:] = frame, 0
    tifffile.imwrite(tmp_path / "mask.tif", mask)
    correction = read_correction(tmp_path / "mask.tif", None, 64, crop, None)
    save_classifier(replace(trained[1], crop=crop, correction=correction), tmp_path / "model.safetensors")
    model, captioned = load_classifier(tmp_path), np.where(mask, whole, 4095).astype(np.uint16)
    plain, hidden = classify(model, [whole, captioned]).probabilities
    assert model.classes[plain.argmax()] == "wide" and np.array_equal(plain, hidden)
    with pytest.raises(InputError, match="the crop is for 120×80"):
        classify(model, [frame])


def test_balancing_takes_out_how_common_each_class_was():
    job = SimpleNamespace(data=SimpleNamespace(classes="abc"), recipe=SimpleNamespace(balance=True))
    assert_allclose(np.exp(class_bias(job, np.array([0] * 9 + [2]))), [1, 0, 9])


def test_levels_do_not_depend_on_the_file_or_on_the_other_frames(trained, draw, tmp_path):
    model, rng = load_classifier(trained[0]), np.random.default_rng(2)
    tifffile.imwrite(tmp_path / "a.tif", image := draw("wide", rng))
    Image.fromarray(np.rint(image / 4095 * 255).astype(np.uint8)).save(tmp_path / "b.png")
    tifffile.imwrite(tmp_path / "c.tif", draw("empty", rng))
    tifffile.imwrite(tmp_path / "d.tif", (np.indices((64, 64)).sum(0) // 3 % 2 * 4095).astype(np.uint16))
    together, alone = predict_frames(model, tmp_path), predict_frames(model, tmp_path / "c.tif")
    assert_allclose(together.probabilities[0], together.probabilities[1], atol=0.02)
    assert_array_equal(together.probabilities[2], alone.probabilities[0])
    assert model.classes[alone.probabilities.argmax()] == "empty" and together.flags == ["", "", "", "unfamiliar"]


def test_a_bad_frame_is_named_and_a_foreign_file_is_kept(trained, draw, tmp_path, error_of):
    tifffile.imwrite(tmp_path / "good.tif", draw("wide", np.random.default_rng(0)))
    (tmp_path / "bad.png").write_bytes(b"\x89PNG broken")
    assert "bad.png" in error_of("spray", "predict", trained[0], tmp_path, "--out", tmp_path / "p.csv")
    assert [(bool(r["label"]), r["doubtful"] == "unreadable") for r in rows_of(tmp_path / "p.csv")] == [
        (False, True),
        (True, False),
    ]
    (tmp_path / "labels.csv").write_text("path,label\n")
    assert "choose another name" in error_of("spray", "predict", trained[0], tmp_path, "--out", tmp_path / "labels.csv")


def test_evaluation_matches_names_and_knows_its_training_images(trained, labelled, tmp_path):
    shutil.copytree(labelled / "wide" / "run0", tmp_path / "WIDE")
    scores = evaluate(trained[1], tmp_path)
    assert scores.confusion[3, 3] == 4 and "near-duplicates of its training images" in str(scores)


def test_the_activation_map_adds_up_to_the_lead_of_the_label(trained, labelled):
    model, images = trained[1], load_dataset(labelled, size=64).images[[0, 60]]
    logits = np.log(classify(model, images).probabilities[:, 1:])
    constant = (model.head.bias - model.head.mean / model.head.scale @ model.head.kernel)[1:]
    expected = logits.max(1) - logits.mean(1) - constant[logits.argmax(1)] + constant.mean()
    assert_allclose(class_activation(model, images)[1].sum((1, 2)), expected, rtol=0.03, atol=0.05)


@pytest.mark.long
def test_the_papers_recipe_trains_only_the_last_block_and_resumes(labelled, tiny_weights, tmp_path):
    recipe = replace(PRESETS["paper"], weights=tiny_weights, size=64, epochs=3, batch=8, learning_rate=0.01)
    data, (_, pretrained) = load_dataset(labelled, size=64), load_resnet(tiny_weights)
    whole, _ = train_classifier(data, tmp_path / "whole", recipe)
    for kind, layers in whole.variables.items():
        same = jax.tree.map(np.array_equal, layers, {name: pretrained[kind][name] for name in layers})
        assert [name for name in layers if not jax.tree.all(same[name])] == ["block4_1"]

    def die(step, _total, note):
        if step == 10 and note.startswith("training"):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train_classifier(data, tmp_path / "broken", recipe, die)
    assert_array_equal(train_classifier(data, tmp_path / "broken", recipe)[0].head.kernel, whole.head.kernel)


@pytest.mark.long
def test_cross_validation_follows_the_fold_column_and_doubts_it(labelled, tiny_weights, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("aipr_jax.spray.training.detectors._LEAST_STEPS", 60)
    monkeypatch.setattr("aipr_jax.spray.training.linear._STEPS", 210)
    rows = [f"{p};{p.parts[-3]};{p.parts[-2]};{int(p.stem) % 2}\n" for p in labelled.glob("*/run*/*.tif")]
    (tmp_path / "l.csv").write_text("path;label;group;fold\n" + "".join(rows), encoding="utf-8")
    tifffile.imwrite(tmp_path / "empty.tif", np.uint16(150 + np.indices((70, 90))[1]))
    tifffile.imwrite(tmp_path / "mask.tif", np.uint8(np.indices((70, 90))[0] < 66))
    framing = (
        f"--background={tmp_path / 'empty.tif'}",
        f"--mask={tmp_path / 'mask.tif'}",
        "--crop",
        "2",
        "0",
        "86",
        "70",
    )
    main(
        [
            "spray",
            "crossval",
            *framing,
            str(tmp_path / "l.csv"),
            "--out",
            str(tmp_path / "cv"),
            "--weights",
            tiny_weights,
            "--size",
            "64",
        ]
    )
    assert "NOT TO BE TRUSTED" in capsys.readouterr().out and len(list((tmp_path / "cv").glob("fold_*"))) == 2
    assert json.loads((tmp_path / "cv" / "scores.json").read_text())["accuracy"]["value"] > 0.85


def test_unreadable_images_and_missing_weights_stop_training(labelled, tmp_path, error_of):
    data = shutil.copytree(labelled, tmp_path / "data")
    assert "no such model file" in error_of(
        "spray", "train", data, "--out", tmp_path / "m", "--weights", "no.safetensors"
    )
    for name in ("a.png", "b.jpg"):
        (data / "wide" / name).write_bytes(b"")
    message = error_of("spray", "train", data, "--out", tmp_path / "m")
    assert "a.png" in message and "b.jpg" in message and not (tmp_path / "m").exists()
