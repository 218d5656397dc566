"""Synthetic spray recordings on disk, and the whole way from them to a timeline."""

from pathlib import Path

import numpy as np
import tifffile

from aipr_jax.errors import InputError
from aipr_jax.io.tables import write_table
from aipr_jax.parallel import Progress, quiet
from aipr_jax.spray.predict import Timeline, explain, predict_to_files
from aipr_jax.spray.scoring.scores import Scores
from aipr_jax.spray.training.recipe import PRESETS, Recipe
from aipr_jax.spray.training.train import train_classifier
from aipr_jax.synthetic.sprays import REGIMES, make_injection

_MARK = ".aipr-spray-demo"


def write_sprays(folder: Path | str, recordings: int = 24, frames: int = 14, seed: int = 0) -> Path:
    """Labelled 12-bit TIFFs of whole injections, from no collapse to full collapse. Returns their labels.csv."""
    folder, rows = Path(folder), []
    folder.mkdir(parents=True, exist_ok=True)
    for i, collapse in enumerate(np.linspace(0, 1, recordings)):
        images, labels = make_injection(collapse, frames, seed=(seed, i), outlined=0.15)
        for frame, (image, label) in enumerate(zip(images, labels, strict=True)):
            rows.append((f"run{seed}_{i:02d}_{frame:03d}.tif", REGIMES[label], f"run{seed}_{i:02d}"))
            tifffile.imwrite(folder / rows[-1][0], image)
    write_table(folder / "labels.csv", ["path", "label", "group"], rows)
    return folder / "labels.csv"


def run_spray_demo(
    out: Path | str,
    data: Path | None = None,
    recipe: Recipe = PRESETS["features"],
    on_progress: Progress = quiet,
) -> tuple[Scores, list[Timeline]]:
    """Trains on synthetic sprays and sorts a new recording; or trains on `data`, and sorts and explains that."""
    out = Path(out)
    if out.exists() and any(out.iterdir()) and not (out / _MARK).exists():
        raise InputError(f"{out} holds other files: choose a new folder for the demo")
    out.mkdir(parents=True, exist_ok=True)
    (out / _MARK).touch()
    model, scores = train_classifier(data or write_sprays(out / "images"), out / "model", recipe, on_progress)
    if data is None:
        source = out / "recording.tif"
        tifffile.imwrite(source, make_injection(0.9, 100, seed=(1, 0))[0], photometric="minisblack")
    else:
        source = data if data.is_dir() else data.parent
    _, timelines = predict_to_files(model, source, out / "predictions.csv", on_progress=on_progress)
    explain(model, source, out / "activations.png")
    return scores, timelines
