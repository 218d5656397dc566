"""A command's files are replaced as a set, and only while they are as it left them.

A hidden record beside them lists each with its checksum. A file that is not listed, or was edited, is the user's.
"""

import collections
import contextlib
import hashlib
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from aipr_jax.errors import InputError, check_version
from aipr_jax.io.atomic import check_writable, write_json

FORMAT_VERSION = 1
_LONGEST_NAME = 60  # characters of a recording's name that go into a file's


def check_count(count: int, most: int = 100) -> None:
    """Of the frames to show."""
    if not 1 <= count <= most:
        raise InputError(f"--count must be from 1 to {most}, not {count}")


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@dataclass(frozen=True)
class Outputs:
    """The file `lead`, and those in its folder that are written with it."""

    lead: Path
    unrecorded: Callable[[Path], Iterable[Path]] = lambda _: ()  # given `lead`, the set of a release without records

    @property
    def _record(self) -> Path:
        return self.lead.with_name(f".{self.lead.name}.aipr.json")

    def beside(self, ending: str) -> Path:
        return self.lead.with_name(f"{self.lead.stem}_{ending}")

    def one_each(self, what: str, sources: Sequence[Path], root: Path) -> list[Path]:
        """A picture for each of the recordings below `root`, named after it if there are several."""
        if len(sources) == 1:
            return [self.beside(f"{what}.png")]
        pictures, used = [], collections.Counter[str]()
        for source in sources:
            words = re.findall(
                r"[\w.-]+", str(source.relative_to(root)).removesuffix(source.suffix * (not source.is_dir()))
            )
            name = "_".join(words).strip("._-")[-_LONGEST_NAME:] or root.resolve().name[:_LONGEST_NAME]
            used[name.casefold()] += 1
            pictures.append(
                self.beside(f"{what}_{name}{f' ({used[name.casefold()]})' * (used[name.casefold()] > 1)}.png")
            )
        return pictures

    def _own(self) -> set[Path]:
        try:
            record = json.loads(self._record.read_text(encoding="utf-8"))
        except (OSError, ValueError):
            return set(self.unrecorded(self.lead)) if self.lead.is_file() else set()
        check_version(record["format_version"], FORMAT_VERSION, self._record)
        listed = {self.lead.with_name(name): checksum for name, checksum in record["files"].items()}
        return {path for path, checksum in listed.items() if path.is_file() and _checksum(path) == checksum}

    def check(self, others: Iterable[Path] = ()) -> None:
        """Refuses now, before long work, what `replacing` would refuse."""
        if self.lead.is_dir():
            raise InputError(f"{self.lead} is a folder: give the name of a file")
        if taken := sorted({path for path in (self.lead, *others) if path.exists()} - self._own()):
            raise InputError(
                f"{taken[0]} exists, and this command did not write it or it was edited since: "
                "choose another name with --out, or move it away"
            )
        check_writable(self.lead)

    @contextlib.contextmanager
    def replacing(self, others: Iterable[Path] = ()) -> Iterator[None]:
        """Clears away the earlier set, and records whichever of `lead` and `others` the block writes."""
        paths = [self.lead, *others]
        self.check(paths)
        for path in self._own():
            path.unlink(missing_ok=True)
        try:
            yield
        finally:
            files = {path.name: _checksum(path) for path in paths if path.is_file()}
            write_json(self._record, {"format_version": FORMAT_VERSION, "files": files})
