"""Least squares with Gaussian priors and an unknown noise, for the few dozen to few hundred numbers of a rig."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

_SETTLED = 0.1  # fall of −2 log likelihood in a step, below which nothing is left to gain
STEPS = 50
_BENDS = 3  # corrections of a step for the curve of its valley (geodesic acceleration), which need no new slopes


class Prior(NamedTuple):
    """What the unknowns are expected to be, each as a normal distribution."""

    mean: np.ndarray  # (unknowns,)
    spread: np.ndarray  # (unknowns,) standard deviations


def fit_with_priors(
    misses: Callable[[np.ndarray], np.ndarray],
    slopes: Callable[[np.ndarray], np.ndarray],
    values: np.ndarray,
    prior: Prior,
    least_noise: float,
    steps: int = STEPS,
) -> tuple[np.ndarray, float]:
    """Minimises m log(mean(misses²) + least_noise²) + Σ ((values − mean) / spread)², by Levenberg and Marquardt's rule.

    `misses` gives (m,) residuals, and `slopes` their (m, unknowns) derivatives. Returns the values and the minimum.
    SciPy's solvers take no cost of this form, in which the data outweigh the prior as they come to fit.
    """

    def judge(own: np.ndarray) -> tuple[float, np.ndarray, float]:
        with np.errstate(all="ignore"):
            miss = misses(own)
            variance = (miss**2).mean() + least_noise**2
            cost = len(miss) * np.log(variance) + (((own - prior.mean) / prior.spread) ** 2).sum()
        return (cost if np.isfinite(cost) else np.inf), miss, variance

    (cost, miss, variance), damping, precision = judge(values), 1e-4, prior.spread**-2.0
    for _ in range(steps if np.isfinite(cost) else 0):
        slope = slopes(values)
        curvature = slope.T @ slope / variance + np.diag(precision)
        gradient = slope.T @ miss / variance + precision * (values - prior.mean)
        while damping < 1e6:
            inverse = np.linalg.inv(curvature + damping * np.diag(curvature.diagonal()))
            trial = values + (step := -inverse @ gradient)
            judged = judge(trial)
            for _ in range(_BENDS):
                bent = values + step - inverse @ (slope.T @ (judged[1] - miss - slope @ (trial - values))) / variance
                if not np.isfinite(bent).all() or (again := judge(bent))[0] >= judged[0]:
                    break
                trial, judged = bent, again
            if judged[0] < cost:
                break
            damping *= 8
        else:
            break
        gain, values, (cost, miss, variance), damping = cost - judged[0], trial, judged, max(damping / 8, 1e-13)
        if gain < _SETTLED and damping < 1e-6:
            break
    return values, float(cost)
