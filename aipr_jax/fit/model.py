"""What the fit believes: particles, how each camera images them, and the frame that they must explain.

It minimises, over all particles i and cameras c,

    Σc ⟨r, (1 − k G) r⟩ + m Σi (size² / s₁² + Σc flicker² / s₂² + Σc |disparity|² / s₃² + hold |position − anchor|²)

where r is a camera's image less the sum of its spots, G a blur and k the sharpening; m is the variance of a pixel's
error, and s₁ to s₃ are the spreads in `Optics`. A spot peaks at brightness × gain × exp(flicker − 0.7 size), has the
camera's shape at the particle's place, widened by exp(size) and drawn out along its streak, and lies `disparity` beside
the particle's projection.
This is iterative particle reconstruction (Wieneke 2013) with an optical transfer function (Schanz and others 2013),
but all particles move at once, down the gradient.

Lengths are in units of about one pixel, and image values in units of a typical particle's peak.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from aipr_jax.geometry.camera import Camera, monomials
from aipr_jax.geometry.shadows import Shadows
from aipr_jax.imaging.filters import gaussian_blur
from aipr_jax.tracing import namespace
from aipr_jax.xla import materialise

CHUNK = 4080  # particles per pass; no power of two, whose strides collide in the cache
IMAGE_TERMS, VOLUME_TERMS = 6, 10
MOST_TILT = 0.85  # an ellipse of 3.5 to 1 on the diagonal
# A wider spot of the same `brightness` peaks lower by this power of its size, which decouples the two in the fit.
SIZE_DIMMING = 0.7


class Unknowns(NamedTuple):
    """What the descent changes. Particles lie along the last axis."""

    position: Any  # (3, n)
    brightness: Any  # (n,)
    size: Any  # (n,) logarithm of a particle's spot width over the camera's usual one
    flicker: Any  # (cameras, n) logarithm of its brightness in a camera over its own
    disparity: Any  # (2, cameras, n) pixels by which its spots miss where the calibration puts them


class Priors(NamedTuple):
    """What the descent is told of the particles, as in `FitParticles`."""

    anchor: Any
    hold: Any
    streak: Any


class FitParticles(NamedTuple):
    """Particles along the last axis: their `Unknowns`, and what is known of them beforehand."""

    position: np.ndarray
    brightness: np.ndarray
    size: np.ndarray
    flicker: np.ndarray
    disparity: np.ndarray
    anchor: np.ndarray  # (3, n) where a particle is expected
    hold: np.ndarray  # (n,) one over the variance of that; 0 if nothing is expected
    streak: np.ndarray  # (3, n) rms reach of its path during the exposure: that path over √12
    identity: np.ndarray  # (n,) an integer that stays with a particle

    @classmethod
    def plain(
        cls, position: np.ndarray, brightness: np.ndarray, cameras: int, first_identity: int = 0
    ) -> "FitParticles":
        """Particles that look alike in every camera, and may lie anywhere."""
        none, identity = np.zeros((2, cameras, len(brightness)), np.float32), np.arange(len(brightness))
        priors = Priors(position, none[0, 0], np.zeros_like(position))
        return cls(position, brightness, none[0, 0], none[0], none, *priors, first_identity + identity)

    @property
    def priors(self) -> Priors:
        return Priors(self.anchor, self.hold, self.streak)

    @property
    def unknowns(self) -> Unknowns:
        return Unknowns(*self[: len(Unknowns._fields)])

    def take(self, which: Any) -> "FitParticles":
        if isinstance(which, slice):
            return FitParticles(*(array[..., which] for array in self))
        places = np.arange(len(self.brightness))[which]  # `take` is several times as fast as an index on the last axis
        return FitParticles(*(array.take(places, -1) for array in self))

    def joined(self, other: "FitParticles") -> "FitParticles":
        return FitParticles(*(np.concatenate(pair, -1) for pair in zip(self, other, strict=True)))


class Optics(NamedTuple):
    """How each camera images a particle. A spot is exp(−(u² + v² − 2 tilt u v) / 2), with u and v in sigmas."""

    sigma: Any  # (2, cameras, VOLUME_TERMS) of `volume_terms`: log pixels, along a row and a column through its top
    tilt: Any  # (cameras, VOLUME_TERMS) of `volume_terms`
    gain: Any  # (cameras, IMAGE_TERMS) of `image_terms`, as a logarithm
    shift: Any  # (cameras, 2) pixels by which this frame's images lie off the calibration
    size_spread: Any  # standard deviation of `Unknowns.size`
    flicker_spread: Any  # of `Unknowns.flicker`
    disparity_spread: Any  # of `Unknowns.disparity`


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Frame:
    """Images are canvases: (cameras, rows, columns) with a border of `window` unusable pixels."""

    signal: Array  # above the background
    usable: Array
    saturated: Array
    visible: Array  # the usable share of a spot that is centred on each pixel
    cameras: Camera  # stacked
    box: Array  # (3, 2) within which particles are sought; they may leave it
    blur: Array  # sigma, in pixels, of the blur that `sharpen` takes away
    sharpening: Array
    shadows: Shadows | None
    window: int = field(metadata={"static": True})  # pixels across a spot
    tilted: bool = field(metadata={"static": True})  # whether spots are drawn with their tilt, which takes longer


def volume_terms(position: Any, box: Any) -> list[Any]:
    """The quadratic terms of (3, n) positions, scaled to −1..1 over the box."""
    scaled = ((2 * position - box.sum(1)[:, None]) / (box[:, 1:] - box[:, :1])).clip(-1, 1)
    return monomials(scaled[0], scaled[1], scaled[2], VOLUME_TERMS)


def image_terms(pixel: Any, image_shape: tuple[int, ...]) -> list[Any]:
    """The quadratic terms of (2, ...) pixel positions, scaled to −1..1 over the image."""
    u, v = ((2 * pixel[axis] / image_shape[-1 - axis] - 1).clip(-1, 1) for axis in range(2))
    return [u * 0 + 1, u, v, u * u - 1 / 3, u * v, v * v - 1 / 3]


def _root(values: Any) -> Any:
    """Of NumPy's or JAX's values. XLA would take `** 0.5` for any power, which is far slower."""
    return values**0.5 if namespace(values) is np else jnp.sqrt(values)


def streaked(sigma: Any, tilt: Any, streak: Any) -> tuple[Any, Any, Any]:
    """The widths and tilt, as in `Optics`, of spots with a (2, ...) streak in pixels; and the factor on their peaks."""
    along = streak / sigma
    pull = along - tilt * along[::-1]
    stretch = 1 + along[0] * pull[0] + along[1] * pull[1]
    wider = 1 / _root(1 - pull**2 / stretch)
    return sigma * wider, (tilt + pull[0] * pull[1] / stretch) * wider[0] * wider[1], 1 / _root(stretch)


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


def stiffness(sigma: Any, tilt: Any, blur: Any, sharpening: Any) -> Stiffness:
    """In closed form, for (2, ...) spot widths. With a tilt, `shift` and `size` are only close."""
    kept = sigma**2 / (sigma**2 + blur**2 / 2)
    area = np.pi * sigma[0] * sigma[1] / _root(1 - tilt**2)
    through = sharpening * _root(kept[0] * kept[1] / (1 - tilt**2 * (1 - kept[0]) * (1 - kept[1])))
    mean, free = (kept[0] + kept[1]) / 2, 2 - SIZE_DIMMING
    size = (free**2 - 2 * free + 2) - through * (free**2 - 2 * free * mean + 2 * mean**2)
    return Stiffness(area * (1 - through), area / 2 * (1 - through * kept), area * size)
