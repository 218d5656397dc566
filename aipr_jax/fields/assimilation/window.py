"""One window of frames, fitted: its fields at any instant. Lengths are cells, and times frames from its first."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from aipr_jax.fields.assimilation.coverage import (
    ENOUGH,
    SPACING,
    Fluid,
    beside_thin_solids,
    hollowness,
    open_fluid,
    read,
    seeding,
)
from aipr_jax.fields.assimilation.fitter import Fitter
from aipr_jax.fields.assimilation.joining import Motion, motion_at
from aipr_jax.fields.assimilation.ladder import fit_tile
from aipr_jax.fields.assimilation.pressure import integrate, inverse_laplacian, largest_piece
from aipr_jax.fields.assimilation.spectrum import choose_drift
from aipr_jax.fields.assimilation.tiles import lay_tiles
from aipr_jax.fields.assimilation.uncertainty import fit_errors
from aipr_jax.geometry.grid import Grid
from aipr_jax.geometry.solids import Solid, within
from aipr_jax.geometry.tracks import Tracks
from aipr_jax.geometry.vectors import node_points

LEFT_OUT = 0.1  # of the tracks
FEWEST = 30  # particles in a frame of a tile: some three spacings each way
_BEYOND = 1  # cells around the particles' bounds in which there may be a field
_BROAD = 0.6 * SPACING  # forces are compared above this width; finer ones hardly move the pressure


class Instant(NamedTuple):
    """On the lattice; NaN where there is no field. The pressure is over the density."""

    velocity: np.ndarray
    velocity_sigma: np.ndarray
    gradient: np.ndarray
    vorticity_sigma: np.ndarray
    pressure: np.ndarray
    pressure_sigma: np.ndarray


class Balance(NamedTuple):
    """Root mean squares over the fluid, of what is broader than the particles' spacing."""

    forces: float  # the larger of inertia and the viscous force
    unbalanced: float  # what pressure and viscosity leave of the acceleration
    laplacian: float  # of the velocity; times a viscosity, it is a force


