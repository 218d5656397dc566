"""Signs that markers are mislabelled, though a camera fits them: a polynomial absorbs much that no lens could do."""

from itertools import islice
from typing import NamedTuple

import numpy as np

from aipr_jax.calibration.markers import MarkerFit
from aipr_jax.calibration.physical_fit import physical_cameras, some_of
from aipr_jax.geometry.rays import intersect, pixels_per_unit

_MARKERS = 150  # that are looked at. More would only make the target's own small faults look significant
_ASKEW = 0.03  # a mirror or a machined target is truer than this
_CLOSE = 1.5  # pixels rms


class DepthStretch(NamedTuple):
    """How far the markers' z is out of scale with their x and y."""

    factor: float  # by which z would have to grow, against x and y, for a real lens to see the markers so
    evidence: float  # the fall of −2 log likelihood that this brings


def depth_stretch(
    points: np.ndarray, pixels: np.ndarray, image_shape: tuple[int, ...] | None, curved: bool
) -> DepthStretch:
    """Square pixels tie the scale of z to that of x and y, the more closely the more oblique the view is.

    A flat window is always allowed for, and a cylinder if the wall may be `curved`.
    """
    few = some_of(len(points), _MARKERS)
    searches = (physical_cameras(points[few], pixels[few], image_shape, stretch=free) for free in (False, True))
    (_, plain), (optics, stretched) = (min(islice(own, 2 + curved), key=lambda fit: fit[1]) for own in searches)
    return DepthStretch(float(np.exp(optics("log_stretch"))), plain - stretched)


def plane_offsets(fit: MarkerFit, points: np.ndarray, pixels: np.ndarray) -> dict[float, float]:
    """For markers on planes of constant z: the pixels by which each plane lies beside straight lines of sight."""
    depths, centre = np.unique(points[:, 2]), fit.bounds.mean(1)
    shared = np.ones(len(pixels), bool)
    for own in (pixels[points[:, 2] == z] for z in depths):
        shared &= ((pixels >= own.min(0)) & (pixels <= own.max(0))).all(1)
    if len(depths) < 3 or not shared.any():
        return {}
    rays = pixels[shared][some_of(shared.sum(), _MARKERS)]
    crossings = np.array([intersect(fit.camera, rays, 2, np.r_[centre[:2], z])[:, :2] for z in depths])
    line = np.c_[depths - centre[2], np.ones(len(depths))]
    beside = crossings - np.tensordot(line @ np.linalg.pinv(line), crossings, 1)
    offsets = np.median(np.nan_to_num(np.linalg.norm(beside, axis=2)), 1) * pixels_per_unit(fit.camera, centre)
    return dict(zip(depths.tolist(), offsets.tolist(), strict=True))


def suits_a_lens(fit: MarkerFit, points: np.ndarray, pixels: np.ndarray, image_shape: tuple[int, ...] | None) -> bool:
    """Whether a lens with square pixels, behind any wall, sees the markers about as the fit does."""
    few = some_of(len(points), _MARKERS)
    return any(
        np.hypot(optics("aspect"), optics("skew")) < _ASKEW
        and np.sqrt(2 * (optics.misses(points[few], pixels[few]) ** 2).mean()) < max(3 * fit.rms, _CLOSE)
        for optics, _ in physical_cameras(points[few], pixels[few], image_shape)
    )
