"""Text files that users type."""

from pathlib import Path

from aipr_jax.errors import InputError

MAX_BYTES = 64 * 2**20


def read_text(path: Path, limit: int = MAX_BYTES) -> str:
    """UTF-8 text of up to `limit` bytes."""
    if not path.is_file():
        raise InputError(f"{path}: there is no such file")
    if path.stat().st_size > limit:
        raise InputError(f"{path}: a text file of over {limit // 2**20} MB is past the limit")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: not UTF-8 text; save it with the encoding UTF-8") from error
