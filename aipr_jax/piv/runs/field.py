"""From anyone's tracks to a folder of fields."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path

import numpy as np

from aipr_jax.errors import InputError, naming
from aipr_jax.geometry.grid import Grid
from aipr_jax.geometry.solids import Solid
from aipr_jax.io.guard import refuse_to_replace
from aipr_jax.io.ledger import Kind, Ledger
from aipr_jax.io.records import Record, read_record
from aipr_jax.io.track_files import load_tracks
from aipr_jax.io.tracks import is_own_part, part_path, track_parts, write_tracks
from aipr_jax.parallel import Progress, cores, quiet
from aipr_jax.piv.results.pair_record import PAIR_RESULT
from aipr_jax.piv.results.recognition import digest
from aipr_jax.piv.results.run_record import RECORD_FILE, solids_checksum
from aipr_jax.piv.results.series import VELOCITY_RECORD, field_file
from aipr_jax.piv.runs.given_tracks import GivenTracks
from aipr_jax.piv.runs.measuring import Measured, Measuring, gather, spare_users_files
from aipr_jax.piv.runs.scheduler import own_share, raise_failures
from aipr_jax.piv.runs.track_fields import TrackFields, fluid_in
from aipr_jax.reconstruction.settings import FieldSettings

log = logging.getLogger(__name__)

_MOST_JOBS = 4  # by default; each uses all cores for most of its time


def field(
    tracks: Path | str,
    out: Path | str,
    settings: FieldSettings | None = None,
    *,
    solids: Sequence[Solid] = (),
    frames: slice = slice(None),
    overwrite: bool = False,
    jobs: int | None = None,
    on_progress: Progress = quiet,
) -> Record:
    """Smooths anyone's tracks into the folder `out`, with their fields, and returns the content of its velocity.json.

    Pairs that are already there are kept. A bad pair does not stop the others; an `InputError` names it at the end.
    Several runs may share the folder, and the last to finish writes velocity.nc and the report.

    Args:
        tracks: a file or a folder, as for `load_tracks`.
        out: the result folder.
        settings: units, grid and fluid.
        solids: bodies and walls, in the tracks' unit.
        frames: the pairs whose first frames have these numbers.
        overwrite: whether to replace the tracks and velocities in `out`; with `frames`, only those velocities.
        jobs: fields at once.
        on_progress: called with the items done, their total and the stage.
    """
    source, out, settings = Path(tracks), Path(out), settings or FieldSettings()
    _check_folder(source, out, overwrite)
    if jobs is not None and jobs < 1:
        raise InputError(f"--jobs must be at least 1, not {jobs}")
    loaded, unit, time_unit = load_tracks(source, unit=settings.unit, dt=settings.dt)
    with naming(source):
        if unit is None:
            raise InputError("it states no unit of length: name that with --unit, such as --unit mm")
        given = GivenTracks(loaded)
        nodes = given.nodes(settings.bounds, settings.spacing)
        resolved = _resolved(given, nodes, unit, time_unit, settings) | {"solids": solids_checksum(solids)}
        fluid = None
        if settings.density and settings.viscosity:
            if time_unit != "s":
                raise InputError("it states no times, so --pressure needs --dt")
            fluid = fluid_in(unit, settings.density, settings.viscosity, str(resolved["pairing"]))
        every, step = given.pairs, given.step
        selected = range(every[-1] + step + 1)[frames]
        if not (pairs := [index for index in every if index in selected]):
            raise InputError(f"its pairs start at frames {every[0]} to {every[-1]}, and at none of those asked for")
    if time_unit != "s":
        log.warning("there is no --dt, so the vectors are displacements per frame, and not velocities")
    kind = Kind(out / VELOCITY_RECORD, "pairs", lambda _: "", lambda index: [field_file(out, index)], PAIR_RESULT)
    ledger = Ledger(kind, resolved, overwrite=overwrite, asked=None if frames == slice(None) else selected)
    ledger.notes |= {"handedness": "unknown", "source": source.name}
    pending = ledger.pending(own_share(pairs))
    fields = TrackFields(out, resolved, nodes, solids, every[0] % step)
    if fluid:
        fields.add_pressure(fluid, [index // step for index in pending], range(every[0] // step, every[-1] // step + 2))

    def names(index: int) -> list[str]:
        return [f"frame {index}", f"frame {index + step}"]

    with ledger:
        ledger.clear()  # before the tracks change; the record also shows whose they are
        ledger.settle("track_parts", lambda: _store(given, out, unit, time_unit, on_progress))
        if len(track_parts(out)) != ledger.notes["track_parts"]:
            _store(given, out, unit, time_unit, on_progress)
        measuring = Measuring(ledger, _method(fields, step), names, "leave such frames out with --frames")
        measuring.run(pending, jobs or min(cores(), _MOST_JOBS), on_progress)
    gather(ledger, names, (lambda _: False) if settings.check_steps else None)
    raise_failures(ledger, pending)
    return ledger.record


def _check_folder(source: Path, out: Path, overwrite: bool) -> None:
    if (out / RECORD_FILE).exists():
        raise InputError(f"{out} holds results from images, whose fields `aipr velocity` makes: choose another --out")
    own = (out / "tracks").resolve()
    if own in (source.resolve(), *source.resolve().parents) or (source.resolve() == own.parent and track_parts(out)):
        raise InputError(f"the smoothed tracks would be written over or beside {source}: choose another --out")
    present = [path for path in sorted(own.glob("*")) if not path.name.startswith(".")]
    parts = [path for path in track_parts(out) if is_own_part(path)]
    refuse_to_replace(path for path in present if path.name not in {part.name for part in parts})
    if not overwrite:
        spare_users_files(out)
        if not (out / VELOCITY_RECORD).exists() or "source" not in read_record(out / VELOCITY_RECORD, "pairs"):
            refuse_to_replace(present)


def _resolved(given: GivenTracks, nodes: Grid, unit: str, time_unit: str, settings: FieldSettings) -> Record:
    """All that the fields depend on, in the shape that `velocity` gives it."""
    x, y, z = nodes.bounds
    tracks, grid = given.tracks, Grid.from_bounds(x, y, z, given.voxel())
    return {
        "technique": "tracking",
        "tracks": True,
        "pairing": "double-frame" if given.is_double else "time-resolved",
        "checksum_of_tracks": digest(tracks.track, tracks.frame, tracks.position.astype(np.float32)),
        "frame_step": given.step,
        "dt": float(f"{given.step * (tracks.time_step() or 0):.9g}") if time_unit == "s" else None,
        "spacing": nodes.voxel_size,
        "divergence_free": settings.divergence_free,
        "pressure": settings.pressure or None,
        "incompressible": settings.pressure or None,
        "fluid": {"density": settings.density, "kinematic_viscosity": settings.viscosity},
        "reconstruction": {"grid": {**asdict(grid), "unit": unit}},
    }


def _store(given: GivenTracks, out: Path, unit: str, time_unit: str, on_progress: Progress) -> int:
    """Replaces the folder's tracks, and returns the number of their files."""
    (out / "tracks").mkdir(exist_ok=True)
    for path in track_parts(out):
        path.unlink()
    rows = 0
    for part in given.smoothed_parts():
        write_tracks(part_path(out, int(part.frame[0])), part, unit, time_unit)
        on_progress(rows := rows + len(part), len(given.tracks), "smoothing")
    return len(track_parts(out))


def _method(fields: TrackFields, step: int) -> Callable[[int], Measured]:
    def measure(index: int) -> Measured:
        tracks = fields.around(frame := index // step)
        made, _, entry = fields.measure(tracks, frame)
        t = np.mean([np.median(tracks.t[tracks.frame == frame + later]) for later in (0, 1)])
        return Measured(made, None, {"tick": frame, "t": float(t), **entry})

    return measure
