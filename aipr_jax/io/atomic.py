"""Files appear whole or not at all."""

import contextlib
import json
import re
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_PARTIAL = re.compile(r"\.partial-[0-9a-f]{8}\.(.+)")


@contextlib.contextmanager
def _beside(path: Path) -> Iterator[Path]:
    """A temporary name that is cleared away. A failure names `path`, which a full disk's own error does not."""
    partial = path.with_name(f".partial-{uuid.uuid4().hex[:8]}.{path.name}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield partial
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        cause = "a file stands in place of its folder" if isinstance(error, FileExistsError) else error.strerror
        raise OSError(f"{path}: cannot write it: {cause or error}") from error


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a temporary name beside `path`, which takes its place only if the block succeeds."""
    with _beside(path) as partial:
        yield partial
        partial.replace(path)


def check_writable(path: Path) -> None:
    """Fails now as writing `path` would later, before long work is spent on it."""
    with _beside(path) as partial:
        partial.write_bytes(b"0")


def remove_partial_files(folder: Path, names: re.Pattern[str]) -> None:
    """Those that a killed run left on its way to files of such names."""
    for path in folder.glob(".partial-*"):
        if (partial := _PARTIAL.fullmatch(path.name)) and names.fullmatch(partial[1]):
            path.unlink(missing_ok=True)


def write_json(path: Path, content: Any) -> None:
    """Indented UTF-8, in place only once it is whole."""
    with replacing(path) as partial:
        partial.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
