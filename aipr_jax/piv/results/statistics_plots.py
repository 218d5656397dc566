"""A picture of binned statistics."""

import numpy as np
from matplotlib.figure import Figure

from aipr_jax.fields.statistics import STRESSES, Statistics
from aipr_jax.io.figures import literal


def draw_statistics(statistics: Statistics, unit: str, time_unit: str) -> Figure:
    """Profiles with their intervals along the axis of most bins, and maps over it and the next, through the middle."""
    bins, speed = statistics.bins, f"{unit}/{time_unit}"
    edges, labels = list(bins.edges[::-1]), [f"{axis} ({unit})" for axis in "zyx"]
    if bins.period is not None:
        edges, labels = [360 * (np.arange(bins.phases + 1) - 0.5) / bins.phases, *edges], ["phase (°)", *labels]
    centres, known = [(own[1:] + own[:-1]) / 2 for own in edges], np.argwhere(np.isfinite(statistics.mean[..., 0]))
    middle = known[np.abs(known - np.median(known, axis=0)).sum(axis=1).argmin()]
    along, across = np.argsort(bins.shape, kind="stable")[:-3:-1]

    def through(*free: int) -> tuple[tuple[slice | int, ...], str]:
        fixed = [
            f"{labels[a]} = {centres[a][i]:.4g}" for a, i in enumerate(middle) if a not in free and bins.shape[a] > 1
        ]
        return tuple(slice(None) if a in free else i for a, i in enumerate(middle)), literal(", ".join(fixed))

    has_maps = bins.shape[across] > 1
    figure = Figure(figsize=(14, 9 if has_maps else 4.5), layout="constrained")
    panels = figure.subplots(1 + has_maps, 3, squeeze=False)
    line, where = through(along)
    curves = (
        (statistics.mean, statistics.mean_ci95, "uvw", f"mean ({speed})"),
        (statistics.stress[..., :3], statistics.stress_ci95[..., :3], STRESSES[:3], f"normal stress ({speed})²"),
        (statistics.stress[..., 3:], statistics.stress_ci95[..., 3:], STRESSES[3:], f"shear stress ({speed})²"),
    )
    for axes, (values, widths, names, label) in zip(panels[0], curves, strict=True):
        for value, width, name in zip(values[line].T, widths[line].T, names, strict=True):
            axes.errorbar(centres[along], value, width, fmt=".-", elinewidth=0.7, label=name)
        axes.set(xlabel=literal(labels[along]), ylabel=literal(label), title=where)
        axes.legend(title="with 95 % intervals", ncols=3)
        axes.grid(alpha=0.3)
    if has_maps:
        first, second = sorted((along, across))
        plane, where = through(first, second)
        maps = {
            f"mean speed ({speed})": np.linalg.norm(statistics.mean, axis=-1),
            f"turbulent kinetic energy ({speed})²": statistics.stress[..., :3].sum(axis=-1) / 2,
            "independent samples": statistics.independent,
        }
        for axes, (label, values) in zip(panels[1], maps.items(), strict=True):
            shown = axes.pcolormesh(edges[second], edges[first], values[plane], cmap="YlOrRd")
            axes.set(xlabel=literal(labels[second]), ylabel=literal(labels[first]), title=where, facecolor="0.85")
            figure.colorbar(shown, label=literal(label))
    return figure
