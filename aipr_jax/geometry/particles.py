"""Particles, and the volume that they make."""

from dataclasses import dataclass

import numpy as np

from aipr_jax.geometry.grid import Grid


@dataclass(frozen=True)
class Particles:
    positions: np.ndarray  # (n, 3) x, y, z in world units
    intensity: np.ndarray  # (n,)
    uncertainty: np.ndarray | None = None  # (n, 3) standard deviation of the positions
    ghost_chance: np.ndarray | None = None  # (n,) the estimated chance that there is no particle at a position

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, which: np.ndarray) -> "Particles":
        optional = (None if own is None else own[which] for own in (self.uncertainty, self.ghost_chance))
        return Particles(self.positions[which], self.intensity[which], *optional)


def render_volume(particles: Particles, grid: Grid, sigma: float = 0.75) -> np.ndarray:
    """(z, y, x) float32 sum of round Gaussians of `sigma` voxels, each peaking at its particle's intensity."""
    volume = np.zeros(grid.voxels, np.float32)
    width = int(np.ceil(7 * sigma))
    centres = grid.to_voxels(particles.positions)
    order = np.argsort(centres[:, 2])  # writes stay close together in memory
    for chunk in np.array_split(order, len(order) * width**3 // 500_000 + 1):
        at = np.ceil(centres[chunk] - width / 2).astype(int)[..., None] + np.arange(width)
        weight = np.exp(-0.5 * ((at - centres[chunk, :, None]) / sigma) ** 2).astype(np.float32)
        weight *= (at >= 0) & (at < grid.counts[:, None])
        weight[:, 2] *= particles.intensity[chunk, None]
        x, y, z = np.moveaxis(at.clip(0, grid.counts[:, None] - 1), 1, 0)
        plane_index = (y[:, :, None] * grid.shape[2] + x[:, None, :]).reshape(-1, 1, width**2)
        plane = (weight[:, 1, :, None] * weight[:, 0, None, :]).reshape(-1, 1, width**2)
        index = z[:, :, None] * (grid.shape[1] * grid.shape[2]) + plane_index
        np.add.at(volume, index.ravel(), (weight[:, 2, :, None] * plane).ravel())
    return volume.reshape(grid.shape)
