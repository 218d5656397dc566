"""A result folder's record of what it was made from and what is finished. Several runs may share it at once."""

import contextlib
import json
import re
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from filelock import SoftFileLease

from aipr_jax.errors import InputError, OtherResultsError
from aipr_jax.io.atomic import check_writable, remove_partial_files, write_json
from aipr_jax.io.presence import Presence
from aipr_jax.io.records import FORMAT_VERSION, Record, differences, read_record


@dataclass(frozen=True)
class Kind:
    """What a record lists."""

    path: Path
    items: str  # "frames" or "pairs"
    stamp: Callable[[int], str | None]  # stays the same while an item's input files are left alone
    files: Callable[[int], list[Path]]  # an item's results
    names: re.Pattern[str]  # of all results; a number in a name is the item's
    changed: Callable[[Mapping[int, Record]], list[int]] = lambda done: []  # the entries that are of other inputs
    essence: Callable[[Record], Record] = lambda settings: settings  # what of the settings the results depend on
    reach: int = 0  # places after those of --frames on which the command works too

    def all_files(self) -> dict[Path, int | None]:
        """In the folder, from whatever run; each with its item, unless it is of them all."""
        paths = sorted(path for path in self.path.parent.glob("*") if self.names.fullmatch(path.name))
        return {path: int(number[0]) if (number := re.search(r"\d+", path.name)) else None for path in paths}


