"""Fits one tile, trusting the equations more and more for as long as tracks left out are predicted better."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np
from scipy.spatial import KDTree

from aipr_jax.fields.assimilation.basis import axis_of
from aipr_jax.fields.assimilation.coverage import Fluid
from aipr_jax.fields.assimilation.curvature import Curvature
from aipr_jax.fields.assimilation.objective import Problem, Unknowns, descend
from aipr_jax.fields.assimilation.spectrum import fit_spectrum
from aipr_jax.fields.assimilation.tiles import Tile
from aipr_jax.geometry.tracks import Tracks


class Rung(NamedTuple):
    noise: float  # times the particles' own. A blunter fit converges sooner, and shows outliers before it bends to them
    memory: float  # about the frames for which the equations carry what a particle has told
    steps: int


_START, _SHARPER = Rung(1, 0.4, 8), 4.0  # its noise is in units of the velocity, and falls by this factor each time
_RUNGS = Rung(2.5, 0.7, 20), Rung(1.2, 2, 25), Rung(1, 6, 30), Rung(1, 15, 30)
_LAST_STEPS = 30  # with all tracks
_TOLERANCE = 20.0  # |misfit / σ|² at which a particle counts half; one in 6,000 sound ones lies beyond
_NEIGHBOURS = 6  # if these miss the fit too, a particle is no outlier: the fit has yet to follow the flow there
_QUIETEST = 0.004  # of the velocity's spread: the noise that exact tracks are given, about the splines' own error
_SAME_VISCOSITY = 0.2  # share by which a fitted one may differ from the given one and confirm it
_CLEARLY = 0.03  # by which another viscosity must lower the mean logarithm of the left-out tracks' squared misses


@dataclass(frozen=True)
class TileFit:
    tile: Tile
    velocity: np.ndarray  # (b, 3, z, y, x) less the drift, on the tile's nodes, for each polynomial in time
    trial: np.ndarray  # the same, fitted without the tracks left out
    viscosity: float  # the given one, unless the tracks left out clearly prefer another
    misses: np.ndarray  # (rows, 3) of `trial`, at each of the tile's rows


class _State(NamedTuple):
    white: np.ndarray  # (b, 3, mz, my, mx) the unknowns, with a prior of unit variance
    viscosity: float
    velocity: np.ndarray
    misses: np.ndarray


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


class _Fitter:
    """One tile's particles and prior, in the frame of reference of its drifting nodes."""

    def __init__(self, tile: Tile, rows: Tracks, fluid: Fluid, frames: int, room: int):
        assert rows.velocity is not None and rows.velocity_sigma is not None
        self.axes, self.holds = tuple(map(axis_of, tile.box.counts)), _among_particles(tile, fluid, frames)
        self.places, self.velocities = tile.in_box(rows.position, rows.frame), rows.velocity - tile.drift
        variances = rows.velocity_sigma**2 + (_QUIETEST * rows.velocity.std(0).mean()) ** 2
        spectrum = fit_spectrum(self.places, self.velocities, variances, rows.frame)
        self.weights = 1 / (variances + spectrum.unresolved)
        speed = np.sqrt((self.velocities**2).mean() + np.median(variances))
        self.curvature = Curvature(self.axes, frames, spectrum, speed)

        order = np.argsort(rows.frame, kind="stable")
        self.slot, self.size = (rows.frame, np.empty_like(order)), (frames, room)
        self.slot[1][order] = np.arange(len(order)) - np.searchsorted(rows.frame[order], rows.frame[order])
        apart = np.c_[self.places, 1e6 * rows.frame]
        self.neighbours = KDTree(apart).query(apart, range(2, _NEIGHBOURS + 2))[1]

    def _by_frame(self, values: np.ndarray) -> np.ndarray:
        padded = np.zeros(self.size + values.shape[1:], np.float32)
        padded[self.slot] = values
        return padded

    def start(self, viscosity: float, used: np.ndarray) -> _State:
        """Fits the largest scales first. What a descent from afar stirs up between particles is slow to settle."""
        white = np.zeros((len(self.curvature.slope), 3, *self.curvature.which.shape), np.float32)
        state, noise = _State(white, viscosity, np.zeros(0), self.velocities), _START.noise * self.curvature.speed
        noise *= np.sqrt(np.median(self.weights))
        while noise > 1.5 * _RUNGS[0].noise:
            state, noise = self.climb(state, _START._replace(noise=noise), used), noise / _SHARPER
        return state

    def climb(self, state: _State, rung: Rung, used: np.ndarray, *, fit_viscosity: bool = False) -> _State:
        """Descends from `state` with the `used` rows."""
        weights = self.weights / rung.noise**2
        around = np.median((weights * state.misses**2).mean(1)[self.neighbours], 1)
        data = weights[used].sum() / 3 / max(self.size[0] * self.holds.sum(), used.sum())
        equations = data * rung.memory**2
        scaling = self.curvature.scaling(data, equations, state.viscosity)
        freedom = self._viscosity_scale(state, equations) if fit_viscosity else 0.0
        problem = Problem(
            self.axes,
            self.curvature.value.astype(np.float32),
            self.curvature.slope.astype(np.float32),
            scaling.to_potential,
            scaling.prior,
            np.array([state.viscosity, freedom], np.float32),
            *map(self._by_frame, (self.places, self.velocities, weights * used[:, None])),
            _TOLERANCE * self._by_frame(around).clip(1),
            self.holds * np.float32(np.sqrt(equations)),
        )
        start = Unknowns(np.einsum("ab...,bc...->ac...", scaling.from_white, state.white), np.float32(0))
        end, outcome = jax.device_get(descend(start, problem, rung.steps))
        return _State(
            np.einsum("ab...,bc...->ac...", scaling.to_white, end.flow),
            max(state.viscosity + freedom * float(end.viscosity), 0.0),
            outcome.velocity,
            outcome.predicted[self.slot] - self.velocities,
        )

    def _viscosity_scale(self, state: _State, equations: float) -> float:
        """The change of viscosity that alters the objective by about one."""
        amplitudes = state.velocity
        for axis in self.axes[::-1]:
            amplitudes = np.tensordot(amplitudes, axis.filter, (2, 1))
        k2 = self.curvature.k[self.curvature.which] ** 2
        return float(2 / np.sqrt(equations * (k2**3 * amplitudes**2).sum() + 1))


