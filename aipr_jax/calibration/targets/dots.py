"""Bright or dark dots of any size: where they may be, and their exact centres."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

FEWEST = 9
_MOST_BLOBS = 20_000
_FAINTEST = 0.1  # of the strength of the strongest few
_WINDOW = 3.2  # radius that is looked at, in the sigmas of the blob filter: a little over two of a disc's radii
_WIDER = 1.5  # for another try at a dot that fills its window
_FULL = 0.4  # of its area
_WIDEST = 0.55  # of the spacing
_EDGE = 0.2, 0.6  # of a dot's contrast, between which a pixel comes to count fully. Glints then do not pull
_SIDE = 25  # samples across a window
_PLACES = np.stack(np.meshgrid(*[np.linspace(-1, 1, _SIDE)] * 2), -1)
_RADII = np.linalg.norm(_PLACES, axis=-1)
_RIM = (_RADII > 0.85) & (_RADII <= 1)
_RESOLVED = 5.5  # pixels of radius, from which a dot has an edge of its own
_SPOKES = np.exp(2j * np.pi * np.arange(32) / 32).view(float).reshape(-1, 2)
_ALONG = np.linspace(0.6, 1.5, 25)  # radii, between which that edge is looked for
_EDGE_REACH = 0.35  # radii to either side of it
_SHADED = 0.15  # of its usual steepness, which it keeps in a shadow


class DotCandidates(NamedTuple):
    """Places in a photograph that may be dots of one size and polarity."""

    sign: int  # 1 for bright, −1 for dark
    sigma: float  # pixels, of the filter that they answer
    pixels: np.ndarray  # (n, 2) column, row; the strongest first
    strength: np.ndarray  # (n,) counts


class Outlines(NamedTuple):
    """NaN where there is no whole dot."""

    pixels: np.ndarray  # (n, 2) centres
    area: np.ndarray  # (n,) square pixels
    contrast: np.ndarray  # (n,) counts
    harmonics: (
        np.ndarray
    )  # (n, 2) complex: Σ zᵏ / Σ |z|ᵏ over the dot, k = 3 and 4; a triangle's and a square's corners


def find_dot_candidates(image: np.ndarray) -> Iterator[DotCandidates]:
    """Of each polarity and size. A blob's strength is its lesser curvature, so that edges and scratches have none."""
    step, image = 1, image - image.mean()
    while min(image.shape) >= 32:
        for sigma in (1.5, 2.1):
            smooth = np.pad(ndimage.gaussian_filter(image, sigma), 1, "edge")
            along, down = np.diff(smooth[1:-1], 2, 1), np.diff(smooth[:, 1:-1], 2, 0)
            mixed = (smooth[2:, 2:] + smooth[:-2, :-2] - smooth[2:, :-2] - smooth[:-2, 2:]) / 2
            for sign in (1, -1):
                response = sigma**2 * (-sign * (along + down) - np.hypot(along - down, mixed))
                peaks = np.argwhere((response == ndimage.maximum_filter(response, 5)) & (response > 0))
                peaks = peaks[np.argsort(-response[tuple(peaks.T)])[:_MOST_BLOBS]]
                if len(peaks) >= FEWEST:
                    strength = response[tuple(peaks.T)]
                    keep = strength > _FAINTEST * strength[FEWEST - 1]
                    keep[KDTree(peaks).query_pairs(3, output_type="ndarray")[:, 1]] = False  # a flat top
                    peaks = peaks[keep] + _tops(np.pad(response, 1, "edge"), peaks[keep] + 1)
                    yield DotCandidates(sign, sigma * step, (peaks[:, ::-1] + 0.5) * step - 0.5, strength[keep])
        rows, columns = (side // 2 for side in image.shape)
        image, step = image[: 2 * rows, : 2 * columns].reshape(rows, 2, columns, 2).mean((1, 3)), 2 * step


def _tops(response: np.ndarray, peaks: np.ndarray) -> np.ndarray:
    """(n, 2) from the highest pixels to the tops of parabolas through them."""
    before, at, after = (response[tuple((peaks[:, None] + way * np.eye(2, dtype=int)).T)].T for way in (-1, 0, 1))
    return (after - before) / np.maximum(2 * (2 * at - before - after), 1e-20)


def outlines(image: np.ndarray, blobs: DotCandidates, near: np.ndarray, cell: np.ndarray) -> Outlines:
    """Of the dots at (n, 2) pixels `near`, which are like those `blobs`, though some may be larger.

    The rows of the (2, 2) `cell` are the pixel steps to neighbouring dots, along which harmonics are measured.
    """
    spacing = np.sqrt(abs(np.linalg.det(cell)))
    radius, found = min(_WINDOW * blobs.sigma / spacing, _WIDEST), None
    smooth = ndimage.gaussian_filter(blobs.sign * image.astype(float), radius * spacing / _SIDE)
    spline = ndimage.spline_filter(smooth, mode="nearest")
    while found is None or (radius < _WIDEST * _WIDER and np.isnan(found.area).any()):
        wanted = slice(None) if found is None else np.isnan(found.area)
        own = _outlines(spline, near[wanted], min(radius, _WIDEST) * cell, _FULL if radius < _WIDEST else 1)
        found = found or own
        for whole, part in zip(found, own, strict=True):
            whole[wanted] = part
        radius *= _WIDER
    whole = np.isfinite(found.area)
    if whole.any() and np.median(radii := np.sqrt(found.area[whole] / np.pi)) > _RESOLVED:
        found.pixels[whole] = _between_edges(spline, found.pixels[whole], radii[:, None, None] * cell / spacing)
    return found


def _sampled(spline: np.ndarray, pixels: np.ndarray) -> np.ndarray:
    return ndimage.map_coordinates(spline, np.moveaxis(pixels, -1, 0)[::-1], mode="nearest", prefilter=False)


def _between_edges(spline: np.ndarray, pixels: np.ndarray, ellipses: np.ndarray) -> np.ndarray:
    """The middles of dots of about those (n, 2, 2) half-axes. A shadow on a dot leaves its outermost edge in place."""
    spokes, radii = _SPOKES @ ellipses, (_ALONG[1:] + _ALONG[:-1]) / 2
    oval = np.c_[_SPOKES, np.ones(len(_SPOKES)), _SPOKES.prod(1), np.diff(_SPOKES**2)]  # an edge's shift, and shape
    for _ in range(3):
        fall = np.maximum(-np.diff(_sampled(spline, pixels[:, None, None] + spokes[:, :, None] * _ALONG[:, None])), 0)
        plain = fall > _SHADED * np.median(fall.max(2), 1)[:, None, None]
        outermost = (radii * plain * (fall == ndimage.maximum_filter1d(fall, 5))).max(2, keepdims=True)
        fall = fall * np.maximum(1 - ((radii - outermost) / _EDGE_REACH) ** 2, 0) + 1e-20
        edges, weight = fall @ radii / fall.sum(2), np.ones(fall.shape[:2])
        for _ in range(5):  # specks, and shadows too deep to see into, get little weight
            shape = np.linalg.pinv(weight[..., None] * oval) @ (weight * edges)[..., None]
            miss = abs(edges - (oval @ shape)[..., 0])
            weight = 1 / np.hypot(1, (miss / (3 * np.median(miss, 1, keepdims=True) + 0.01)) ** 2)
        pixels = pixels + (shape[:, :2] * ellipses).sum(1)
    return pixels


def _outlines(spline: np.ndarray, pixels: np.ndarray, window: np.ndarray, fullest: float) -> Outlines:
    """The rows of `window` are conjugate half-axes of the ellipse that is looked at."""
    plane, middle = np.dstack([_PLACES, np.ones_like(_RADII)]), _RADII < 0.3
    for _ in range(3):  # each time, the background is taken from a better centred ring
        at = pixels[:, None, None] + _PLACES @ window
        light = _sampled(spline, at)
        ring = np.clip(light[:, _RIM], *np.quantile(light[:, _RIM], [0.1, 0.8], axis=1, keepdims=True))
        light -= np.moveaxis(plane @ np.linalg.lstsq(plane[_RIM], ring.T, rcond=None)[0], -1, 0)
        contrast = np.maximum(np.quantile(light[:, middle], 0.8, axis=1), 1e-20)
        weight = np.clip((light / contrast[:, None, None] - _EDGE[0]) / np.ptp(_EDGE), 0, 1) * (_RADII <= 1)
        parts, _ = ndimage.label(weight > 0, np.pad(np.ones((1, 3, 3)), ((1, 1), (0, 0), (0, 0))))
        own = parts[:, middle][np.arange(len(parts)), light[:, middle].argmax(1)]
        weight *= parts == own[:, None, None]
        total = np.maximum(weight.sum((1, 2)), 1e-20)
        centre = np.tensordot(weight, _PLACES, 2) / total[:, None]
        pixels = pixels + centre @ window
    outside = ((at < 0) | (at > np.array(spline.shape[::-1]) - 1)).any(-1)
    broken = (
        (total < 1) | (total > fullest * (_RADII <= 1).sum()) | ((weight * (_RIM | outside)).sum((1, 2)) > 0.01 * total)
    )
    z = (_PLACES - centre[:, None, None]) @ [1, 1j]
    harmonics = np.stack(
        [(weight * z**k).sum((1, 2)) / ((weight * abs(z) ** k).sum((1, 2)) + 1e-20) for k in (3, 4)], 1
    )
    found = Outlines(pixels, total * abs(np.linalg.det(window)) * (2 / (_SIDE - 1)) ** 2, contrast, harmonics)
    for values in found:
        values[broken] = np.nan
    return found
