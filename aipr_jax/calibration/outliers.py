"""A marker fit that misplaced markers cannot spoil."""

import numpy as np

from aipr_jax.calibration.markers import MarkerFit, fit_camera

_FAR = 5.0  # median residuals, which is about six standard deviations
_HARMLESS = 0.3  # pixels
_MOST = 0.15  # of the markers


def fit_without_outliers(points: np.ndarray, pixels: np.ndarray) -> tuple[MarkerFit, np.ndarray]:
    """`fit_camera` on the markers that agree with the rest, and an (n,) mask of those that do not."""
    kept = np.ones(len(points), bool)
    for _ in range(30):
        fit = fit_camera(points[kept], pixels[kept])
        miss = np.linalg.norm(pixels - fit.camera.project(points), axis=1)
        limit = max(_FAR * np.median(miss), _HARMLESS)
        # The worst go first, since they drag their neighbours' residuals up.
        wanted = miss <= max(limit, miss[kept].max() / 2)
        if (wanted == kept).all() or wanted.mean() < 1 - _MOST or wanted.sum() < 10:
            break
        kept = wanted
    else:
        fit = fit_camera(points[kept], pixels[kept])
    return fit, ~kept
