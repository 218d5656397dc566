"""Turns a parser's failure into an error that names the file."""

import contextlib
from collections.abc import Iterator

from aipr_jax.errors import InputError


@contextlib.contextmanager
def decoding(source: object, kind: str) -> Iterator[None]:
    """Around code that reads a `kind` of file, such as "image". Each library has its own ways to fail on bad bytes."""
    try:
        yield
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"{source}: cannot read the {kind}: {error.strerror or error}") from error
    except Exception as error:
        raise InputError(f"{source}: the {kind} is truncated or damaged ({error})") from error
