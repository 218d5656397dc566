"""The tiles' fits as one field. Lengths are cells, and times frames from the window's first."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from aipr_jax.fields.assimilation.basis import axis_of, interpolation, polynomials
from aipr_jax.fields.assimilation.ladder import TileFit
from aipr_jax.geometry.grid import Grid


class Motion(NamedTuple):
    """On a lattice; NaN where no fitted tile reaches."""

    velocity: np.ndarray  # (z, y, x, 3)
    gradient: np.ndarray  # (z, y, x, 3, 3), with du_i/dx_j at [i, j]
    acceleration: np.ndarray  # (z, y, x, 3) of the fluid's particles
    laplacian: np.ndarray  # (z, y, x, 3) of the velocity


def _at_time(series: np.ndarray, frames: int, time: float, derivative: int = 0) -> np.ndarray:
    return np.tensordot(polynomials(frames, np.array([time]), derivative)[0].astype(np.float32), series, 1)


def _on_nodes(fit: TileFit, series: np.ndarray, frames: int, time: float) -> np.ndarray:
    """(18, z, y, x) the parts of a `Motion`, on the tile's own nodes."""

    def slope(values: np.ndarray, axis: int) -> np.ndarray:
        matrix = axis_of(values.shape[3 - axis]).derivative
        return np.moveaxis(np.tensordot(matrix, values, (1, 3 - axis)), 0, 3 - axis)

    u = _at_time(series, frames, time)
    gradient = np.stack([slope(u, axis) for axis in range(3)], 1)
    acceleration = _at_time(series, frames, time, 1) + (gradient * u).sum(1)
    laplacian = sum(slope(gradient[:, axis], axis) for axis in range(3))
    velocity = u + fit.tile.drift.astype(np.float32)[:, None, None, None]
    return np.concatenate([velocity, *gradient, acceleration, laplacian])


def motion_at(fits: Sequence[TileFit], frames: int, time: float, lattice: Grid, *, trial: bool = False) -> Motion:
    """From the fits to all tracks, or the `trial` ones without those left out."""
    total, weights = np.zeros((*lattice.shape, 18), np.float32), np.zeros((*lattice.shape, 1), np.float32)
    for fit in fits:
        ramps = [fit.tile.weight(axis, lattice.coordinates(axis)) for axis in range(3)]
        if not all(ramp.any() for ramp in ramps):
            continue
        x, y, z = parts = [slice(ramp.nonzero()[0][0], ramp.nonzero()[0][-1] + 1) for ramp in ramps]
        own, shift = (
            _on_nodes(fit, fit.trial if trial else fit.velocity, frames, time),
            fit.tile.in_box(np.zeros(3), time),
        )
        for axis in (2, 1, 0):
            at = lattice.coordinates(axis)[parts[axis]] + shift[axis]
            own = np.tensordot(own, interpolation(own.shape[1], at), (1, 1))
        weight = (ramps[2][z, None, None] * ramps[1][y, None] * ramps[0][x])[..., None]
        total[z, y, x] += weight * np.moveaxis(own, 0, -1)
        weights[z, y, x] += weight
    total /= np.where(weights > 0, weights, np.nan)
    velocity, gradient, acceleration, laplacian = np.split(total, [3, 12, 15], -1)
    return Motion(velocity, gradient.reshape(*lattice.shape, 3, 3), acceleration, laplacian)


def trial_velocity(fits: Sequence[TileFit], frames: int, time: float, places: np.ndarray) -> np.ndarray:
    """(n, 3) at (n, 3) places, from the fits without the tracks left out."""
    total, weights = np.zeros(places.shape), np.zeros((len(places), 1))
    for fit in fits:
        weight = fit.tile.weight_at(places)[:, None]
        own = weight[:, 0] > 0
        x, y, z = map(interpolation, fit.tile.box.counts, fit.tile.in_box(places[own], time).T)
        velocity = np.einsum("czyn,nz,ny->nc", _at_time(fit.trial, frames, time) @ x.T, z, y)
        total[own] += weight[own] * (fit.tile.drift + velocity)
        weights += weight
    return total / np.where(weights > 0, weights, np.nan)
