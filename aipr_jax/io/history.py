"""The metrics file and learning curve of a training run."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure

from aipr_jax.io.figures import save_figure
from aipr_jax.io.tables import write_table

METRICS_FILE, CURVE_FILE = "metrics.csv", "learning_curve.png"


def write_history(
    out: Path, history: Sequence[Mapping[str, float]], steps: Sequence[float], curves: Mapping[str, str]
) -> None:
    """Writes every column to metrics.csv, and draws the `curves`, column to label, against `steps`."""
    write_table(out / METRICS_FILE, list(history[0]), [list(row.values()) for row in history])
    figure = Figure(figsize=(4.5 * len(curves), 3.6), layout="constrained")
    for axes, (name, label) in zip(figure.subplots(1, len(curves)), curves.items(), strict=True):
        axes.plot(steps, [row[name] for row in history], ".-")
        axes.set(xlabel="step", ylabel=label)
        axes.grid(alpha=0.3)
    save_figure(figure, out / CURVE_FILE)
