"""velocity.json: what a folder's velocities were made from, and which pairs are finished."""

import contextlib
import re
from collections.abc import Collection, Mapping
from dataclasses import asdict
from pathlib import Path

from aipr_jax.errors import InputError
from aipr_jax.io.ledger import Kind, Ledger
from aipr_jax.io.records import Record, read_record
from aipr_jax.piv.experiment.experiment import Experiment
from aipr_jax.piv.results.recognition import frame_stamp
from aipr_jax.piv.results.run_record import essence, solids_checksum
from aipr_jax.piv.results.series import SERIES_FILE, VELOCITY_RECORD, field_file
from aipr_jax.reconstruction.settings import VelocitySettings

PAIR_RESULT = re.compile(rf"velocity_\d{{6,}}\.vtkhdf|matches_\d{{6,}}\.csv|{re.escape(SERIES_FILE)}")


def matches_file(out: Path, index: int) -> Path:
    return out / f"matches_{index:06d}.csv"


def content_of(frames: Ledger, index: int) -> Record:
    """For a pair's entry: the digests of its two frames' pixels, where run.json has them."""
    digests = [frames.done.get(index + later, {}).get("content") for later in (0, 1)]
    return {"content": digests} if all(digests) else {}


def earlier_settings(out: Path) -> Record:
    """Those of the pairs in a folder, if it has any."""
    with contextlib.suppress(InputError):  # the ledger names a damaged record
        if (record := read_record(out / VELOCITY_RECORD, "pairs"))["pairs"]:
            return record["settings"]
    return {}


def open_pairs(
    experiment: Experiment, frames: Ledger, settings: VelocitySettings, overwrite: bool, asked: Collection[int] | None
) -> Ledger:
    """Beside the record of the `frames`, which has recognised their images. The rest is the ledger's."""
    out, fluid = frames.kind.path.parent, experiment.file.fluid

    def stamp(index: int) -> str | None:
        return frame_stamp(experiment, index, index + 1)

    def is_copied(index: int) -> bool:
        return index in frames.done and frames.done[index]["stamp"] != frames.kind.stamp(index)

    def is_sound(index: int, pair: Record) -> bool:
        if "content" in pair and (now := content_of(frames, index)):
            return bool(pair["content"] == now["content"])
        # A pair without digests is as good as its frames, if these were recognised in a copy.
        return pair["stamp"] == stamp(index) or all(map(is_copied, (index, index + 1)))

    def changed(done: Mapping[int, Record]) -> list[int]:
        return [index for index, pair in done.items() if not is_sound(index, pair)]

    kind = Kind(
        out / VELOCITY_RECORD,
        "pairs",
        stamp,
        lambda index: [field_file(out, index), *[matches_file(out, index)] * (settings.technique == "tracking")],
        PAIR_RESULT,
        changed,
        lambda resolved: resolved | {"reconstruction": essence(resolved.get("reconstruction", {}))},
    )
    resolved = {
        **{name: value for name, value in asdict(settings).items() if name != "check_steps"},  # it changes no pair
        # Options that are off are left unstated, as in folders from before there were these options.
        "tracks": settings.tracks or None,
        "pressure": settings.pressure or None,
        "fluid": fluid.model_dump() if settings.pressure and fluid else None,
        "incompressible": bool(fluid and settings.tracks) or None,
        "dt": experiment.file.timing.dt,
        "solids": solids_checksum(experiment.solids),
        "reconstruction": frames.settings,
    }
    ledger = Ledger(kind, resolved, overwrite=overwrite, asked=asked)
    ledger.notes["handedness"] = frames.notes["handedness"]
    return ledger
