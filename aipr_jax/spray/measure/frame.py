"""One frame's penetration, cone angle and area."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from aipr_jax.spray.measure import shape
from aipr_jax.spray.measure.contrast import trace
from aipr_jax.spray.measure.survey import SpraySurvey

_AT_NOZZLE = 0.2  # of its length, within which a spray may touch the view's edge, since the nozzle is part of that
_CORRIDOR = 0.2  # radians either side of the largest spray, in which a frame's spray is looked for
_SHORTEST_EDGE = 6  # sigmas of the smoothing, along which an angle can be read
_NARROWEST = 3.5  # sigmas of the smoothing, below which a width is that of the blur
_WIDE_START = 0.25  # of its greatest width
_SPECK = 0.01  # of the largest spray's area; less is no spray, unless it is at the nozzle
_UNLIT = 0.2  # of the background's light


class Measurement(NamedTuple):
    """NaN where there is no number to give, and then `note` says why."""

    penetration: float = np.nan
    cone_angle: float = np.nan  # degrees, the full angle
    area: float = np.nan
    note: str = ""


class Drawing(NamedTuple):
    """What a measurement was read from, each (n, 2) as (column, row)."""

    outline: Sequence[np.ndarray] = ()
    edges: Sequence[np.ndarray] = ()  # the ends of the two fitted lines
    axis: Sequence[np.ndarray] = ()  # from the nozzle as far as the spray


class Gauge:
    """Measures the frames of one scene, in its pixels.

    `between` is two distances from the nozzle. With it the cone angle is that of lines through the edges at just
    those, as in SAE J2715; without it, lines are fitted to the edges along `shape.edge_span`.
    """

    def __init__(self, scene: SpraySurvey, threshold: float, between: tuple[float, float] | None = None) -> None:
        self.scene, self._threshold, self._between = scene, threshold, between
        view, smoothing = scene.background.view, scene.background.smoothing
        self._speck = _SPECK * sum(map(shape.area_of, scene.largest.polygons))
        self._rim = ~ndimage.minimum_filter(view, 2 * round(1.5 * smoothing) + 1, mode="constant")
        along, across = scene.axis.to_spray(np.concatenate(scene.largest.polygons)).T
        far = along > _AT_NOZZLE * along.max()
        opening = np.abs(np.arctan2(across[far], along[far])).max() + _CORRIDOR
        along, across = np.moveaxis(scene.axis.to_spray(np.moveaxis(np.indices(view.shape)[::-1], 0, -1)), -1, 0)
        self._corridor = np.abs(np.arctan2(across, along)) < opening

    def nozzle_is_hidden(self) -> bool:
        """Whether the spray starts too wide to have just left it."""
        turned = [self.scene.axis.to_spray(polygon) for polygon in self.scene.largest.polygons]
        stations = np.linspace(0.04, 0.9, 20) * np.concatenate(turned)[:, 0].max()
        widths = np.nan_to_num(np.diff(shape.outer_edges(turned, stations), axis=0)[0])
        return bool(widths[0] > _WIDE_START * widths.max() + self.scene.background.smoothing)

    def _on_rim(self, points: np.ndarray) -> np.ndarray:
        columns, rows = np.moveaxis(np.nan_to_num(self.scene.axis.to_image(points)).round().astype(int), -1, 0)
        return self._rim[rows.clip(0, self._rim.shape[0] - 1), columns.clip(0, self._rim.shape[1] - 1)]

    def measure(self, frame: np.ndarray) -> tuple[Measurement, Drawing]:
        background, contrast, axis, *_ = self.scene
        if background.kind != "bright" and background.light(frame) < _UNLIT:
            return Measurement(note="unlit"), Drawing()
        outline = trace(
            background.signal(frame), contrast, self._threshold, background.smoothing, self._corridor
        ).polygons
        turned, area = [axis.to_spray(polygon) for polygon in outline], sum(map(shape.area_of, outline))
        if not outline or (area < self._speck and all(own[:, 0].min() > own[:, 0].max() / 2 for own in turned)):
            return Measurement(0.0, np.nan, 0.0, "no spray"), Drawing()
        points = np.concatenate(turned)
        length = float(points[:, 0].max())
        clear_of_nozzle = points[:, 0] > max(_AT_NOZZLE * length, 4 * background.smoothing)
        leaves = self._on_rim(points[clear_of_nozzle]).any()
        span = np.array(self._between) if self._between else shape.edge_span(turned)
        edges = shape.edge_points(turned, span)
        edges[self._on_rim(edges)] = np.nan
        edges[:, edges[1, :, 1] - edges[0, :, 1] < _NARROWEST * background.smoothing] = np.nan
        readable = span[1] - span[0] > _SHORTEST_EDGE * background.smoothing
        lines = shape.edge_lines(edges[:, [0, -1]] if self._between else edges) if readable else None
        angle, drawn = np.nan, []
        if lines is not None and shape.cone_angle(lines) > 0:
            angle, drawn = (
                shape.cone_angle(lines),
                [axis.to_image(np.c_[span, np.polyval(line, span)]) for line in lines],
            )
        drawing = Drawing(outline, drawn, [axis.to_image(np.array([[0, 0], [length, 0]]))])
        if leaves:
            return Measurement(cone_angle=angle, note="leaves the view"), drawing
        note = "" if drawn else "no edges for an angle"
        return Measurement(length, angle, area, note), drawing
