"""Particle tracks, as one table."""

from dataclasses import dataclass, fields

import numpy as np


@dataclass(frozen=True)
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
        columns = {field.name: getattr(self, field.name) for field in fields(self)}
        return Tracks(**{name: column[rows] for name, column in columns.items() if column is not None})
