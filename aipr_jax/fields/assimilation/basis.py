"""The functions that a tile's flow is made of: products of one along each axis and a polynomial in time.

Those along an axis are like the modes of a free beam. They are waves inside and take any value and slope at the faces,
so nothing is assumed there: no period, no wall and no mirror. Between nodes a field is a quintic spline.
"""

import functools
from typing import NamedTuple

import numpy as np
from numpy.polynomial import legendre
from scipy.interpolate import BSpline, make_interp_spline

Shape = tuple[int, int, int]

CUTOFF = 2.3  # radians a cell. Products of finer waves alias, and splines no longer follow them
FILTER = 0.8  # cells: the standard deviation of the Gaussian through which the equations see the flow
_ORDER = 4  # of the derivative that the modes keep small. Polynomials of lower degree are among them
_POLYNOMIALS = 8  # at most: they follow an eddy that turns by a radian a frame through twelve frames


class Axis(NamedTuple):
    """Matrices that act along an axis of n nodes, a cell apart, which carries m modes."""

    modes: np.ndarray  # (n, m) orthonormal
    derivative: np.ndarray  # (n, n)
    to_spline: np.ndarray  # (n + 2, n) values to the coefficients of the nearest cubic B-spline
    filter: np.ndarray  # (m, n) values to the amplitudes of their modes, filtered
    k: np.ndarray  # (m,) the modes' wavenumbers


def interpolation(nodes: int, at: np.ndarray, derivative: int = 0) -> np.ndarray:
    """(len(at), nodes) takes values on nodes to those at any coordinates between the first node and the last."""
    spline = make_interp_spline(np.arange(nodes), np.eye(nodes), 5)
    return np.asarray(spline(at.clip(0, nodes - 1), derivative), np.float32)


def polynomials(count: int, at: np.ndarray, derivative: int = 0, most: int = _POLYNOMIALS) -> np.ndarray:
    """(len(at), b) the first polynomials that are orthonormal over 0, 1, … `count` − 1, or their derivatives."""
    half = (count - 1) / 2
    series = np.linalg.inv(np.linalg.qr(legendre.legvander(np.arange(count) / half - 1, min(count, most) - 1), "r"))
    return np.asarray(legendre.legval(at / half - 1, legendre.legder(series, derivative, 1 / half)).T)


@functools.lru_cache(16)
def axis_of(nodes: int) -> Axis:
    at = np.arange(nodes, dtype=float)
    _, roughness, waves = np.linalg.svd(np.diff(np.eye(nodes), _ORDER, 0), full_matrices=False)
    k = 2 * np.arcsin(roughness[::-1] ** (1 / _ORDER) / 2)
    modes = np.c_[polynomials(nodes, at, most=_ORDER), waves[::-1][k < CUTOFF].T]
    k = np.r_[k[0] * np.arange(_ORDER) / _ORDER, k[k < CUTOFF]]
    fine = np.linspace(0, nodes - 1, 4 * nodes)
    cubics = BSpline.design_matrix(fine, np.arange(-3.0, nodes + 3), 3).toarray()
    to_spline = np.linalg.lstsq(cubics, interpolation(nodes, fine))[0]
    matrices = modes, interpolation(nodes, at, 1), to_spline, (modes * np.exp(-((k * FILTER) ** 2) / 2)).T, k
    return Axis(*(matrix.astype(np.float32) for matrix in matrices))
