"""Flows in voxels per frame, and particles that they carry through a volume of unit voxels."""

import numpy as np

from aipr_jax import Grid

GRID = Grid.centred((48, 96, 120))
ALONG = np.array([1.0, 0, 0])


def uniform(*shift):
    return lambda p: np.broadcast_to(np.array(shift, float), p.shape)


def jet(radius, speed):
    def flow(p):
        r = np.hypot(p[..., 1] - 1.3, p[..., 2] + 2.1)
        return speed / 2 * (1 - np.tanh((r - radius) / 2.5))[..., None] * ALONG

    return flow


def shear_layer(p):
    return 6 * np.tanh((p[..., 1:2] - 1) / 2.5) * ALONG


def wall(p):
    return 8 * np.tanh((p[..., 1:2] + 48) / 6) * ALONG


def vortex(p):
    """Lamb and Oseen's, with a speed of 8 at the radius 8."""
    squared = p[..., 0] ** 2 + p[..., 1] ** 2 + 1e-12
    return np.cross([0, 0, 1], p) * (64 / 0.7153 * (1 - np.exp(-1.256 * squared / 64)) / squared)[..., None]


def carried(flow, seed=0, count=700, grid=GRID, fluid=lambda p: np.ones(len(p), bool), specks=()):
    """Two frames' positions, with the errors of a good reconstruction; 1 % are missed, and 1 % are ghosts."""
    rng, bounds = np.random.default_rng(seed), grid.bounds + np.array([-15, 15])
    middle = rng.uniform(*bounds.T, (int(count * np.ptp(bounds, axis=1).prod() / grid.voxels), 3))
    frames = []
    for step in (-1 / 16, 1 / 16):
        points = middle[fluid(middle)]
        for _ in range(8):
            points = points + step * flow(points + step / 2 * flow(points))
        points = np.r_[points[rng.random(len(points)) > 0.01], np.reshape(specks, (-1, 3))]
        points = np.r_[points + rng.normal(0, [0.04, 0.04, 0.08], points.shape), scattered(count // 100, rng, grid)]
        frames.append(rng.permutation(points[grid.contains(points)]))
    return frames


def scattered(count, rng, grid=GRID):
    return rng.uniform(*grid.bounds.T, (count, 3))
