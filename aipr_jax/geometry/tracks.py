"""Particle tracks, as one table."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    import pandas as pd

# What each field of `Tracks` is called in a table.
COLUMNS = {
    "track": ("track",),
    "frame": ("frame",),
    "t": ("t",),
    "position": ("x", "y", "z"),
    "velocity": ("u", "v", "w"),
    "acceleration": ("ax", "ay", "az"),
    "position_sigma": ("x_sigma", "y_sigma", "z_sigma"),
    "velocity_sigma": ("u_sigma", "v_sigma", "w_sigma"),
    "acceleration_sigma": ("ax_sigma", "ay_sigma", "az_sigma"),
    "intensity": ("intensity",),
    "measured": ("x_measured", "y_measured", "z_measured"),
}


@dataclass(frozen=True, repr=False)
class Tracks:
    """A row for each particle and frame, in any order. Lengths are world units; times are seconds, or else frames.

    Tracks as they were measured have no `velocity`. Smoothing gives them one, and replaces `position` and its sigma.
    """

    track: np.ndarray  # (n,) integers that rows of one particle share
    frame: np.ndarray  # (n,) integers
    t: np.ndarray  # (n,)
    position: np.ndarray  # (n, 3) x, y, z
    position_sigma: np.ndarray | None = None  # (n, 3) standard uncertainty, as are the other sigmas
    velocity: np.ndarray | None = None  # (n, 3)
    velocity_sigma: np.ndarray | None = None
    acceleration: np.ndarray | None = None  # (n, 3); NaN on a track of two frames
    acceleration_sigma: np.ndarray | None = None
    intensity: np.ndarray | None = None  # (n,)
    measured: np.ndarray | None = None  # (n, 3) the positions before smoothing

    def __len__(self) -> int:
        return len(self.track)

    def __getitem__(self, rows: np.ndarray | slice) -> "Tracks":
        return Tracks(**{name: values[rows] for name, values in self.arrays().items()})

    def __repr__(self) -> str:
        frames = f", frames {self.frame.min()} to {self.frame.max()}" if len(self) else ""
        smoothed = ", with velocities" * (self.velocity is not None)
        return f"Tracks({len(np.unique(self.track))} tracks, {len(self)} rows{frames}{smoothed})"

    def time_step(self) -> float | None:
        """The usual time from one frame to the next along a track; None if no track has two rows."""
        order = np.lexsort((self.frame, self.track))
        linked = (np.diff(self.track[order]) == 0) & (np.diff(self.frame[order]) > 0)
        steps = np.diff(self.t[order])[linked] / np.diff(self.frame[order])[linked]
        return float(np.median(steps)) if len(steps) else None

    def arrays(self) -> dict[str, np.ndarray]:
        """The fields that are not None."""
        return {field.name: values for field in fields(self) if (values := getattr(self, field.name)) is not None}

    def columns(self) -> dict[str, np.ndarray]:
        """(n,) arrays, named as in a result's tracks/."""
        arrays = self.arrays()
        return {
            column: arrays[name][:, axis] if len(columns) > 1 else arrays[name]
            for name, columns in COLUMNS.items()
            if name in arrays
            for axis, column in enumerate(columns)
        }

    @classmethod
    def from_columns(cls, table: Mapping[str, np.ndarray]) -> "Tracks":
        """The inverse of `columns`. Further columns are passed over."""
        return cls(
            **{
                name: np.column_stack([table[own] for own in columns]) if len(columns) > 1 else table[columns[0]]
                for name, columns in COLUMNS.items()
                if all(own in table for own in columns)
            }
        )

    def to_pandas(self) -> "pd.DataFrame":
        """A table of `columns`."""
        import pandas as pd

        return pd.DataFrame(self.columns())


class TrackSpans(NamedTuple):
    """(tracks,) arrays, in order of the tracks' numbers."""

    track: np.ndarray
    rows: np.ndarray
    start: np.ndarray  # the time of the first row
    end: np.ndarray

    def place(self, track: np.ndarray) -> np.ndarray:
        """Where tracks of these numbers stand in the arrays."""
        return np.searchsorted(self.track, track)


def track_spans(parts: Iterable[Tracks]) -> TrackSpans:
    """How long each track is, with one part in memory at a time."""

    def merged(spans: TrackSpans) -> TrackSpans:
        order = np.argsort(spans.track, kind="stable")
        track, first = np.unique(spans.track[order], return_index=True)
        ways = zip((np.add, np.minimum, np.maximum), spans[1:], strict=True)
        return TrackSpans(track, *(way.reduceat(values[order], first) for way, values in ways))

    each = [merged(TrackSpans(part.track, np.ones(len(part), np.int64), part.t, part.t)) for part in parts]
    nothing = TrackSpans(*np.zeros((2, 0), np.int64), *np.zeros((2, 0)))
    return merged(TrackSpans(*map(np.concatenate, zip(nothing, *each, strict=True))))


def scrambled(track: np.ndarray) -> np.ndarray:
    """A number below 2¹⁶ for each track that follows no pattern in theirs, by Knuth's multiplicative hash."""
    return (track.astype(np.int64) * 2654435761 >> 16) % 2**16


def join_tracks(parts: Iterable[Tracks]) -> Tracks:
    """The rows of all parts, with their track numbers as they are. What only some parts have is NaN in the others."""
    tables = [part.arrays() for part in parts]
    if not tables:
        return Tracks(np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros(0), np.zeros((0, 3)))
    tables = [table for table in tables if len(table["track"])] or tables
    shapes = {name: values.shape[1:] for table in tables for name, values in table.items()}

    def filled(table: dict[str, np.ndarray], name: str) -> np.ndarray:
        return table[name] if name in table else np.full((len(table["track"]), *shapes[name]), np.nan)

    return Tracks(**{name: np.concatenate([filled(table, name) for table in tables]) for name in shapes})
