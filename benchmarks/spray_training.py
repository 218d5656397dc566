"""The default spray training beside the paper's recipe in PyTorch, on your labelled 8-bit images. It can take hours.

    python benchmarks/spray_training.py labels.csv [--epochs 200] [--images 2100]

Ours runs as the `aipr` command, so its time includes start-up; PyTorch's leaves out its import.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from harness import run_command
from peers import torch_resnet

from aipr_jax.io.tables import write_table
from aipr_jax.spray.data.splits import divide
from aipr_jax.spray.labels import read_labels
from aipr_jax.spray.training.recipe import PRESETS

PAPER = PRESETS["paper"]


def compare_training(args: argparse.Namespace, scratch: Path) -> None:
    entries, classes = read_labels(args.data)
    entries = entries[: args.images]
    rows = [(str(entry.path.absolute()), entry.label, entry.group) for entry in entries]
    write_table(scratch / "labels.csv", ["path", "label", "group"], rows)
    ours, peak = run_command(["spray", "train", scratch / "labels.csv", "--out", scratch / "model"], scratch / "cache")
    print(f"aipr: {ours:.0f} s, {peak:.1f} GB", flush=True)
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


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--images", type=int, default=2100)
    parser.add_argument("--epochs", type=int, default=PAPER.epochs, help="at most, for PyTorch")
    with tempfile.TemporaryDirectory() as folder:
        compare_training(parser.parse_args(), Path(folder))
