"""How far off the velocity is, place by place, as the tracks that were left out show it. Lengths are cells."""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize

from aipr_jax.fields.assimilation.coverage import SPACING, Fluid, read, seeding
from aipr_jax.geometry.tracks import Tracks

_NEARBY = 2 * SPACING  # the width over which misses are pooled
_USUAL = 2.0  # particles' worth of weight that the usual error has in that pool
_WILD = 25.0  # times its expected square: a miss beyond it is the track's fault


def _exposure(rows: Tracks, fluid: Fluid, frames: int, time: float) -> np.ndarray:
    """(z, y, x, 6) what makes an error large: the window's ends, surfaces, and few particles near and upstream."""
    assert rows.velocity is not None
    region, lag = fluid.region, time - rows.frame
    now, carried = abs(lag) < 1, rows.position + lag[:, None] * rows.velocity.mean(0)
    here, seen = rows.position[now] + lag[now, None] * rows.velocity[now], max(len(np.unique(lag[now])), 1)
    counts = seeding(here, region, SPACING / 2) / seen, seeding(here, region) / seen, seeding(carried, region) / frames
    ones = np.ones(region.shape, np.float32)
    ends, surfaces = (2 * time / (frames - 1) - 1) ** 4 * ones, fluid.hollowness.clip(0, 2) ** 0.5
    return np.stack([ones, ends, surfaces, *(np.log(own + 0.05) for own in counts)], -1)


@dataclass(frozen=True)
class ErrorModel:
    """The logarithm of the variance is linear in the exposure, plus what nearby misses add to that."""

    fluid: Fluid
    frames: int
    slopes: np.ndarray  # (6,)
    local: np.ndarray  # (z, y, x) factor

    def variance(self, rows: Tracks, time: float) -> np.ndarray:
        """(z, y, x) of one component of the velocity that is fitted to those rows."""
        return np.asarray(self.local * np.exp(_exposure(rows, self.fluid, self.frames, time) @ self.slopes))


def fit_errors(rows: Tracks, left_out: np.ndarray, misses: np.ndarray, fluid: Fluid, frames: int) -> ErrorModel:
    """By maximum likelihood, from the (rows, 3) misses of the fit without the rows `left_out`; NaN where unknown."""
    region = fluid.region
    kept, tried = rows[~left_out], left_out & np.isfinite(misses).all(1)
    rows, misses = rows[tried], misses[tried]
    assert rows.velocity_sigma is not None
    exposure = np.zeros((len(rows), 6))
    for frame in np.unique(rows.frame):
        fields, own = _exposure(kept, fluid, frames, frame), rows.frame == frame
        exposure[own] = np.stack([read(fields[..., n], region, rows.position[own]) for n in range(6)], 1)
    noise, squares = rows.velocity_sigma**2, misses**2
    # Where the noise hides the error, that is still no less than what the fit keeps of the noise: about a tenth.
    least = np.log(noise.mean(1) / 10)

    def variances(slopes: np.ndarray) -> np.ndarray:
        return np.asarray(np.exp(exposure @ slopes)[:, None] + noise)

    def surprise(slopes: np.ndarray) -> float:
        return float((np.log(own := variances(slopes)) + _WILD * np.log1p(squares / own / _WILD)).mean())

    bounds = [(np.median(least), None), (0, 3), (0, 5), *[(-3, 0)] * 3]
    slopes = minimize(surprise, [np.log(np.median(squares + noise)), 0.5, 0.5, -0.3, -0.3, -0.3], bounds=bounds).x
    excess = np.minimum(squares / variances(slopes), _WILD).mean(1)
    usual = _USUAL * frames * (SPACING / _NEARBY) ** 3 / (2 * np.pi) ** 1.5
    pooled, count = (seeding(rows.position, region, _NEARBY, weights) + usual for weights in (excess, None))
    return ErrorModel(fluid, frames, slopes, pooled / count)
