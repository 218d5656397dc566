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
from aipr_jax.fields.assimilation.joining import Motion, motion_at
from aipr_jax.fields.assimilation.ladder import fit_tiles
from aipr_jax.fields.assimilation.pressure import integrate, inverse_laplacian, largest_piece
from aipr_jax.fields.assimilation.spectrum import choose_drift
from aipr_jax.fields.assimilation.tiles import lay_tiles
from aipr_jax.fields.assimilation.uncertainty import fit_errors
from aipr_jax.geometry.grid import Grid
from aipr_jax.geometry.solids import Solid, within
from aipr_jax.geometry.tracks import Tracks
from aipr_jax.geometry.vectors import node_points

LEFT_OUT = 0.1  # of the tracks
_BEYOND = 1  # cells around the particles' bounds in which there may be a field
_BROAD = SPACING  # forces are compared above this width; finer ones hardly move the pressure
_FULL = 0.8  # of the usual seeding, above which a place's force has its full weight
_JACKKNIFE = (1 - LEFT_OUT) / LEFT_OUT  # a result's variance, over the square of what the tracks left out change
# As found in simulated turbulence and convection:
_LOCAL = 0.75  # the power of the velocity's variance that the pressure's follows from place to place
_HIDDEN = 2.0  # the variance of the pressure that an unbalanced force hides, over that of its vector potential


class Instant(NamedTuple):
    """On the lattice; NaN where there is no field. The pressure is over the density."""

    velocity: np.ndarray
    velocity_sigma: np.ndarray
    gradient: np.ndarray
    vorticity_sigma: np.ndarray
    pressure: np.ndarray
    pressure_sigma: np.ndarray


class _Forces(NamedTuple):
    """On the lattice, from one of the two fits."""

    motion: Motion
    pressure: np.ndarray  # (z, y, x)
    unbalanced: np.ndarray  # (z, y, x, 3) what pressure and viscosity leave of the acceleration


class Window:
    """Fits the rows within (3, 2) `bounds`, to give fields on a `lattice` whose step is about a cell or less."""

    def __init__(
        self, rows: Tracks, frames: int, bounds: np.ndarray, lattice: Grid, viscosity: float, solids: Sequence[Solid]
    ):
        self.frames, self.lattice, self.viscosity = frames, lattice, viscosity
        x, y, z = bounds + np.array([-_BEYOND, _BEYOND])
        self.region = region = Grid.from_bounds(x, y, z, 1.0)
        seeded = np.stack([seeding(rows.position[rows.frame == frame], region) for frame in range(frames)])
        self.seeded, usual = ndimage.uniform_filter1d(seeded, 3, 0, mode="nearest"), seeded.mean(0)
        self.is_open = open_fluid(lattice, solids, usual, region)
        is_seeded, is_open = usual > ENOUGH, open_fluid(region, solids, usual, region)
        fluid = Fluid(region, is_seeded, is_open, hollowness(is_seeded & is_open))

        rows = rows[~within(solids, rows.position) & ~beside_thin_solids(rows.position, solids, usual, region)]
        numbers = np.unique(rows.track)
        self.left_out = np.random.default_rng(0).choice(numbers, round(LEFT_OUT * len(numbers)), replace=False)
        self.rows, self.fits = fit_tiles(
            lay_tiles(bounds, choose_drift(rows), frames), rows, self.left_out, fluid, frames, viscosity
        )

        misses, best = np.full((len(self.rows), 3), np.nan), np.zeros(len(self.rows))
        for fit in self.fits:
            own = fit.tile.holds(self.rows.position)
            weight = own * fit.tile.weight_at(self.rows.position)
            misses[weight > best], best = fit.misses[(weight > best)[own]], np.maximum(best, weight)
        is_left_out = np.isin(self.rows.track, self.left_out)
        self.errors = fit_errors(self.rows, is_left_out, misses, fluid, frames) if self.fits else None

    def _solve(self, time: float) -> tuple[np.ndarray, np.ndarray, list[_Forces]]:
        """Where the motion is known; the weight of its forces; and those of the fit and of the trial, if any."""
        motions = [motion_at(self.fits, self.frames, time, self.lattice, trial=trial) for trial in (False, True)]
        nodes, before = node_points(self.lattice), int(np.clip(time, 0, self.frames - 2))
        seeded = read(self.seeded[before : before + 2].mean(0), self.region, nodes)
        known = self.is_open & (seeded > ENOUGH) & self.region.contains(nodes)
        known &= np.isfinite(motions[0].velocity[..., 0])
        weight = largest_piece(known) * seeded.clip(0, _FULL) ** 2

        def forces(motion: Motion) -> _Forces:
            force = motion.acceleration - self.viscosity * motion.laplacian
            return _Forces(motion, *integrate(force, weight, self.lattice.voxel_size))

        return known, weight, list(map(forces, motions)) if weight.any() else []

    def balance(self, time: float) -> np.ndarray:
        """Mean squares of the unbalanced force beyond its own noise, and of the larger of inertia and friction."""
        _, weight, both = self._solve(time)
        if not both:
            return np.full(2, np.nan)
        (fit, trial), inside = both, weight[..., None] > 0

        def blur(values: np.ndarray) -> np.ndarray:
            return np.asarray(
                ndimage.gaussian_filter(values, _BROAD / self.lattice.voxel_size, axes=(0, 1, 2), truncate=2.5)
            )

        share = blur(inside.astype(np.float32)).clip(1e-6)
        unbalanced, noise, inertia, friction = (
            np.average(((blur(np.where(inside, own, 0)) / share) ** 2).sum(-1), weights=weight)
            for own in (
                fit.unbalanced,
                fit.unbalanced - trial.unbalanced,
                fit.motion.acceleration,
                self.viscosity * fit.motion.laplacian,
            )
        )
        return np.array([unbalanced - _JACKKNIFE * noise, max(inertia, friction)])

    def at(self, time: float) -> Instant | None:
        """The fields, if there are any.

        The tracks left out give the velocity's uncertainty. What they changed when they joined the fit gives that of
        the vorticity and of the pressure, as a jackknife does. An unbalanced force adds to the latter: only its curl
        shows, and its gradient passes for pressure.
        """
        known, weight, both = self._solve(time)
        if not both or self.errors is None:
            return None
        (fit, trial), inside = both, weight > 0
        variance = read(self.errors.variance(self.rows, time), self.region, node_points(self.lattice))

        def change(values: np.ndarray) -> np.ndarray:
            return np.asarray(np.mean(values[known] ** 2 / variance[known, None], 0) + 1e-20)

        turn = fit.motion.gradient - trial.motion.gradient
        moved = change(fit.motion.velocity - trial.motion.velocity)
        turned = change((turn - turn.mT)[..., [2, 0, 1], [1, 2, 0]])
        scale = variance[..., None] / moved.mean()

        shape = variance**_LOCAL / np.mean(variance[inside] ** _LOCAL)
        noise = _JACKKNIFE * np.mean((fit.pressure - trial.pressure)[inside] ** 2)
        potential = sum((own * inverse_laplacian(own))[inside].mean() for own in np.moveaxis(fit.unbalanced, -1, 0))
        pressure_sigma = np.sqrt(shape * (noise + _HIDDEN * max(potential, 0) * self.lattice.voxel_size**2))

        fields = fit.motion.velocity, np.sqrt(scale * moved), fit.motion.gradient, np.sqrt(scale * turned)
        return Instant(
            *(np.where(known.T, own.T, np.nan).T for own in fields),
            *(np.where(inside, own, np.nan) for own in (fit.pressure, pressure_sigma)),
        )
