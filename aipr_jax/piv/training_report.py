"""The metrics file and learning curve of a training run."""

import csv
from pathlib import Path

from matplotlib.figure import Figure

from aipr_jax.io.atomic import replacing
from aipr_jax.piv.plots import save_figure
from aipr_jax.training.loop import History


def write_report(out: Path, history: History, steps_per_stage: int) -> None:
    with replacing(out / "metrics.csv") as partial, partial.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(history[0]))
        writer.writeheader()
        writer.writerows(history)
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    steps = [(row["stage"] - 1) * steps_per_stage + row["step"] for row in history]
    for axes, (name, label) in zip(
        figure.subplots(1, 2), (("loss", "training loss"), ("validation_q", "validation Q")), strict=True
    ):
        axes.plot(steps, [row[name] for row in history], ".-")
        axes.set(xlabel="step", ylabel=label)
        axes.grid(alpha=0.3)
    save_figure(figure, out / "learning_curve.png")
