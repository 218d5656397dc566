"""One tile's particles and prior, and a descent with given weights. Cells and frames, on the drifting nodes."""

from typing import NamedTuple

import jax
import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial import KDTree

from aipr_jax.fields.assimilation.basis import axis_of, polynomials
from aipr_jax.fields.assimilation.coverage import Fluid, hollowness
from aipr_jax.fields.assimilation.curvature import Curvature
from aipr_jax.fields.assimilation.objective import Part, Problem, Unknowns, descend
from aipr_jax.fields.assimilation.spectrum import fit_spectrum
from aipr_jax.fields.assimilation.tiles import Tile
from aipr_jax.geometry.tracks import Tracks

_TOLERANCE = 20.0  # |misfit / σ|² at which a particle counts half; one in 6,000 sound ones lies beyond
_NEIGHBOURS = 6  # if these miss the fit too, a particle is no outlier: the fit has yet to follow the flow there
_FELT = 0.05  # of the layer's envelope in the fluid; a gap in random seeding leaves less
_QUIETEST = 0.004  # of the velocity's spread: the noise that exact tracks are given, about the splines' own error


class Rung(NamedTuple):
    noise: float  # times the particles' own. A blunter fit converges sooner, and shows outliers before it bends to them
    memory: float  # about the frames for which the equations carry what a particle has told
    steps: int


class FitState(NamedTuple):
    white: tuple[np.ndarray, ...]  # for each part, its (b, 3, mz, my, mx) unknowns with a prior of unit variance
    viscosity: float
    velocity: np.ndarray  # (b, 3, z, y, x)
    misses: np.ndarray  # (rows, 3)


def _among_particles(tile: Tile, fluid: Fluid, frames: int) -> np.ndarray:
    """(z, y, x) the tile's nodes that pass through its seeded cells, and through no solid."""
    seeded, is_open = np.zeros(tile.box.shape, bool), np.ones(tile.box.shape, bool)
    for frame in range(frames):
        at = [tile.box.coordinates(axis) + tile.drift[axis] * frame for axis in (2, 1, 0)]
        z, y, x = ((low <= own) & (own <= high) for own, (low, high) in zip(at, tile.bounds[::-1], strict=True))
        cells = zip(at, fluid.region.origin[::-1], fluid.region.shape, strict=True)
        index = np.ix_(*(np.rint(own - origin).astype(int).clip(0, count - 1) for own, origin, count in cells))
        seeded |= fluid.is_seeded[index] & z[:, None, None] & y[:, None] & x
        is_open &= fluid.is_open[index]
    return seeded & is_open


def _on_device(values: ArrayLike) -> jax.Array:
    return jax.device_put(np.asarray(values, np.float32))


def _times(matrices: np.ndarray, unknowns: np.ndarray) -> np.ndarray:
    return np.asarray(np.einsum("ab...,bc...->ac...", matrices, unknowns))


class Fitter:
    """The potential has two parts. One fills the tile; the other is a layer at solids and at regions without particles.

    Flow changes fastest at a surface, and waves that fill the tile could follow it only by growing huge behind it.
    """

    def __init__(self, tile: Tile, rows: Tracks, fluid: Fluid, frames: int, room: int):
        assert rows.velocity is not None and rows.velocity_sigma is not None
        self.axes, self.holds = tuple(map(axis_of, tile.box.counts)), _among_particles(tile, fluid, frames)
        self.places, self.velocities = tile.in_box(rows.position, rows.frame), rows.velocity - tile.drift
        variances = rows.velocity_sigma**2 + (_QUIETEST * rows.velocity.std(0).mean()) ** 2
        spectrum = fit_spectrum(self.places, self.velocities, variances, rows.frame)
        self.noise, self.weights = variances.sum(1), 1 / (variances + spectrum.unresolved)
        self.speed = float(np.sqrt((self.velocities**2).mean() + np.median(variances)))

        self.value = polynomials(frames, np.arange(frames))
        self.slope = self.value.T @ polynomials(frames, np.arange(frames), 1)
        self.envelopes = np.ones(()), hollowness(self.holds)
        self.has_layer = bool((self.envelopes[1] * self.holds).max() > _FELT)
        self.curvatures = [Curvature(self.axes, self.value, spectrum, is_layer=own) for own in (False, True)]

        order = np.argsort(rows.frame, kind="stable")
        self.slot, self.size = (rows.frame, np.empty_like(order)), (frames, room)
        self.slot[1][order] = np.arange(len(order)) - np.searchsorted(rows.frame[order], rows.frame[order])
        apart = np.c_[self.places, 1e6 * rows.frame]
        self.neighbours = KDTree(apart).query(apart, range(2, _NEIGHBOURS + 2))[1]

    def at_rest(self, viscosity: float) -> FitState:
        white = tuple(np.zeros((len(self.slope), 3, *own.which.shape), np.float32) for own in self.curvatures)
        return FitState(white, viscosity, np.zeros((len(self.slope), 3, *self.holds.shape)), -self.velocities)

    def climb(self, state: FitState, rung: Rung, used: np.ndarray, *, fit_viscosity: bool = False) -> FitState:
        """Descends from `state` with the `used` rows."""
        weights = self.weights / rung.noise**2
        around = np.median((weights * state.misses**2).mean(1)[self.neighbours], 1)
        data = weights[used].sum() / 3 / max(self.size[0] * self.holds.sum(), used.sum())  # to a cell and a frame
        equations = data * rung.memory**2
        scalings = [own.scaling(data, equations, self.slope, state.viscosity, self.speed) for own in self.curvatures]
        freedom = self._viscosity_scale(state, equations) if fit_viscosity else 0.0
        parts = zip(scalings, self.envelopes, strict=True)
        problem = Problem(
            self.axes,
            _on_device(self.value),
            _on_device(self.slope),
            tuple(Part(*map(_on_device, (own.to_potential, own.prior, envelope))) for own, envelope in parts),
            _on_device([state.viscosity, freedom]),
            self._by_frame(self.places),
            self._by_frame(self.velocities),
            self._by_frame(weights * used[:, None]),
            self._by_frame(around.clip(1) * _TOLERANCE, padding=1),
            _on_device(self.holds * np.sqrt(equations)),
        )
        scaled = map(_times, (own.from_white for own in scalings), state.white)
        start = Unknowns(tuple(map(_on_device, scaled)), _on_device(0))
        end, outcome = jax.device_get(descend(start, problem, rung.steps))
        return FitState(
            tuple(map(_times, (own.to_white for own in scalings), end.parts)),
            max(state.viscosity + freedom * float(end.viscosity), 0.0),
            outcome.velocity,
            outcome.predicted[self.slot] - self.velocities,
        )

    def _by_frame(self, values: np.ndarray, padding: float = 0) -> jax.Array:
        padded = np.full(self.size + values.shape[1:], padding, float)
        padded[self.slot] = values
        return _on_device(padded)

    def _viscosity_scale(self, state: FitState, equations: float) -> float:
        """The change of viscosity that alters the objective by about one."""
        amplitudes = state.velocity
        for axis in self.axes[::-1]:
            amplitudes = np.tensordot(amplitudes, axis.filter, (2, 1))
        k2 = sum(np.ix_(*(axis.k**2 for axis in self.axes[::-1])))
        return float(2 / np.sqrt(equations * (k2**3 * amplitudes**2).sum() + 1))
