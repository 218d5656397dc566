"""What the fit believes: particles, how each camera images them, and the frame that they must explain.

Lengths are in units of about one pixel, and image values in units of a typical particle's peak.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from aipr_jax.geometry.camera import Camera
from aipr_jax.imaging.filters import gaussian_blur
from aipr_jax.xla import materialise

CHUNK = 4080  # particles per pass; no power of two, whose strides collide in the cache
OPTICS_TERMS = 6
# A wider spot of the same `brightness` peaks lower by this power of its size, which decouples the two in the fit.
SIZE_DIMMING = 0.7


class Swarm(NamedTuple):
    """Particles along the last axis."""

    position: Any  # (3, n)
    brightness: Any  # (n,)
    size: Any  # (n,) logarithm of a particle's spot width over the camera's usual one
    glint: Any  # (cameras, n) logarithm of its brightness in a camera over its own
    slip: Any  # (2, cameras, n) pixels by which its spots miss where the calibration puts them

    @classmethod
    def plain(cls, position: np.ndarray, brightness: np.ndarray, cameras: int) -> "Swarm":
        """Particles that look alike in every camera."""
        none = np.zeros((2, cameras, len(brightness)), np.float32)
        return cls(position, brightness, none[0, 0], none[0], none)

    def take(self, which: Any) -> "Swarm":
        return Swarm(*(array[..., which] for array in self))

    def joined(self, other: "Swarm") -> "Swarm":
        return Swarm(*(np.concatenate(pair, -1) for pair in zip(self, other, strict=True)))


class Optics(NamedTuple):
    """Per camera, coefficients of `optics_terms`: logarithms of spot widths in pixels, and of gain."""

    sigma: Any  # (2, cameras, OPTICS_TERMS) along columns and rows
    gain: Any  # (cameras, OPTICS_TERMS)
    size_spread: Any  # standard deviation of `Swarm.size`
    glint_spread: Any  # of `Swarm.glint`
    slip_spread: Any  # of `Swarm.slip`


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Frame:
    """Images are canvases: (cameras, rows, columns) with a border of `window` unusable pixels."""

    signal: Array  # above the background
    usable: Array
    saturated: Array
    visible: Array  # the usable share of a spot that is centred on each pixel
    cameras: Camera  # stacked
    box: Array  # (3, 2) bounds of the particles
    blur: Array  # sigma, in pixels, of the blur that `sharpen` takes away
    sharpening: Array
    window: int = field(metadata={"static": True})  # pixels across a spot


def optics_terms(pixel: Any, image_shape: tuple[int, ...]) -> list[Any]:
    """The quadratic terms of (2, ...) pixel positions, scaled to −1..1 over the image."""
    u, v = ((2 * pixel[axis] / image_shape[-1 - axis] - 1).clip(-1, 1) for axis in range(2))
    return [u * 0 + 1, u, v, u * u - 1 / 3, u * v, v * v - 1 / 3]


def residual_of(model: Array, frame: Frame) -> Array:
    """The images minus the model. A saturated pixel only says that the model must reach it."""
    residual = frame.signal - model
    return jnp.where(frame.usable & ~(frame.saturated & (residual < 0)), residual, 0)


def sharpen(residual: Array, frame: Frame) -> Array:
    """Takes most of the blurred residual away. That parts overlapping spots, and makes the fit deaf to glow."""
    blurred = gaussian_blur(residual, frame.blur, frame.window // 2 - 1)
    return materialise(
        jnp.where(frame.usable & ~(frame.saturated & (residual <= 0)), residual - frame.sharpening * blurred, 0)
    )


class Stiffness(NamedTuple):
    """Second derivatives of the sharpened misfit for a lone spot of peak 1."""

    level: Any
    shift: Any  # (2, ...) per sigma of movement
    size: Any


def stiffness(sigma: Any, blur: Any, sharpening: Any) -> Stiffness:
    """In closed form, for (2, ...) spot widths."""
    kept = sigma**2 / (sigma**2 + blur**2 / 2)
    area, through = np.pi * sigma[0] * sigma[1], sharpening * (kept[0] * kept[1]) ** 0.5
    mean, free = (kept[0] + kept[1]) / 2, 2 - SIZE_DIMMING
    size = (free**2 - 2 * free + 2) - through * (free**2 - 2 * free * mean + 2 * mean**2)
    return Stiffness(area * (1 - through), area / 2 * (1 - through * kept), area * size)
