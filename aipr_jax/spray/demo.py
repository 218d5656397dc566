"""Synthetic spray recordings on disk, and the whole way from them to a timeline."""

import itertools
import re
from pathlib import Path

import numpy as np
import tifffile

from aipr_jax.errors import InputError
from aipr_jax.io.tables import write_table
from aipr_jax.parallel import Progress, quiet
from aipr_jax.spray.events import predict_to_files
from aipr_jax.spray.outputs import Outputs
from aipr_jax.spray.predict import explain
from aipr_jax.spray.scoring.scores import Scores
from aipr_jax.spray.timeline import Timeline
from aipr_jax.spray.training.recipe import PRESETS, SprayRecipe
from aipr_jax.spray.training.train import train_classifier
from aipr_jax.synthetic.sprays import REGIMES, make_injection

_MARK = ".aipr-spray-demo"


def write_sprays(folder: Path | str, recordings: int = 24, frames: int = 14, seed: int = 0) -> Path:
    """Labelled 12-bit TIFFs of whole injections, from no collapse to full collapse. Returns their labels.csv."""
    table, runs = Path(folder) / "labels.csv", [f"run{seed}_{i:02d}" for i in range(recordings)]
    rows, files = [], [[table.with_name(f"{run}_{frame:03d}.tif") for frame in range(frames)] for run in runs]
    with Outputs(table, _released_files).replacing(itertools.chain.from_iterable(files)):
        for i, collapse in enumerate(np.linspace(0, 1, recordings)):
            for path, image, label in zip(
                files[i], *make_injection(collapse, frames, (seed, i), outlined=0.15), strict=True
            ):
                tifffile.imwrite(path, image)
                rows.append((path.name, REGIMES[label], runs[i]))
        write_table(table, ["path", "label", "group"], rows)
    return table


def _released_files(table: Path) -> list[Path]:
    """The drawings of release 0.1, if this is their table."""
    drawn = re.findall(rb"^((run\d+_\d\d)_\d{3}\.tif),\w+,\2\r$", content := table.read_bytes(), re.MULTILINE)
    return (
        [table, *(table.with_name(name.decode()) for name, _ in drawn)]
        if len(drawn) == content.count(b"\n") - 1 > 0
        else []
    )


def run_spray_demo(
    out: Path | str,
    data: Path | None = None,
    recipe: SprayRecipe = PRESETS["features"],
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
    (out / "activations.png").unlink(missing_ok=True)  # the folder is the demo's own
    explain(model, source, out / "activations.png")
    return scores, timelines
