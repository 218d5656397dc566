"""Bins in space and phase, and the polynomial that stands for the mean flow within each."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from aipr_jax.errors import InputError

MAX_BINS = 500_000  # which take about 4 GB
_ROWS_A_BIN, _MOST_BY_DEFAULT = 2000, 20_000

Axis = int | Sequence[float] | np.ndarray | None  # a number of bins over all tracks, their edges, or the default


@dataclass(frozen=True)
class Bins:
    """Boxes between `edges` along x, y and z. With a `period`, each is divided by phase too."""

    edges: tuple[np.ndarray, ...]
    period: float | None = None  # in the tracks' unit of time
    phases: int = 1  # the first is centred on phase 0
    phase_zero: float = 0.0  # a time at which the phase is 0

    def __post_init__(self) -> None:
        for name, edges in zip("xyz", self.edges, strict=True):
            if len(edges) < 2 or not np.isfinite(edges).all() or (np.diff(edges) <= 0).any():
                raise InputError(f"the bins along {name} need two or more edges that rise")
        if self.period is not None and not (0 < self.period < math.inf and math.isfinite(self.phase_zero)):
            raise InputError(f"the period must be a time above 0, and is {self.period}")
        if self.phases < 1 or (self.phases > 1 and self.period is None):
            raise InputError("bins by phase need a period, and one phase or more")
        check_count(math.prod(self.shape))

    @property
    def shape(self) -> tuple[int, ...]:
        """(z, y, x), or (phase, z, y, x)."""
        return (self.phases,) * (self.period is not None) + tuple(len(edges) - 1 for edges in self.edges[::-1])

    @property
    def terms(self) -> tuple[int, int, int]:
        """How many of `basis` make up a constant, a linear and a quadratic function."""
        return 1, 1 + len(self.shape), math.comb(len(self.shape) + 2, 2)

    def locate(self, position: np.ndarray, t: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For (n, 3) positions: the flat index of each one's bin, or −1; and where in it it lies, from −1 to 1."""
        axes = list(zip(self.edges[::-1], position.T[::-1], strict=True))
        if self.period is not None:
            phase = ((t - self.phase_zero) / self.period * self.phases + 0.5) % self.phases
            axes.insert(0, (np.arange(self.phases + 1.0), phase))
        flat, inside, within = np.zeros(len(t), np.int64), np.ones(len(t), bool), []
        for edges, values in axes:
            index = (np.searchsorted(edges, values, "right") - 1).clip(0, len(edges) - 2)
            within.append(2 * (values - edges[index]) / np.diff(edges)[index] - 1)
            flat, inside = flat * (len(edges) - 1) + index, inside & (values >= edges[0]) & (values <= edges[-1])
        return np.where(inside, flat, -1), np.column_stack(within)


def check_count(bins: float) -> None:
    if bins > MAX_BINS:
        raise InputError(f"{bins:,.0f} bins are past the limit of {MAX_BINS:,}; use fewer, or one part of the volume")


def basis(within: np.ndarray) -> np.ndarray:
    """Legendre's polynomials up to the second degree at (n, axes) places. All but the first average 0 over a bin."""
    mixed = [a * b for a, b in itertools.combinations(within.T, 2)]
    return np.column_stack([np.ones(len(within)), *within.T, *(1.5 * within.T**2 - 0.5), *mixed])


def choose_edges(axes: Sequence[Axis], size: float | None, bounds: np.ndarray, rows: float) -> tuple[np.ndarray, ...]:
    """For samples within (3, 2) bounds. An axis that is not given gets bins of about `size`, or else of the size that
    shares out the `rows` by the thousands."""
    if size is not None and not 0 < size < math.inf:
        raise InputError(f"the size of a bin must be above 0, and is {size}")
    extent = bounds[:, 1] - bounds[:, 0]
    bounds = bounds + np.outer(extent == 0, [-0.5, 0.5]) * (extent.max() or 1)  # tracks in a plane
    counts = np.array([1 if own is None else own if np.ndim(own) == 0 else np.size(own) - 1 for own in axes], float)
    free = np.array([own is None for own in axes]) & (extent > 0)
    wanted = max(min(rows / _ROWS_A_BIN, _MOST_BY_DEFAULT) / max(counts.prod(), 1), 1)
    while size is None and free.any():
        side = (extent[free].prod() / wanted) ** (1 / free.sum())
        size, free = (side, free) if side <= extent[free].min() * (1 + 1e-9) else (None, free & (extent > side))
    if size is not None:
        counts[free] = np.maximum((extent[free] / size).round(), 1)
    check_count(counts.clip(1).prod())
    return tuple(
        np.linspace(low, high, max(int(count), 0) + 1) if own is None or np.ndim(own) == 0 else np.asarray(own, float)
        for own, (low, high), count in zip(axes, bounds, counts, strict=True)
    )
