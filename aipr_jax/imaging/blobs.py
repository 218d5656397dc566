"""Particle images of any shape: each is one hill of the smoothed image, measured by its moments.

Hills are parted along their valleys, and joined again where the saddle between them is shallow, so that a grainy
streak or a saturated disc stays one blob (as astronomers deblend sources: Bertin and Arnouts 1996).
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from aipr_jax.imaging.filters import block_reduce, enlarge, gaussian_blur

_STEPS = ((0, 0), (0, 1), (1, 0), (1, 1), (1, -1), (0, -1), (-1, 0), (-1, -1), (-1, 1))  # rows, columns
_NOISE_BLOCK = 16  # pixels
_CLEAR = 2.5  # noise levels that a blob's top must reach; matching, not this, decides which blobs are particles
_FOOT = 0.5  # of that level, down to which a hill is followed
_SHALLOW = 0.85  # a saddle above this share of the lower top joins two hills
_HAZE = 3.0  # noise levels up to which a pixel counts towards the haze
_CUT = 0.2  # of its top: a blob is measured above this level, or above its highest saddle
_HIGHEST_CUT = 0.7
_SHARPENING = 0.7, 0.75  # share of a twice as wide blur that is taken away, and what that leaves of the noise


class Blobs(NamedTuple):
    """The particle images of one camera."""

    centre: np.ndarray  # (n, 2) column and row
    spread: np.ndarray  # (n, 2, 2) pixels², the covariance of a Gaussian of its shape, smoothing included
    height: np.ndarray  # (n,) of the smoothed image
    contrast: np.ndarray  # (n,) height over the noise there
    contact: np.ndarray  # (n,) its highest saddle with another blob, as a share of its height

    @property
    def area(self) -> np.ndarray:
        """(n,) the product of its two sigmas."""
        return np.sqrt(self.spread[:, 0, 0] * self.spread[:, 1, 1] - self.spread[:, 0, 1] ** 2)

    @property
    def width(self) -> np.ndarray:
        """(n,) its smaller sigma."""
        mean = np.trace(self.spread, axis1=1, axis2=2) / 2
        return np.sqrt(mean - np.sqrt(np.maximum(mean**2 - self.area**2, 0)))

    @property
    def length(self) -> np.ndarray:
        """(n,) its larger sigma."""
        return self.area / self.width

    def take(self, which: np.ndarray) -> "Blobs":
        return Blobs(*(array[which] for array in self))

    @property
    def flux(self) -> np.ndarray:
        return 2 * np.pi * self.height * self.area


class ImageBlobs(NamedTuple):
    """One camera's image, as blobs."""

    blobs: Blobs
    smooth: np.ndarray  # (rows, columns)
    noise: np.ndarray  # (rows, columns) of `smooth`
    pixels: np.ndarray  # (k,) flat indices of the pixels that belong to blobs
    owner: np.ndarray  # (k,) the blob of each

    def paint(self, values: np.ndarray) -> np.ndarray:
        """A (rows, columns) image with each blob's one of the (n,) values on its pixels, and zero elsewhere."""
        image = np.zeros(self.smooth.size, values.dtype)
        image[self.pixels] = values[self.owner]
        return image.reshape(self.smooth.shape)


@jax.jit(static_argnames="reach")
def _relief(
    signal: Array, valid: Array, smoothing: Array, least_noise: Array, local: Array, haze: Array | None, reach: int
) -> tuple[Array, ...]:
    """The smoothed image, its noise, and for each pixel of a hill its step uphill in `_STEPS`; −1 for the others."""
    smooth = gaussian_blur(signal, smoothing, reach)
    # Particles only add light, so what lies below zero is noise: of the sensor, or of glare that flickers.
    count = gaussian_blur(block_reduce(valid.astype(jnp.float32), _NOISE_BLOCK, jnp.add, 0), 1.0, 2) + 1

    def local_rms(values: Array) -> Array:
        squares = gaussian_blur(block_reduce(valid * values**2, _NOISE_BLOCK, jnp.add, 0), 1.0, 2)
        return enlarge(jnp.sqrt(squares / count), _NOISE_BLOCK, signal.shape)

    noise = jnp.maximum(local * np.sqrt(2) * local_rms(jnp.minimum(smooth, 0)), least_noise)
    if haze is not None:
        smooth -= _SHARPENING[0] * gaussian_blur(jnp.maximum(smooth, 0), np.sqrt(3) * smoothing, 2 * reach - 1)
        # A haze of particles that are too faint to find confuses a blob as noise does.
        noise = jnp.maximum(_SHARPENING[1] * noise, haze * local_rms(smooth.clip(-_HAZE * noise, _HAZE * noise)))
    rows, columns = signal.shape
    inner = jnp.pad(smooth[1:-1, 1:-1], 2, constant_values=-jnp.inf)
    best, step = smooth, jnp.zeros(signal.shape, jnp.int8)
    for k, (down, right) in enumerate(_STEPS[1:], 1):
        other = inner[1 + down : 1 + down + rows, 1 + right : 1 + right + columns]
        best, step = jnp.maximum(best, other), jnp.where(other > best, jnp.int8(k), step)
    return smooth, noise, jnp.where(valid & (inner[1:-1, 1:-1] > _FOOT * _CLEAR * noise), step, jnp.int8(-1))


