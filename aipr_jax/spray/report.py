"""Scores on disk."""

from pathlib import Path

import numpy as np

from aipr_jax.io.atomic import write_json
from aipr_jax.io.tables import write_table
from aipr_jax.spray.data import Dataset
from aipr_jax.spray.plots import draw_confusion
from aipr_jax.spray.scores import Scores

FORMAT_VERSION = 1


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
    write_json(out / "scores.json", content)
    rows = (
        (str(name), scores.classes[label], scores.classes[own.argmax()], f"{own.max():.4f}")
        for name, label, own in zip(data.names, data.labels, probabilities, strict=True)
    )
    write_table(out / "scored.csv", ["image", "label", "predicted", "confidence"], rows)
    draw_confusion(out / "confusion.png", scores)
