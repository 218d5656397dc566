"""Fits each tile, trusting the equations more and more for as long as tracks left out are predicted better."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from aipr_jax.fields.assimilation.coverage import Fluid
from aipr_jax.fields.assimilation.fitter import FitState, Fitter, Rung
from aipr_jax.fields.assimilation.tiles import Tile
from aipr_jax.geometry.tracks import Tracks

FEWEST = 30  # particles in a frame of a tile: some three spacings each way
_ROOMIER = 1.25  # steps in the room for a frame's particles, so that windows too share a compilation
_BLUNT, _SHARPER = (
    Rung(1, 0.4, 8),
    4.0,
)  # the first fits. Their noise starts at the flow's speed, and falls by this factor
_RUNGS = Rung(2.5, 0.7, 20), Rung(1.2, 2, 25), Rung(1, 6, 30), Rung(1, 15, 30)
_SCREEN, _FALSE = Rung(2.5, 0.7, 12), 30.0  # a fit, and the squared miss of a false track over the usual one nearby
_LAST_STEPS = 30, 100  # with all tracks; and if the tile has a layer at a surface, which settles slowly
_SAME_VISCOSITY = 0.2  # share by which a fitted one may differ from the given one and confirm it
# Differences in the mean logarithm of the squared misses of the tracks left out:
_CLEARLY = 0.03  # that another viscosity must gain, and that a rung must gain for the next to be tried
_NO_WORSE = 0.005  # that a rung may lose. Tracks hardly tell what it does to derivatives, which is to steady them


@dataclass(frozen=True)
class TileFit:
    tile: Tile
    velocity: np.ndarray  # (b, 3, z, y, x) less the drift, on the tile's nodes, for each polynomial in time
    trial: np.ndarray  # the same, fitted without the tracks left out
    viscosity: float  # the given one, unless the tracks left out clearly prefer another
    misses: np.ndarray  # (rows, 3) of `trial`, at each of the tile's rows


def _largest_scales(fitter: Fitter, viscosity: float, used: np.ndarray) -> FitState:
    """They come first, because what a descent from afar stirs up between the particles is slow to settle."""
    state, noise = fitter.at_rest(viscosity), fitter.speed * np.sqrt(np.median(fitter.weights))
    while noise > 1.5 * _RUNGS[0].noise:
        state, noise = fitter.climb(state, _BLUNT._replace(noise=noise), used), noise / _SHARPER
    return state


def _find_false(fitter: Fitter, viscosity: float) -> np.ndarray:
    """(rows,) which miss a blunt fit by far more than their neighbours do. They would make the flow look rough."""
    every = np.ones(len(fitter.weights), bool)
    state = fitter.climb(_largest_scales(fitter, viscosity, every), _SCREEN, every)
    squares = (state.misses**2).sum(1)
    return np.asarray(squares > _FALSE * np.maximum(np.median(squares[fitter.neighbours], 1), fitter.noise))


def _fit_tile(tile: Tile, fitter: Fitter, left_out: np.ndarray, viscosity: float) -> TileFit:
    """The rows `left_out` choose the equations' weight and check the viscosity, and only then join the fit."""
    kept = ~left_out

    def badness(state: FitState) -> float:
        return float(np.log1p((state.misses**2 * fitter.weights)[left_out].mean(1)).mean())

    def with_better_viscosity(start: FitState, rung: Rung) -> FitState:
        free = fitter.climb(start, rung, kept, fit_viscosity=True)
        if abs(free.viscosity - viscosity) <= _SAME_VISCOSITY * viscosity:
            return free._replace(viscosity=viscosity)
        given = fitter.climb(start, rung, kept)
        return free if badness(free) < min(badness(given) - _CLEARLY, badness(start)) else given

    best, chosen = fitter.climb(_largest_scales(fitter, viscosity, kept), _RUNGS[0], kept), _RUNGS[0]
    for rung in _RUNGS[1:]:
        if rung is _RUNGS[1]:
            state = with_better_viscosity(best, rung)
        else:
            state = fitter.climb(best, rung, kept, fit_viscosity=best.viscosity != viscosity)
        gain = badness(best) - badness(state)
        if gain > -_NO_WORSE:
            best, chosen = state, rung
        if gain < (-_NO_WORSE if rung is _RUNGS[1] else _CLEARLY):
            break
    last = fitter.climb(best, chosen._replace(steps=_LAST_STEPS[fitter.has_layer]), np.ones(len(kept), bool))
    return TileFit(tile, last.velocity, best.velocity, last.viscosity, best.misses)


def fit_tiles(
    tiles: list[Tile], rows: Tracks, left_out: np.ndarray, fluid: Fluid, frames: int, viscosity: float
) -> tuple[Tracks, list[TileFit]]:
    """The rows that are not false, and the fits to them of the tiles that have enough. `left_out` numbers tracks."""
    most = max(np.bincount(rows.frame[tile.holds(rows.position)], minlength=1).max() for tile in tiles)
    room = int(np.ceil(_ROOMIER ** np.ceil(np.emath.logn(_ROOMIER, max(most, 1)))))

    def fitters(rows: Tracks) -> Iterator[tuple[Tile, np.ndarray, Fitter]]:
        for tile in tiles:
            own = np.flatnonzero(tile.holds(rows.position))
            if len(own) >= FEWEST * frames and np.isin(rows.track[own], left_out).any():
                yield tile, own, Fitter(tile, rows[own], fluid, frames, room)

    falseness = np.zeros(len(rows))
    for tile, own, fitter in fitters(rows):
        falseness[own] += tile.weight_at(rows.position[own]) * _find_false(fitter, viscosity)
    rows = rows[falseness < 0.5]
    is_left_out = np.isin(rows.track, left_out)
    return rows, [_fit_tile(tile, fitter, is_left_out[own], viscosity) for tile, own, fitter in fitters(rows)]
