"""A pinhole with polynomial corrections, fitted to markers by linear least squares."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from aipr_jax.errors import InputError
from aipr_jax.geometry.camera import DEGREES, QUARTIC, Camera, matrix_camera

_DEGREES = DEGREES[:QUARTIC]
_MODELS = {1: "pinhole", 2: "pinhole + quadratic", 3: "pinhole + cubic", 4: "pinhole + quartic"}
FARTHEST = 1e12  # LAPACK can loop for ever once something overflows
FEWEST_MARKERS = 8
_MARKERS_PER_TERM = 2.5


@dataclass(frozen=True)
class MarkerFit:
    """A camera, the name of its model, and how well it fits the markers."""

    camera: Camera
    model: str
    residuals: np.ndarray  # (n, 2) marker pixels minus the camera's
    held_out_rms: float  # pixels, each marker predicted from the others
    bounds: np.ndarray  # (3, 2) the box around the markers

    @property
    def rms(self) -> float:
        """Root mean square distance between markers and camera, in pixels."""
        return float(np.sqrt((self.residuals**2).sum(1).mean()))


def expected_errors(residuals: np.ndarray, leverage: np.ndarray, leverage_in_use: np.ndarray) -> tuple[float, float]:
    """The rms error of markers that are left out; and that, raised by how much looser the camera is in use."""
    held_out = float(np.sqrt(((residuals / np.maximum(1 - leverage, 1e-6)) ** 2).sum(1).mean()))
    return held_out, held_out * np.sqrt(1 + max(leverage_in_use.mean() - leverage.mean(), 0))


def polynomial_fits(points: np.ndarray, pixels: np.ndarray, in_use: np.ndarray) -> Iterator[tuple[MarkerFit, float]]:
    """By rising degree, while the markers suffice: each fit, and its expected error at the (m, 3) points `in_use`.

    Terms that the markers cannot show, such as Z² on two planes, are left out whichever way the planes lie.
    """
    _check_spread(points, pixels)
    bounds = np.stack([points.min(0), points.max(0)], 1)
    centre, scale = bounds.mean(1), np.ptp(bounds, axis=1) / 2
    pinhole = matrix_camera(_projection_matrix((points - centre) / scale, pixels), centre, scale)
    design, design_in_use = pinhole.design(points), pinhole.design(in_use)
    basis = np.eye(QUARTIC)[:, :4]
    for degree, name in _MODELS.items():
        if degree > 1:
            basis = np.c_[basis, _visible_terms(design, basis, degree)]
            if len(points) < _MARKERS_PER_TERM * basis.shape[1]:
                return
        orthonormal, triangle = np.linalg.qr(design @ basis)
        numerator = basis @ np.linalg.solve(triangle, orthonormal.T @ pixels)
        residuals = pixels - design @ numerator
        looseness = (np.linalg.solve(triangle.T, (design_in_use @ basis).T) ** 2).sum(0)
        held_out, error = expected_errors(residuals, (orthonormal**2).sum(1, keepdims=True), looseness)
        yield MarkerFit(pinhole._replace(numerator=numerator), name, residuals, held_out, bounds), error


def shows_curvature(points: np.ndarray) -> bool:
    """Whether (n, 3) markers show every quadratic term, as those on two planes do not."""
    design = matrix_camera(np.eye(4)[[0, 1, 3]], points.mean(0), np.ptp(points, axis=0) / 2).design(points)
    return _visible_terms(design, np.eye(QUARTIC)[:, :4], 2).shape[1] == (_DEGREES == 2).sum()


def _check_spread(points: np.ndarray, pixels: np.ndarray) -> None:
    if len(points) < FEWEST_MARKERS:
        raise InputError(f"{len(points)} markers are too few: a camera needs at least {FEWEST_MARKERS}")
    if not ((abs(points) < FARTHEST).all() and (abs(pixels) < FARTHEST).all()):
        raise InputError(f"the markers hold values that are not finite, or past {FARTHEST:.0e}")
    spread, axes = np.linalg.svd(points - points.mean(0), full_matrices=False)[1:]
    depth = (points - points.mean(0)) @ axes[2]
    off_plane = abs(depth - np.median(depth)) > np.ptp(depth) / 4
    if spread[2] <= 2e-3 * spread[0] or off_plane.sum() < 2:
        raise InputError("the markers lie in one plane, which cannot calibrate a volume: add a second depth")
    extent = np.linalg.svd(pixels - pixels.mean(0), compute_uv=False)
    if extent[1] <= 1e-3 * extent[0]:
        raise InputError("the markers' pixels lie on one line: check which columns hold col and row")


def _projection_matrix(scaled: np.ndarray, pixels: np.ndarray) -> np.ndarray:
    """The 3×4 direct linear transform, reweighted so that it minimises distances in pixels."""
    middle, size = pixels.mean(0), pixels.std()
    target = (pixels - middle) / size
    affine = np.c_[scaled, np.ones(len(scaled))]
    rows = np.concatenate([np.c_[np.kron(np.eye(2)[c], affine), -target[:, c, None] * scaled] for c in range(2)])
    weight = np.ones(len(rows))
    for _ in range(3):
        solution = np.linalg.lstsq(rows * weight[:, None], target.T.ravel() * weight, rcond=None)[0]
        weight = np.tile(1 / np.maximum(abs(1 + scaled @ solution[8:]), 1e-6), 2)
    return np.array([[size, 0, middle[0]], [0, size, middle[1]], [0, 0, 1]]) @ np.append(solution, 1).reshape(3, 4)


def _visible_terms(design: np.ndarray, known: np.ndarray, degree: int) -> np.ndarray:
    """(terms, k) combinations of this degree's monomials that differ, on the markers, from the `known` ones."""
    block = np.eye(QUARTIC)[:, degree == _DEGREES]
    lower, _ = np.linalg.qr(design @ known)
    fresh = design @ block
    _, strength, combinations = np.linalg.svd(fresh - lower @ (lower.T @ fresh), full_matrices=False)
    return block @ combinations[strength > 0.03 * strength[0]].T
