"""Pictures of how well cameras fit their markers, each other and the volume."""

import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from aipr_jax.calibration.markers import MarkerFit
from aipr_jax.calibration.self_calibration import SelfCalibration
from aipr_jax.geometry.camera import Camera
from aipr_jax.geometry.grid import Grid
from aipr_jax.io.figures import literal, save_figure
from aipr_jax.io.markers import Markers
from aipr_jax.piv.rig.photographs import Sighting


def draw_residuals(path: Path, title: str, fit: MarkerFit, sighting: Sighting, outliers: np.ndarray, unit: str) -> None:
    """The markers on a photograph, if there is one; their residuals over the image; and those by depth."""
    panels, markers = 2 + (sighting.image is not None), sighting.markers
    figure = Figure(figsize=(6.5 * panels, 6.2), layout="constrained")
    figure.suptitle(f"{literal(title)}: {fit.model}, {fit.rms:.3f} pixels rms, {outliers.sum()} left out")
    *photograph, image, cloud = figure.subplots(1, panels)
    pixels, depth = markers.pixels[~outliers], markers.points[~outliers, 2]
    gain = float(f"{0.03 * np.ptp(pixels, axis=0).max() / max(fit.rms, 1e-3):.1g}")
    image.quiver(*pixels.T, *fit.residuals.T, depth, angles="xy", scale_units="xy", scale=1 / gain, width=0.003)
    image.plot(*markers.pixels[outliers].T, "rx")
    image.set(xlabel="column", ylabel="row", aspect="equal", title=f"marker − camera, × {gain:g}; red: left out")
    figure.colorbar(cloud.scatter(*fit.residuals.T, 8, depth), label=f"z ({unit})")
    cloud.set(xlabel="column residual (pixels)", ylabel="row residual (pixels)", aspect="equal")
    for axes in (image, cloud):
        axes.invert_yaxis()
    if sighting.image is not None and sighting.shown is not None and sighting.shown.any():
        _draw_photograph(photograph[0], sighting.image, markers.take(sighting.shown), outliers[sighting.shown], fit)
    save_figure(figure, path)


def _draw_photograph(axes: Axes, image: np.ndarray, markers: Markers, outliers: np.ndarray, fit: MarkerFit) -> None:
    axes.imshow(image, cmap="gray", vmax=np.quantile(image, 0.999))
    axes.plot(
        *markers.pixels[~outliers].T, "o", color="lime", markerfacecolor="none", markersize=5, markeredgewidth=0.6
    )
    axes.plot(*markers.pixels[outliers].T, "rx")
    anchor = markers.points[np.linalg.norm(markers.points, axis=1).argmin()]
    anchor = np.where(abs(anchor) < 0.06 * np.ptp(markers.points, axis=0).max(), 0, anchor)
    start, *tips = fit.camera.project(anchor + np.r_[[[0, 0, 0]], np.eye(3)] * np.ptp(fit.bounds[:2]) / 6)
    for name, tip in zip("xyz", tips, strict=True):
        axes.annotate(name, start, tip, color="gold", fontsize=14, arrowprops={"arrowstyle": "<-", "color": "gold"})
    axes.set(title="markers, and the axes at ({:.4g}, {:.4g}, {:.4g})".format(*anchor))


def draw_disparity(path: Path, result: SelfCalibration, grid: Grid, unit: str) -> None:
    """Per camera: the mean disparity in parts of the volume, and every particle's, before and after."""
    count, cells = len(result.cameras), 7
    figure = Figure(figsize=(4 * count, 8.4), layout="constrained")
    figure.suptitle(
        f"Disparity of {len(result.points):,} particles that took no part in the fit: before (red), after (blue)"
    )
    shown = np.sort(np.argsort(-np.ptp(result.points, axis=0))[:2])
    cell = ((result.points - grid.bounds[:, 0]) / np.ptp(grid.bounds, axis=1) * cells)[:, shown].astype(int) @ [
        1,
        2 * cells,
    ]
    members = [cell == number for number in np.unique(cell) if (cell == number).sum() >= min(5, len(cell) // 50)]
    places = np.array([result.points[own][:, shown].mean(0) for own in members])
    reach = max(1.2 * np.quantile(abs(result.before), 0.99), 0.5)
    for j, (field, cloud) in enumerate(figure.subplots(2, count).T):
        for disparity, colour in ((result.before[:, j], "tab:red"), (result.after[:, j], "tab:blue")):
            means = np.array([disparity[own].mean(0) for own in members]) * [1, -1]
            arrows = field.quiver(*places.T, *means.T, color=colour, scale=cells * reach, width=0.008)
            cloud.plot(*disparity[:: 1 + len(disparity) // 4000].T, ".", color=colour, markersize=1.5)
        field.quiverkey(arrows, 0.9, 1.03, 1, "1 pixel", color="black", labelpos="W")
        field.set(
            title=f"camera {j + 1}",
            xlabel=literal(f"{'xyz'[shown[0]]} ({unit})"),
            ylabel=literal(f"{'xyz'[shown[1]]} ({unit})"),
        )
        cloud.set(
            xlim=(-reach, reach), ylim=(reach, -reach), aspect="equal", xlabel="column (pixels)", ylabel="row (pixels)"
        )
    save_figure(figure, path)


def draw_views(
    path: Path, images: np.ndarray, valid: np.ndarray, cameras: Sequence[Camera], grid: Grid, titles: Sequence[str]
) -> None:
    """Each camera's image, with the volume's edges and its masked pixels."""
    columns = 2 if len(images) == 4 else min(len(images), 3)
    rows = -(-len(images) // columns)
    figure = Figure(figsize=(6 * columns, 6 * rows), layout="constrained")
    figure.suptitle("Yellow: the volume's edges. Red: masked")
    edges = [np.linspace(a, b, 12) for a, b in itertools.combinations(grid.lattice(2), 2) if (a != b).sum() == 1]
    for j, (image, usable, camera, title) in enumerate(zip(images, valid, cameras, titles, strict=True), 1):
        axes = figure.add_subplot(rows, columns, j)
        axes.set_facecolor("#803030")
        low, high = np.quantile(image[usable], [0.01, 0.999])
        axes.imshow(np.where(usable, image, np.nan), cmap="gray", vmin=low, vmax=high)
        axes.set(title=title, autoscale_on=False)
        for edge in edges:
            axes.plot(*camera.project(edge).T, color="gold", linewidth=1)
    save_figure(figure, path)
