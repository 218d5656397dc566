"""A marker fit that misplaced markers cannot spoil."""

from collections.abc import Callable
from functools import partial

import numpy as np

from aipr_jax.calibration.markers import MarkerFit, fit_camera, fit_polynomial

_FAR = 5.0  # median residuals, which is about six standard deviations
_HARMLESS = 0.3  # pixels
_AT_RIM = 10.0  # pixels by which a polynomial may miss sound markers near a cylinder's wall
_MOST = 0.15  # of the markers


def outlier_limit(misses: np.ndarray) -> float:
    """The distance in pixels past which one of these (n,) does not belong with the rest."""
    return max(_FAR * float(np.median(misses)), _HARMLESS)


def fit_without_outliers(
    points: np.ndarray, pixels: np.ndarray, volume: np.ndarray | None = None, image_shape: tuple[int, ...] | None = None
) -> tuple[MarkerFit, np.ndarray]:
    """`fit_camera` on the markers that agree with the rest, and an (n,) mask of those that do not."""

    def settle(
        fit_to: Callable[[np.ndarray, np.ndarray], MarkerFit], kept: np.ndarray, rounds: int
    ) -> tuple[MarkerFit, np.ndarray]:
        for left in reversed(range(rounds)):
            fit = fit_to(points[kept], pixels[kept])
            miss = np.linalg.norm(pixels - fit.camera.project(points), axis=1)
            # The worst go first, since they drag their neighbours' residuals up.
            wanted = miss <= max(outlier_limit(miss), miss[kept].max() / 2)
            if not left or (wanted == kept).all() or wanted.mean() < 1 - _MOST or wanted.sum() < 10:
                break
            kept = wanted
        return fit, kept

    # Polynomials are quick to find the outliers, and a physical model may then take some back.
    _, kept = settle(fit_polynomial, np.ones(len(points), bool), 30)
    any_model = partial(fit_camera, volume=volume, image_shape=image_shape)
    fit, kept = settle(any_model, kept, 4)
    if fit.model.endswith("cylinder") and not kept.all():  # its camera ends with the markers that it was given
        fit, kept = settle(any_model, np.linalg.norm(pixels - fit.camera.project(points), axis=1) < _AT_RIM, 4)
    return fit, ~kept
