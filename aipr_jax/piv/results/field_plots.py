"""Pictures of vector fields, and of a run's figures over its frames."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure

from aipr_jax.geometry.grid import Grid
from aipr_jax.io.figures import literal

_ARROWS = 28  # along the longer side
_MARGINS = dict(left=0.06, right=0.89, top=0.95, bottom=0.08, wspace=0.18, hspace=0.35)


def draw_planes(
    grid: Grid, vectors: np.ndarray, colour: np.ndarray, unit: str, label: str, *, signed: bool = False
) -> Figure:
    """An x-y, an x-z and a y-z plane through the middle of the (z, y, x, 3) vectors that exist, with arrows.

    `colour` is (z, y, x, 3): each plane shows the component along its normal.
    """
    present = np.argwhere(np.isfinite(vectors).all(-1))
    middle = np.median(present, 0).astype(int) if len(present) else np.array(grid.shape) // 2
    known = abs(colour[np.isfinite(colour)])
    top = (np.quantile(known, 0.99) if len(known) else 0) or 1
    longest = (np.quantile(np.linalg.norm(vectors[tuple(present.T)], axis=1), 0.95) if len(present) else 0) or 1
    figure = Figure(figsize=(14, 7))
    panels, step = figure.subplot_mosaic("AB;AC", gridspec_kw=_MARGINS), -(-max(grid.shape) // _ARROWS)
    for axes, (right, up, normal) in zip(panels.values(), ((0, 1, 2), (0, 2, 1), (1, 2, 0)), strict=True):
        index, across, upwards = middle[2 - normal], grid.coordinates(right), grid.coordinates(up)
        shades, arrows = colour.take(index, 2 - normal)[..., normal], vectors.take(index, 2 - normal)[::step, ::step]
        axes.set_facecolor("0.85")
        shown = axes.imshow(
            shades,
            "RdBu_r" if signed else "YlOrRd",
            vmin=-top * signed,
            vmax=top,
            origin="lower",
            extent=(*grid.bounds[right], *grid.bounds[up]),
        )
        scale = longest / (1.2 * step * grid.voxel_size)
        axes.quiver(
            across[::step],
            upwards[::step],
            arrows[..., right],
            arrows[..., up],
            angles="xy",
            scale_units="xy",
            scale=scale,
        )
        axes.set(xlabel=literal(f"{'xyz'[right]} ({unit})"), ylabel=literal(f"{'xyz'[up]} ({unit})"))
        axes.set_title(literal(f"{'xyz'[normal]} = {grid.coordinates(normal)[index]:.4g} {unit}"), y=1)
    figure.colorbar(shown, figure.add_axes((0.92, 0.2, 0.015, 0.6)), label=literal(label))
    return figure


def draw_series(entries: Sequence[Mapping[str, float]], curves: Mapping[str, str], noun: str) -> Figure:
    """Those of the `curves`, key to label, that the entries have, against their index."""
    curves = {key: label for key, label in curves.items() if any(entry.get(key) is not None for entry in entries)}
    figure = Figure(figsize=(14, 3.2), layout="constrained")
    for axes, (key, label) in zip(figure.subplots(1, len(curves), squeeze=False)[0], curves.items(), strict=True):
        values = np.array([entry.get(key) for entry in entries], float)
        axes.plot([entry["index"] for entry in entries], values, ".-", markersize=3 if len(entries) > 100 else 8)
        axes.set(xlabel=noun, title=label, ylim=(0, 1.1 * np.nanmax(values) or 1))
        axes.locator_params("x", integer=True, min_n_ticks=1)
        axes.grid(alpha=0.3)
    return figure
