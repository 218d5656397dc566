"""The prior: how the velocity varies in space and time, estimated from the particles. Cells and frames."""

from dataclasses import dataclass

import numpy as np
from scipy.interpolate import BSpline, make_interp_spline
from scipy.linalg import solve_triangular
from scipy.optimize import minimize
from scipy.spatial import KDTree

from aipr_jax.fields.assimilation.basis import CUTOFF
from aipr_jax.geometry.tracks import Tracks

_PATCHES, _NEIGHBOURS = (
    48,
    20,
)  # places whose likelihood chooses the spectrum, and particles at each in each of 2 frames
_APART = 4  # frames between those two; smoothing correlates a track's errors over fewer
_OUTER = 6.0  # cells. Eddies above this size are fixed by the particles, whatever the prior
_JITTER = 1e-7  # of the variance, above the error of its table
_CLEARLY = 0.7  # a drift must bring the change of the pattern below this share
_K = np.geomspace(0.005, 4 * CUTOFF, 300)  # radians a cell
_SHELL = 4 * np.pi * _K**2 * np.gradient(_K)


@dataclass(frozen=True)
class Spectrum:
    """Von Kármán's spectrum with an exponential end, which also suits laminar flow. Variances are of one component."""

    level: float
    smoothness: float  # cells: the spectrum falls by e with each step of its inverse
    scatter: float  # the variance of the particles about any smooth field, beyond their stated uncertainty
    speed: float  # at which eddies sweep one another; near 0 in a steady flow
    rate: float  # at which even the largest change

    def density(self, k: np.ndarray) -> np.ndarray:
        """Variance per volume of wavevectors."""
        return np.asarray(self.level * (1 + (k * _OUTER) ** 2) ** (-11 / 6) * np.exp(-k * self.smoothness))

    def memory(self, k: np.ndarray, lag: np.ndarray) -> np.ndarray:
        """(len(k), *lag.shape) the correlation of modes with themselves, that many frames later."""
        return np.asarray(1 / (1 + np.multiply.outer(self.rate**2 + (k * self.speed) ** 2, lag**2) / 2))

    @property
    def unresolved(self) -> float:
        """The variance that no field on the lattice can follow."""
        return self.scatter + float((self.density(_K) * _SHELL)[_K > CUTOFF].sum())


def _patches(places: np.ndarray, frame: np.ndarray) -> tuple[np.ndarray, int]:
    """(patches, 2 × neighbours) rows: those nearest a particle, and those nearest its place so many frames on."""
    full = np.flatnonzero(np.bincount(frame) >= _NEIGHBOURS)
    lag = min(np.unique(full[:, None] - full), key=lambda lag: abs(lag - _APART))
    apart = np.c_[places, 1e6 * frame]
    centres = apart[
        np.random.default_rng(0).choice(np.flatnonzero(np.isin(frame, np.intersect1d(full, full - lag))), _PATCHES)
    ]
    later = np.outer([0, 1e6 * lag], [0, 0, 0, 1])
    return KDTree(apart).query(centres[:, None] + later, _NEIGHBOURS)[1].reshape(_PATCHES, -1), lag


def fit_spectrum(places: np.ndarray, velocities: np.ndarray, variances: np.ndarray, frame: np.ndarray) -> Spectrum:
    """By maximum likelihood on small groups of neighbours, from (n, 3) places, velocities and their variances."""
    rows, lag = _patches(places, frame)
    distance = np.linalg.norm(places[rows, None] - places[rows][:, None], axis=-1)
    knots = np.linspace(0, 1.001 * distance.max(), 200)
    table = make_interp_spline(knots, np.sinc(np.outer(knots, _K) / np.pi) * _SHELL)
    between, is_later = BSpline.design_matrix(distance.ravel(), table.t, 3), frame[rows, None] != frame[rows][:, None]
    values, noise = velocities[rows], variances[rows].mean(-1)
    scale = np.mean(velocities**2) + noise.mean()

    def spectrum_of(logs: np.ndarray) -> Spectrum:
        variance, smoothness, scatter, speed, rate = np.exp(logs)
        level = scale * variance / (Spectrum(1, smoothness, 0, 0, 0).density(_K) @ _SHELL)
        return Spectrum(level, smoothness, scale * scatter, np.sqrt(scale) * speed, rate)

    def surprise(logs: np.ndarray) -> float:
        spectrum = spectrum_of(logs)
        curves = table.c @ (spectrum.density(_K)[:, None] * spectrum.memory(_K, np.array([0, lag])))
        now, later = (between @ curves).T.reshape(2, *distance.shape)
        covariance = (
            np.where(is_later, later, now)
            + scale
            + (noise + spectrum.scatter + _JITTER * now.max())[..., None] * np.eye(rows.shape[1])
        )
        root = np.linalg.cholesky(covariance)
        squares = (solve_triangular(root, values, lower=True, check_finite=False) ** 2).mean()
        return float(squares + 2 * np.log(root.diagonal(0, 1, 2)).mean())

    bounds = np.log([(1e-3, 1e3), (0.05, 30), (1e-6, 2), (0.05, 3), (0.002, 1)])
    start = np.log([1, 2, 1e-3, 0.5, 0.03])
    return spectrum_of(minimize(surprise, start, bounds=bounds, options={"ftol": 1e-4, "eps": 1e-5}).x)


def choose_drift(rows: Tracks) -> np.ndarray:
    """(3,) the velocity at which the flow's pattern travels: the stream's for eddies, and none at a fixed body."""
    if not len(rows):
        return np.zeros(3)
    first, last = np.quantile(rows.frame, [0.2, 0.8], method="nearest")
    # Other tracks at the two frames: a particle near its own earlier self would make any drift look right.
    early, late = (
        rows[(rows.frame == first) & (rows.track % 2 == 0)],
        rows[(rows.frame == last) & (rows.track % 2 == 1)],
    )
    assert early.velocity is not None and late.velocity is not None
    if min(len(early), len(late)) < _NEIGHBOURS:
        return np.zeros(3)
    drifts, tree = np.outer([0, 0.5, 1], late.velocity.mean(0)), KDTree(early.position)
    distance, nearest = tree.query(late.position - drifts[:, None] * (last - first))
    seen = distance.max(0) <= np.median(distance.max(0))
    change = ((late.velocity - early.velocity[nearest])[:, seen] ** 2).mean((1, 2))
    return np.asarray(drifts[np.argmin(change * [_CLEARLY, 1, 1])])
