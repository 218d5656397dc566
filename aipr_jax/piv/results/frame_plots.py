"""Pictures of reconstructions."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from aipr_jax.geometry.grid import Grid
from aipr_jax.geometry.particles import Particles
from aipr_jax.io.figures import literal, save_figure

_DETAIL = 96  # pixels across a close-up
_MOST_DOTS = 50_000


def draw_overview(
    path: Path, particles: Particles, images: np.ndarray, residuals: np.ndarray, grid: Grid, unit: str, title: str
) -> None:
    """The particles from two sides; below, each camera's image and residual, whole and close up."""
    figure = Figure(figsize=(max(12, 3.4 * len(images)), 15))  # fixed margins: a layout engine doubles the time
    figure.suptitle(f"{title}: {len(particles):,} particles", y=0.99)
    shown = particles[np.arange(0, len(particles), 1 + len(particles) // _MOST_DOTS)]
    size = float(np.clip(12_000 / max(len(shown), 1), 0.2, 14))
    top = figure.subplots(1, 2, gridspec_kw=dict(left=0.06, right=0.97, top=0.96, bottom=0.67, wspace=0.15))
    for axes, (up, colour) in zip(top, ((1, 2), (2, 1)), strict=True):
        x, y, shade = shown.positions[:, [0, up, colour]].T
        dots = axes.scatter(x, y, size, shade, linewidths=0, vmin=grid.bounds[colour, 0], vmax=grid.bounds[colour, 1])
        axes.set(xlim=grid.bounds[0], ylim=grid.bounds[up], aspect="equal")
        axes.set(xlabel=literal(f"x ({unit})"), ylabel=literal(f"{'xyz'[up]} ({unit})"))
        figure.colorbar(dots, shrink=0.7, label=literal(f"{'xyz'[colour]} ({unit})"))
    panels = figure.subplots(3, len(images), gridspec_kw=dict(left=0.05, right=0.91, top=0.61, bottom=0.01))
    for j, (image, residual, (whole, close, left)) in enumerate(zip(images, residuals, panels.T, strict=True), 1):
        share = np.linalg.norm(residual) / (np.linalg.norm(image) + 1e-30)
        row, column = (
            max(0, int(np.average(np.arange(len(w)), weights=w + 1e-9)) - _DETAIL // 2)
            for w in (abs(image).sum(1), abs(image).sum(0))
        )
        detail = np.s_[row : row + _DETAIL, column : column + _DETAIL]
        red_blue: dict[str, Any] = dict(cmap="RdBu_r", vmin=-0.5, vmax=0.5, interpolation_stage="data")
        scale = whole.imshow(residual, **red_blue)
        close.imshow(image[detail], cmap="gray", vmin=0, vmax=1.2, interpolation="nearest")
        left.imshow(residual[detail], interpolation="nearest", **red_blue)
        whole.set_title(f"camera {j}: residual {share:.0%} of image", y=1)
        for axes, name in ((close, f"image from ({column}, {row})"), (left, "image − reprojection")):
            axes.set_title(name, y=1)
            axes.set_axis_off()
    figure.colorbar(scale, figure.add_axes((0.93, 0.2, 0.012, 0.25)), label="share of a typical particle's peak")
    save_figure(figure, path)


def draw_slices(path: Path, volumes: Mapping[str, np.ndarray], grid: Grid) -> None:
    """Side by side, the middle of each (z, y, x) volume in an x-y and an x-z slice, three voxels thick."""
    figure = Figure(figsize=(3.1 * len(volumes), 6), layout="constrained")
    panels = figure.subplots(2, len(volumes), sharex=True, sharey="row", squeeze=False)
    window = [slice(max(0, side // 2 - 40), side // 2 + 40) for side in grid.shape]
    for (title, volume), column in zip(volumes.items(), panels.T, strict=True):
        middle = volume[tuple(window)]
        white = np.quantile(middle, 0.9997) or 1
        for across, axes in enumerate(column):
            centre = middle.shape[across] // 2
            x, up = grid.coordinates(0)[window[2]], grid.coordinates(1 + across)[window[1 - across]]
            axes.pcolormesh(
                x, up, middle.take(range(centre - 1, centre + 2), across).max(across), cmap="magma", vmin=0, vmax=white
            )
            axes.set(aspect="equal", xlabel="x", ylabel="yz"[across])
            axes.label_outer()
        column[0].set_title(title)
    save_figure(figure, path)
