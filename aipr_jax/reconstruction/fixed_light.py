"""The light that stays put in a recording and is no particle's: reflections, glare, hot pixels and dirt."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.ndimage import maximum_filter, uniform_filter
from scipy.spatial import KDTree

from aipr_jax.calibration.resting import at_rest
from aipr_jax.geometry.camera import Camera
from aipr_jax.geometry.grid import Grid
from aipr_jax.imaging.blobs import Blobs, ImageBlobs, find_blobs
from aipr_jax.imaging.filters import dilate, gaussian_blur
from aipr_jax.imaging.levels import Levels, remove_background
from aipr_jax.synthetic.spots import draw_spots

_SMOOTHING = 0.7  # pixels
_FAINTEST = 0.02  # of a typical particle's peak
_QUARTILE_NOISE = 1.3  # with the power of the number of frames that goes with it, fitted from 2 to 24
_SCATTER = 30  # pixels by which frames are displaced, to show what passing particles leave by chance
_BY_CHANCE = 0.2  # share of the removed spots that may be such leavings
_PASSING = 2.0  # pixels over which passing light is averaged; slow particles, or a train of them, leave less than that
_CLEAR_OF_OTHERS = 0.6  # `Blobs.contact` of a spot that shows what a particle looks like
_SAME_SPOT = 1.5  # pixels
_FEW_FRAMES = 8, 4.0  # below so many, a spot must be this many times steadier
_WITNESSES = 2000  # pixels that tell how bright the fixed light is in a frame


class FixedLight(NamedTuple):
    """Reflections, glare and hot pixels, as an image to subtract."""

    image: Array  # (cameras, rows, columns) counts above the smooth background
    witnesses: tuple[np.ndarray, ...]  # per camera, flat indices of bright pixels of it

    def remove(self, above: Array) -> Array:
        """From a frame's counts above the smooth background. Reflections flicker with the light, so they are scaled."""
        each = zip(np.asarray(above), np.asarray(self.image), self.witnesses, strict=True)
        gains = [np.median(own.ravel()[at] / fixed.ravel()[at]) if len(at) else 1 for own, fixed, at in each]
        return above - np.array(gains, np.float32).clip(0)[:, None, None] * self.image


@jax.jit
def _admit(lowest: list[Array], image: Array, displacement: Array) -> list[Array]:
    """Each pixel's lowest values so far, in rising order, after one more image."""
    image, kept = jnp.roll(image, displacement, (1, 2)), []
    for own in lowest:
        kept.append(jnp.minimum(own, image))
        image = jnp.maximum(own, image)
    return kept


def _least_height(heights: np.ndarray, by_chance: np.ndarray) -> float:
    """The lowest of the heights above which chance accounts for few."""
    falling = -np.sort(-heights)
    chance = np.searchsorted(np.sort(-by_chance), -falling, "right")
    chance = chance + (3 + 2 * np.sqrt(chance)) * (falling < 2 * by_chance.max(initial=0))  # counts scatter
    clear = falling[chance <= _BY_CHANCE * np.arange(1, len(falling) + 1)]
    return float(clear.min(initial=np.inf))


def _beyond_chance(blobs: Blobs, among: np.ndarray, decoys: ImageBlobs) -> np.ndarray:
    """(n,) which of those `among` the blobs outshine the decoys: those of the whole image, or those nearby."""
    # Where the seeding ends, frames that are displaced into the dark leave too little; so the level further in counts.
    energy = maximum_filter(uniform_filter(decoys.smooth**2, 2 * _SCATTER), 4 * _SCATTER)
    usual = np.sqrt(energy.clip(0)) + decoys.noise

    def measures(own: Blobs) -> np.ndarray:
        column, row = np.rint(own.centre).astype(int).T
        return np.stack([own.height, own.height / usual[row, column]])

    each = zip(measures(blobs), measures(decoys.blobs), strict=True)
    return among & np.any([own >= _least_height(own[among], by_chance) for own, by_chance in each], 0)


