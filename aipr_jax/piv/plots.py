"""Pictures of reconstructions."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from aipr_jax.geometry.grid import Grid
from aipr_jax.geometry.particles import Particles
from aipr_jax.io.figures import save_figure

_DETAIL = 96  # pixels across a close-up


def draw_overview(
    path: Path, particles: Particles, images: np.ndarray, residuals: np.ndarray, grid: Grid, unit: str, title: str
) -> None:
    """The particles from two sides; below, each camera's image and residual, whole and close up."""
    figure = Figure(figsize=(max(12, 3.4 * len(images)), 15), layout="constrained")
    figure.suptitle(f"{title}: {len(particles):,} particles")
    top, bottom = figure.subfigures(2, height_ratios=(1, 1.8), squeeze=False)[:, 0]
    size = float(np.clip(12_000 / max(len(particles), 1), 0.2, 14))
    for axes, (up, colour) in zip(top.subplots(1, 2), ((1, 2), (2, 1)), strict=True):
        x, y, shade = particles.positions[:, [0, up, colour]].T
        dots = axes.scatter(x, y, size, shade, linewidths=0, vmin=grid.bounds[colour, 0], vmax=grid.bounds[colour, 1])
        axes.set(xlim=grid.bounds[0], ylim=grid.bounds[up], aspect="equal")
        axes.set_xlabel(f"x ({unit})", parse_math=False)
        axes.set_ylabel(f"{'xyz'[up]} ({unit})", parse_math=False)
        top.colorbar(dots, shrink=0.7).set_label(f"{'xyz'[colour]} ({unit})", parse_math=False)
    panels = bottom.subplots(3, len(images))
    for j, (image, residual, (whole, close, left)) in enumerate(zip(images, residuals, panels.T, strict=True), 1):
        share = np.linalg.norm(residual) / (np.linalg.norm(image) + 1e-30)
        whole.imshow(residual, cmap="RdBu_r", vmin=-0.5, vmax=0.5)
        whole.set_title(f"camera {j}: residual {share:.0%} of image")
        close.imshow(image, cmap="gray", vmin=0, vmax=1.2, interpolation="nearest")
        close.set_title("image, close up")
        shown = left.imshow(residual, cmap="RdBu_r", vmin=-0.5, vmax=0.5, interpolation="nearest")
        left.set_title("image − reprojection")
        row, column = (np.average(np.arange(len(w)), weights=w + 1e-9) for w in (abs(image).sum(1), abs(image).sum(0)))
        for axes in (close, left):
            axes.set(xlim=(column - _DETAIL / 2, column + _DETAIL / 2), ylim=(row + _DETAIL / 2, row - _DETAIL / 2))
    bottom.colorbar(shown, ax=panels, shrink=0.4, label="share of a typical particle's peak")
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
