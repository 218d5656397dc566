"""What the report's 3D view shows: a choice of instants, tracks and nodes that fits a number of bytes."""

import base64
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from aipr_jax.geometry.tracks import Tracks, join_tracks, scrambled
from aipr_jax.geometry.vectors import VectorField
from aipr_jax.io.tracks import TracksSummary, iter_tracks
from aipr_jax.io.vectors import read_field
from aipr_jax.piv.results.series import field_file
from aipr_jax.velocimetry.derived import q_criterion, vorticity

_MOST_INSTANTS = 32
_MOST_NODES, _MOST_POINTS = 60_000, 30_000  # at an instant, for the view to stay nimble
_NODE_BYTES, _POINT_BYTES = 7 * 4 / 3, 7 * 4 / 3 + 2  # as text: seven quantities; a position, its speed and its mark
_TRACKS_SHARE = 0.3  # of the bytes, if there are fields too
_AMONG_FIELDS = 5000  # points of tracks that do not yet hide the vortices
_REACH = (4, 20)  # frames of a track that are drawn before and after the instant: if tracks are many, and if few
_CLIPPED = 0.001  # share of a quantity's values at either end, so that strays do not use up its 255 steps
_SIGNED = ("u", "v", "w", "pressure")

Scene = dict[str, Any]


