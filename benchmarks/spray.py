"""The spray commands from start to end on drawings of sprays, and prediction beside PyTorch's ResNet50."""

import argparse
import importlib.util
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import tifffile
from harness import Row, first_and_second, in_new_process, run_command, timed
from PIL import Image

import aipr_jax
from aipr_jax.synthetic.sprays import draw_cone

FRAMES = {"small": 72, "paper": 720, "large": 7200}  # the last is the spray paper's whole campaign
MEASURED = 1000  # frames


def _write_frames(folder: Path, count: int) -> list[Path]:
    folder.mkdir()
    drawings = (aipr_jax.make_injection(0.9, 72, seed=2027)[0] >> 4).astype(np.uint8)
    for i in range(count):
        Image.fromarray(drawings[i % len(drawings)]).save(folder / f"{i:05d}.tif")
    return sorted(folder.iterdir())


def _write_film(path: Path, count: int) -> None:
    """Of one-megapixel shadowgraphs."""
    frames = draw_cone((1024, 1024), (512, 30), 90, 25, [0, 0, *np.linspace(100, 950, 14)], "dark")
    stream = (frames[i * len(frames) // count] for i in range(count))
    tifffile.imwrite(path, stream, shape=(count, 1024, 1024), dtype=np.uint16, bigtiff=True)


def _peer(paths: list[Path], out: Path) -> float:
    """Seconds without PyTorch's import."""
    from peers import torch_resnet

    return timed(lambda: torch_resnet.predict(aipr_jax.PRESETS["paper"].weights, paths, out))[0]


def rows(args: argparse.Namespace) -> Iterator[Row]:
    yield "Command", "Images", "First run, s", "Second run, s", "Peak GB", "PyTorch, s", "Peer / ours"
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        labels, model = in_new_process(aipr_jax.write_sprays, folder / "images"), folder / "train"
        for command, inputs in {
            "train": [labels],
            "crossval": [labels],
            "evaluate": [model, labels],
            "explain": [model, labels.parent],
        }.items():
            runs, out = [], folder / (command + ".png" * (command == "explain"))
            for _ in range(1 if command == "crossval" else 2):
                shutil.rmtree(out, ignore_errors=True)
                runs.append(run_command(["spray", command, *inputs, "--out", out], folder / f"cache {command}"))
            count = 12 if command == "explain" else len(list(labels.parent.glob("*.tif")))
            yield f"`spray {command}`", count, *first_and_second(runs), "", ""
        in_new_process(_write_film, folder / "film.tif", MEASURED)
        arguments = ["spray", "measure", folder / "film.tif", "--out", folder / "spray.csv"]
        runs = [run_command(arguments, folder / "cache") for _ in range(2)]
        yield "`spray measure`", f"{MEASURED:,}", *first_and_second(runs), "", ""
        for i, size in enumerate(args.sizes):
            paths = in_new_process(_write_frames, folder / size, FRAMES[size])
            arguments = ["spray", "predict", model, folder / size, "--out", folder / "labels.csv"]
            cold = "" if i else run_command(arguments, folder / "cache").seconds
            warm, against = run_command(arguments, folder / "cache"), ["", ""]
            if importlib.util.find_spec("torch"):
                seconds = in_new_process(_peer, paths, folder / "peer.csv")
                against = [f"{seconds:.1f}", f"{seconds / warm.seconds:.1f}"]
            yield "`spray predict`", f"{len(paths):,}", cold, warm.seconds, f"{warm.gigabytes:.1f}", *against