class Ledger:
    """Use it as a context manager, which saves on leaving. Its methods may be called from any thread.

    Results of other settings or inputs are refused. With `overwrite`, those of the items `asked` for (all, if None) are
    deleted once a new one is ready, and no others ever. `keep_sound` then spares those that need no redoing.
    """

    def __init__(
        self,
        kind: Kind,
        settings: Record,
        *,
        overwrite: bool = False,
        asked: Collection[int] | None = None,
        keep_sound: bool = False,
    ) -> None:
        self.kind, self.settings, self._asked = kind, json.loads(json.dumps(settings)), asked
        self.notes: Record = {}  # further entries of the record
        self.done: dict[int, Record] = {}
        self.failed: dict[int, Record] = {}
        self._own: set[int] = set()  # items that this run has done, or failed at
        self._afresh, self._doomed = False, set[int]()  # whether all results are to go, or else which
        self._release = self._earlier_release = version("aipr_jax")
        self._next_save, self._mutex = 0.0, threading.RLock()
        self._folder, self._presence = kind.path.parent, Presence(kind.path)
        self._lock = SoftFileLease(self._folder / f".{kind.path.name}.lease")  # needs no flock, and outlives no kill
        try:
            self._merge()
        except OtherResultsError:
            if not overwrite or self._unasked(kind.all_files().values()):
                raise
            self._afresh = True
            return
        redone = set(self.done) - self._unasked(self.done) if overwrite and not keep_sound else set()
        changed = kind.changed({index: entry for index, entry in self.done.items() if index not in redone})
        if changed and (not overwrite or self._unasked(changed)):
            raise self._refusal_of_images(changed)
        self._doomed = redone.union(changed)
        self.done = {index: entry for index, entry in self.done.items() if index not in self._doomed}
        if self._doomed and not self.done:
            self._afresh, self.notes, self.failed = True, {}, {}

    def __enter__(self) -> "Ledger":
        check_writable(self.kind.path)
        with self._lock:
            if not self._presence.others_are_running():
                remove_partial_files(self._folder, re.compile(f"{self.kind.names.pattern}|{self.kind.path.name}"))
            elif self.is_replacing:
                raise InputError(f"another run is writing to {self._folder}, so its results cannot be overwritten")
            self._presence.arrive()
        return self

    def __exit__(self, *_error: object) -> None:
        try:
            if (self.done and not self.is_replacing) or (self.failed and not self.kind.all_files()):
                self.save()
        finally:
            self._presence.leave()

    @property
    def is_replacing(self) -> bool:
        """Whether the folder still holds results that are to be deleted."""
        return self._afresh or bool(self._doomed)

    @property
    def header(self) -> Record:
        """The record without its items. One of those that names no release was made by the header's."""
        release = self._release if self._own else self._earlier_release
        return {"format_version": FORMAT_VERSION, "aipr_jax": release, "settings": self.settings} | self.notes

    @property
    def record(self) -> Record:
        done = [self.done[index] for index in sorted(self.done)]
        if self._own:
            done = [entry | {"aipr_jax": entry.get("aipr_jax", self._earlier_release)} for entry in done]
        return self.header | {self.kind.items: done, "failed": [self.failed[index] for index in sorted(self.failed)]}

    def pending(self, indices: Iterable[int]) -> list[int]:
        return [i for i in indices if i not in self.done or not all(path.exists() for path in self.kind.files(i))]

    def commit(self, index: int, entry: Record, write: Callable[[bool], None]) -> None:
        """Calls `write`, telling it whether this is the first of new results, and then lists the item as finished."""
        with self._mutex:
            is_first = (replaces := self.is_replacing) or not self.done
            with self._lock if is_first else contextlib.nullcontext():
                if is_first:  # only now is there something better than what is replaced
                    self.clear()
                write(replaces or not self.done)
                self.done[index] = {"index": index, **entry, "aipr_jax": self._release, "stamp": self.kind.stamp(index)}
                self._own.add(index)
                self.failed.pop(index, None)
                if time.monotonic() > self._next_save:
                    self.save()

    def clear(self) -> None:
        """Deletes the results that are replaced, and saves."""
        with self._mutex, self._lock:
            for path, index in self.kind.all_files().items() if self.is_replacing else ():
                if self._afresh or index is None or index in self._doomed:
                    path.unlink()
            self.save()
            self._afresh, self._doomed = False, set()

    def settle(self, name: str, choose: Callable[[], Any]) -> Any:
        """A note that all runs into the folder must share: the first to ask chooses it."""
        with self._mutex, self._lock:
            self._merge()
            if name not in self.notes:
                self.notes[name] = choose()
                if not self.is_replacing:
                    self.save()
            return self.notes[name]

    def fail(self, index: int, error: Exception) -> None:
        with self._mutex:
            self.done.pop(index, None)
            self.failed[index] = {"index": index, "error": str(error)}
            self._own.add(index)
            if not (self.is_replacing or self.kind.path.exists()):  # it shows other runs whose the folder's files are
                self.save()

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
            self._merge()
            yield not self._presence.others_are_running()

    def _unasked(self, indices: Iterable[int | None]) -> set[int]:
        return {i for i in indices if i is not None and self._asked is not None and i not in self._asked}

    def _refusal(self, cause: str, *remedies: str) -> OtherResultsError:
        """Of the whole folder. It says how much --overwrite would delete."""
        numbers = set(self.kind.all_files().values()) - {None}
        whole = " without --frames" * bool(self._unasked(numbers))
        lost = f"all {self.kind.items} there ({len(numbers):,})" if numbers else "it"
        remedies = *remedies, "choose another --out", f"or pass --overwrite{whole} to replace {lost}"
        return OtherResultsError(f"{cause}: {', '.join(remedies)}")

    def _refusal_of_images(self, changed: list[int]) -> OtherResultsError:
        first, last, noun = min(changed), max(changed), self.kind.items
        which = f"{noun[:-1]} {first}" if first == last else f"{len(changed):,} {noun} from {first} to {last}"
        cause = f"{self._folder} holds results of other images (those of {which} have changed)"
        if len(changed) == len(self.done) or self.kind.stamp(last) is None:  # or they are gone
            return self._refusal(cause)
        places = f"{max(0, first - self.kind.reach)}:{last + 1}"
        return OtherResultsError(f"{cause}: choose another --out, or pass --overwrite --frames {places} to redo these")

    def _merge(self) -> None:
        """Takes in what the folder's record lists. Refuses results of other settings, and other programs' files."""
        if self._afresh:
            return
        kind, has_results = self.kind, bool(self.done or self.kind.all_files())
        if not kind.path.exists():
            if has_results and not self.done:
                raise self._refusal(
                    f"{self._folder} holds {next(iter(kind.all_files())).name}, but no {kind.path.name}"
                )
            return
        try:
            record = read_record(kind.path, kind.items)
        except InputError as error:
            raise self._refusal(str(error)) from error
        if not (has_results or self._presence.others_are_running()):
            return
        if changed := differences(kind.essence(self.settings), kind.essence(record["settings"])):
            cause = f"{self._folder} holds results made with another {', '.join(changed)}"
            raise self._refusal(cause, "repeat their settings to go on with them")
        self.done, self.failed = (
            {e["index"]: e for e in record.pop(name) if e["index"] not in self._own and e["index"] not in self._doomed}
            | {index: entry for index, entry in own.items() if index in self._own}
            for name, own in ((kind.items, self.done), ("failed", self.failed))
        )
        self._earlier_release = record.pop("aipr_jax")
        del record["format_version"], record["settings"]
        self.notes = record | self.notes
