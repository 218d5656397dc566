"""Turbulent convection between two walls, simulated, with tracks through it. Its heating can be switched off.

Pseudo-spectral, periodic along x and y over 2π, between walls without friction at z = 0 and π. The walls come from
mirror symmetry, so the modes span twice the height.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import fft, ndimage

from aipr_jax.geometry.tracks import Tracks

_N = 48
VISCOSITY = 0.02  # and the diffusivity of heat: a Rayleigh number of 240,000
_STEP, _SPIN_UP = 0.025, 640

_K = np.stack(np.meshgrid(*[fft.fftfreq(_N, 1 / _N)] * 2, np.arange(_N // 2 + 1), indexing="ij")).astype(np.float32)
_K2 = (_K**2).sum(0)
_KEPT = (_K2 > 0) & (_K2 < (_N / 3) ** 2)

Field = Callable[[np.ndarray], np.ndarray]  # of (n, 3) points


class Truth(NamedTuple):
    velocity: Field
    vorticity: Field
    pressure: Field  # over the density; (n, 1)


def _values(modes: np.ndarray) -> np.ndarray:
    return np.asarray(fft.irfftn(modes, (_N,) * 3))


def _modes(values: np.ndarray) -> np.ndarray:
    return np.asarray(fft.rfftn(values, axes=(-3, -2, -1)) * _KEPT)


def _field(modes: np.ndarray) -> Field:
    splines = [ndimage.spline_filter(own, 5, mode="grid-wrap") for own in _values(modes)]
    return lambda points: np.stack(
        [
            ndimage.map_coordinates(own, points.T * _N / (2 * np.pi), None, 5, "grid-wrap", prefilter=False)
            for own in splines
        ],
        1,
    )


def _rate(state: np.ndarray, buoyancy: float) -> tuple[np.ndarray, np.ndarray]:
    """How the modes of the velocity and of the temperature change, and those of the pressure."""
    values = _values(state)
    flux = {(i, j): _modes(values[i] * values[j]) for i in range(3) for j in range(i, 4)}
    rate = np.stack([sum(-1j * _K[i] * flux[min(i, j), max(i, j)] for i in range(3)) for j in range(4)])
    rate[2:] += buoyancy * state[:1:-1]
    pressure = -1j * (_K * rate[:3]).sum(0) / _K2.clip(1)
    rate[:3] -= 1j * _K * pressure
    return rate - VISCOSITY * _K2 * state, pressure


def _advance(state: np.ndarray, step: float, buoyancy: float) -> np.ndarray:
    return np.asarray(state + step * _rate(state + step / 2 * _rate(state, buoyancy)[0], buoyancy)[0])


def _mirrored(state: np.ndarray) -> np.ndarray:
    values = _values(state)
    return (
        _modes(values + np.roll(values[..., ::-1], 1, -1) * np.array([1, 1, -1, -1], np.float32)[:, None, None, None])
        / 2
    )


def developed(seed: int = 0) -> np.ndarray:
    state = np.zeros((4, *_K2.shape), np.complex64)
    state[3] = 20 * _modes(np.random.default_rng(seed).normal(size=(_N,) * 3)) * np.exp(-_K2 / 20)
    for step in range(_SPIN_UP):
        state = _advance(state if step % 40 else _mirrored(state), _STEP, 1.0)
    return _mirrored(state)


def record(state: np.ndarray, bounds: np.ndarray, spacing: float, *, heated: bool) -> tuple[Tracks, Truth]:
    """Twelve frames of tracks within (3, 2) bounds, and the flow between the middle two.

    Particles move by 0.12 spacings a frame along each axis, and are placed to 0.003 spacings.
    """
    rng, half = np.random.default_rng(0), 0.06 * spacing / float(_values(state[:3]).std())
    outer = bounds + 3 * spacing * np.array([[-1, 1], [-1, 1], [0, 0]])
    points, rows = rng.uniform(outer[:, 0], outer[:, 1], (round(np.prod(np.diff(outer)) / spacing**3), 3)), []
    start = _field(state[:3])
    for frame in range(12):
        seen = np.flatnonzero(((points >= bounds[:, 0]) & (points <= bounds[:, 1])).all(1))
        rows.append((seen, np.full(len(seen), frame), points[seen]))
        state = _advance(state, half, heated)
        middle = _field(state[:3])
        if frame == 5:
            curl = _field(1j * np.cross(_K, state[:3], axis=0))
            truth = Truth(middle, curl, _field(_rate(state, heated)[1][None]))
        state = _advance(state, half, heated)
        first, start = start(points), _field(state[:3])
        second = middle(points + half * first)
        points = points + half / 3 * (first + 4 * second + start(points + 2 * half * (2 * second - first)))
    track, frames, position = map(np.concatenate, zip(*rows, strict=True))
    return Tracks(track, frames, 2 * half * frames, position + 0.003 * spacing * rng.normal(size=position.shape)), truth
