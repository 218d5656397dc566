"""Runs the jitted descent on any number of particles, and reads the evidence for each particle off its result."""

from dataclasses import dataclass
from functools import cache, cached_property, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.ndimage import gaussian_filter1d

from aipr_jax.fit.descent import Descent, Part, StepRule, descend
from aipr_jax.fit.model import CHUNK, SIZE_DIMMING, FitParticles, Frame, Optics, Stiffness, stiffness
from aipr_jax.fit.spots import spot_profile
from aipr_jax.xla import on_cpu

_descend_on_device = jax.jit(descend)
_PARTS, _WORTH_PARTING = 2, 8  # of the particles, each for a core of a CPU; from this capacity on
_BRIGHTEST = 5.0  # typical peaks, beyond which a pixel counts no more, so that a few cannot outweigh a frame
_SEEN, _WHOLLY_SEEN = 0.5, 0.95  # shares of a spot that fall on usable pixels
_WIDTHS = np.geomspace(0.33, 3, 200)  # pixels: a table's sigmas, from the narrowest spot to more than a window holds
_ACCELERATOR_CHUNKS = 16  # that it takes as one, since a single one would leave it idle


@dataclass(frozen=True)
class State:
    """Particles after some steps. Properties are (cameras, n) unless noted."""

    particles: FitParticles
    descent: Descent  # per-particle arrays on the host, without spare places; canvases on the device
    frame: Frame
    misfit: float  # mean square residual of the lit pixels
    light: float  # mean square signal of the same

    @property
    def misfit_share(self) -> float:
        """The rms residual, noise included, over the rms signal."""
        return float(np.sqrt(self.misfit / max(self.light, 1e-12)))

    @cached_property
    def sigma(self) -> np.ndarray:
        return self.descent.projections.sigma * np.exp(self.particles.size)

    @cached_property
    def peak(self) -> np.ndarray:
        particles = self.particles
        return (
            particles.brightness
            * self.descent.projections.gain
            * np.exp(particles.flicker - SIZE_DIMMING * particles.size)
        )

    @cached_property
    def stiffness(self) -> Stiffness:
        return stiffness(
            self.sigma, self.descent.projections.tilt, float(self.frame.blur), float(self.frame.sharpening)
        )

    @cached_property
    def seen(self) -> np.ndarray:
        return np.asarray(self.descent.projections.visible > _SEEN)

    @cached_property
    def well_seen(self) -> np.ndarray:
        """(n,) whether three cameras see a particle, or both of two."""
        return self.seen.sum(0) >= min(3, len(self.seen))

    @cached_property
    def wanted(self) -> np.ndarray:
        """The brightness that each camera alone would give a particle."""
        return (self.peak + self.descent.moments.level / self.stiffness.level) / self.descent.projections.gain

    @cached_property
    def pixel(self) -> np.ndarray:
        """(2, cameras, n) the spots' centres."""
        projections, particles = self.descent.projections, self.particles
        return (
            projections.pixel
            + particles.disparity
            + np.einsum("aicn,in->acn", projections.slope, particles.position - projections.origin)
        )

    def at_spots(self, canvas: Array) -> np.ndarray:
        """Its pixels nearest to the spots' centres."""
        values, at = np.asarray(canvas), np.rint(self.pixel) + self.frame.window
        column, row = (np.clip(at[axis], 0, values.shape[2 - axis] - 1).astype(np.int32) for axis in range(2))
        return values[np.arange(len(values))[:, None], row, column]

    @cached_property
    def others(self) -> np.ndarray:
        """The light of other particles under a spot."""
        u, v = (np.rint(self.pixel) - self.pixel) / self.sigma
        own = self.peak * np.exp(self.descent.projections.tilt * u * v - (u * u + v * v) / 2)
        return np.maximum(self.at_spots(self.descent.model) - own, 0)

    @cached_property
    def independence(self) -> float:
        """The energy of the spots drawn apart, over that of them drawn together, after a high-pass filter.

        Real particles lie at random, which makes it 1. Ghosts work together to mimic spots, which lowers it.
        """
        counted = (self.descent.projections.visible > _WHOLLY_SEEN) & self.well_seen
        energy, blurred = _lone_energies(self.sigma, float(self.frame.blur), self.frame.window)
        apart = self.peak**2 * (energy.prod(0) - blurred.prod(0))
        if self.frame.tilted:
            tilted, upright = (
                stiffness(self.sigma, t, float(self.frame.blur), 1) for t in (self.descent.projections.tilt, 0)
            )
            apart *= tilted.level / upright.level
        together = (self.peak * self.descent.detail).sum(where=counted, dtype=float)
        return float(apart.sum(where=counted, dtype=float) / together) if together > 0 else 1.0


