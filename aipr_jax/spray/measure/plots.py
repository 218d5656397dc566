"""Outlines drawn on their frames, under the measurements against time."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from aipr_jax.io.figures import literal, save_figure
from aipr_jax.spray.measure.run import Panel, SprayMeasurements
from aipr_jax.spray.plots import frame_axes, grid_size, time_step


def draw_outlines(path: Path, panels: Sequence[Panel], series: SprayMeasurements | None, unit: str) -> None:
    """A sheet of frames with their outlines, under the curves of a `series` if there is one."""
    width, height = grid_size([panel.image.shape for panel in panels])
    figure = Figure(figsize=(max(width, 10) if series else width, height + 2.8 * bool(series)), layout="constrained")
    top, bottom = figure.subfigures(2, height_ratios=(2.8, height), squeeze=False).flat if series else (None, figure)
    if top and series:
        top.suptitle(literal(series.recording.source))
        step, label = time_step(series.recording)
        curves = {
            f"penetration ({unit})": series.penetration,
            "cone angle (°)": series.cone_angle,
            f"area ({unit}²)": series.area,
        }
        for axes, (name, values) in zip(top.subplots(1, 3, sharex=True), curves.items(), strict=True):
            axes.plot(np.multiply(series.recording.frames, step), values, ".-", markersize=3)
            axes.set(xlabel=label, ylabel=name)
            axes.grid(alpha=0.3)
    for axes, panel in zip(frame_axes(bottom, [panel.title for panel in panels]), panels, strict=True):
        rows, columns = np.multiply(panel.image.shape, panel.binning.factor) - 0.5
        low, high = np.quantile(panel.image, (0.001, 0.999))
        axes.imshow(panel.image, cmap="gray", vmin=low, vmax=high, extent=(-0.5, columns, rows, -0.5))
        axes.autoscale(False)
        axes.axis("on" if panel is panels[0] else "off")  # one scale serves to read off a nozzle
        for lines, style in ((panel.drawing.outline, "r-"), (panel.drawing.edges, "c-"), (panel.drawing.axis, "y+:")):
            for line in lines:
                axes.plot(*panel.binning.to_file(line).T, style, linewidth=0.9)
    save_figure(figure, path)
