"""From a frame's raw counts to the light of its particles, which is what every method is given."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from jax import Array

from aipr_jax.errors import NoParticlesError
from aipr_jax.geometry.camera import Camera
from aipr_jax.geometry.grid import Grid
from aipr_jax.imaging.levels import Levels, measure_ceilings, measure_noises, measure_peaks, remove_background
from aipr_jax.imaging.sensor import Sensor, measure_sensor, without_hot_pixels
from aipr_jax.parallel import cores, in_threads
from aipr_jax.reconstruction.fixed_light import FixedLight, find_fixed_light

PROBES = 5  # frames on which levels are measured
_QUICK_SAMPLES = 1500  # of a frame's own noise, which they give to 3 %
_SAME_LEVEL = 1.25  # factor within which a frame has the recording's noise and brightness
_FEWEST_SPOTS = 20  # that can tell a frame's brightness
_UNDERSAMPLED = 0.5  # share of the spots that outlast the removal of lone pixels; below it, those are the particles


class CleanFrame(NamedTuple):
    """Arrays are (cameras, rows, columns) unless noted."""

    above: Array  # counts of the particles' light, noise and all
    saturated: np.ndarray
    levels: Levels  # the recording's, unless this frame's plainly differ
    tops: list[np.ndarray]  # per camera, (n, 3) column, row and counts of the spots that stand clear of the noise

    @property
    def spots(self) -> np.ndarray:
        """(cameras,) their number."""
        return np.array([len(own) for own in self.tops])


@dataclass(frozen=True)
class Cleaner:
    """What a recording's frames have in common. Call it with a frame's (cameras, rows, columns) float32 counts."""

    valid: np.ndarray
    region: np.ndarray  # the valid pixels that look through the volume
    sensor: Sensor
    levels: Levels
    hot_pixels: bool = True  # whether lone bright pixels are removed
    fixed: FixedLight | None = None

    @property
    def fixed_share(self) -> np.ndarray:
        """(cameras,) of the pixels on the volume, from which fixed light is removed."""
        touched = self.region & (np.asarray(self.fixed.image) != 0 if self.fixed else False)
        return touched.sum((1, 2)) / np.maximum(self.region.sum((1, 2)), 1)

    def above(self, counts: np.ndarray, noise: np.ndarray) -> Array:
        """From counts that the `sensor` has corrected."""
        above = remove_background(counts, self.valid, noise)
        above = self.fixed.remove(above) if self.fixed else above
        return without_hot_pixels(above, noise) if self.hot_pixels else above

    def __call__(self, images: np.ndarray) -> CleanFrame:
        counts, usual = self.sensor.correct(images), self.levels
        noise = _unless_like(measure_noises(counts, self.valid, _QUICK_SAMPLES), usual.noise)
        above = self.above(counts, noise)
        peak, spots = measure_peaks(above, noise, self.region)
        peak = _unless_like(peak, usual.peak) if min(map(len, spots)) >= _FEWEST_SPOTS else usual.peak
        return CleanFrame(above, counts >= usual.ceiling[:, None, None], Levels(noise, peak, usual.ceiling), spots)


def _unless_like(own: np.ndarray, usual: np.ndarray) -> np.ndarray:
    return usual if (own < _SAME_LEVEL * usual).all() and (usual < _SAME_LEVEL * own).all() else own


def without_dividers(images: np.ndarray, valid: np.ndarray) -> np.ndarray:
    """`valid` without the solid white rows and columns that are drawn between the views of an image splitter."""
    top = np.where(valid, images, -np.inf).max((1, 2), keepdims=True)
    white = ~valid | (images == top)
    return valid & ~white.all(1, keepdims=True) & ~white.all(2, keepdims=True)


def spread_over(count: int, most: int) -> list[int]:
    """Up to `most` of `count` places, evenly from the first to the last."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(int).tolist()


def _with_levels(cleaner: Cleaner, probes: Sequence[np.ndarray], noises: np.ndarray) -> Cleaner:
    """With the median levels of those probes that show particles in every camera."""

    def measure(i: int) -> tuple[int, Levels]:
        above = cleaner.above(probes[i], noises[i])
        peak, spots = measure_peaks(above, noises[i], cleaner.region)
        ceiling = measure_ceilings(probes[i], above, cleaner.valid) if peak.all() else np.full_like(peak, np.inf)
        return min(map(len, spots)), Levels(noises[i], peak, ceiling)

    each = list(in_threads(measure, range(len(probes)), cores()))
    if not (measured := [(spots, levels) for spots, levels in each if levels.peak.all()]):
        blank = each[-1][1].peak.argmin()
        raise NoParticlesError(f"the image of camera {blank + 1} is blank: it shows no particles in the volume")
    most = max(spots for spots, _ in measured)
    noise, peak, ceiling = np.swapaxes([levels for spots, levels in measured if spots > most / 10], 0, 1)
    lower_median = (len(noise) - 1) // 2  # of two kinds of frame, one at least then has the usual levels
    noise, peak = np.sort([noise, peak], 1)[:, lower_median]
    return replace(cleaner, levels=Levels(noise, peak, _highest_finite(ceiling)))


def _highest_finite(ceilings: np.ndarray) -> np.ndarray:
    highest = np.where(np.isfinite(ceilings), ceilings, -np.inf).max(0)
    return np.where(np.isfinite(highest), highest, np.float32(np.inf))


def make_cleaner(frames: Sequence[np.ndarray], valid: np.ndarray, region: np.ndarray) -> Cleaner:
    """From frames of (cameras, rows, columns) float32 counts, spread over a recording. It leaves fixed light in."""
    probes = [frames[i] for i in spread_over(len(frames), PROBES)]
    sensor = measure_sensor(probes, valid)
    probes = [sensor.correct(images) for images in probes]
    valid = np.any([without_dividers(counts, valid) for counts in probes], 0)
    noises = np.array(list(in_threads(lambda counts: measure_noises(counts, valid), probes, cores())))
    cleaner = Cleaner(valid, region & valid, sensor, Levels(noises[0], noises[0], noises[0]), hot_pixels=False)
    above = cleaner.above(probes[0], noises[0])
    before, after = (
        np.array([len(tops) for tops in measure_peaks(own, 6 * noises[0], valid)[1]])
        for own in (above, without_hot_pixels(above, noises[0]))
    )
    undersampled = (after < _UNDERSAMPLED * before - _FEWEST_SPOTS).all()
    return _with_levels(replace(cleaner, hot_pixels=not undersampled), probes, noises)


def without_fixed_light(
    cleaner: Cleaner, frames: Sequence[np.ndarray], cameras: Sequence[Camera] | None, grid: Grid
) -> Cleaner:
    """A cleaner that also removes these frames' fixed light. It spares particles at rest in `grid`, given `cameras`."""
    each = (remove_background(cleaner.sensor.correct(images), cleaner.valid, cleaner.levels.noise) for images in frames)
    if not (fixed := find_fixed_light(each, len(frames), cleaner.valid, cleaner.levels, cameras, grid)):
        return cleaner
    probes = [cleaner.sensor.correct(frames[i]) for i in spread_over(len(frames), PROBES)]
    noises = np.array([measure_noises(counts, cleaner.valid, _QUICK_SAMPLES) for counts in probes])
    noises = np.array([_unless_like(noise, cleaner.levels.noise) for noise in noises])
    return _with_levels(replace(cleaner, fixed=fixed), probes, noises)
