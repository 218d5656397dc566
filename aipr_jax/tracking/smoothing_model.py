"""What smoothing assumes of noise and motion, and tracks laid side by side for its filter."""

from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.ndimage import maximum_filter1d, uniform_filter1d

from aipr_jax.geometry.tracks import Tracks
from aipr_jax.tracking.smoothing_filter import Motion, Paths, log_likelihoods, motion_model, surprises
from aipr_jax.tracking.smoothing_runs import Runs, measurements

Triple = tuple[float, ...]
RARE = 0.003  # the share of a level that a sample cannot show
OUTLIER = 21.0  # χ² of three coordinates that noise passes once in 10,000 times
_NEIGHBOURS = 3  # rows on either side with which an outlier is compared
_MOST_TOGETHER = 3  # outliers among those rows
_FEWEST_LEFT = 4  # measurements of a track; with fewer, an outlier cannot be told from a bend


@dataclass(frozen=True)
class Smoothing:
    """The noise of a recording's positions, and how its particles accelerate. In the units of its tracks.

    Triples run along `axes`. The noise of a position is the root of (`factor` × its stated sigma)² + `floor`².
    """

    step: float  # the usual time between rows
    axes: tuple[Triple, ...]  # three unit vectors, along which the noise is independent
    factor: Triple
    floor: Triple
    noise: Triple  # of a position that states no sigma
    noise_known: bool  # false if the tracks were too short to show it, and stated none
    mean_acceleration: Triple
    stretch: Triple  # the acceleration's standard deviation over its level
    memory: float  # the time over which a particle's acceleration changes
    levels: tuple[float, ...]  # of acceleration, from calm to violent; none for double frames
    shares: tuple[float, ...]  # of the particles at each level

    def to_json(self) -> dict[str, Any]:
        """What `json.dumps` takes."""
        return asdict(self)

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "Smoothing":
        def frozen(value: Any) -> Any:
            return tuple(map(frozen, value)) if isinstance(value, list | tuple) else value

        return cls(**{name: frozen(value) for name, value in content.items()})


class Batch(NamedTuple):
    """Pieces of tracks side by side, as (rows, pieces) arrays. Short ones end in rows without a measurement."""

    row: np.ndarray  # in the table
    measured: np.ndarray
    time: np.ndarray  # in usual steps from the piece's start
    step: np.ndarray  # from the row before, as an index into `steps`
    steps: np.ndarray  # (kinds,) in usual steps; the first is 1
    position: np.ndarray  # (rows, pieces, 3) as measured; NaN in a gap
    sigma: np.ndarray  # (rows, pieces, 3) as stated; else NaN


def side_by_side(tracks: Tracks, runs: Runs, chosen: np.ndarray, step: float) -> Batch:
    length = runs.length[chosen]
    nth = np.arange(max(length.max(), 2))[:, None]
    row, present = runs.order[runs.start[chosen] + np.minimum(nth, length - 1)], nth < length
    time = (tracks.t[row] - tracks.t[row[0]]) / step + np.maximum(nth - length + 1, 0)
    elapsed = np.diff(time, axis=0, prepend=-1).round(6)
    kind, odd = np.zeros(row.shape, int), elapsed != 1
    steps, inverse = np.unique(elapsed[odd], return_inverse=True)
    kind[odd] = inverse + 1
    rows = tracks[row.ravel()]
    position = measurements(rows).reshape(*row.shape, 3)
    sigma = np.full_like(position, np.nan)
    if rows.position_sigma is not None and rows.measured is None:  # once smoothed, they are not the measurements'
        sigma[:] = np.where(np.isinf(rows.position_sigma), np.nan, rows.position_sigma).reshape(sigma.shape)
    return Batch(row, present & np.isfinite(position[..., 0]), time, kind, np.r_[1.0, steps], position, sigma)


