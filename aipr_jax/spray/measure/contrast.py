"""Where a frame differs from its background, and the outline of that."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import contourpy
import numpy as np
from scipy import ndimage

from aipr_jax.spray.measure.settings import Kind
from aipr_jax.spray.measure.shape import area_of

_SAMPLES = 4000  # pixels on which a frame's light and noise are measured
_MAD_TO_SIGMA = 1.4826
_FINEST = 0.002  # of a frame's full scale: no noise is taken to be less, as a black level cut off at 0 would be
_DIM = 0.1  # of the background's bright parts: below it, no shadow can be seen
_TEXTURE = 4.0  # sigmas of a pixel's noise, at which schlieren count in full
_EDGE_NOISE, _CORE_NOISE = 3.5, 7.0  # sigmas that a spray's edge, and somewhere its inside, must stand out by
_HIGHEST_EDGE = 0.7  # of the contrast, however great the noise
_NOISE_PATCH = 100  # squared sigmas of the smoothing: noise makes no larger patch, so a faint spray is known by size
_SHADOW = 0.5  # of the light: what blocks more stands out, however the speckle changes
_DROPLET = 0.05  # of the main body's area; smaller pieces are not spray


def smooth(image: np.ndarray, sigma: float) -> np.ndarray:
    """Gaussian, as sums of shifted rows, which for a few taps take a third of SciPy's time."""
    reach = int(2.4 * sigma)
    taps = np.exp(-0.5 * (np.arange(-reach, reach + 1, dtype=np.float32) / np.float32(sigma)) ** 2)
    flat, width = np.pad(image, reach, "edge").ravel(), image.shape[1] + 2 * reach
    for step in (width, 1):
        shifted = np.lib.stride_tricks.sliding_window_view(flat, len(flat) - 2 * reach * step)[::step]
        flat = np.einsum("i,ij->j", taps / taps.sum(), shifted)
    return np.lib.stride_tricks.sliding_window_view(flat, image.shape[1])[::width].copy()


