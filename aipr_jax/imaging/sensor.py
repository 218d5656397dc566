"""Undoes what is the sensor's or the lighting's doing, and no particle's: dark images, colour mosaics, hot pixels."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.ndimage import uniform_filter

_SURROUND = 15  # pixels over which the level around a spot is averaged
_SAMPLE = 600  # pixels across the middle part of an image that is looked at
_TAIL = 0.0005  # share of the pixels that is left out at either end, for hot and dead ones
_CLEAR_SKEW = 0.3
_UNEQUAL = 1.15  # ratio of the contrasts of a mosaic's colours, from which they are equalised
_LONELY = 0.1  # a spot of sigma 0.5 still puts 0.14 of its top on the pixels beside it


class Sensor(NamedTuple):
    """Counts × gain + offset show bright particles alike on all pixels. Both are (cameras, 2, 2), and repeat."""

    gain: np.ndarray
    offset: np.ndarray

    @property
    def dark_particles(self) -> np.ndarray:
        return self.gain[:, 0, 0] < 0

    @property
    def mosaic(self) -> np.ndarray:
        return np.ptp(self.gain, axis=(1, 2)) > 0

    def correct(self, images: np.ndarray) -> np.ndarray:
        """Of (cameras, rows, columns) float32 counts."""
        if (self.gain == 1).all():
            return images
        images = images.copy()
        for row, column in np.ndindex(2, 2):
            part = images[:, row::2, column::2]
            part[...] = part * self.gain[:, row, column, None, None] + self.offset[:, row, column, None, None]
        return images


def _detail(image: np.ndarray, valid: np.ndarray) -> np.ndarray:
    """The valid pixels less their surroundings."""
    weight = uniform_filter(valid.astype(np.float32), _SURROUND)
    return (image - uniform_filter(image * valid, _SURROUND) / np.maximum(weight, 1e-6))[valid]


def _skew(values: np.ndarray) -> float:
    low, high = np.quantile(values, [_TAIL, 1 - _TAIL])
    values = values.clip(low, high).astype(float)
    return float((values**3).mean() / ((values**2).mean() ** 1.5 + 1e-30))


def _camera(frames: np.ndarray, valid: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    middle = [2 * (int(np.median(np.flatnonzero(valid.any(axis)))) // 2) for axis in (1, 0)]
    part = tuple(slice(max(0, at - _SAMPLE // 2), at + _SAMPLE // 2) for at in middle)
    frames, valid = frames[:, *part], valid[part]
    gain, offset = np.ones((2, 2)), np.zeros((2, 2))
    colours = [np.s_[row::2, column::2] for row, column in np.ndindex(2, 2)]
    if min(valid[own].sum() for own in colours) < 100:
        return gain, offset
    details = [np.concatenate([_detail(frame[own], valid[own]) for frame in frames]) for own in colours]
    contrast = np.reshape([abs(own).mean() for own in details], (2, 2))
    # Few, small spots fall unevenly on the four kinds of pixel by chance.
    chance = max(np.sqrt((own**2).sum()) / (abs(own).sum() + 1e-30) for own in details)
    if contrast.min() > 0 and contrast.max() > (_UNEQUAL + 8 * chance) * contrast.min():
        level = np.reshape([frames[:, *own][:, valid[own]].mean() for own in colours], (2, 2))
        gain = contrast.max() / contrast
        offset = level.max() - gain * level
    skew = float(np.mean([_skew(own) for own in details]))
    if len(frames) > 2:  # what moves is particles for certain, where a reflection may outshine them
        moving = frames - frames.mean(0)
        in_time = _skew(np.concatenate([_detail(frame, valid) for frame in moving]))
        skew = in_time if abs(in_time) > _CLEAR_SKEW else skew
    if skew < -_CLEAR_SKEW:
        gain, offset = -gain, np.ceil(frames.max() * gain.max() + offset.max()) - offset
    return gain, offset


def measure_sensor(frames: Sequence[np.ndarray], valid: np.ndarray) -> Sensor:
    """From a few frames of (cameras, rows, columns) counts.

    Particles are few and stand out one way, so the skew of the pixels tells whether they are bright or dark.
    """
    each = [_camera(np.stack([frame[j] for frame in frames]), mask) for j, mask in enumerate(valid)]
    return Sensor(*(np.array(own, np.float32) for own in zip(*each, strict=True)))


@jax.jit
def without_hot_pixels(signal: Array, noise: Array) -> Array:
    """(cameras, rows, columns) counts above the background, with pixels that no lens could light alone filled in."""
    padded = jnp.pad(signal, ((0, 0), (1, 1), (1, 1)))
    up, down, left, right = padded[:, :-2, 1:-1], padded[:, 2:, 1:-1], padded[:, 1:-1, :-2], padded[:, 1:-1, 2:]
    beside = jnp.minimum(jnp.maximum(up, down), jnp.maximum(left, right))  # one neighbour may be a particle's
    hot = jnp.maximum(beside, 0) + 3 * noise[:, None, None] < _LONELY * signal
    return jnp.where(hot, (up + down + left + right) / 4, signal)
