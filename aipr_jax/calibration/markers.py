"""Fits a camera to markers of known position, choosing the model that the markers support."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import TypeVar

import numpy as np

from aipr_jax.calibration.approximation import CLOSE, approximate
from aipr_jax.calibration.physical_camera import PhysicalCamera
from aipr_jax.calibration.physical_fit import leverages, physical_cameras, some_of
from aipr_jax.calibration.polynomial import MarkerFit as MarkerFit
from aipr_jax.calibration.polynomial import expected_errors, polynomial_fits, shows_curvature
from aipr_jax.errors import InputError
from aipr_jax.geometry.grid import box_lattice

Model = TypeVar("Model")

_WORTHWHILE = 0.98  # a larger model must cut the expected error by this factor
_SURELY_CURVED = 0.85  # and a cylinder by this, since a false one extrapolates badly
_PERFECT = 1e-3  # pixels
_GOOD = 0.01  # pixels, below which only an unseen curvature is a reason to try physical models
_TIGHT = 1.05  # expected error in use over that at the markers, up to which a pinhole needs no help
_MOST_MARKERS = 4000  # that a physical model is fitted to
_TO_RIM = 0.1  # of each side, since the markers' box seldom holds all of the round volume
_BEFORE_CAUSTIC = 0.68  # of a cylinder's radius. Past 1 / index, rays cross and a point can have two images


def surroundings(points: np.ndarray) -> np.ndarray:
    """(3, 2) bounds where a camera from these markers is likely to be used: a plate serves a volume well beyond it."""
    low, high = points.min(0), points.max(0)
    return ((low + high) / 2)[:, None] + np.outer(np.maximum(high - low, (high - low).max() / 2) / 2, [-1, 1])


def _simplest(candidates: Iterable[tuple[Model, float]]) -> tuple[Model, float]:
    """Of models by rising freedom and their expected errors, the last that is worth its while."""
    best, *others = candidates
    for other in others:
        if other[1] < _WORTHWHILE * best[1] and best[1] > _PERFECT:
            best = other
    return best


def fit_polynomial(points: np.ndarray, pixels: np.ndarray) -> MarkerFit:
    """`fit_camera` without the physical models: quick, and as good among the markers unless a wall is curved."""
    return _simplest(polynomial_fits(points, pixels, points))[0]


def fit_camera(
    points: np.ndarray, pixels: np.ndarray, volume: np.ndarray | None = None, image_shape: tuple[int, ...] | None = None
) -> MarkerFit:
    """Fits (n, 3) world points to their (n, 2) pixels (column, row).

    The models are a pinhole; a lens with square pixels, alone or behind a flat window or a cylinder's wall; and a
    pinhole with polynomial corrections of rising degree. Each must predict left-out markers better than those before.
    Given the (3, 2) bounds of the `volume` in use, a model is also charged for how loosely the markers hold it there.
    The images' (rows, columns) tell about where the lens's axis is.

    >>> import aipr_jax as ap
    >>> true = ap.pinhole_camera((30, 0, -200), np.eye(3), focal_length=2000, principal_point=(600, 400))
    >>> points = ap.Grid.centred((10, 40, 40)).lattice(4)
    >>> fit = fit_camera(points, true.project(points))
    >>> fit.camera.project(np.zeros(3)).round(3)
    array([300., 400.])
    """
    points, pixels = np.asarray(points, float), np.asarray(pixels, float)
    in_use = points if volume is None else box_lattice(volume, 7)
    pinhole, *corrected = polynomial_fits(points, pixels, in_use)
    fit, error = _simplest([pinhole, *corrected])
    plain = fit is pinhole[0] and corrected and error < _TIGHT * fit.held_out_rms
    if plain or (error < _GOOD and (fit is pinhole[0] or shows_curvature(points))):
        return fit
    with contextlib.suppress(InputError, np.linalg.LinAlgError), np.errstate(all="ignore"):  # no lens is like that
        (optics, held_out), own_error = _simplest(_physical_fits(points, pixels, in_use, image_shape, fit))
        # A polynomial's error leaves out the terms that it cannot see, so a tie goes to the physical model.
        if own_error < _WORTHWHILE * pinhole[1] and _WORTHWHILE * own_error < max(error, _PERFECT):
            followed = _follow(optics, points, volume, max(CLOSE, held_out / 3), image_shape)
            residuals = pixels - followed.camera.project(points)
            lost = np.sqrt(max((residuals**2).sum(1).mean() - held_out**2, 0))
            if _WORTHWHILE * np.hypot(own_error, lost) < error + CLOSE:
                return MarkerFit(followed.camera, followed.model, residuals, np.hypot(held_out, lost), fit.bounds)
    return fit


def _physical_fits(
    points: np.ndarray, pixels: np.ndarray, in_use: np.ndarray, image_shape: tuple[int, ...] | None, rival: MarkerFit
) -> Iterator[tuple[tuple[PhysicalCamera, float], float]]:
    """Each model with its held-out error, and the error expected in use."""
    points, pixels, in_use = (own[some_of(len(own), _MOST_MARKERS)] for own in (points, pixels, in_use))
    least = np.inf
    for optics, _ in physical_cameras(points, pixels, image_shape):
        inside = in_use[optics.radii(in_use) <= _limit(optics, points)]
        held_out, error = expected_errors(
            pixels - optics.project(points, pixels), *leverages(optics, points, pixels, inside)
        )
        if optics.wall != "cylinder" or error < _SURELY_CURVED * least:
            least = min(least, error)
            yield (optics, held_out), error if np.isfinite(error) else np.inf
        if optics.wall == "window" and _WORTHWHILE * held_out < rival.held_out_rms and rival.model != "pinhole":
            return  # the polynomial saw nothing that is left for a cylinder to explain


def _limit(optics: PhysicalCamera, points: np.ndarray) -> float:
    return max(_BEFORE_CAUSTIC, 1.005 * optics.radii(points).max())


def _follow(
    optics: PhysicalCamera,
    points: np.ndarray,
    volume: np.ndarray | None,
    within: float,
    image_shape: tuple[int, ...] | None,
) -> MarkerFit:
    """The one camera model that follows the optics around the markers and through the volume."""
    corners = np.r_[surroundings(points).T, points if volume is None else volume.T]
    box, limit = np.c_[corners.min(0), corners.max(0)], _limit(optics, points)

    def project(own: np.ndarray) -> np.ndarray:
        return np.where(optics.radii(own)[:, None] <= limit, optics.project(own), np.nan)

    also = points[some_of(len(points), 1000)]
    if optics.wall == "cylinder":  # a lattice is too coarse at its rim, where the picture bends most
        box = box + np.diff(box) * [-_TO_RIM, _TO_RIM]
        also = np.r_[also, np.random.default_rng(0).uniform(box[:, 0], box[:, 1], (3000, 3))]
    name = "lens" if optics.wall == "lens" else f"lens + {optics.wall}"
    return approximate(project, box, name, image_shape, within=within, also=also)
