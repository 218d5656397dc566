"""Gathers the fields of all pairs into velocity.nc, with their statistics."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from aipr_jax.geometry.vectors import Flag, VectorField
from aipr_jax.io.records import Record, releases
from aipr_jax.io.vectors import CONVENTIONS, is_withheld, read_field, series_file, write_field, write_file_series
from aipr_jax.piv.results.holes import Holes
from aipr_jax.piv.results.time_steps import count_steps
from aipr_jax.velocimetry.derived import Moments, q_criterion, vorticity

SERIES_FILE, VELOCITY_RECORD, PARAVIEW_FILE = "velocity.nc", "velocity.json", "velocity.vtkhdf.series"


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

    def of(self, name: str) -> str:
        """A variable of velocity.nc."""
        others = {"vorticity": f"1/{self.time}", "q": f"1/{self.time}^2", "pressure": "Pa"}
        return others.get(name.partition("_")[0], self.vector)


def units_of(record: Record) -> Units:
    return Units(record["settings"]["reconstruction"]["grid"]["unit"], record["settings"]["dt"])


def field_file(out: Path, index: int) -> Path:
    return out / f"velocity_{index:06d}.vtkhdf"


def voxels_a_pair(settings: Record) -> float:
    """What turns the vectors made with velocity.json's `settings` into displacements in voxels."""
    return float((settings["dt"] or settings.get("frame_step", 1)) / settings["reconstruction"]["grid"]["voxel_size"])


def _time(record: Record, pair: Record) -> tuple[float, str]:
    """Of a pair, with its unit. The time from one double frame to the next is not known."""
    units, tick = units_of(record), pair["tick"]
    if record["settings"]["pairing"] == "double-frame":
        return tick // 2, "1"
    return pair.get("t", (tick + 0.5) * (units.dt or 1)), units.time


def store_field(out: Path, record: Record, pair: Record, field: VectorField, *, withhold: bool = False) -> None:
    """Writes a pair's file, for the content of velocity.json. If `withhold`, the vectors are stored as rejected."""
    shown, units = field.flagged(field.flag != Flag.MASKED, Flag.REJECTED) if withhold else field, units_of(record)
    write_field(
        field_file(out, pair["index"]),
        shown,
        units.quantity,
        {"vorticity": vorticity(shown), "q_criterion": q_criterion(shown)},
        units.vector,
        time=_time(record, pair),
        handedness=record["handedness"],
        withheld=field if withhold else None,
    )


def uneven_pairs(out: Path, record: Record, is_noisy: Callable[[int], bool]) -> dict[int, int]:
    """The time steps of the pairs that do not span one, from the content of velocity.json.

    Identical images are repeated if `is_noisy` says so of their frame: still fluid may be drawn without noise.
    """
    pairs, settings = record["pairs"], record["settings"]
    voxels, apart = voxels_a_pair(settings), settings.get("frame_step", 1)
    twins = [pair["index"] for pair in pairs if len(set(pair.get("content", ()))) == 1]
    repeated = dict.fromkeys(twins if len(twins) < len(pairs) else (), 0)
    if settings["pairing"] == "double-frame":  # the flow need not be alike from one to the next
        return repeated
    index_of = {pair["index"] // apart: pair["index"] for pair in pairs}
    steps = count_steps([*index_of], lambda i: voxels * read_field(field_file(out, index_of[i]), withheld=True).vectors)
    steps = {index_of[i]: count for i, count in steps.items()}
    return steps | repeated if repeated and is_noisy(twins[0]) else steps


def write_series(out: Path, record: Record, uneven: Mapping[int, int]) -> list[Record]:
    """From the content of velocity.json, with one field in memory at a time. Returns the holes in the fields.

    The vectors of `uneven` pairs are withheld, in their own files too.
    """
    pairs, settings, units = record["pairs"], record["settings"], units_of(record)
    indices, (times, time_units) = (
        [pair["index"] for pair in pairs],
        zip(*(_time(record, pair) for pair in pairs), strict=True),
    )
    along = {
        "t": (np.array(times), time_units[0]),
        "first_frame": (np.array(indices), "1"),
        "time_steps": (np.array([uneven.get(index, 1) for index in indices]), "1"),
    }
    attributes = {"quantity": units.quantity, "pairing": settings["pairing"], "technique": settings["technique"]}
    attributes |= {"handedness": record["handedness"], "aipr_jax": ", ".join(releases(record, "pairs"))}
    attributes |= {"comment": f"{CONVENTIONS} rms is about the mean."} | ({"delta_t": units.dt} if units.dt else {})
    attributes["comment"] += " Pressure is up to a constant at each instant." * bool(settings.get("pressure"))
    grid = read_field(field_file(out, indices[0])).grid
    moments, holes = Moments(grid.shape), Holes(grid, settings["technique"])
    with series_file(out / SERIES_FILE, grid, units.length, along, attributes) as store:
        for step, pair in enumerate(pairs):
            path, withhold = field_file(out, pair["index"]), pair["index"] in uneven
            if withhold != is_withheld(path):
                store_field(out, record, pair, read_field(path, withheld=True), withhold=withhold)
            field = read_field(path)
            if not withhold:
                moments.add(field.vectors)
                holes.add(pair["index"], field.flag)
            curl = vorticity(field)
            derived = {f"vorticity_{name}": curl[..., axis] for axis, name in enumerate("xyz")}
            for name, values in (field.columns() | derived | {"q_criterion": q_criterion(field)}).items():
                store(name, values, units.of(name), step)
        for axis, name in enumerate("uvw"):
            store(f"{name}_mean", moments.mean[..., axis], units.vector, None)
            store(f"{name}_rms", moments.rms[..., axis], units.vector, None)
        store("count", moments.count, "1", None)
    write_file_series(out / PARAVIEW_FILE, {field_file(out, i).name: t for i, t in zip(indices, times, strict=True)})
    return holes.listed()
