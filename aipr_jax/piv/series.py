"""Gathers the fields of all pairs into velocity.nc, with their statistics."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from aipr_jax.io.ledger import Record
from aipr_jax.io.vectors import CONVENTIONS, read_field, series_file
from aipr_jax.velocimetry.derived import Moments, q_criterion, vorticity

SERIES_FILE, VELOCITY_RECORD = "velocity.nc", "velocity.json"


class Units(NamedTuple):
    length: str
    dt: float | None  # seconds

    @property
    def time(self) -> str:
        return "s" if self.dt else "frame"

    @property
    def quantity(self) -> str:
        return "velocity" if self.dt else "displacement"

    @property
    def vector(self) -> str:
        return f"{self.length}/{self.time}"


def units_of(record: Record) -> Units:
    return Units(record["settings"]["reconstruction"]["grid"]["unit"], record["settings"]["dt"])


def field_file(out: Path, index: int) -> Path:
    return out / f"velocity_{index:06d}.vtkhdf"


def write_series(out: Path, record: Record) -> None:
    """From the content of velocity.json, with one field in memory at a time."""
    pairs, settings, units = record["pairs"], record["settings"], units_of(record)
    ticks, grid = np.array([pair["tick"] for pair in pairs]), read_field(field_file(out, pairs[0]["index"])).grid
    # The time from one double frame to the next is not known.
    time = (ticks // 2, "1") if settings["pairing"] == "double-frame" else ((ticks + 0.5) * (units.dt or 1), units.time)
    times = {"t": time, "first_frame": (np.array([pair["index"] for pair in pairs]), "1")}
    attributes = {"quantity": units.quantity, "pairing": settings["pairing"], "technique": settings["technique"]}
    attributes |= {"comment": f"{CONVENTIONS} rms is about the mean."} | ({"delta_t": units.dt} if units.dt else {})
    moments = Moments(grid.shape)
    with series_file(out / SERIES_FILE, grid, units.length, times, attributes) as store:
        for step, pair in enumerate(pairs):
            field = read_field(field_file(out, pair["index"]))
            moments.add(field.vectors)
            curl = vorticity(field)
            for axis, name in enumerate("uvw"):
                store(name, field.vectors[..., axis], units.vector, step)
                store(f"{name}_sigma", field.sigma[..., axis], units.vector, step)
                store(f"vorticity_{'xyz'[axis]}", curl[..., axis], f"1/{units.time}", step)
            store("q_criterion", q_criterion(field), f"1/{units.time}^2", step)
            store("flag", field.flag, "", step)
        for axis, name in enumerate("uvw"):
            store(f"{name}_mean", moments.mean[..., axis], units.vector, None)
            store(f"{name}_rms", moments.rms[..., axis], units.vector, None)
        store("count", moments.count, "1", None)
