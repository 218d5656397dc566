"""The spray classifier beside the paper's recipe in PyTorch (pip install torch), in one run.

    python benchmarks/spray.py train labels.csv [--epochs 200] [--images 2100]
    python benchmarks/spray.py predict MODEL FOLDER

Ours runs as the `aipr` command, so its times include start-up; PyTorch's leave out its import. 8-bit images only.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch_resnet

from aipr_jax.io.folders import find_images
from aipr_jax.io.tables import write_table
from aipr_jax.spray.labels import read_labels
from aipr_jax.spray.recipe import PRESETS
from aipr_jax.spray.splits import divide

PAPER = PRESETS["paper"]


def time_command(*arguments: object) -> float:
    started = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "aipr_jax", "spray", *map(str, arguments)])
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("aipr failed")
    seconds = time.perf_counter() - started
    print(f"aipr: {seconds:.1f} s, peak {usage.ru_maxrss / 1e6:.2f} GB", flush=True)
    return seconds


def compare_training(args: argparse.Namespace, scratch: Path) -> None:
    entries, classes = read_labels(args.data)
    entries = entries[: args.images]
    rows = [(str(entry.path.absolute()), entry.label, entry.group) for entry in entries]
    write_table(scratch / "labels.csv", ["path", "label", "group"], rows)
    ours = time_command("train", scratch / "labels.csv", "--out", scratch / "model")
    labels = np.array([classes.index(entry.label) for entry in entries])
    validating = divide(np.array([entry.group or str(entry.path) for entry in entries]), labels, (0.85, 0.15)) == 1
    history = []
    for row in torch_resnet.fine_tune(PAPER.weights, [e.path for e in entries], labels, validating, args.epochs):
        history.append(row)
        print("PyTorch, epoch {}: {:.0f} s, loss {:.3f}, accuracy {:.1%}".format(len(history), *row), flush=True)
        if len(history) - 1 - np.argmin([loss for _, loss, _ in history]) >= PAPER.stop_after:
            break
    for name, best in (("loss", min(history, key=lambda r: r[1])), ("accuracy", max(history, key=lambda r: r[2]))):
        print(f"PyTorch's best validation {name} came after {best[0]:.0f} s: {best[0] / ours:.1f} times ours")


def compare_prediction(args: argparse.Namespace, scratch: Path) -> None:
    paths = find_images(args.folder)
    ours = time_command("predict", args.model, args.folder, "--out", scratch / "ours.csv")
    started = time.perf_counter()
    torch_resnet.predict(PAPER.weights, paths, scratch / "peer.csv")
    peer = time.perf_counter() - started
    print(f"images per second: aipr {len(paths) / ours:.1f}, PyTorch {len(paths) / peer:.1f}; {peer / ours:.2f} times")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    training, prediction = commands.add_parser("train"), commands.add_parser("predict")
    training.add_argument("data", type=Path)
    training.add_argument("--images", type=int, default=2100)
    training.add_argument("--epochs", type=int, default=PAPER.epochs, help="at most, for PyTorch")
    training.set_defaults(run=compare_training)
    prediction.add_argument("model", type=Path)
    prediction.add_argument("folder", type=Path)
    prediction.set_defaults(run=compare_prediction)
    with tempfile.TemporaryDirectory() as folder:
        (args := parser.parse_args()).run(args, Path(folder))