def fit_tile(
    tile: Tile, rows: Tracks, left_out: np.ndarray, fluid: Fluid, frames: int, viscosity: float, room: int
) -> TileFit:
    """Fits a tile's rows, whose frames count from 0.

    Args:
        left_out: (rows,) those that choose how far to trust the equations, and join the fit only then.
        room: the most rows that any tile has in a frame, so that all share one compilation.
    """
    fitter, kept = _Fitter(tile, rows, fluid, frames, room), ~left_out

    def badness(state: _State) -> float:
        return float(np.log1p((state.misses**2 * fitter.weights)[left_out].mean(1)).mean())

    chosen, is_other = _RUNGS[0], False
    best = fitter.climb(fitter.start(viscosity, kept), chosen, kept)
    for rung in _RUNGS[1:]:
        state = fitter.climb(best, rung, kept, fit_viscosity=is_other or rung is _RUNGS[1])
        if rung is _RUNGS[1]:
            if abs(state.viscosity - viscosity) > _SAME_VISCOSITY * viscosity:
                given = fitter.climb(best, rung, kept)
                is_other = badness(state) < min(badness(given), badness(best)) - _CLEARLY
                state = state if is_other else given
            else:
                state = state._replace(viscosity=viscosity)
        if badness(state) >= badness(best):
            break
        best, chosen = state, rung
    last = fitter.climb(best, chosen._replace(steps=_LAST_STEPS), np.ones(len(rows), bool))
    return TileFit(tile, last.velocity, best.velocity, last.viscosity, best.misses)
