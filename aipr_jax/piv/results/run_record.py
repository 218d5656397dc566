"""run.json: what a result folder was made from, and which of its frames are finished."""

import contextlib
import json
import re
from collections.abc import Collection, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from aipr_jax.errors import InputError, OtherResultsError
from aipr_jax.geometry.handedness import handedness
from aipr_jax.geometry.solids import Solid
from aipr_jax.io.guard import refuse_to_replace
from aipr_jax.io.ledger import Kind, Ledger
from aipr_jax.io.records import Record, read_record
from aipr_jax.io.results import read_particles
from aipr_jax.piv.experiment.experiment import Experiment
from aipr_jax.piv.results.recognition import changed_frames, digest, frame_stamp
from aipr_jax.reconstruction.settings import Settings

RECORD_FILE = "run.json"
_RESULT = re.compile(r"volume_\d{6,}\.nc|(particles|untracked)_\d{6,}\.csv|overview_\d{6,}\.png")
_CONVENTIONS = "volumes (z, y, x); points (x, y, z); pixels (column, row), from the top-left one's centre"
# A camera's checksum and the frames' content stand for these, so that files may move.
_REMARKS = {"images", "calibration", "parameters", "addpar", "mask", "model", "marker_rms_pixels"}


def particles_file(out: Path, index: int) -> Path:
    return out / f"particles_{index:06d}.csv"


def untracked_file(out: Path, index: int) -> Path:
    return out / f"untracked_{index:06d}.csv"


def refusal_picture(out: Path, index: int) -> Path:
    return out / f"refused_{index:06d}.png"


def volume_file(out: Path, index: int) -> Path:
    return out / f"volume_{index:06d}.nc"


def model_copy(out: Path, checksum: str) -> Path:
    return out / f"model_{checksum}.safetensors"


def _model_checksum(settings: Settings) -> str | None:
    if not settings.is_learned:
        return None
    from aipr_jax.learned.model import load_model  # only these methods need Flax

    return load_model(settings.method, settings.model).checksum


def solids_checksum(solids: Sequence[Solid]) -> str | None:
    """Of their shapes, to a millionth of the unit: another machine may round their vertices otherwise."""
    return digest(*(solid.vertices[solid.faces].round(6) + 0 for solid in solids)) if solids else None


def keep_model(out: Path, settings: Settings) -> None:
    """Copies a user's own model to its results, which can then go on whatever becomes of the original."""
    if settings.model is not None:
        from aipr_jax.learned.model import load_model, save_model

        model = load_model(settings.method, settings.model)
        save_model(model, model_copy(out, model.checksum))


def resolved_settings(experiment: Experiment, settings: Settings, checksum: str | None = None) -> Record:
    """All that a frame's result depends on, other than images, as JSON values. `checksum` is that of a lost model."""
    cameras = [
        {
            **table.model_dump(exclude_defaults=True),
            "model": fit.model,
            "marker_rms_pixels": round(fit.rms, 4),
            "checksum": digest(fit.camera.project(fit.bounds.T).round(4), valid),
        }
        for table, fit, valid in zip(experiment.file.camera, experiment.fits, experiment.valid, strict=True)
    ]
    resolved = {
        "method": settings.method,
        "iterations": settings.mart_iterations,
        "model": checksum or _model_checksum(settings),
        "volume": settings.volume,
        "grid": {**asdict(experiment.grid), "unit": experiment.file.volume.unit},
        "cameras": cameras,
        "solids": solids_checksum([solid for solid in experiment.solids if not solid.transparent]),
    }
    return json.loads(json.dumps(resolved))


def essence(resolved: Record) -> Record:
    """Resolved settings without what only describes them."""
    cameras = [{key: own[key] for key in own.keys() - _REMARKS} for own in resolved.get("cameras", [])]
    return resolved | {"cameras": cameras}


def _earlier(out: Path) -> Record:
    """The settings of the frames in a folder, if it has any."""
    with contextlib.suppress(InputError):  # the ledger names a damaged record
        if (record := read_record(out / RECORD_FILE, "frames"))["frames"]:
            return record["settings"]
    return {}


def following(out: Path, given: dict[str, Any], default: Settings) -> tuple[Settings, str | None]:
    """Settings in which what is not given follows the frames in `out`; and their model's checksum, if it is lost."""
    earlier = _earlier(out)
    if not earlier or given.get("method", earlier["method"]) != earlier["method"]:
        return replace(default, **given), None
    settings = replace(default, **{name: earlier[name] for name in ("method", "iterations", "volume")} | given)
    if "model" in given or earlier["model"] == _model_checksum(settings):
        return settings, None
    if (copy := model_copy(out, earlier["model"])).exists():
        return replace(settings, model=copy), None
    return settings, earlier["model"]


def open_record(
    experiment: Experiment,
    out: Path,
    settings: Settings,
    overwrite: bool,
    asked: Collection[int] | None = None,
    *,
    for_pairs: bool = False,
    checksum: str | None = None,
) -> Ledger:
    """`overwrite` and `asked` are the ledger's. `for_pairs`, only frames of other settings or images are replaced."""
    if not (overwrite or (out / RECORD_FILE).exists()):
        refuse_to_replace(out.glob(f"refused_{'[0-9]' * 6}.png"))
    kind = Kind(
        out / RECORD_FILE,
        "frames",
        lambda index: frame_stamp(experiment, index),
        lambda index: [particles_file(out, index), *[volume_file(out, index)] * settings.volume],
        _RESULT,
        lambda done: changed_frames(experiment, done, lambda i: read_particles(particles_file(out, i)).positions),
        essence,
        reach=int(for_pairs),
    )
    resolved = resolved_settings(experiment, settings, checksum)
    try:
        ledger = Ledger(kind, resolved, overwrite=overwrite, asked=asked, keep_sound=for_pairs)
    except OtherResultsError as error:
        if (earlier := _earlier(out)).get("model") and (copy := model_copy(out, earlier["model"])).exists():
            raise OtherResultsError(f"{error}. They are of --method {earlier['method']} --model {copy}") from error
        raise
    hands = {handedness(fit.camera, fit.bounds.mean(1)) for fit in experiment.fits} - {0}  # mirrors make them differ
    hand = "right" if hands == {1} else "left" if hands == {-1} else "unknown"
    ledger.notes |= {"conventions": _CONVENTIONS, "handedness": hand, "dt": experiment.file.timing.dt}
    return ledger
