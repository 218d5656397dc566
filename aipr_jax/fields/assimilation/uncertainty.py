"""How far off the velocity is, place by place, as the tracks that were left out show it. Lengths are cells."""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize

from aipr_jax.fields.assimilation.coverage import SPACING, Fluid, read, seeding
from aipr_jax.geometry.tracks import Tracks

_NEARBY = 2 * SPACING  # the width over which misses are pooled
_USUAL = 2.0  # tracks' worth of weight that the usual error has in that pool
_WILD = 25.0  # times its expected square: a miss beyond it is the track's fault
_EMPTY = 0.05  # of the usual seeding; with fewer particles the error grows no more
_KEPT_NOISE = 0.05  # the least share of the tracks' noise variance that the fit has, where that noise hides its error
# The range of each exposure's slope, in the order of `_exposure`. Its sign is known.
_SLOPES = (0, 3), (0, 5), (0, 2), (-3, 0), (-3, 0), (-3, 0)


def _exposure(rows: Tracks, fluid: Fluid, frames: int, time: float) -> np.ndarray:
    """(7, z, y, x) ones, and what makes an error large.

    That is the window's ends, surfaces, violent motion, and a lack of particles: close by, around, and upstream.
    """
    assert rows.velocity is not None and rows.acceleration is not None
    region, lag, ones = fluid.region, time - rows.frame, np.ones(fluid.region.shape, np.float32)
    now, carried = abs(lag) < 1, rows.position + lag[:, None] * rows.velocity.mean(0)
    here, seen = rows.position[now] + lag[now, None] * rows.velocity[now], max(len(np.unique(lag[now])), 1)
    counts = seeding(here, region, SPACING / 2) / seen, seeding(here, region) / seen, seeding(carried, region) / frames
    pulls = np.linalg.norm(rows.acceleration, axis=1) + 1e-12
    violence = (seeding(carried, region, weights=pulls / pulls.mean()) / frames + _EMPTY) / (counts[2] + _EMPTY)
    ends, surfaces = (2 * time / (frames - 1) - 1) ** 4 * ones, fluid.hollowness.clip(0, 2) ** 0.5
    return np.stack([ones, ends, surfaces, np.log(violence), *(np.log(own + _EMPTY) for own in counts)])


@dataclass(frozen=True)
class ErrorModel:
    """The logarithm of the variance is linear in the exposure, plus what nearby misses add to that."""

    fluid: Fluid
    frames: int
    slopes: np.ndarray  # (7,)
    local: np.ndarray  # (z, y, x) factor

    def variance(self, rows: Tracks, time: float) -> np.ndarray:
        """(z, y, x) of one component of the velocity that is fitted to those rows."""
        exposure = _exposure(rows, self.fluid, self.frames, time)
        return np.asarray(self.local * np.exp(np.tensordot(self.slopes, exposure, 1)), np.float32)


def fit_errors(rows: Tracks, left_out: np.ndarray, misses: np.ndarray, fluid: Fluid, frames: int) -> ErrorModel:
    """By maximum likelihood, from the (rows, 3) misses of the fit without the rows `left_out`; NaN where unknown."""
    kept, tried = rows[~left_out], left_out & np.isfinite(misses).all(1)
    rows, squares = rows[tried], misses[tried] ** 2
    assert rows.velocity_sigma is not None
    noise, exposure = rows.velocity_sigma**2, np.zeros((len(rows), 1 + len(_SLOPES)))
    for frame in np.unique(rows.frame):
        fields, own = _exposure(kept, fluid, frames, frame), rows.frame == frame
        exposure[own] = np.stack([read(field, fluid.region, rows.position[own]) for field in fields], 1)

    def variances(slopes: np.ndarray) -> np.ndarray:
        return np.asarray(np.exp(exposure @ slopes)[:, None] + noise)

    def surprise(slopes: np.ndarray) -> float:
        return float((np.log(own := variances(slopes)) + _WILD * np.log1p(squares / own / _WILD)).mean())

    least, usual = np.log(_KEPT_NOISE * np.median(noise)), np.log(np.median(squares + noise))
    slopes = minimize(surprise, [usual, *np.mean(_SLOPES, 1) / 4], bounds=[(least, usual + 10), *_SLOPES]).x
    excess = np.minimum(squares / variances(slopes), _WILD).mean(1)
    prior = _USUAL * frames * (SPACING / _NEARBY) ** 3 / (2 * np.pi) ** 1.5
    pooled, count = (seeding(rows.position, fluid.region, _NEARBY, weights) + prior for weights in (excess, None))
    return ErrorModel(fluid, frames, slopes, pooled / count)