class Window:
    """Fits the rows within (3, 2) `bounds`, to give fields on a `lattice` whose nodes are at most a cell apart."""

    def __init__(
        self, rows: Tracks, frames: int, bounds: np.ndarray, lattice: Grid, viscosity: float, solids: Sequence[Solid]
    ):
        self.frames, self.lattice, self.viscosity = frames, lattice, viscosity
        self.region = region = Grid.from_bounds(*(bounds + np.array([-_BEYOND, _BEYOND])), 1.0)
        seeded = np.stack([seeding(rows.position[rows.frame == frame], region) for frame in range(frames)])
        seeded = ndimage.uniform_filter1d(seeded, 3, 0, mode="nearest")
        self.seeded, usual = seeded, seeded.mean(0)
        self.is_open = open_fluid(lattice, solids, usual, region)
        is_seeded, is_open = usual > ENOUGH, open_fluid(region, solids, usual, region)
        fluid = Fluid(region, is_seeded, is_open, hollowness(is_seeded & is_open))
        rows = rows[~within(solids, rows.position) & ~beside_thin_solids(rows.position, solids, usual, region)]
        numbers, which = np.unique(rows.track, return_inverse=True)
        left_out = (np.random.default_rng(0).permutation(len(numbers)) < LEFT_OUT * len(numbers))[which]
        self.rows, self.left_out = rows, numbers[np.unique(which[left_out])]

        tiles = [(tile, tile.holds(rows.position)) for tile in lay_tiles(bounds, choose_drift(rows), frames)]
        tiles = [(tile, own) for tile, own in tiles if own.sum() >= FEWEST * frames and left_out[own].any()]
        most = max((np.bincount(rows.frame[own]).max() for _, own in tiles), default=1)
        room = int(np.ceil(1.25 ** np.ceil(np.log(most) / np.log(1.25))))  # so that windows too share a compilation
        self.fits = [
            fit_tile(tile, Fitter(tile, rows[own], fluid, frames, room), left_out[own], viscosity)
            for tile, own in tiles
        ]

        misses, best = np.full((len(rows), 3), np.nan), np.zeros(len(rows))
        for fit, (tile, own) in zip(self.fits, tiles, strict=True):
            weight = own * tile.weight_at(rows.position)
            misses[weight > best], best = fit.misses[(weight > best)[own]], np.maximum(best, weight)
        self.errors = fit_errors(rows, left_out, misses, fluid, frames) if self.fits else None

    def _solve(self, time: float) -> tuple[Motion, np.ndarray, np.ndarray, np.ndarray]:
        """The motion, where it is known, the velocity's variance, and the weight of the forces for the pressure."""
        assert self.errors is not None
        motion, nodes = motion_at(self.fits, self.frames, time, self.lattice), node_points(self.lattice)
        before = int(np.clip(time, 0, self.frames - 2))
        seeded = read(self.seeded[before : before + 2].mean(0), self.region, nodes)
        known = self.is_open & (seeded > ENOUGH) & self.region.contains(nodes) & np.isfinite(motion.velocity[..., 0])
        variance = read(self.errors.variance(self.rows, time), self.region, nodes)
        return motion, known, variance, largest_piece(known) * seeded.clip(0, 0.8) ** 2

    def _pressure(self, motion: Motion, weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return integrate(motion.acceleration - self.viscosity * motion.laplacian, weight, self.lattice.voxel_size)

    def _broad(self, values: np.ndarray, inside: np.ndarray) -> np.ndarray:
        width = _BROAD / self.lattice.voxel_size
        total = ndimage.gaussian_filter(np.where(inside[..., None], values, 0), width, axes=(0, 1, 2), truncate=2.5)
        share = ndimage.gaussian_filter(inside.astype(np.float32), width, truncate=2.5)
        return np.asarray(total * np.where(inside, 1 / share.clip(1e-6), 0)[..., None])

    def balance(self, time: float) -> Balance:
        motion, _, _, weight = self._solve(time)
        if not (inside := weight > 0).any():
            return Balance(np.nan, np.nan, np.nan)
        inertia, unbalanced, laplacian = (
            float(np.sqrt(np.average((self._broad(own, inside) ** 2).sum(-1), weights=weight)))
            for own in (motion.acceleration, self._pressure(motion, weight)[1], motion.laplacian)
        )
        return Balance(max(inertia, self.viscosity * laplacian), unbalanced, laplacian)

    def at(self, time: float) -> Instant | None:
        """The fields, if there are any.

        The tracks left out give the velocity's uncertainty. What they changed when they joined the fit gives that of
        the vorticity and of the pressure, as a jackknife does. An unbalanced force adds to the latter: it may well
        have a gradient as large as its curl, which would pass for pressure.
        """
        motion, known, variance, weight = self._solve(time)
        if not (inside := weight > 0).any():
            return None
        trial = motion_at(self.fits, self.frames, time, self.lattice, trial=True)
        (pressure, left), (trial_pressure, _) = self._pressure(motion, weight), self._pressure(trial, weight)

        def change(values: np.ndarray) -> np.ndarray:
            return np.asarray(np.mean(values[known] ** 2 / variance[known, None], 0))

        turn = motion.gradient - trial.gradient
        moved, turned = change(motion.velocity - trial.velocity), change((turn - turn.mT)[..., [2, 0, 1], [1, 2, 0]])
        scale = variance[..., None] / (moved.mean() + 1e-30)

        shape = np.sqrt(variance) / np.sqrt(variance[inside]).mean()
        drawn = np.mean((pressure - trial_pressure)[inside] ** 2 / shape[inside]) * (1 - LEFT_OUT) / LEFT_OUT
        forced = sum((own * inverse_laplacian(own))[inside].mean() for own in np.moveaxis(left, -1, 0))
        self.debug = drawn**0.5, (forced * self.lattice.voxel_size**2 / 2) ** 0.5, moved
        pressure_sigma = np.sqrt(shape * (drawn + max(forced, 0) * self.lattice.voxel_size**2 / 2))

        fields = motion.velocity, np.sqrt(scale * moved), motion.gradient, np.sqrt(scale * turned)
        return Instant(
            *(np.where(known.T, own.T, np.nan).T for own in fields),
            *(np.where(inside, own, np.nan) for own in (pressure, pressure_sigma)),
        )
