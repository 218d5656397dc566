"""The content of run.json and velocity.json."""

import json
from pathlib import Path
from typing import Any

from pydantic import BaseModel, NonNegativeInt

from aipr_jax.errors import InputError, check_version
from aipr_jax.io.text import read_text

FORMAT_VERSION = 1
Record = dict[str, Any]
_MAX_BYTES = 2**30  # over a million frames


class _Done(BaseModel):
    index: NonNegativeInt
    stamp: str


class _Failed(BaseModel):
    index: NonNegativeInt
    error: str


class _Record(BaseModel):
    aipr_jax: str
    settings: Record
    done: list[_Done]
    failed: list[_Failed]


def read_record(path: Path, items: str) -> Record:
    """The content of a record of "frames" or "pairs"."""
    try:
        record = json.loads(read_text(path, _MAX_BYTES))
        check_version(record["format_version"], FORMAT_VERSION, path)
        _Record.model_validate(record | {"done": record[items]}, strict=True)
    except InputError:
        raise
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise InputError(f"{path} is damaged, or from another program") from error
    return record


def releases(record: Record, items: str) -> list[str]:
    """The versions of aipr_jax that made a record's "frames" or "pairs"."""
    return sorted({entry.get("aipr_jax", record["aipr_jax"]) for entry in record[items]})


def _stated(value: Any) -> Any:
    """Without the keys that say nothing, so that a record need not know the options added after it."""
    if isinstance(value, dict):
        return {key: _stated(own) for key, own in value.items() if own not in (None, [])}
    return [_stated(own) for own in value] if isinstance(value, list) else value


def differences(ours: Record, theirs: Record) -> list[str]:
    """The settings that differ, each by its name and, where they are short, the two values."""
    ours, theirs = _stated(ours), _stated(theirs)
    values = {name: (theirs.get(name, "none"), ours.get(name, "none")) for name in ours | theirs}
    return [
        name + f" ({there} there, {here} here)" * (not {type(there), type(here)} & {dict, list})
        for name, (there, here) in values.items()
        if there != here
    ]
