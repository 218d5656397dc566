"""The fields of the tracks in a result folder, pair by pair, with pressure if it is asked for."""

import functools
import math
import threading
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from aipr_jax.errors import InputError
from aipr_jax.fields.assimilation.result import Assimilated
from aipr_jax.fields.assimilation.windows import assimilate, obstacle, window_frames
from aipr_jax.fields.from_tracks import carried, field_from_tracks, predict
from aipr_jax.fields.samples import REACH, evenly_timed, time_between
from aipr_jax.geometry.grid import Grid
from aipr_jax.geometry.solids import Solid
from aipr_jax.geometry.tracks import Tracks, join_tracks
from aipr_jax.geometry.vectors import VectorField
from aipr_jax.io.records import Record
from aipr_jax.io.tracks import read_tracks, track_parts
from aipr_jax.io.units import METRES
from aipr_jax.velocimetry.derived import gradient
from aipr_jax.velocimetry.solenoidal import without_divergence


class Fluid(NamedTuple):
    """In a unit of length and seconds."""

    density: float  # Pa for each (unit / s)²
    viscosity: float  # kinematic


def fluid_in(unit: str, density: float, viscosity: float, pairing: str) -> Fluid:
    """From kg/m³ and m²/s. Refuses what can give no pressure."""
    if unit not in METRES:
        raise InputError(f"--pressure needs lengths in one of {', '.join(METRES)}, and they are in {unit!r}")
    if pairing == "double-frame":
        raise InputError(
            "double frames give no pressure: it follows from the particles' acceleration, which two positions do not "
            "show. Without --pressure, they give velocity and vorticity"
        )
    return Fluid(density * METRES[unit] ** 2, viscosity / METRES[unit] ** 2)


def pressure_frames(pairs: Sequence[int], recorded: range) -> list[int]:
    """The frames whose tracks give the pressure of these pairs."""
    return sorted({frame for index in pairs for frame in window_frames(index, recorded)})


class TrackFields:
    """Holds only the frames around the pairs in hand, and may be called from any thread.

    `settings` are those of velocity.json. The folder's frames are numbered its `frame_step` apart from `phase`; here
    they count in ones.
    """

    def __init__(self, out: Path, settings: Record, nodes: Grid, solids: Sequence[Solid], phase: int = 0) -> None:
        self._out, self._nodes, self._solids = out, nodes, solids
        self._voxel = settings["reconstruction"]["grid"]["voxel_size"]
        self._step, self._phase, self._asked = settings.get("frame_step", 1), phase, settings["divergence_free"]
        self._divergence_free = settings["incompressible"] if self._asked is None else self._asked
        self._fluid: Fluid | None = None
        self._fitted: dict[int, Assimilated | str] = {}  # until it is asked for; or why there is none
        self._mutex = threading.Lock()

    def add_pressure(self, fluid: Fluid, pairs: Sequence[int], recorded: range) -> None:
        """To the `pairs` that will be measured, of the `recorded` frames."""
        self._fluid, self._waiting, self._recorded = fluid, set(pairs), recorded

    def around(self, frame: int) -> Tracks:
        first, last = (self._phase + self._step * own for own in (max(frame - REACH, 0), frame + 1 + REACH))
        tracks = read_tracks(self._out, range(first, last + 1)) if track_parts(self._out) else join_tracks([])
        return replace(tracks, frame=tracks.frame // self._step)

    def measure(
        self, tracks: Tracks, frame: int, untracked: Tracks | None = None, max_shift: float | None = None
    ) -> tuple[VectorField, np.ndarray, Record]:
        """From the tracks `around` a pair: its field, the `ends` of its particles, and what to record of it."""
        plain = field_from_tracks(
            tracks,
            frame,
            self._nodes,
            divergence_free=self._divergence_free,
            solids=self._solids,
            voxel=self._voxel,
            untracked=untracked,
            max_shift=max_shift,
        )
        field = without_divergence(plain.field) if self._asked else plain.field
        entry: Record = {"divergence_free": plain.divergence_free, "other_frames": plain.other_frames}
        entry |= {"matches": plain.ends.shape[1], "left_out_error": _rounded(plain.left_out_error)}
        entry["rms_speed"] = _rounded(plain.rms_speed)
        if self._fluid:
            with self._mutex:
                if frame not in self._fitted:
                    self._fit_window(tracks, frame, self._fluid)
                fitted = self._fitted.pop(frame)
            field, entry["pressure"] = _merged(field, fitted)
        return field, plain.ends, entry

    def _fit_window(self, tracks: Tracks, frame: int, fluid: Fluid) -> None:
        """For all pairs that share this one's. It ends where a frame was dropped or repeated."""
        window, even = window_frames(frame, self._recorded), evenly_timed(tracks, frame)[0]
        frames = range(max(window.start, even.start), min(window.stop, even.stop + 1))
        shared = [own for own in frames[:-1] if window_frames(own, self._recorded) == window]
        pairs = [own for own in shared if own == frame or own in self._waiting]
        self._waiting -= set(pairs)
        tracks = tracks[(tracks.frame >= frames.start) & (tracks.frame < frames.stop)]
        if cause := obstacle(tracks):
            self._fitted |= dict.fromkeys(pairs, cause)
            return
        specks = carried(tracks, frames[len(frames) // 2 - 1], self._voxel, self._solids).strangers
        times = [np.median(tracks.t[tracks.frame == own]) + time_between(tracks, own) / 2 for own in pairs]
        plain = functools.partial(predict, divergence_free=True, solids=self._solids, voxel=self._voxel)
        tracks = tracks[~np.isin(tracks.track, specks)]
        fitted = assimilate(tracks, self._nodes, times, plain=plain, solids=self._solids, **fluid._asdict())
        self._fitted |= dict(zip(pairs, fitted, strict=True))


def _rounded(value: float) -> float | None:
    """For JSON, which has no NaN."""
    return float(f"{value:.4g}") if math.isfinite(value) else None


def _merged(plain: VectorField, fitted: Assimilated | str) -> tuple[VectorField, Record]:
    """The fitted flow at the nodes where there is one and the plain field has a vector; and the verdict on it."""
    nothing = np.full(plain.flag.shape, np.nan)
    if isinstance(fitted, str):
        field = replace(plain, pressure=nothing, pressure_sigma=nothing, vorticity_sigma=np.nan * plain.sigma)
        return field, {"nodes": 0, "doubt": fitted}
    present = np.isfinite(plain.vectors).all(-1)
    better = present & np.isfinite(fitted.velocity).all(-1)
    field = VectorField(
        plain.grid,
        np.where(better[..., None], fitted.velocity, plain.vectors),
        np.where(better[..., None], fitted.velocity_sigma, plain.sigma),
        plain.flag,
        np.where(better[..., None, None], fitted.gradient, gradient(plain)),
        np.where(present, fitted.pressure, nothing),
        np.where(present, fitted.pressure_sigma, nothing),
        np.where(better[..., None], fitted.vorticity_sigma, np.nan),
    )
    verdict = {name: own if isinstance(own, str) else _rounded(own) for name, own in asdict(fitted.verdict).items()}
    return field, {"nodes": int((present & np.isfinite(fitted.pressure)).sum()), **verdict}
