"""run.json: what a result folder was made from, and which of its frames are finished."""

import hashlib
import json
import re
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

from aipr_jax.errors import InputError
from aipr_jax.piv.recording import Experiment
from aipr_jax.piv.settings import Settings

FORMAT_VERSION = 1
RECORD_FILE = "run.json"
_RESULT = re.compile(r"volume_\d{6,}\.nc|particles_\d{6,}\.csv|overview_\d{6,}\.png")
Record = dict[str, Any]


def _digest(*parts: bytes) -> str:
    return hashlib.sha256(b"".join(parts)).hexdigest()[:16]


def resolved_settings(experiment: Experiment, settings: Settings) -> Record:
    """All that a frame's result depends on, other than images, as JSON values."""
    model = None
    if settings.is_learned:
        from aipr_jax.piv.model import load_model  # only these methods need Flax

        model = load_model(settings.method, settings.model).checksum
    cameras = [
        {
            **table.model_dump(),
            "model": fit.model,
            "marker_rms_pixels": round(fit.rms, 4),
            "checksum": _digest(fit.camera.project(fit.bounds.T).round(4).tobytes(), valid.tobytes()),
        }
        for table, fit, valid in zip(experiment.file.camera, experiment.fits, experiment.valid, strict=True)
    ]
    resolved = {
        "method": settings.method,
        "iterations": settings.mart_iterations,
        "model": model,
        "volume": settings.volume,
        "grid": {**asdict(experiment.grid), "unit": experiment.file.volume.unit},
        "cameras": cameras,
    }
    return json.loads(json.dumps(resolved))


def frame_sources(experiment: Experiment, index: int) -> Record:
    """Enough about a frame's files to tell later whether they have changed."""
    pages = experiment.frames[index]
    stamps = [
        f"{page.path.name} {page.index} {page.path.stat().st_size} {page.path.stat().st_mtime_ns}" for page in pages
    ]
    return {"images": [page.path.name for page in pages], "stamp": _digest(*map(str.encode, stamps))}


def result_files(out: Path) -> list[Path]:
    return sorted(path for path in out.glob("*") if _RESULT.fullmatch(path.name))


def new_record(settings: Record, experiment: Experiment) -> Record:
    return {
        "format_version": FORMAT_VERSION,
        "aipr_jax": version("aipr_jax"),
        "conventions": "volumes (z, y, x); points (x, y, z); pixels (column, row), from the top-left one's centre",
        "settings": settings,
        "dt": experiment.file.timing.dt,
        "frames": [],
        "failed": [],
    }


def resume_record(out: Path, settings: Record, experiment: Experiment) -> Record:
    """The record of an earlier run into `out`, if this one continues it, or else a new one. Refuses to mix results."""
    path, advice = out / RECORD_FILE, "choose another --out, or pass --overwrite to replace them"
    if not result_files(out):
        return new_record(settings, experiment)
    try:
        record = json.loads(path.read_text(encoding="utf-8"))
        if record["format_version"] > FORMAT_VERSION:
            raise InputError(f"{out} holds results of a newer aipr_jax: {advice}")
        changed = [name for name in settings if settings[name] != record["settings"][name]]
        stamps = {frame["index"]: frame["stamp"] for frame in record["frames"]}
    except (OSError, UnicodeDecodeError, json.JSONDecodeError, KeyError, TypeError) as error:
        raise InputError(f"{out} holds results without a readable {RECORD_FILE}: {advice}") from error
    if changed:
        raise InputError(f"{out} holds results made with another {', '.join(changed)}: {advice}")
    for index, stamp in stamps.items():
        if index >= len(experiment.frames) or stamp != frame_sources(experiment, index)["stamp"]:
            raise InputError(f"{out} holds results of other images (those of frame {index} have changed): {advice}")
    return {**record, "dt": experiment.file.timing.dt}
