"""Fits one tile, trusting the equations more and more for as long as tracks left out are predicted better."""

from dataclasses import dataclass

import numpy as np

from aipr_jax.fields.assimilation.fitter import FitState, Fitter, Rung
from aipr_jax.fields.assimilation.tiles import Tile

_BLUNT, _SHARPER = (
    Rung(1, 0.4, 8),
    4.0,
)  # the first fits. Their noise starts at the flow's speed, and falls by this factor
_RUNGS = Rung(2.5, 0.7, 20), Rung(1.2, 2, 25), Rung(1, 6, 30), Rung(1, 15, 30)
_LAST_STEPS = 30  # with all tracks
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


def fit_tile(tile: Tile, fitter: Fitter, left_out: np.ndarray, viscosity: float) -> TileFit:
    """The rows `left_out` choose the equations' weight and check the viscosity, and only then join the fit."""
    kept = ~left_out

    def badness(state: FitState) -> float:
        return float(np.log1p((state.misses**2 * fitter.weights)[left_out].mean(1)).mean())

    def with_better_viscosity(start: FitState, rung: Rung) -> FitState:
        free = fitter.climb(start, rung, kept, fit_viscosity=True)
        if abs(free.viscosity - viscosity) <= _SAME_VISCOSITY * viscosity:
            return free._replace(viscosity=viscosity)
        given = fitter.climb(start, rung, kept)
        return free if badness(free) < min(badness(given), badness(start)) - _CLEARLY else given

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
    last = fitter.climb(best, chosen._replace(steps=_LAST_STEPS), np.ones(len(kept), bool))
    return TileFit(tile, last.velocity, best.velocity, last.viscosity, best.misses)