def binned(image: np.ndarray, factor: int) -> np.ndarray:
    """Means of squares of pixels. A remainder at the far edges is left out."""
    rows, columns = (side // factor for side in image.shape)
    tall = image[: rows * factor].reshape(rows, factor, -1).sum(1, np.float32)
    return functools.reduce(np.add, (tall[:, i : columns * factor : factor] for i in range(factor))) / factor**2


def grown(mask: np.ndarray, reach: float) -> np.ndarray:
    """A mask, widened by `reach` pixels along rows and columns."""
    return ndimage.maximum_filter(mask, 2 * round(reach) + 1)


def _spread(values: np.ndarray) -> float:
    return _MAD_TO_SIGMA * float(np.median(np.abs(values - np.median(values))))


def relative_light(frame: np.ndarray, background: np.ndarray) -> float:
    """The factor from one's light to the other's: the commonest, which holds even if spray covers most pixels."""
    black = 0.02 * np.abs(background).max() + 1e-12  # so that black pixels say 1
    ratios = np.sort(np.log((np.abs(frame) + black) / (np.abs(background) + black)), axis=None)
    third = len(ratios) // 3
    widths = ratios[third:] - ratios[: len(ratios) - third]
    middle = ratios[widths.argmin() + third // 2]
    return float(np.exp(np.median(ratios[np.abs(ratios - middle) <= 3 * widths.min()])))


class Signal(NamedTuple):
    """A frame's difference from its background, and the standard deviation of its noise."""

    values: np.ndarray  # (rows, columns): 0 without spray, and positive in it
    noise: float


@dataclass(frozen=True)
class Background:
    """An empty frame, and how frames are compared with it."""

    image: np.ndarray  # (rows, columns)
    kind: Kind
    smoothing: float  # sigma, in pixels
    view: np.ndarray  # (rows, columns): where a spray could be seen
    clear: np.ndarray  # (rows, columns): where, within that, none is expected
    texture: float = 0.0  # the change, in counts, at which schlieren count in full if the noise is less
    mismatch: float = 0.0  # the least noise of a signal, where the background is known not to fit the frames

    @functools.cached_property
    def _samples(self) -> np.ndarray:
        places = np.flatnonzero(self.clear & self.view if (self.clear & self.view).any() else self.view)
        weights = self._shine.take(places).astype(float)  # noise grows with the light
        weights = np.minimum(weights, np.quantile(weights, 0.9))  # and glints are few
        return np.random.default_rng(0).choice(places, _SAMPLES, p=weights / weights.sum())

    @functools.cached_property
    def _shine(self) -> np.ndarray:
        """What a shadow is a share of."""
        shine = smooth(self.image, self.smoothing)
        return np.maximum(shine, max(_DIM * float(np.quantile(shine, 0.99)), 1e-9))

    @functools.cached_property
    def _full_scale(self) -> float:
        return float(np.abs(self.image).max())

    def light(self, frame: np.ndarray) -> float:
        return relative_light(frame.take(self._samples), self.image.take(self._samples))

    def signal(self, frame: np.ndarray) -> Signal:
        """Added light, the share of the light that is blocked, or the share of the pixels that are changed."""
        light = self.light(frame)
        change = frame - np.float32(light) * self.image
        least = _FINEST * max(light * self._full_scale, float(frame.max()), 1e-9)
        if self.kind == "bright":
            values = smooth(change, self.smoothing)
        elif self.kind == "dark":
            values, least = smooth(change, self.smoothing) / self._shine * np.float32(-1 / light), _FINEST
        else:
            full = max(_TEXTURE * max(_spread(change.take(self._samples)), 2 * least), light * self.texture)
            values, least = smooth(np.minimum(np.abs(change) / np.float32(full), 1), self.smoothing), 10 * _FINEST
            values -= np.median(values.take(self._samples))
        samples = values.take(self._samples)
        noise = -_MAD_TO_SIGMA * float(np.median(np.r_[samples[samples < 0], 0]))  # spray is on the other side
        values *= self.view
        return Signal(values, max(noise, least, self.mismatch))


def lit_region(image: np.ndarray) -> np.ndarray:
    """Where a background is lit: all but the dark that reaches the frame's edge, as a window's rim and a nozzle do."""
    fine = smooth(image, 1.5)
    bright = float(np.quantile(fine, 0.99))
    near = ndimage.maximum_filter(fine, 7)
    lit = ndimage.binary_fill_holes(fine > np.maximum(_DIM * bright, 0.5 * near))
    return ndimage.grey_opening(ndimage.grey_closing(lit, 7), 7)


def contrast_of(signal: Signal, background: Background) -> float:
    """How strong a spray's denser part is; 0 if nothing stands out from the noise."""
    body = _body(signal.values, min(_EDGE_NOISE * signal.noise, _SHADOW if background.kind == "dark" else np.inf), 0)
    if not (values := signal.values[body]).size:
        return 0.0
    largest = np.bincount(ndimage.label(body)[0][body]).max()
    stands_out = values.max() > 2 * _CORE_NOISE * signal.noise or largest > _NOISE_PATCH * background.smoothing**2
    return float(np.quantile(values, 0.75)) if stands_out else 0.0


def _body(values: np.ndarray, edge: float, core: float, region: np.ndarray | None = None) -> np.ndarray:
    """The larger patches above `edge` that reach `core` somewhere in `region`."""
    labels, count = ndimage.label(above := values > edge)
    seeds = values > max(core, edge)
    sizes = np.zeros(count + 1)
    seeded = labels[seeds if region is None else seeds & region]
    sizes[seeded] = np.bincount(labels[above], minlength=count + 1)[seeded]
    return (sizes > max(_DROPLET * sizes.max(), 4)).take(labels)


class Outline(NamedTuple):
    """The edge of a spray, and the pixels within it."""

    polygons: list[np.ndarray]  # each (n, 2) as (column, row), closed; none without spray
    inside: np.ndarray  # (rows, columns)

    @property
    def middle(self) -> np.ndarray:
        return np.argwhere(self.inside).mean(0)[::-1]


def trace(
    signal: Signal, contrast: float, threshold: float, smoothing: float, region: np.ndarray | None = None
) -> Outline:
    """The outline at a `threshold` share of the `contrast`, of what reaches into `region`.

    An edge that is as sharp as the smoothing allows is put at half its height, where it was before the smoothing.
    """
    edge = max(threshold * contrast, min(_EDGE_NOISE * signal.noise, _HIGHEST_EDGE * contrast))
    core = min(max(1.5 * edge, _CORE_NOISE * signal.noise), 0.75 * contrast)
    inside, reach = _body(signal.values, edge, core, region), round(2 * smoothing + 1)
    if not inside.any():
        return Outline([], inside)
    rows, columns = (np.flatnonzero(inside.any(axis)) for axis in (1, 0))
    box = tuple(slice(max(own[0] - 1, 0), own[-1] + 2) for own in (rows, columns))
    values = signal.values[box]
    level = np.maximum(edge, ndimage.maximum_filter(values, 2 * reach + 1) / 2)
    above = np.where(inside[box] | (values <= edge), values - level, -edge)
    inside[box] = above > 0
    lines = contourpy.contour_generator(z=np.pad(above, 1, constant_values=-contrast), line_type="Separate").lines(0)
    corner = np.array([box[1].start, box[0].start]) - 1
    areas = [area_of(np.asarray(line)) for line in lines]
    kept = [line + corner for line, area in zip(lines, areas, strict=True) if area > _DROPLET * max(areas)]
    return Outline(kept, inside)
