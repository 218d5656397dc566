"""The folder that a training writes to."""

import json
import logging

from aipr_jax.errors import InputError
from aipr_jax.io.weights import MODEL_FILE
from aipr_jax.spray.training.fitting import DATA_KEY, METHOD_KEY, Job

log = logging.getLogger(__name__)

_WRITTEN = (MODEL_FILE, "metrics.csv", "learning_curve.png", "linear", "detectors")
_SCORES = ("scores.json", "scored.csv", "confusion.png")
_EARLIER = "version_1"


def open_folder(job: Job) -> None:
    """Refuses a folder with a user's files, and migrates that of the first release's default training.

    Its heads learned without jitter and cannot be continued, so it moves, whole, into a folder of its own.
    """
    out = job.out
    records = [*out.glob("checkpoints/**/record/metadata")]
    if not records and (taken := [name for name in _WRITTEN if (out / name).exists()]):
        raise InputError(f"{out} already holds {taken[0]}, and no training to resume: use a new folder")
    if job.recipe.method == "features" and any(_is_earlier(path.read_bytes(), job) for path in records):
        log.warning("%s holds a training without jitter. It moves to %s, and a new one begins", out, out / _EARLIER)
        (out / _EARLIER).mkdir(exist_ok=True)
        for name in (*_WRITTEN, *_SCORES, "checkpoints"):  # the checkpoints last, so that a stopped move goes on
            if (out / name).exists():
                (out / name).rename(out / _EARLIER / name)


def _is_earlier(record: bytes, job: Job) -> bool:
    try:
        settings = json.loads(record)["settings"]
    except (ValueError, KeyError, TypeError):  # the training loop names a damaged checkpoint
        return False
    same = all(settings.get(name) == job.settings[name] for name in ("method", DATA_KEY))
    return same and METHOD_KEY not in settings
