"""Particles, and the volume and images that they make."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from aipr_jax.geometry.camera import Array, Camera
from aipr_jax.geometry.grid import Grid
from aipr_jax.tracing import as_floats, known_values, namespace

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr

_WIDTH = 7  # sigmas across a drawn Gaussian, which leaves out 0.2 % of its peak
_VALUES_AT_ONCE = 500_000  # on the host, which stay in the cache


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False)
class Particles:
    """One instant's particles. It is a JAX pytree, and a mask, slice or array of indices selects from it.

    >>> particles = Particles(np.array([[0.0, 1, 2], [3, 4, 5]]), np.array([1.0, 0.2]))
    >>> particles[particles.intensity > 0.5].to_pandas()
         x    y    z  intensity
    0  0.0  1.0  2.0        1.0
    """

    positions: np.ndarray  # (n, 3) x, y, z in world units
    intensity: np.ndarray  # (n,)
    uncertainty: np.ndarray | None = None  # (n, 3) standard deviation of the positions
    ghost_chance: np.ndarray | None = None  # (n,) the estimated chance that there is no particle at a position

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, which: np.ndarray | slice) -> "Particles":
        return jax.tree.map(lambda values: values[which], self)

    def __repr__(self) -> str:
        count = " × ".join(map(str, getattr(self.positions, "shape", ())[:-1])) or "?"
        extras = [name for name in ("uncertainty", "ghost_chance") if getattr(self, name) is not None]
        return f"Particles({count}{', with ' * bool(extras)}{' and '.join(extras)})"

    def columns(self) -> dict[str, np.ndarray]:
        """(n,) arrays, named as in a result's particles_*.csv."""
        columns = dict(zip("xyz", np.asarray(self.positions).T, strict=True)) | {"intensity": self.intensity}
        if self.uncertainty is not None:
            columns |= zip(("sigma_x", "sigma_y", "sigma_z"), np.asarray(self.uncertainty).T, strict=True)
        if self.ghost_chance is not None:
            columns["ghost_chance"] = self.ghost_chance
        return {name: np.asarray(values) for name, values in columns.items()}

    def to_pandas(self) -> "pd.DataFrame":
        """A table of `columns`, with a row for each particle."""
        import pandas as pd

        return pd.DataFrame(self.columns())

    def to_xarray(self) -> "xr.Dataset":
        """The `columns` along a dimension `particle`, with x, y and z as coordinates."""
        return self.to_pandas().rename_axis("particle").to_xarray().set_coords(["x", "y", "z"])


def _windows(centres: Array, heights: Array, sigma: Array, shape: Sequence[int], width: int) -> tuple[Array, Array]:
    """Flat indices and values of Gaussians at (n, axes) centres, whose first coordinate is the last of `shape`."""
    xp, counts = namespace(centres, heights, sigma), np.array(shape[::-1])[:, None]
    at = xp.ceil(centres - width / 2).astype(int)[..., None] + np.arange(width)
    weight = xp.exp(-0.5 * ((at - centres[..., None]) / sigma) ** 2).astype(np.float32) * ((at >= 0) & (at < counts))
    at, index, values = at.clip(0, counts - 1), xp.zeros((len(at), 1), int), heights.astype(np.float32)[:, None]
    for axis in range(len(shape)):
        size = len(at), width ** (axis + 1)
        index = (at[:, axis, :, None] * math.prod(shape[::-1][:axis]) + index[:, None]).reshape(size)
        values = (weight[:, axis, :, None] * values[:, None]).reshape(size)
    return index.ravel(), values.ravel()


@jax.jit(static_argnames=("shape", "width"))
def _traced_gaussians(centres: Array, heights: Array, sigma: Array, shape: tuple[int, ...], width: int) -> Array:
    index, values = _windows(centres, heights, sigma, shape, width)
    return jax.numpy.zeros(math.prod(shape), np.float32).at[index].add(values).reshape(shape)


def _gaussians(centres: Array, intensity: Array, sigma: Any, shape: tuple[int, ...]) -> Array:
    heights = as_floats("intensities", intensity, (len(centres),))
    width = int(np.ceil(_WIDTH * known_values(sigma, "sigma sets the size of arrays, so jit and vmap cannot trace it")))
    if namespace(centres, heights, sigma) is not np:
        return _traced_gaussians(centres, heights, sigma, shape, width)
    total = np.zeros(math.prod(shape), np.float32)
    order = np.argsort(centres[:, -1])  # writes stay close together in memory
    for chunk in np.array_split(order, len(order) * width ** len(shape) // _VALUES_AT_ONCE + 1):
        np.add.at(total, *_windows(centres[chunk], heights[chunk], float(sigma), shape, width))
    return total.reshape(shape)


def render_volume(particles: Particles, grid: Grid, sigma: float = 0.75) -> np.ndarray:
    """(z, y, x) float32 sum of round Gaussians of `sigma` voxels, each peaking at its particle's intensity.

    It can be differentiated with respect to the particles.

    >>> one = Particles(np.zeros((1, 3)), np.array([2.0]))
    >>> float(render_volume(one, Grid.centred((3, 5, 7)))[1, 2, 3])
    2.0
    """
    centres = grid.to_voxels(as_floats("positions", particles.positions, (None, 3)))
    return _gaussians(centres, particles.intensity, sigma, grid.shape)


def render_images(
    particles: Particles, cameras: Sequence[Camera], image_shape: tuple[int, int], sigma: float = 0.75
) -> np.ndarray:
    """(cameras, rows, columns) float32 sums of round Gaussians of `sigma` pixels, each peaking at its intensity.

    It needs no volume, and can be differentiated with respect to particles and cameras. `make_scene` adds real optics.
    """
    points = as_floats("positions", particles.positions, (None, 3))
    images = [_gaussians(camera.project(points), particles.intensity, sigma, tuple(image_shape)) for camera in cameras]
    return namespace(images).stack(images)