def _largest(group: np.ndarray, values: np.ndarray, count: int) -> np.ndarray:
    found = np.zeros(count, values.dtype)
    np.maximum.at(found, group, values)
    return found


def _hills(value: np.ndarray, place: np.ndarray, pixels: np.ndarray, step: np.ndarray) -> tuple[np.ndarray, ...]:
    """Each pixel's hill; and the two hills and the height of every step across a valley."""
    moves = np.array(_STEPS) @ [step.shape[1], 1]
    uphill = place[pixels + moves[step.ravel()[pixels]]]
    uphill = np.where(uphill < 0, np.arange(len(pixels)), uphill)
    while ((further := uphill[uphill]) != uphill).any():
        uphill = further
    hill = (np.cumsum(uphill == np.arange(len(pixels))) - 1)[uphill]
    beside = np.stack([place[pixels + move] for move in moves[1:3]])
    side, own = np.nonzero((beside >= 0) & (hill[beside] != hill))
    other = beside[side, own]
    return (
        hill,
        np.r_[hill[own], hill[other]],
        np.r_[hill[other], hill[own]],
        np.tile(np.minimum(value[own], value[other]), 2),
    )


def find_blobs(
    signal: Array | np.ndarray,
    valid: np.ndarray,
    smoothing: float,
    noise: float,
    faintest: float,
    haze: float | None = None,
    local: bool = True,
) -> ImageBlobs:
    """The blobs of a (rows, columns) image above its background, on its `valid` pixels.

    Args:
        signal: the image.
        valid: a mask of its shape.
        smoothing: sigma in pixels of the blur that comes first.
        noise: standard deviation of a pixel; where the image shows more, that counts, if `local`.
        faintest: the least height of a blob, however clean the image.
        haze: if given, a wider blur is taken away, which parts neighbours but makes blobs narrower and lower; and
            this share of what then lies between the blobs counts as noise.
    """
    least = max(noise / max(2 * np.sqrt(np.pi) * smoothing, 1), faintest / _CLEAR)
    relief = _relief(
        signal, valid, np.float32(smoothing), np.float32(least), local, haze, int(np.ceil(2.3 * smoothing))
    )
    smooth, level, step = map(np.asarray, relief)
    pixels = np.flatnonzero(step >= 0)
    place = np.full(smooth.size, -1, np.int32)
    place[pixels] = np.arange(len(pixels))
    value = smooth.ravel()[pixels]
    hill, own, other, saddle = _hills(value, place, pixels, step)
    count = int(hill.max(initial=-1)) + 1
    local_noise = level.ravel()[pixels]
    for _ in range(2):  # a hill that has grown may join yet another
        top, rough = _largest(hill, value, count), _largest(hill, local_noise, count)
        outer = np.flatnonzero(own != other)
        own, other, saddle = own[outer], other[outer], saddle[outer]
        shallow = saddle > np.minimum(_SHALLOW * top, top - rough)[own]
        joins = shallow & (saddle == _largest(own, saddle, count)[own]) & (top[other] >= top[own])
        links = coo_array((np.ones(joins.sum()), (own[joins], other[joins])), (count, count))
        count, merged = connected_components(links, directed=False)
        hill, own, other = merged[hill], merged[own], merged[other]
    top, rough = _largest(hill, value, count), _largest(hill, local_noise, count)
    clear = top > _CLEAR * rough
    contact = _largest(own, saddle * (own != other), count)[clear] / top[clear]
    kept = clear[hill]
    pixels, owner, top = pixels[kept], (np.cumsum(clear) - 1)[hill[kept]], top[clear]
    cut = np.maximum(contact, _FOOT * _CLEAR * rough[clear] / top).clip(_CUT, _HIGHEST_CUT)
    centre, spread = _moments(pixels, owner, value[kept] - (cut * top)[owner], cut, smooth.shape[1])
    spread += np.eye(2) * 0.1 * smoothing**2  # a blob of one pixel has no moments
    return ImageBlobs(Blobs(centre, spread, top, top / rough[clear], contact), smooth, level, pixels, owner)


def _moments(
    pixels: np.ndarray, owner: np.ndarray, weight: np.ndarray, cut: np.ndarray, columns: int
) -> tuple[np.ndarray, np.ndarray]:
    """Centres, and the covariances of the Gaussians whose caps above `cut` times their height have these moments."""
    above = weight > 0
    owner, weight, at = owner[above], weight[above].astype(float), np.stack(np.divmod(pixels[above], columns)[::-1])
    total = functools.partial(np.bincount, owner, minlength=len(cut))
    weight /= total(weight)[owner]
    centre = np.stack([total(weight * own) for own in at])
    x, y = at - centre[:, owner]
    xx, xy, yy = (total(weight * product) for product in (x * x, x * y, y * y))
    depth = -np.log(cut)
    cap = 1 - cut * (1 + depth)
    return centre.T, np.moveaxis(np.array([[xx, xy], [xy, yy]]) * cap / (cap - cut * depth**2 / 2), -1, 0)
