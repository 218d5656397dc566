"""Users keep files of their own in output folders. Those are never replaced unasked."""

from collections.abc import Iterable
from pathlib import Path

from aipr_jax.errors import InputError

_HEAD = 1024  # bytes in which a file shows its mark


def refuse_to_replace(paths: Iterable[Path], mark: str | None = None) -> None:
    """Raises if one of the files exists, unless it has near its start the `mark` that we write into it."""
    for path in filter(Path.exists, paths):
        if mark and path.is_file():
            with path.open("rb") as file:
                if mark.encode() in file.read(_HEAD):
                    continue
        raise InputError(
            f"{path} would be replaced, and is not known to be from this command: move it, or use another folder"
        )
