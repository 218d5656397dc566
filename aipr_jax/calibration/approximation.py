"""Turns any world-to-pixel function into the one camera model."""

from collections.abc import Callable

import numpy as np

from aipr_jax.calibration.markers import FARTHEST, MarkerFit, fit_camera
from aipr_jax.errors import InputError
from aipr_jax.geometry.camera import DEGREES, QUARTIC, Camera
from aipr_jax.geometry.grid import box_lattice

_CLOSE = 0.007  # pixels


def approximate(
    project: Callable[[np.ndarray], np.ndarray],
    bounds: np.ndarray,
    model: str = "",
    image_shape: tuple[int, int] | None = None,
) -> MarkerFit:
    """The camera nearest to `project` over the (3, 2) `bounds`, or over the part of them that is in the image."""
    centre, scale = bounds.mean(1), np.ptp(bounds, axis=1) / 2
    scaled = np.sin(np.pi / 2 * box_lattice(np.tile([-1, 1], (3, 1)), 11))  # crowded at the faces, as Chebyshev's are
    with np.errstate(all="ignore"):
        pixels = project(centre + scale * scaled)
    wanted = (abs(pixels) < FARTHEST).all(1)
    if image_shape is not None:
        near = (abs(pixels / image_shape[::-1] - 0.5) < 0.75).all(1)
        wanted = near if near.sum() > 300 else wanted
    if wanted.sum() <= 300:
        raise InputError("the camera gives no pixels for most of the volume: check the bounds and their unit")
    scaled, pixels = scaled[wanted], pixels[wanted]
    pinhole = fit_camera(scaled, pixels).camera
    denominator = pinhole.denominator / pinhole.scale / (1 - pinhole.denominator @ (pinhole.centre / pinhole.scale))
    for terms in np.cumsum(np.bincount(DEGREES))[DEGREES[QUARTIC - 1] :]:
        camera = Camera(centre, scale, np.zeros((terms, 2)), denominator)
        design = camera.design(centre + scale * scaled)
        numerator = np.linalg.lstsq(design, pixels, rcond=None)[0]
        if abs(residuals := pixels - design @ numerator).max() < _CLOSE:
            break
    return MarkerFit(camera._replace(numerator=numerator), model, residuals, 0.0, bounds)