def build_scene(
    out: Path, summary: TracksSummary | None, pairs: Sequence[int], units: tuple[str, str], most_bytes: int
) -> Scene | None:
    """For viewer.js, from a result's tracks, if any, and the fields of these pairs. `units`: of length and time."""
    (unit, time_unit), speed_unit = units, "/".join(units)
    every = pairs or (summary.frames if summary else ())
    frames = [every[i] for i in np.linspace(0, len(every) - 1, min(len(every), _MOST_INSTANTS)).round().astype(int)]
    share = 0.0 if summary is None else _TRACKS_SHARE if pairs else 1.0
    each = most_bytes / max(len(frames), 1)
    most_points = min(int(share * each / _POINT_BYTES), _MOST_POINTS)
    most_nodes = min(int((1 - share) * each / _NODE_BYTES), _MOST_NODES)
    instants, corners, speeds, nodes, stride, drawn = [], [], [], None, 1, 1
    ranges: dict[str, list[np.ndarray]] = {}
    for frame in frames:
        instant: Scene = {"label": f"frame {frame}"}
        tracks, count = tracks_around(out, summary, frame, most_points) if summary else (None, 0)
        if tracks:
            instant["tracks"], drawn = _packed_tracks(tracks, frame) | {"of": count}, max(drawn, len(tracks))
            corners += [tracks.position.min(axis=0), tracks.position.max(axis=0)]
            speeds.append(_range(speed_of(tracks), 0.01))
        if pairs:
            field = read_field(field_file(out, frame))
            while np.prod(-(-field.grid.counts // stride)) > most_nodes:
                stride += 1
            nodes = [field.grid.coordinates(axis)[::stride].tolist() for axis in range(3)]
            corners += list(field.grid.bounds.T)
            thinned = {key: values[::stride, ::stride, ::stride] for key, values in _quantities(field).items()}
            instant["fields"] = {key: _pack(values, 1, _CLIPPED) for key, values in thinned.items()}
            for key, values in thinned.items():
                ranges.setdefault(key, []).append(_range(values, 0.01))
        instants.append(instant)
    if not corners:
        return None
    bounds = np.c_[np.min(corners, axis=0), np.max(corners, axis=0)]
    bounds += np.array([-0.01, 0.01]) * (np.ptp(bounds, axis=1).max() or 1)
    labels = {"vorticity": f"1/{time_unit}", "pressure": "Pa"}
    remarks = [f"It shows {len(frames)} of the {len(every):,} instants."] * (len(frames) < len(every))
    remarks += [f"It shows one node in {stride} along each axis."] * (stride > 1)
    return {
        "instants": instants,
        "bounds": bounds.tolist(),
        "nodes": nodes,
        "first_slice": "xyz"[(np.ptp(bounds, axis=1) * [2, 2, 1]).argmin()],  # facing the viewer, unless much thinner
        "has_tracks": bool(speeds),
        "crowd": min(100 * _AMONG_FIELDS // drawn, 100) if pairs else 100,  # per cent that are shown at first
        "speed": _scale("speed", "/".join((summary.unit, summary.time_unit)) if summary else "", speeds),
        "quantities": {key: _scale(key, labels.get(key, speed_unit), own) for key, own in ranges.items()},
        "unit": unit,
        "time_unit": time_unit,
        "remark": " ".join(remarks),
    }


def tracks_around(out: Path, summary: TracksSummary, frame: int, most_rows: int) -> tuple[Tracks, int]:
    """Stretches of tracks through a frame, one after another, each in order of time; and how many there are in all.

    They come in a random order that is the same in every frame.
    """
    reach = int(np.clip(most_rows * len(summary.frames) / summary.rows / 2, *_REACH))
    tracks = join_tracks(iter_tracks(out, range(frame - reach, frame + reach + 1), paths_only=True))
    is_placed = np.isfinite(tracks.position).all(axis=1)
    present = tracks.track[is_placed & (tracks.frame == frame)]
    first = present[np.lexsort((present, scrambled(present)))[: most_rows // 2]]  # no more can have room
    tracks = tracks[np.isin(tracks.track, first) & is_placed]
    order = np.lexsort((tracks.frame, tracks.track, scrambled(tracks.track)))
    breaks = np.cumsum(np.diff(tracks.track[order], prepend=-1) != 0)  # each takes the room of a row
    return tracks[order[np.arange(len(order)) + breaks < most_rows]], len(present)


def speed_of(tracks: Tracks) -> np.ndarray:
    return np.full(len(tracks), np.nan) if tracks.velocity is None else np.linalg.norm(tracks.velocity, axis=1)


def relative_pressure(field: VectorField) -> np.ndarray | None:
    """(z, y, x) about its median, if the field has any."""
    if field.pressure is None or not np.isfinite(field.pressure).any():
        return None
    return field.pressure - np.nanmedian(field.pressure)


def _packed_tracks(tracks: Tracks, frame: int) -> Scene:
    """With a NaN between one track and the next, at which plotly lifts the pen."""
    starts = np.flatnonzero(np.diff(tracks.track)) + 1
    x, y, z, speed, frames = np.insert(np.c_[tracks.position, speed_of(tracks), tracks.frame], starts, np.nan, axis=0).T
    return {
        "position": [_pack(values, 2) for values in (x, y, z)],
        "speed": _pack(speed, 1, _CLIPPED),
        "present": np.flatnonzero(frames == frame).tolist(),
    }


def _quantities(field: VectorField) -> dict[str, np.ndarray]:
    """(z, y, x) arrays. `rotation` is the root of Q, where that is above 0."""
    quantities = {
        "vorticity": np.linalg.norm(vorticity(field), axis=-1),
        "speed": np.linalg.norm(field.vectors, axis=-1),
        **dict(zip("uvw", np.moveaxis(field.vectors, -1, 0), strict=True)),
        "rotation": np.sqrt(np.maximum(q_criterion(field), 0)),
    }
    if (pressure := relative_pressure(field)) is not None:
        quantities = {"pressure": pressure} | quantities
    return quantities


def _range(values: np.ndarray, clipped: float) -> np.ndarray:
    known = values[np.isfinite(values)]
    return np.quantile(known.astype(float), [clipped, 1 - clipped]) if known.size else np.zeros(2)


def _scale(name: str, unit: str, ranges: list[np.ndarray]) -> Scene:
    """One colour scale for all instants."""
    low, high = (np.min(ranges), np.max(ranges)) if ranges else (0, 1)
    if signed := bool(name in _SIGNED and low < 0 < high):
        low, high = -max(-low, high), max(-low, high)
    return {
        "label": f"{name} ({unit})",
        "low": float(low),
        "high": float(high if high > low else low + 1),
        "signed": signed,
    }


def _pack(values: np.ndarray, size: int, clipped: float = 0) -> Scene:
    """As whole numbers of `size` bytes, of which the last stands for NaN."""
    (low, high), last = _range(values, clipped), 256**size - 1
    codes = np.where(np.isfinite(values), ((values - low) / (high - low or 1)).clip(0, 1) * (last - 1), last)
    data = base64.b64encode(codes.round().astype(f"<u{size}").tobytes()).decode()
    return {"data": data, "bytes": size, "low": float(low), "high": float(high)}
