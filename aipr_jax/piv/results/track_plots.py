"""A picture of a result's tracks."""

import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure

from aipr_jax.geometry.tracks import Tracks
from aipr_jax.io.figures import literal
from aipr_jax.piv.results.scene import speed_of

_MOST_BARS = 60


def draw_tracks(tracks: Tracks, lengths: np.ndarray, unit: str, speed_unit: str) -> Figure:
    """Two views of some `tracks`, in order of track and time; and how the particles are spread over all `lengths`."""
    figure = Figure(figsize=(14, 7), layout="constrained")
    front, top, bars = figure.subplot_mosaic("AB;AC").values()
    linked, speed = np.diff(tracks.track) == 0, np.nan_to_num(speed_of(tracks))
    steps = np.stack([tracks.position[:-1], tracks.position[1:]], axis=1)[linked]
    limits = np.quantile(speed, [0.01, 0.99]) if len(speed) else (0, 1)
    for axes, up in ((front, 1), (top, 2)):
        lines = LineCollection(list(steps[..., [0, up]]), array=speed[1:][linked], linewidths=0.8, clim=tuple(limits))
        axes.add_collection(lines)
        axes.autoscale()
        axes.set(xlabel=literal(f"x ({unit})"), ylabel=literal(f"{'xyz'[up]} ({unit})"))
        axes.set_aspect("equal", "datalim")
    figure.colorbar(lines, ax=top, label=literal(f"speed ({speed_unit})"))
    width = -(-lengths.max() // _MOST_BARS)
    shares = np.bincount((lengths - 1) // width, 100 * lengths / lengths.sum())
    bars.bar((np.arange(len(shares)) + 0.5) * width + 0.5, shares, 0.9 * width)
    bars.set(xlabel="length of the track (frames)", ylabel="share of the particles (%)")
    bars.locator_params("x", integer=True, min_n_ticks=1)
    return figure
