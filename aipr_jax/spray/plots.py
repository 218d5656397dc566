"""Pictures of a classifier's scores and predictions."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure

from aipr_jax.io.figures import literal, save_figure
from aipr_jax.spray.data.recordings import Recording
from aipr_jax.spray.timeline import Timeline

if TYPE_CHECKING:
    from aipr_jax.spray.scoring.scores import Scores

_PANEL_INCHES, _TITLE_LETTERS = 3.6, 40


def draw_confusion(path: Path, scores: "Scores") -> None:
    """The confusion matrix, coloured by its share of each true class."""
    counts, names = scores.confusion, [literal(name) for name in scores.classes]
    side = min(4 + 0.5 * len(names), 24)
    figure = Figure(figsize=(side + 1, side), layout="constrained")
    axes, shares = figure.subplots(), counts / np.maximum(counts.sum(1, keepdims=True), 1)
    figure.colorbar(axes.imshow(shares, cmap="Blues", vmin=0, vmax=1), shrink=0.7, label="share of the true class")
    for row, column in np.argwhere(counts):
        colour = "white" if shares[row, column] > 0.6 else "black"
        axes.text(column, row, counts[row, column], ha="center", va="center", color=colour)
    axes.set_xticks(range(len(names)), names, rotation=30, ha="right")
    axes.set_yticks(range(len(names)), names)
    warning = "\nNOT TO BE TRUSTED: see scores.json" if scores.doubts else ""
    axes.set(xlabel="predicted", ylabel="true", title=f"accuracy {scores.accuracy}{warning}")
    save_figure(figure, path)


def draw_timeline(path: Path, timeline: Timeline) -> None:
    """A recording's class probabilities over time, with the doubtful frames marked."""
    figure = Figure(figsize=(11, 5.2), layout="constrained")
    (axes, below), (step, label) = figure.subplots(2, sharex=True, height_ratios=(3, 1)), time_step(timeline.recording)
    time, doubtful = np.arange(len(timeline.flags)) * step, np.array(timeline.flags) != ""
    shown = axes.stackplot(time, np.nan_to_num(timeline.probabilities).T, step="mid", alpha=0.7, linewidth=0)
    legend: dict[str, Artist] = dict(zip(map(literal, timeline.classes), shown, strict=True))
    (legend["doubtful frame"],) = axes.plot(time[doubtful], np.full(doubtful.sum(), 1.03), "kx", markersize=4)
    for events in timeline.injections:
        for name, frame, style in zip(
            ("injection start", "injection end", "collapse onset"), events, ["-", "--", ":"], strict=True
        ):
            if frame is not None:
                legend[name] = axes.axvline(frame * step, color="black", linestyle=style)
    title = literal(f"{timeline.source}: {timeline.verdict}")
    axes.set(xlim=(0, time[-1]), ylim=(0, 1.06), ylabel="probability", title=title)
    below.plot(time, timeline.novelty, "k")
    legend["unfamiliar above"] = below.axhline(1, color="red", linewidth=0.8)
    below.set(xlabel=label, ylabel="novelty", ylim=(0, None))
    figure.legend(list(legend.values()), list(legend), loc="outside right center")
    save_figure(figure, path)


def time_step(recording: Recording) -> tuple[float, str]:
    """From frame to frame along an axis, and that axis's label."""
    return (1000 / recording.rate, "time from the first frame (ms)") if recording.rate else (1, "frame")


def _columns(count: int) -> int:
    return min(count, max(4, math.ceil(math.sqrt(count))))


def grid_size(shapes: Sequence[tuple[int, ...]]) -> tuple[float, float]:
    """The inches that `frame_axes` needs for frames of these shapes."""
    columns, tallness = _columns(len(shapes)), np.clip(np.median([rows / across for rows, across in shapes]), 0.2, 2)
    width = max(_PANEL_INCHES, 8 / columns)
    return width * columns, math.ceil(len(shapes) / columns) * (width * float(tallness) + 0.5) + 0.3


def frame_axes(figure: Figure | SubFigure, titles: Sequence[str]) -> list[Axes]:
    """A panel for each title. A line that would not fit loses its middle, since names differ at their ends."""
    columns, half, panels = _columns(len(titles)), _TITLE_LETTERS // 2, []
    for i, title in enumerate(titles, 1):
        panels.append(axes := figure.add_subplot(math.ceil(len(titles) / columns), columns, i))
        lines = (f"{line[:half]}…{line[-half:]}" if len(line) > _TITLE_LETTERS else line for line in title.split("\n"))
        axes.set_title(literal("\n".join(lines)), fontsize=9)
        axes.tick_params(labelsize=7)
    return panels


def draw_activations(
    path: Path,
    images: Sequence[np.ndarray],
    shapes: Sequence[tuple[int, ...]],
    evidence: np.ndarray,
    titles: Sequence[str],
) -> None:
    """The network's square images are drawn in the `shapes` of their frames."""
    figure = Figure(figsize=grid_size(shapes), layout="constrained")
    figure.suptitle("Red: what spoke for the label")
    brightest = max(max(image.max() for image in images), 0.05)
    for axes, image, (rows, columns), own in zip(frame_axes(figure, titles), images, shapes, evidence, strict=True):
        axes.imshow(image, cmap="gray", vmin=0, vmax=brightest, extent=(extent := (0, columns, 0, rows)))
        red = np.stack(np.broadcast_arrays(1, 0, 0, 0.6 * np.clip(own / max(own.max(), 1e-9), 0, 1)), -1)
        axes.imshow(red, extent=extent, interpolation="bilinear")
        axes.set_axis_off()
    save_figure(figure, path)
