"""From a spray's outline to its axis, penetration, cone angle and area. Points are (column, row)."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_EDGE_SPAN = (0.1, 0.6)  # of the penetration: clear of the nozzle, and of the head
_HEAD, _LEAST_SPAN = 0.8, 0.35  # a wide spray's head is this many widths long; and the span's earliest end
_STATIONS = 32  # at which the edges are read
_TRIED_DIRECTIONS = 72


class Axis(NamedTuple):
    """The nozzle's column and row, and the way that the spray points."""

    nozzle: np.ndarray  # (2,)
    direction: float  # radians, from the image's right towards its bottom

    @property
    def _basis(self) -> np.ndarray:
        cos, sin = np.cos(self.direction), np.sin(self.direction)
        return np.array([[cos, sin], [-sin, cos]])

    def to_spray(self, points: np.ndarray) -> np.ndarray:
        """(n, 2) points as distances along the axis and across it."""
        return (points - self.nozzle) @ self._basis.T

    def to_image(self, points: np.ndarray) -> np.ndarray:
        return points @ self._basis + self.nozzle


def area_of(polygon: np.ndarray) -> float:
    """Signed, so that a hole's is negative."""
    x, y = polygon.T
    return float(x[:-1] @ y[1:] - x[1:] @ y[:-1]) / 2


def outer_edges(polygons: Sequence[np.ndarray], stations: np.ndarray) -> np.ndarray:
    """(2, stations): the least and greatest distance across at which closed polygons cross each one; else NaN."""
    start, end = (np.concatenate([polygon[part] for polygon in polygons]) for part in (slice(-1), slice(1, None)))
    segment, station = np.nonzero((start[:, :1] <= stations) != (end[:, :1] <= stations))
    start, step = start[segment], end[segment] - start[segment]
    across = start[:, 1] + step[:, 1] * (stations[station] - start[:, 0]) / step[:, 0]
    edges = np.full((2, len(stations)), np.nan)
    np.fmin.at(edges[0], station, across)
    np.fmax.at(edges[1], station, across)
    return edges


def edge_span(polygons: Sequence[np.ndarray]) -> np.ndarray:
    """The two distances along the axis between which a spray's edges are straight."""
    along, across = np.concatenate(polygons).T
    head = 1 - _HEAD * np.ptp(across) / max(along.max(), 1e-9)
    return along.max() * np.array([_EDGE_SPAN[0], np.clip(head, _LEAST_SPAN, _EDGE_SPAN[1])])


def edge_points(polygons: Sequence[np.ndarray], span: np.ndarray) -> np.ndarray:
    """(2, stations, 2) points on the two outer edges, between two distances along the axis."""
    stations = np.linspace(span[0], span[1], _STATIONS)
    return np.stack(np.broadcast_arrays(stations, outer_edges(polygons, stations)), -1)


def edge_lines(points: np.ndarray) -> np.ndarray | None:
    """(2, 2): the slope and intercept of a line through each edge. None if most of the stations have no edge."""
    usable = np.isfinite(points).all((0, 2))
    if usable.mean() <= 0.5:
        return None
    return np.polyfit(points[0, usable, 0], points[:, usable, 1].T, 1).T


def cone_angle(lines: np.ndarray) -> float:
    """The full angle between the lines, in degrees."""
    return float(np.degrees(np.diff(np.arctan(lines[:, 0]))[0]))


def _from_rear(polygons: Sequence[np.ndarray], direction: float) -> tuple[Axis, list[np.ndarray], float]:
    """The axis that starts at the rearmost point, the polygons along it, and their length."""
    points = np.concatenate(polygons)
    along = points @ [np.cos(direction), np.sin(direction)]
    axis = Axis(points[along.argmin()], direction)
    return axis, [axis.to_spray(polygon) for polygon in polygons], float(np.ptp(along))


def wedge_misfit(polygons: Sequence[np.ndarray], direction: float) -> float:
    """How far the rear of an outline is from a wedge that opens evenly in that direction, as a share of its width."""
    _, turned, length = _from_rear(polygons, direction)
    stations = np.linspace(0.02, 0.7, _STATIONS) * length
    edges = np.nan_to_num(outer_edges(turned, stations))
    half_width, middle = np.diff(edges, axis=0)[0] / 2, edges.mean(0)
    wedge = stations * (stations @ half_width) / (stations @ stations)
    return float(np.sqrt(np.mean((half_width - wedge) ** 2) + middle.var()) / max(half_width.mean(), 1e-9))


def opening_direction(polygons: Sequence[np.ndarray]) -> float:
    """Radians, as in `Axis`: the direction in which the outline is most like an opening wedge."""
    tried = np.linspace(0, 2 * np.pi, _TRIED_DIRECTIONS, endpoint=False)
    return float(min(tried, key=lambda direction: wedge_misfit(polygons, direction)))


def find_axis(polygons: Sequence[np.ndarray], direction: float, *, turn: bool = True) -> Axis:
    """The line midway between the edges, from the outline's rear end. `direction` is a guess, unless not to `turn`."""
    axis = _from_rear(polygons, direction)[0]
    for _ in range(4):
        rear, turned, _ = _from_rear(polygons, axis.direction)
        if (lines := edge_lines(edge_points(turned, edge_span(turned)))) is None:
            break
        axis = Axis(
            rear.to_image(np.array([0, lines[:, 1].mean()])), rear.direction + turn * np.arctan(lines[:, 0]).mean()
        )
    return axis


def from_nozzle(axis: Axis, polygons: Sequence[np.ndarray], blur: float) -> Axis:
    """The same line, starting where the outline does. A `blur`, in pixels, blunts a point, which is put back."""
    rear = axis.to_spray(np.concatenate(polygons))[:, 0].min()
    axis = axis._replace(nozzle=axis.to_image(np.array([rear, 0])))
    turned = [axis.to_spray(polygon) for polygon in polygons]
    if (lines := edge_lines(edge_points(turned, edge_span(turned)))) is None:
        return axis
    opening, width = lines[1] - lines[0]
    lost = np.clip(width / opening, 0, 3 * blur) if opening > 0 and width < 4 * blur else 0
    return axis._replace(nozzle=axis.to_image(np.array([-lost, 0])))