def prepare(batch: Batch, smoothing: Smoothing) -> tuple[Paths, Motion, np.ndarray]:
    """Three paths for each piece, along the smoothing's axes, and the (rows, 3, pieces, 3) trend taken out of them:
    position, velocity and acceleration, by the usual step."""
    axes, time = np.array(smoothing.axes), batch.time[..., None]
    acceleration = np.array(smoothing.mean_acceleration) * smoothing.step**2
    value = np.where(batch.measured[..., None], batch.position @ axes.T - acceleration * time**2 / 2, 0)
    count, piece = batch.measured.cumsum(axis=0), np.arange(time.shape[1])
    first, second = ((count >= np.minimum(n, count[-1])).argmax(axis=0) for n in (1, 2))
    span = np.where(second > first, batch.time[second, piece] - batch.time[first, piece], 1)
    slope = (value[second, piece] - value[first, piece]) / span[:, None]
    line = value[first, piece] + slope * (time - time[first, piece])
    trend = np.broadcast_arrays(line + acceleration * time**2 / 2, slope + acceleration * time, acceleration)
    noise = batch.sigma**2 @ (axes.T * smoothing.factor) ** 2 + np.square(smoothing.floor)
    noise = np.where(batch.measured[..., None], np.where(np.isnan(noise), np.square(smoothing.noise), noise), np.inf)
    paths = Paths((value - line).reshape(len(time), -1), noise.reshape(len(time), -1), batch.step.repeat(3, axis=1))
    return paths, motion_model(batch.steps, smoothing.memory / smoothing.step), np.stack(trend, axis=1)


def power_at(level: np.ndarray, smoothing: Smoothing) -> np.ndarray:
    """The acceleration's variance by the usual step on each of (..., 3 × pieces) paths, at (..., pieces) levels."""
    return (level[..., None] * smoothing.stretch * smoothing.step**2).reshape(*level.shape[:-1], -1) ** 2


def level_likelihoods(paths: Paths, motion: Motion, smoothing: Smoothing, levels: ArrayLike) -> np.ndarray:
    """The (rows, levels, pieces) log likelihoods."""
    (rows, count), levels = paths.value.shape, np.atleast_1d(levels)
    each = Paths(*(np.tile(values, len(levels)) for values in paths)) if len(levels) > 1 else paths
    logs = log_likelihoods(each, motion, power_at(levels.repeat(count // 3), smoothing))
    return over_axes(logs).reshape(rows, len(levels), -1)


def without_outliers(paths: Paths, motion: Motion, smoothing: Smoothing) -> Paths:
    """An outlier is far from what its track predicts, both for the noise and for how well the rows around it are
    predicted once it is gone. On a violent stretch they are no better off."""
    level = smoothing.levels[np.searchsorted(np.cumsum(smoothing.shares), 0.5)]
    measured, width = np.isfinite(paths.noise[:, ::3]), 2 * _NEIGHBOURS + 1
    power = power_at(np.full(measured.shape[1], level), smoothing)

    def without(rows: np.ndarray) -> Paths:
        return paths._replace(noise=np.where(rows.repeat(3, axis=1), np.inf, paths.noise))

    surprise = over_axes(surprises(paths, motion, power))
    suspicion, outlier = np.zeros_like(surprise), np.zeros_like(measured)
    for _ in range(_MOST_TOGETHER):
        worst = (surprise > OUTLIER) & (surprise == maximum_filter1d(surprise, width, axis=0))
        worst &= (measured & (suspicion == 0)).sum(axis=0) - worst.sum(axis=0) >= _FEWEST_LEFT
        if not (doubted := worst.any(axis=0)).any():
            break
        suspicion[worst], own = surprise[worst], np.flatnonzero(doubted.repeat(3))
        surprise[:, doubted] = over_axes(surprises(without(suspicion > 0).only(own), motion, power[own]))
        total, count = (
            uniform_filter1d(values, width, axis=0, mode="constant")
            for values in (surprise, 3.0 * (measured & (suspicion == 0)))
        )
        outlier |= (suspicion > 0) & (suspicion * count > OUTLIER * total)
    return without(outlier)


def over_axes(values: np.ndarray) -> np.ndarray:
    """(rows, paths) summed to (rows, pieces)."""
    return values[:, 0::3] + values[:, 1::3] + values[:, 2::3]
