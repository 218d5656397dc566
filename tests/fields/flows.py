"""Steady solutions of the Navier-Stokes equations, and particle tracks through them. Millimetres and seconds.

Every flow fills the same box, with particles 1 mm apart that move about 0.2 mm a frame.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.special import exp1

from aipr_jax.geometry.grid import Grid
from aipr_jax.geometry.solids import Solid, within
from aipr_jax.geometry.tracks import Tracks

BOUNDS = np.array([[-6.0, 6.0], [-5.5, 5.5], [-5.0, 5.0]])
NODES = Grid.from_bounds(*BOUNDS, 0.5)
DT = 0.01
NOISE = 0.003  # of a position: 0.04 voxel where particles are 14 voxels apart


@dataclass(frozen=True)
class Flow:
    velocity: Callable[[np.ndarray], np.ndarray]  # (..., 3) points to (..., 3)
    pressure: Callable[[np.ndarray], np.ndarray]  # over the density: (..., 3) points to (...)
    viscosity: float  # kinematic
    solids: tuple[Solid, ...] = ()

    def gradient(self, points: np.ndarray) -> np.ndarray:
        """(..., 3, 3), with du_i/dx_j at [i, j]."""
        return np.stack([self.velocity(points + s) - self.velocity(points - s) for s in 1e-4 * np.eye(3)], -1) / 2e-4


def node_points(nodes: Grid = NODES) -> np.ndarray:
    """(z, y, x, 3)"""
    return nodes.to_world(np.stack(np.indices(nodes.shape)[::-1], -1))


def burgers(core: float = 2.0, strain: float = 2.0, swirl: float = 70.0) -> Flow:
    """A vortex along z, off the box's centre, that the strain stretches. `swirl` is its circulation over 2π."""
    axis = np.array([0.7, -0.4, 0.0])

    def velocity(points):
        x, y, z = np.moveaxis(points - axis, -1, 0)
        turning = -swirl * np.expm1(-(x**2 + y**2) / core**2) / (x**2 + y**2)
        return np.stack([-strain / 2 * x - turning * y, -strain / 2 * y + turning * x, strain * z], -1)

    def pressure(points):
        x, y, z = np.moveaxis(points - axis, -1, 0)
        s = (x**2 + y**2) / core**2
        dip = np.expm1(-s) ** 2 / (2 * s) + exp1(s) - exp1(2 * s)
        return -((swirl / core) ** 2) * dip - strain**2 / 2 * ((x**2 + y**2) / 4 + z**2)

    return Flow(velocity, pressure, strain * core**2 / 4)


def poiseuille(speed: float = 30.0, half_gap: float = 4.5, viscosity: float = 10.0) -> Flow:
    """Along x, between walls at z = ± `half_gap`."""
    walls = tuple(Solid.box((-30, 30), (-30, 30), sorted((side * half_gap, side * 30))) for side in (-1, 1))
    return Flow(
        lambda points: speed * (1 - (points[..., 2:] / half_gap) ** 2) * np.array([1.0, 0, 0]),
        lambda points: -2 * viscosity * speed / half_gap**2 * points[..., 0],
        viscosity,
        walls,
    )


def sphere(speed: float = 20.0, radius: float = 2.5) -> Flow:
    """Potential flow along y past a sphere at the origin. It slips along the surface."""
    from trimesh.creation import icosphere

    stream, mesh = np.array([0, speed, 0.0]), icosphere(3, radius)

    def velocity(points):
        r = np.linalg.norm(points, axis=-1, keepdims=True).clip(radius / 2)
        return stream + (radius / r) ** 3 / 2 * (stream - 3 * (points @ stream)[..., None] * points / r**2)

    body = Solid(np.array(mesh.vertices), np.array(mesh.faces))
    return Flow(velocity, lambda points: -(velocity(points) ** 2).sum(-1) / 2, 1.0, (body,))


def tracks_through(flow: Flow, frames: int = 12, noise: float = NOISE, seed: int = 0, spacing: float = 1.0) -> Tracks:
    """Tracks as they are measured, within `BOUNDS`: noisy positions, and no velocities."""
    rng, outer = np.random.default_rng(seed), BOUNDS + 0.4 * frames * np.array([-1, 1])
    points = rng.uniform(*outer.T, (round(np.prod(np.diff(outer)) / spacing**3), 3))
    points = points[~within(flow.solids, points)]
    rows, h = [], DT / 2
    for frame in range(frames):
        seen = np.flatnonzero(((points >= BOUNDS[:, 0]) & (points <= BOUNDS[:, 1])).all(1))
        rows.append((seen, np.full(len(seen), frame), points[seen]))
        for _ in range(2):
            a = flow.velocity(points)
            b = flow.velocity(points + h / 2 * a)
            points = points + h / 6 * (a + 4 * b + flow.velocity(points + h * (2 * b - a)))
    track, frame, position = map(np.concatenate, zip(*rows, strict=True))
    return Tracks(track, frame, DT * frame, position + noise * rng.normal(size=position.shape))