@cache
def _profiles(window: int) -> np.ndarray:
    """(widths, places within a pixel, window) of spots of the `_WIDTHS`."""
    first, sigma = np.meshgrid(np.linspace(0, 1, 8, endpoint=False) - window / 2, _WIDTHS)
    return np.asarray(jax.jit(spot_profile, static_argnums=2)(first, sigma, window), float).mT


def _lone_energies(sigma: np.ndarray, blur: float, window: int) -> list[np.ndarray]:
    """Along one axis, a spot's profile times itself and times its blur, summed over pixels."""
    profile = _profiles(window)
    blurred = gaussian_filter1d(profile, blur, mode="constant", radius=window // 2 - 1)
    narrowest, widest = _WIDTHS[[0, -1]].tolist()
    place = (np.log(sigma / narrowest) * ((len(_WIDTHS) - 1) / np.log(widest / narrowest)) + 0.5).astype(np.int32)
    return [
        (profile * other).sum(-1).mean(-1).astype(np.float32).take(place, mode="clip") for other in (profile, blurred)
    ]


@jax.jit
def _mean_squares(residual: Array, signal: Array, lit: Array) -> Array:
    def total(values: Array | float) -> Array:
        return reduce(jnp.add, jnp.where(lit, values, 0)).sum()  # a sum's whole input would be stored

    squares = [total(jnp.minimum(image**2, _BRIGHTEST**2)) for image in (residual, signal)]
    return jnp.stack(squares) / jnp.maximum(total(1.0), 1)


def _joined(array: Any, chunks: int) -> Any:
    """The first chunks of a (capacity, ..., length) array, as (..., chunks, length)."""
    return array[:chunks].transpose(*range(1, array.ndim - 1), 0, -1)


@jax.jit(static_argnames="chunks")
def _joined_on_device(tables: Any, chunks: int) -> Any:
    return jax.tree.map(lambda array: _joined(array, chunks), tables)


def _part(particles: FitParticles, capacity: int, length: int) -> Part:
    count = len(particles.brightness)
    chunks = -(-count // length)

    def pack(array: np.ndarray) -> np.ndarray:
        packed = np.zeros((capacity, *array.shape[:-1], length), np.float32)
        padded = np.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, chunks * length - count)])
        packed[:chunks] = np.moveaxis(padded.reshape(*array.shape[:-1], chunks, length), -2, 0)
        return packed

    return Part(jax.tree.map(pack, particles.unknowns), jax.tree.map(pack, particles.priors), np.int32(chunks))


def _on_host(descent: Descent, chunks: int) -> Any:
    """Its per-particle arrays, (..., chunks, length). Only the chunks in use leave an accelerator, all at once."""
    if on_cpu():
        return jax.tree.map(lambda array: _joined(np.asarray(array), chunks), descent[:-2])
    return jax.device_get(_joined_on_device(descent[:-2], chunks))


def settle(
    particles: FitParticles, frame: Frame, optics: Optics, lit: Array, *, rule: StepRule, misfit: float, capacity: int
) -> State:
    """Descends at a `rule`. `capacity` is in chunks; another one compiles anew."""
    count, together = len(particles.brightness), 1 if on_cpu() else min(capacity, _ACCELERATOR_CHUNKS)
    # By the capacity and not by the cores, so that the rounding is the same on every machine.
    shares = _PARTS if on_cpu() and capacity >= _WORTH_PARTING else 1
    length, capacity = together * CHUNK, -(-capacity // (together * shares))
    each = length * max(-(-count // (length * shares)), 1)
    parts = [_part(particles.take(slice(k * each, (k + 1) * each)), capacity, length) for k in range(shares)]
    descents = (descend if on_cpu() else _descend_on_device)(parts, frame, optics, rule, np.float32(misfit))

    def whole(*arrays: np.ndarray) -> np.ndarray:
        joined = np.empty((*arrays[0].shape[:-2], shares * each // length, length), arrays[0].dtype)
        return np.concatenate(arrays, -2, out=joined).reshape(*joined.shape[:-2], -1)[..., :count]

    tables = jax.tree.map(whole, *(_on_host(own, each // length) for own in descents))
    descent = Descent(*tables, *descents[0][-2:])
    moved = particles._replace(**descent.unknowns._asdict())
    return State(moved, descent, frame, *_mean_squares(descent.residual, frame.signal, lit).tolist())
