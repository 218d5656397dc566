"""Scattered vectors, and the field through them under one choice of covariance. Points are (n, 3)."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from aipr_jax.geometry.solids import Solid, parted
from aipr_jax.parallel import cores, in_threads
from aipr_jax.velocimetry.blas import one_blas_thread
from aipr_jax.velocimetry.neighbours import nearest, particle_spacing
from aipr_jax.velocimetry.regression import NEAREST, Noise, Regression

WIDE = 96  # neighbours that a block of targets shares. In turbulence, 40 leave 17 % more error
_BLOCK, _OFF_CENTRE = 0.7, 0.65  # of their radius: a block's side, and the furthest that a target lies from its middle
_DOUBTS = 0.3, 300.0  # least and most noise variance, over the usual
_ENTRIES = 350_000  # of the matrices that are built at once, so that they stay in the processor's cache
_CORNERS = 2.0 * np.array(list(np.ndindex(2, 2, 2))) - 1


@dataclass(frozen=True)
class Samples:
    """Vectors at scattered places, at one instant or also around it."""

    places: np.ndarray  # (n, 3)
    values: np.ndarray  # (n, 3)
    sigma: np.ndarray | None = None  # (n, 3) the values' standard uncertainty, where it is known
    track: np.ndarray | None = None  # (n,) integers that the samples of one particle share
    age: np.ndarray | None = None  # (n,) the time from the instant, as the length over which the flow changes as much

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, rows: np.ndarray) -> "Samples":
        return Samples(**{name: own[rows] for name, own in self.arrays().items()})

    def arrays(self) -> dict[str, np.ndarray]:
        return {field.name: own for field in fields(self) if (own := getattr(self, field.name)) is not None}

    @cached_property
    def tree(self) -> KDTree:
        return KDTree(self.places if self.age is None else np.c_[self.places, self.age])

    @cached_property
    def spacing(self) -> float:
        """Between the particles of the instant."""
        return particle_spacing(self.places if self.age is None else self.places[self.age == 0])

    @cached_property
    def doubt(self) -> np.ndarray:
        """(n,) each one's noise variance over the usual."""
        if self.sigma is None or not (usual := np.median(variance := (self.sigma**2).sum(1))) > 0:
            return np.ones(len(self))
        return (variance / usual).clip(*_DOUBTS)

    @cached_property
    def numbers(self) -> np.ndarray:
        """(n,) `track`, where without one each sample is of a particle of its own."""
        return np.arange(len(self)) if self.track is None else self.track

    def at_instant(self, points: np.ndarray) -> np.ndarray:
        """(..., 3) points as the tree's."""
        return points if self.age is None else np.concatenate([points, 0 * points[..., :1]], -1)


def joined(parts: Sequence[Samples]) -> Samples:
    """What some of them lack, all do."""
    tables = [part.arrays() for part in parts]
    shared = set(tables[0]).intersection(*tables)
    return Samples(**{name: np.concatenate([table[name] for table in tables]) for name in shared})


class Model(NamedTuple):
    length: float  # world units
    noise: Noise
    freedom: float  # from 0 for a flow without divergence to 1 for three independent components
    factor: float = 1.0  # on sigma, for it to match the misses of particles left out


@one_blas_thread()
def estimate(
    samples: Samples, model: Model, near: np.ndarray, real: np.ndarray, targets: np.ndarray, *, with_sigma: bool = True
) -> np.ndarray:
    """(5, b, m, 3) at (b, m, 3) targets, from the (b, k) samples `near` them that are `real`.

    They are the field, its slopes along x, y and z, and its sigma, which is 0 unless asked for.
    """
    points, targets = samples.tree.data / model.length, samples.at_instant(targets) / model.length
    doubt, reach = np.where(real, samples.doubt[near], np.inf), samples.spacing / model.length
    side = near.shape[1] * (1 if model.freedom == 1 else 3)
    step = max(1, _ENTRIES // (side * max(side, 3 * near.shape[1], 3 * targets.shape[1])))

    def some(start: int) -> np.ndarray:
        own = slice(start, start + step)
        fit = Regression(points[near[own]], samples.values[near[own]], doubt[own], model.noise, model.freedom)
        motion = fit.motion(targets[own])
        motion[1:] /= model.length
        stated = None if samples.sigma is None else samples.sigma[near[own]]
        sigma = fit.sigma(targets[own], reach, model.factor, stated) if with_sigma else 0 * motion[0]
        return np.concatenate([motion, [sigma]])

    return np.concatenate(list(in_threads(some, range(0, len(near), step), cores())), 1)


def in_cells(points: np.ndarray, side: float) -> np.ndarray:
    """(n,) from 0, the number of the cube that holds each point. The cubes are stretched to fit the points' bounds."""
    extent = np.ptp(points, axis=0) + 1e-6 * side
    cells = ((points - points.min(0)) / extent * np.maximum(np.rint(extent / side), 1)).astype(int)
    return np.unique(np.ravel_multi_index(cells.T, cells.max(0) + 1), return_inverse=True)[1]


def _members(cell: np.ndarray) -> np.ndarray:
    """(b, m) indices of each cell's points, the last repeated to fill the row."""
    sizes = np.bincount(cell)
    place = np.minimum(np.arange(sizes.max()), sizes[:, None] - 1)
    return np.argsort(cell, kind="stable")[(np.cumsum(sizes) - sizes)[:, None] + place]


def interpolate(
    samples: Samples, model: Model, targets: np.ndarray, solids: Sequence[Solid], side: float | None = None
) -> np.ndarray:
    """(5, n, 3) as `estimate` gives them. Targets in a block of that `side` share their neighbours.

    A block is halved where the samples are too dense for it, and beside a solid each target has its own.
    """
    result, count = np.empty((5, len(targets), 3)), min(WIDE, len(samples))
    if side is None:
        some = samples.at_instant(targets[:: 1 + len(targets) // 200])
        side = _BLOCK * float(np.quantile(samples.tree.query(some, [count])[0], 0.25))
    members = _members(in_cells(targets, side))
    blocks, rows = targets[members], np.arange(len(members))
    middle = (blocks.min(1) + blocks.max(1)) / 2
    if solids:  # it must lie in the fluid
        middle = blocks[rows, np.linalg.norm(blocks - middle[:, None], axis=-1).argmin(1)]
    distance, near = nearest(samples.tree, samples.at_instant(middle), count, solids)
    real, off_centre = np.isfinite(distance), np.linalg.norm(blocks - middle[:, None], axis=-1).max(1)
    hidden = parted(solids, middle[:, None], blocks).any(1)
    if solids:
        corners = blocks[rows[:, None], (blocks @ _CORNERS.T).argmax(1)]
        hidden |= (parted(solids, corners[:, :, None], samples.places[near][:, None]) & real[:, None]).any((1, 2))
    wide = ~hidden & (off_centre > _OFF_CENTRE * np.where(real, distance, 0).max(1)) & (count == WIDE)
    if (whole := ~hidden & ~wide).any():
        result[:, members[whole]] = estimate(samples, model, near[whole], real[whole], blocks[whole])
    if len(own := np.unique(members[wide])):
        result[:, own] = interpolate(samples, model, targets[own], solids, side / 2)
    if len(own := np.unique(members[hidden])):
        distance, near = nearest(samples.tree, samples.at_instant(targets[own]), min(NEAREST, count), solids)
        result[:, own] = estimate(samples, model, near, np.isfinite(distance), targets[own, None])[:, :, 0]
    return result