def _drawn(
    resting: Sequence[tuple[np.ndarray, Blobs]], cameras: Sequence[Camera], shape: tuple[int, ...]
) -> np.ndarray:
    """Images of the particles at rest that two cameras show clearly, for where a third shows them on glare.

    `resting` holds each camera's (n, 3) points and their blobs.
    """
    points = np.concatenate([own for own, _ in resting])
    blobs = Blobs(*map(np.concatenate, zip(*(own for _, own in resting), strict=True)))
    if len(points) < 2:
        return np.zeros((len(cameras), *shape), np.float32)
    pixels = np.stack([camera.project(points) for camera in cameras], 1)
    pairs = KDTree(pixels.reshape(len(points), -1)).query_pairs(_SAME_SPOT, p=np.inf, output_type="ndarray")
    first, second = pairs[~np.isin(pairs[:, 0], pairs[:, 1])].T
    first, once = np.unique(first, return_index=True)
    dimmer = np.where(blobs.height[first] < blobs.height[second[once]], first, second[once])
    variance = np.maximum(blobs.area[dimmer] - 1.1 * _SMOOTHING**2, 0.25)
    peak, sigma = blobs.height[dimmer] * (1 + _SMOOTHING**2 / variance), np.sqrt(variance)[:, None].repeat(2, 1)
    middle = (pixels[first] + pixels[second[once]]) / 2
    images = [draw_spots(own, peak, sigma.clip(max=4), (shape[0], shape[1])) for own in middle.swapaxes(0, 1)]
    return np.array(images, np.float32)


def find_fixed_light(
    frames: Iterable[Array],
    count: int,
    valid: np.ndarray,
    levels: Levels,
    cameras: Sequence[Camera] | None,
    grid: Grid,
) -> FixedLight | None:
    """From about `count` frames, spread over a recording, of (cameras, rows, columns) counts above the background.

    Each pixel's lower quartile over time holds the fixed light, but also particles at rest, and what passing ones
    leave by chance. Only spots that are neither count. Without `cameras`, none is taken for a particle at rest.
    """
    lowest = scattered = [jnp.full(valid.shape, jnp.inf)] * (max(count - 2, 0) // 4 + 1)
    total, seen, rng = jnp.zeros(valid.shape), 0, np.random.default_rng(0)
    for above in frames:
        lowest = _admit(lowest, above, np.zeros(2, int))
        scattered = _admit(scattered, above, rng.integers(-_SCATTER, _SCATTER, 2))
        total, seen = total + above, seen + 1
    if seen < 2:
        return None
    peak, rank = levels.peak[:, None, None], min(max(seen - 2, 0) // 4, len(lowest) - 1)
    steady, chance = (remove_background(own[rank], valid, levels.noise * 0.7) / peak for own in (lowest, scattered))
    wide, close = (gaussian_blur(total / seen - lowest[rank], sigma, 4) / peak for sigma in (_PASSING, _SMOOTHING))
    # In a few frames, particles that move towards one camera hardly leave their place in its image.
    passing = np.maximum(wide, close * (_FEW_FRAMES[1] if seen < _FEW_FRAMES[0] else 0))

    def views(images: Array) -> list[ImageBlobs]:
        each = zip(images, valid, levels.noise / levels.peak, strict=True)
        return [
            find_blobs(image, mask, _SMOOTHING, noise * _QUARTILE_NOISE / seen**0.35, _FAINTEST, local=False)
            for image, mask, noise in each
        ]

    found, masks = views(steady), []
    smooth, resting = np.stack([view.smooth for view in found]), []
    spare = np.zeros(valid.shape, bool)
    for j, (view, decoys) in enumerate(zip(found, views(chance), strict=True)):
        blobs = view.blobs
        column, row = np.rint(blobs.centre).astype(int).T
        fixed = _beyond_chance(blobs, np.ones(len(row), bool), decoys)
        if cameras is not None:
            rests, points = at_rest(j, tested := blobs.take(fixed), smooth, valid, cameras, grid)
            clear = rests & (tested.contact < _CLEAR_OF_OTHERS)
            resting.append((points[clear], tested.take(clear)))
            spared = np.zeros(len(row), bool)
            spared[fixed] = rests
            fixed &= ~spared
            spare[j] = view.paint(spared)
        fixed &= blobs.height > passing[j, row, column]
        masks.append(view.paint(_beyond_chance(blobs, fixed, decoys)))
    if not np.any(masks):
        return None
    image = np.asarray(dilate(jnp.asarray(masks, jnp.float32), 2) * ~spare * steady)
    if cameras is not None:
        image = image - np.minimum(_drawn(resting, cameras, valid.shape[1:]), image.clip(0))
    image = image * peak
    bright = [
        np.flatnonzero(own > max(3 * noise, 0.2 * top)) for own, noise, top in zip(image, *levels[:2], strict=True)
    ]
    return FixedLight(jnp.asarray(image), tuple(at[:: 1 + len(at) // _WITNESSES] for at in bright))
