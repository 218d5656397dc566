"""run.json: what a result folder was made from, and which of its frames are finished."""

import hashlib
import json
import re
from dataclasses import asdict
from pathlib import Path

from aipr_jax.io.ledger import Kind, Ledger, Record
from aipr_jax.piv.recording import Experiment
from aipr_jax.piv.settings import Settings

RECORD_FILE = "run.json"
_RESULT = re.compile(r"volume_\d{6,}\.nc|particles_\d{6,}\.csv|overview_\d{6,}\.png")
_CONVENTIONS = "volumes (z, y, x); points (x, y, z); pixels (column, row), from the top-left one's centre"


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
            **table.model_dump(exclude_defaults=True),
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


def frame_stamp(experiment: Experiment, *indices: int) -> str | None:
    """Enough about some frames' files to tell later whether they have changed."""
    if max(indices) >= len(experiment.frames):
        return None
    files = [(page, page.path.stat()) for index in indices for page in experiment.frames[index]]
    return _digest(
        *(
            f"{page.path.name} {page.index} {file.st_size} {file.st_mtime_ns}".encode(errors="replace")
            for page, file in files
        )
    )


def particles_file(out: Path, index: int) -> Path:
    return out / f"particles_{index:06d}.csv"


def refusal_picture(out: Path, index: int) -> Path:
    return out / f"refused_{index:06d}.png"


def volume_file(out: Path, index: int) -> Path:
    return out / f"volume_{index:06d}.nc"


def open_record(experiment: Experiment, out: Path, settings: Settings, overwrite: bool) -> Ledger:
    kind = Kind(
        out / RECORD_FILE,
        "frames",
        lambda index: frame_stamp(experiment, index),
        lambda index: [particles_file(out, index), *[volume_file(out, index)] * settings.volume],
        _RESULT,
    )
    ledger = Ledger(kind, resolved_settings(experiment, settings), overwrite=overwrite)
    ledger.notes |= {"conventions": _CONVENTIONS, "dt": experiment.file.timing.dt}
    return ledger
