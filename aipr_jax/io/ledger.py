"""A result folder's record of what it was made from and what is finished. Several runs may share it at once."""

import contextlib
import json
import re
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from pydantic import BaseModel, NonNegativeInt

from aipr_jax.errors import InputError, OtherResultsError, check_version
from aipr_jax.io.atomic import check_writable, remove_partial_files, write_json
from aipr_jax.io.text import read_text

FORMAT_VERSION = 1
Record = dict[str, Any]
_MAX_BYTES = 2**30  # over a million frames
_ADVICE = "choose another --out, or pass --overwrite to replace them"


class _Done(BaseModel):
    index: NonNegativeInt
    stamp: str


class _Failed(BaseModel):
    index: NonNegativeInt
    error: str


class _Record(BaseModel):
    settings: Record
    done: list[_Done]
    failed: list[_Failed]


@dataclass(frozen=True)
class Kind:
    """What a record lists."""

    path: Path
    items: str  # "frames" or "pairs"
    stamp: Callable[[int], str | None]  # changes whenever an item's inputs do
    files: Callable[[int], list[Path]]  # an item's results
    names: re.Pattern[str]  # of all results

    def all_files(self) -> list[Path]:
        """In the folder, from whatever run."""
        return [path for path in self.path.parent.glob("*") if self.names.fullmatch(path.name)]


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


def _stated(value: Any) -> Any:
    """Without the keys that say nothing, so that a record need not know the options added after it."""
    if isinstance(value, dict):
        return {key: _stated(own) for key, own in value.items() if own not in (None, [])}
    return [_stated(own) for own in value] if isinstance(value, list) else value


def differences(ours: Record, theirs: Record) -> list[str]:
    """The names of the settings that differ."""
    ours, theirs = _stated(ours), _stated(theirs)
    return [name for name in ours | theirs if ours.get(name) != theirs.get(name)]


class Ledger:
    """Use it as a context manager, which saves on leaving. Its methods may be called from any thread."""

    def __init__(self, kind: Kind, settings: Record, *, overwrite: bool = False) -> None:
        self.kind, self._settings, self._replace = kind, json.loads(json.dumps(settings)), overwrite
        self.notes: Record = {}  # further entries of the record
        self.done: dict[int, Record] = {}
        self.failed: dict[int, Record] = {}
        self._next_save, self._mutex = 0.0, threading.RLock()
        self._folder = kind.path.parent
        self._lock = FileLock(self._folder / f".{kind.path.name}.lock")
        self._presence = FileLock(self._folder / f".{kind.path.name}.{uuid.uuid4().hex}.running", thread_local=False)
        if not overwrite:
            self._merge()
        for index, entry in self.done.items():
            if entry["stamp"] != kind.stamp(index):
                raise OtherResultsError(
                    f"{self._folder} holds results of other images (those of frame {index} have changed; "
                    f"a copy must keep the files' times): {_ADVICE}"
                )

    def __enter__(self) -> "Ledger":
        check_writable(self.kind.path)
        with self._lock:
            if not self._others_are_running():
                remove_partial_files(self._folder, re.compile(f"{self.kind.names.pattern}|{self.kind.path.name}"))
            elif self._replace:
                raise InputError(f"another run is writing to {self._folder}, so its results cannot be overwritten")
            self._presence.acquire()
        return self

    def __exit__(self, *_error: object) -> None:
        try:
            if self.done or (self.failed and not self.kind.all_files()):
                self.save()
        finally:
            self._presence.release()
            Path(self._presence.lock_file).unlink(missing_ok=True)

    @property
    def record(self) -> Record:
        header = {"format_version": FORMAT_VERSION, "aipr_jax": version("aipr_jax"), "settings": self._settings}
        failed = [self.failed[index] for index in sorted(self.failed)]
        return (
            header | self.notes | {self.kind.items: [self.done[index] for index in sorted(self.done)], "failed": failed}
        )

    def pending(self, indices: Iterable[int]) -> list[int]:
        return [i for i in indices if i not in self.done or not all(path.exists() for path in self.kind.files(i))]

    def commit(self, index: int, entry: Record, write: Callable[[bool], None]) -> None:
        """Calls `write`, telling it whether this is the folder's first result, and then lists the item as finished."""
        with self._mutex, contextlib.nullcontext() if self.done else self._lock:
            if not self.done:
                for stale in self.kind.all_files() if self._replace else []:  # only now is there something better
                    stale.unlink()
                self.save()
            write(not self.done)
            self.done[index] = {"index": index, **entry, "stamp": self.kind.stamp(index)}
            self.failed.pop(index, None)
            if time.monotonic() > self._next_save:
                self.save()

    def settle(self, name: str, choose: Callable[[], Any]) -> Any:
        """A note that all runs into the folder must share: the first to ask chooses it."""
        with self._mutex, self._lock:
            if not self._replace:
                self._merge()
            if name not in self.notes:
                self.notes[name] = choose()
                if not self._replace:
                    self.save()
            return self.notes[name]

    def fail(self, index: int, error: Exception) -> None:
        with self._mutex:
            self.done.pop(index, None)
            self.failed[index] = {"index": index, "error": str(error)}

    def save(self) -> None:
        with self._mutex, self._lock:
            started = time.monotonic()
            self._merge()
            write_json(self.kind.path, self.record)
            # Saving after every quick item would take quadratic time.
            self._next_save = started + max(2.0, 30 * (time.monotonic() - started))

    @contextlib.contextmanager
    def last_to_leave(self) -> Iterator[bool]:
        """After leaving: holds the folder, and tells whether every other run has left too."""
        with self._lock:
            if self.done:
                self._merge()
            yield not self._others_are_running()

    def _others_are_running(self) -> bool:
        for path in self._folder.glob(f".{self.kind.path.name}.*.running"):
            if path == Path(self._presence.lock_file):
                continue
            try:
                FileLock(path, timeout=0).acquire().lock.release()
            except Timeout:
                return True
            path.unlink(missing_ok=True)  # of a run that was killed
        return False

    def _merge(self) -> None:
        """Takes in what the folder's record lists. Refuses results of other settings."""
        shared = not self._replace and self.kind.path.exists() and self._others_are_running()
        if not (self.done or shared or self.kind.all_files()):
            return
        try:
            record = read_record(self.kind.path, self.kind.items)
        except InputError as error:
            raise OtherResultsError(f"{error}. {self._folder} holds results all the same: {_ADVICE}") from error
        if changed := differences(self._settings, record["settings"]):
            raise OtherResultsError(f"{self._folder} holds results made with another {', '.join(changed)}: {_ADVICE}")
        done, failed = ({e["index"]: e for e in record.pop(name)} for name in (self.kind.items, "failed"))
        for name in ("format_version", "aipr_jax", "settings"):
            record.pop(name, None)
        self.notes = record | self.notes
        self.done = {index: entry for index, entry in done.items() if index not in self.failed} | self.done
        self.failed = {index: entry for index, entry in (failed | self.failed).items() if index not in self.done}
