"""The assimilation's entry: cuts a recording into windows of frames, and converts to and from the fit's units."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from aipr_jax.errors import InputError
from aipr_jax.fields.assimilation.coverage import SPACING
from aipr_jax.fields.assimilation.ladder import FEWEST
from aipr_jax.fields.assimilation.result import Assimilated
from aipr_jax.fields.assimilation.tiles import OVERLAP
from aipr_jax.fields.assimilation.verdict import TOO_FEW, judge
from aipr_jax.fields.assimilation.window import Instant, Window
from aipr_jax.geometry.grid import Grid
from aipr_jax.geometry.solids import Solid
from aipr_jax.geometry.tracks import Tracks
from aipr_jax.velocimetry.blas import one_blas_thread
from aipr_jax.velocimetry.neighbours import particle_spacing

FRAMES = 12  # in a window
_LEAD = 2  # frames at each end of a window that only serve the fields between them, unless the recording ends there
_FEWEST_FRAMES = 4
_THINNEST = 2  # particle spacings
_SIZES = 12  # of a cell, to a factor of two. Windows with like seeding then share their cell, and a compilation
_STRAYS = 1e-3  # share of the particles that may lie beyond each face of the fitted region
_COARSEST = 1.25  # cells between the nodes on which the pressure is integrated
_EXACT = 1e-5  # cells a frame: the uncertainty of a velocity that states none, near the precision of float32

PlainField = Callable[[Tracks, int, np.ndarray], np.ndarray]


def window_frames(frame: int, recorded: range) -> range:
    """The frames, of those recorded, that serve the field between `frame` and the next."""
    served = FRAMES - 1 - 2 * _LEAD
    first = recorded.start + max(frame - recorded.start - _LEAD, 0) // served * served
    first = max(min(first, recorded.stop - FRAMES), recorded.start)
    return range(first, min(first + FRAMES, recorded.stop))


def _usable(tracks: Tracks) -> np.ndarray:
    """The rows of tracks that are long enough to have an acceleration."""
    if tracks.velocity is None or tracks.acceleration is None:
        return np.zeros(len(tracks), bool)
    return np.asarray(np.isfinite(tracks.position + tracks.velocity + tracks.acceleration).all(1))


def _clock(tracks: Tracks) -> np.ndarray:
    """The time step, and the time of the first frame."""
    return np.polyfit(tracks.frame - tracks.frame.min(), tracks.t, 1)


def _fullest_frame(tracks: Tracks) -> np.ndarray:
    """Its (n, 3) positions."""
    frames, counts = np.unique(tracks.frame, return_counts=True)
    return np.asarray(tracks.position[tracks.frame == frames[counts.argmax()]])


def obstacle(tracks: Tracks) -> str | None:
    """Why these smoothed tracks can give no pressure, if they cannot."""
    counts = np.unique(tracks.frame[usable := _usable(tracks)], return_counts=True)[1]
    if not len(counts):
        return "pressure follows from acceleration, which double frames and tracks of two positions do not have"
    if (counts >= FEWEST).sum() < _FEWEST_FRAMES:
        return f"pressure needs {_FEWEST_FRAMES} frames or more, each with at least {FEWEST} tracked particles"
    dt, start = _clock(tracks)
    if not abs(start + dt * (tracks.frame - tracks.frame.min()) - tracks.t).max() < 0.02 * dt:
        return "pressure needs frames that are evenly spaced in time"
    points = _fullest_frame(tracks[usable])
    if not 12 * np.linalg.eigvalsh(np.cov(points.T))[0] > (_THINNEST * particle_spacing(points)) ** 2 > 0:
        return (
            f"pressure needs gradients along all three axes, so a volume at least {_THINNEST} particle spacings thick"
        )
    return None


def assimilate(
    tracks: Tracks,
    nodes: Grid,
    times: Sequence[float],
    *,
    viscosity: float,
    plain: PlainField,
    density: float = 1.0,
    solids: Sequence[Solid] = (),
) -> Iterator[Assimilated]:
    """Velocity, its gradient and pressure under the incompressible Navier-Stokes equations, for one time after another.

    Windows of 12 frames are fitted as they are needed, each on its own. So the result at one time does not depend on
    which others are asked for, and `window_frames` are all the frames that it needs.

    Args:
        tracks: smoothed ones, whose frames are evenly spaced in time.
        nodes: where the fields are wanted.
        times: ascending, in the tracks' unit and within their span.
        viscosity: kinematic, in the tracks' units.
        plain: the field to beat. From tracks, a frame and (n, 3) places, it gives the (n, 3) velocities halfway from
            that frame to the next.
        density: the pressure is this times a velocity squared. For pascals, give kg/m³ × (metres in a unit)².
        solids: in which the equations do not hold. Walls need not be among them.
    """
    if reason := obstacle(tracks):
        raise InputError(reason)
    if not (0 <= viscosity < np.inf and 0 < density < np.inf):
        raise InputError(f"the viscosity must be 0 or more and the density above 0; got {viscosity} and {density}")
    (dt, start), recorded = _clock(tracks), range(tracks.frame.min(), tracks.frame.max() + 1)
    instants = [(t, recorded.start + (t - start) / dt) for t in times]
    if outside := [t for t, frame in instants if not recorded.start - 0.01 < frame < recorded.stop - 0.99]:
        raise InputError(f"time {outside[0]:g} lies outside the tracks' {tracks.t.min():g} to {tracks.t.max():g}")

    def results() -> Iterator[Assimilated]:
        for frames, own in itertools.groupby(instants, lambda instant: window_frames(int(instant[1]), recorded)):
            rows = tracks[(tracks.frame >= frames.start) & (tracks.frame < frames.stop)]
            window = _Scaled(rows, frames, dt, nodes, viscosity, plain, solids)
            yield from (window.at(t, frame - frames.start, density) for t, frame in own)

    return results()


class _Scaled:
    """A window, seen in the tracks' own units."""

    @one_blas_thread()
    def __init__(
        self,
        tracks: Tracks,
        frames: range,
        dt: float,
        nodes: Grid,
        viscosity: float,
        plain: PlainField,
        solids: Sequence[Solid],
    ):
        self.nodes, self.dt, self.cell, self.ruling = nodes, dt, 1.0, TOO_FEW
        rows = tracks[_usable(tracks)]
        if obstacle(rows):
            return
        spacing = particle_spacing(_fullest_frame(rows))
        self.cell = cell = 2 ** (np.round(_SIZES * np.log2(spacing / SPACING)) / _SIZES)
        cells = Grid(nodes.shape, nodes.origin, cell)
        assert rows.velocity is not None and rows.acceleration is not None
        sigma = 0 * rows.velocity if rows.velocity_sigma is None else np.nan_to_num(rows.velocity_sigma)
        frame = rows.frame - frames.start
        rows = Tracks(
            rows.track,
            frame,
            frame.astype(float),
            cells.to_voxels(rows.position),
            velocity=rows.velocity * dt / cell,
            velocity_sigma=np.hypot(sigma * dt / cell, _EXACT),
            acceleration=rows.acceleration * dt**2 / cell,
        )

        # The particles' bounds, less strays and those too far from the nodes to matter.
        low, high = np.quantile(rows.position, [_STRAYS, 1 - _STRAYS], axis=0)
        low, high = low - SPACING / 4, high + SPACING / 4
        step = nodes.voxel_size / cell
        bounds = np.c_[np.maximum(low, -OVERLAP), np.minimum(high, (nodes.counts - 1) * step + OVERLAP)]
        first, last = ((bounds + np.array([-SPACING, SPACING])).T / step).clip(0, nodes.counts - 1)
        first, last = np.ceil(first).astype(int), last.astype(int)
        if (last < first).any() or (bounds[:, 1] <= bounds[:, 0]).any():
            return
        self.finer = int(np.ceil(step / _COARSEST))
        self.part = tuple(map(slice, first[::-1], last[::-1] + 1))
        shape = tuple(((last - first) * self.finer + 1)[::-1].tolist())
        lattice = Grid(shape, tuple((first * step).tolist()), step / self.finer)

        rows = rows[((rows.position >= bounds[:, 0]) & (rows.position <= bounds[:, 1])).all(1)]
        scaled = [solid.in_voxels(cells) for solid in solids]
        self.window = Window(rows, len(frames), bounds, lattice, viscosity * dt / cell**2, scaled)
        kept = tracks[~np.isin(tracks.track, self.window.left_out)]
        self.ruling = judge(self.window, lambda n, at: plain(kept, frames.start + n, cells.to_world(at)) * dt / cell)

    @one_blas_thread()
    def at(self, t: float, time: float, density: float) -> Assimilated:
        (verdict, has_velocity, has_pressure), speed = self.ruling, self.cell / self.dt
        instant = self.window.at(time) if has_velocity or has_pressure else None
        tails = (3,), (3,), (3, 3), (3,), (), ()
        units = speed, speed, 1 / self.dt, 1 / self.dt, density * speed**2, density * speed**2
        fields = Instant(*(np.full(self.nodes.shape + tail, np.nan, np.float32) for tail in tails))
        for n, is_given in enumerate([has_velocity] * 4 + [has_pressure] * 2):
            if instant and is_given:
                fields[n][self.part] = units[n] * instant[n][:: self.finer, :: self.finer, :: self.finer]
        if (known := np.isfinite(fields.pressure)).any():
            fields.pressure[known] -= fields.pressure[known].mean()
        verdict = replace(
            verdict,
            error=float(verdict.error * speed),
            plain_error=float(verdict.plain_error * speed),
            viscosity=float(verdict.viscosity * speed * self.cell),
        )
        return Assimilated(t, *fields, verdict)
