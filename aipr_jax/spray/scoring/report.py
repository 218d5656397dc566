"""Scores on disk."""

from pathlib import Path

import numpy as np

from aipr_jax.io.atomic import write_json
from aipr_jax.io.tables import write_table
from aipr_jax.spray.data.dataset import Dataset
from aipr_jax.spray.outputs import Outputs
from aipr_jax.spray.plots import draw_confusion
from aipr_jax.spray.scoring.scores import Scores

FORMAT_VERSION = 1
_BESIDE_SCORES = ("scored.csv", "confusion.png")


def _released_files(scores: Path) -> list[Path]:
    """What release 0.1 wrote with these scores, if they are its."""
    is_released = scores.read_bytes().startswith(b'{\n  "format_version": 1,\n  "trustworthy"')
    return [scores, *map(scores.with_name, _BESIDE_SCORES)] if is_released else []


def check_scores_folder(out: Path) -> None:
    """Refuses now a folder in which `write_scores` would replace a user's file."""
    Outputs(out / "scores.json", _released_files).check(out / name for name in _BESIDE_SCORES)


def write_scores(out: Path, scores: Scores, data: Dataset, probabilities: np.ndarray) -> None:
    """scores.json, confusion.png, and scored.csv with the verdict on each image of `data`."""
    per_class = {
        name: {"precision": precision and precision._asdict(), "recall": recall and recall._asdict()}
        for name, precision, recall in zip(scores.classes, scores.precision, scores.recall, strict=True)
    }
    content = {
        "format_version": FORMAT_VERSION,
        "trustworthy": not scores.doubts,
        "doubts": scores.doubts,
        "accuracy": scores.accuracy._asdict(),
        "balanced_accuracy": scores.balanced_accuracy,
        "mean_confidence": scores.confidence,
        "classes": per_class,
        "confusion": scores.confusion.tolist(),
    }
    rows = (
        (str(name), scores.classes[label], scores.classes[own.argmax()], f"{own.max():.4f}")
        for name, label, own in zip(data.names, data.labels, probabilities, strict=True)
    )
    table, picture = (out / name for name in _BESIDE_SCORES)
    with Outputs(out / "scores.json", _released_files).replacing([table, picture]):
        write_json(out / "scores.json", content)
        write_table(table, ["image", "label", "predicted", "confidence"], rows)
        draw_confusion(picture, scores)
