"""Accuracy and time of the assimilation, beside the plain field, SciPy's RBFInterpolator and spicy-vki.

    python benchmarks/pressure.py

All get the same smoothed tracks. Each peer is given the best of several settings, chosen with the true velocity, and is
timed for that one alone. spicy-vki is left out unless it is installed.
"""

import functools
import importlib.util
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import convection
import numpy as np
from harness import Row, print_table
from scipy.interpolate import RBFInterpolator

from aipr_jax.fields.assimilation.windows import assimilate
from aipr_jax.fields.from_tracks import field_from_tracks, predict
from aipr_jax.fields.samples import halfway
from aipr_jax.geometry.grid import Grid
from aipr_jax.geometry.tracks import Tracks
from aipr_jax.geometry.vectors import node_points
from aipr_jax.tracking.smoothing import smooth_tracks

# The side of the box, the particles' spacing, and whether the heating is on.
FLOWS = {"decaying": (3.2, 0.28, False), "buoyant, coarse": (6.0, 0.5, True)}
FRAME = 5  # the field lies between this frame and the next


class Estimate(NamedTuple):
    """On the nodes, flattened."""

    velocity: np.ndarray
    gradient: np.ndarray
    pressure: np.ndarray | None = None
    fields: int = 1  # that its time has paid for


def ours(tracks: Tracks, nodes: Grid) -> Estimate:
    times = np.convolve(np.unique(tracks.t), [0.5, 0.5], "valid").tolist()
    plain = functools.partial(predict, divergence_free=True)
    own = list(assimilate(tracks, nodes, times, viscosity=convection.VISCOSITY, plain=plain))[FRAME]
    return Estimate(own.velocity.reshape(-1, 3), own.gradient.reshape(-1, 3, 3), own.pressure.ravel(), len(times))


def plain_field(tracks: Tracks, nodes: Grid) -> Estimate:
    field = field_from_tracks(tracks, FRAME, nodes, divergence_free=True).field
    assert field.gradient is not None
    return Estimate(field.vectors.reshape(-1, 3), field.gradient.reshape(-1, 3, 3))


def scipy_rbf(kernel: str, tracks: Tracks, nodes: Grid) -> Estimate:
    samples, points, step = halfway(tracks, FRAME), node_points(nodes).reshape(-1, 3), 1e-3 * nodes.voxel_size
    field = RBFInterpolator(samples.places, samples.values, kernel=kernel)
    velocity = field(points)
    return Estimate(velocity, np.stack([(field(points + own) - velocity) / step for own in step * np.eye(3)], -1))


def spicy(particles: list[int], level: float, tracks: Tracks, nodes: Grid) -> Estimate:
    """With that many `particles` to a basis function, which falls to `level` at its neighbour.

    Its own boundary condition for the pressure is that of a steady flow, so it gets the tracks' accelerations instead.
    """
    from spicy_vki import Spicy

    samples, points = halfway(tracks, FRAME), node_points(nodes).reshape(-1, 3)
    places, radii = list(samples.places.T), [nodes.voxel_size, 12 * nodes.voxel_size]
    flow = Spicy(list(samples.values.T), places, verbose=0)
    flow.collocation(particles, r_mM=radii, eps_l=level)
    flow.Assembly_Regression(alpha_div=nodes.voxel_size**2)
    flow.Solve(K_cond=1e10)

    assert tracks.acceleration is not None
    rows = np.isin(tracks.frame, [FRAME, FRAME + 1]) & np.isfinite(tracks.acceleration).all(1)
    pull = RBFInterpolator(tracks.position[rows], tracks.acceleration[rows], smoothing=nodes.voxel_size**2)
    normals = 1.0 * (points == points.max(0)) - (points == points.min(0))
    faces = np.flatnonzero(abs(normals).sum(1) == 1)[::11]
    slopes = -(pull(points[faces]) * normals[faces]).sum(1)
    pressure = Spicy([flow.get_source_term(places, 1.0)], places, model="scalar", verbose=0)
    pressure.collocation(particles, r_mM=radii, eps_l=level)
    pressure.scalar_constraints([*points.mean(0)[:, None], np.zeros(1)], [*points[faces].T, *normals[faces].T, slopes])
    pressure.Assembly_Poisson()
    pressure.Solve(K_cond=1e10)
    velocity, gradient = (np.array(flow.get_sol(list(points.T), order)).T for order in (0, 1))
    return Estimate(velocity, gradient.reshape(-1, 3, 3), pressure.get_sol(list(points.T)))


METHODS: dict[str, list[Callable[[Tracks, Grid], Estimate]]] = {
    "assimilation": [ours],
    "plain field": [plain_field],
    "SciPy": [functools.partial(scipy_rbf, kernel) for kernel in ("thin_plate_spline", "cubic", "quintic")],
}
if importlib.util.find_spec("spicy_vki"):
    METHODS["spicy-vki"] = [functools.partial(spicy, *own) for own in (([2, 6], 0.85), ([2, 6], 0.7), ([4, 10], 0.85))]


def share(estimate: np.ndarray, truth: np.ndarray) -> float:
    """The rms error, in percent of the truth's rms."""
    return float(100 * np.sqrt(np.nanmean((estimate - truth) ** 2) / np.mean(truth**2)))


def rows_of(name: str, state: np.ndarray) -> Iterator[Row]:
    side, spacing, heated = FLOWS[name]
    bounds = np.array([[0, side], [0, side], [0, np.pi]])
    measured, truth = convection.record(state, bounds, spacing, heated=heated)
    tracks, nodes = smooth_tracks(measured), Grid.from_bounds((0, side), (0, side), (0, np.pi), spacing / 2)
    points = node_points(nodes).reshape(-1, 3)
    inner = ((points > bounds[:, 0] + spacing) & (points < bounds[:, 1] - spacing)).all(1)
    velocity, vorticity, pressure = (field(points[inner]) for field in truth)

    def scored(method: Callable[[Tracks, Grid], Estimate]) -> tuple[float, float, float | str, float]:
        started, own = time.process_time(), method(tracks, nodes)
        seconds, turn = (time.process_time() - started) / own.fields, (own.gradient - own.gradient.mT)[inner]
        off: float | str = "" if own.pressure is None else "withheld"
        if own.pressure is not None and np.isfinite(own.pressure).any():
            off = float(100 * np.nanstd(own.pressure[inner] - pressure[:, 0]) / pressure.std())
        return share(own.velocity[inner], velocity), share(turn[:, [2, 0, 1], [1, 2, 0]], vorticity), off, seconds

    for method, settings in METHODS.items():
        yield [name, method, *min(map(scored, settings))]


def table() -> Iterator[Row]:
    yield ["Flow", "Method", "Velocity, %", "Vorticity, %", "Pressure, %", "CPU seconds a field"]
    state = convection.developed()
    for name in FLOWS:
        yield from rows_of(name, state)


if __name__ == "__main__":
    print_table(table())
