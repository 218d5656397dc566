"""Turns any world-to-pixel function into the one camera model."""

from collections.abc import Callable

import numpy as np

from aipr_jax.calibration.polynomial import FARTHEST, MarkerFit, polynomial_fits
from aipr_jax.errors import InputError
from aipr_jax.geometry.camera import DEGREES, QUARTIC, Camera
from aipr_jax.geometry.grid import box_lattice

CLOSE = 0.007  # pixels
TOLERABLE = 0.1  # pixels
_COSTLY = 8  # degree, from which a tolerable camera will do, since every term slows each projection
_LEVELLINGS = 4  # rounds of Lawson's reweighting, which lowers the largest difference at such degrees
_TAMING = 1e-4  # weight that holds the polynomial near a pinhole where there is nothing to follow


def approximate(
    project: Callable[[np.ndarray], np.ndarray],
    bounds: np.ndarray,
    model: str = "",
    image_shape: tuple[int, ...] | None = None,
    *,
    within: float = CLOSE,
    also: np.ndarray | None = None,
) -> MarkerFit:
    """The camera nearest to `project` over the (3, 2) `bounds`, or over the part of them that is in the image.

    Its degree rises until it is `within` so many pixels, there and `also` at some (n, 3) points.
    """
    centre, scale = bounds.mean(1), np.ptp(bounds, axis=1) / 2
    scaled = np.sin(np.pi / 2 * box_lattice(np.tile([-1, 1], (3, 1)), 11))  # crowded at the faces, as Chebyshev's are
    scaled = scaled if also is None else np.r_[scaled, (also - centre) / scale]
    with np.errstate(all="ignore"):
        pixels = project(centre + scale * scaled)
    wanted = (abs(pixels) < FARTHEST).all(1)
    blind = scaled[~wanted]
    if image_shape is not None:
        near = (abs(pixels / image_shape[::-1] - 0.5) < 0.75).all(1)
        wanted = near if near.sum() > 300 else wanted
    if wanted.sum() <= 300:
        raise InputError("the camera gives no pixels for most of the volume: check the bounds and their unit")
    scaled, pixels = scaled[wanted], pixels[wanted]
    pinhole = next(polynomial_fits(scaled, pixels, scaled))[0].camera
    denominator = pinhole.denominator / pinhole.scale / (1 - pinhole.denominator @ (pinhole.centre / pinhole.scale))
    for degree in range(DEGREES[QUARTIC - 1], DEGREES[-1] + 1):
        terms = (degree >= DEGREES).sum()
        camera = Camera(centre, scale, np.zeros((terms, 2)), denominator)
        design = camera.design(centre + scale * scaled)
        tame = _TAMING * camera.design(centre + scale * blind), _TAMING * pinhole.project(blind)
        weight = np.ones((len(design), 1))
        for _ in range(_LEVELLINGS if degree >= _COSTLY else 1):
            rows, wanted_pixels = np.r_[weight * design, tame[0]], np.r_[weight * pixels, tame[1]]
            numerator = np.linalg.lstsq(rows, wanted_pixels, rcond=None)[0]
            residuals = pixels - design @ numerator
            weight = weight * np.sqrt(np.linalg.norm(residuals, axis=1, keepdims=True) + within)
            weight /= weight.mean()
        if abs(residuals).max() < max(within, TOLERABLE * (degree >= _COSTLY)):
            break
    return MarkerFit(camera._replace(numerator=numerator), model, residuals, 0.0, bounds)
