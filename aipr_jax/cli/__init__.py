"""The `aipr` command. Each subcommand parses, calls one library function and prints."""

import io
import os
import sys
from collections.abc import Sequence

from aipr_jax.cli.commands import app
from aipr_jax.cli.terminal import console, manage_memory, start_logging
from aipr_jax.errors import InputError


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs one command. Bad input ends in one line and exit status 1."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a file's name must not fail a finished run
    start_logging()
    manage_memory()
    try:
        app(arguments)
    except (InputError, OSError, MemoryError) as error:
        console.print(f"error: {str(error) or 'out of memory'}")
        sys.exit(1)
    except RuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        console.print(f"error: the device is out of memory ({str(error).splitlines()[0]})")
        sys.exit(1)
    except KeyboardInterrupt as interruption:
        console.print("interrupted; what was finished is kept, and the same command, without any --overwrite, resumes")
        if isinstance(interruption.__context__, KeyboardInterrupt):
            os._exit(130)  # a second Ctrl-C does not wait for the threads that still compute
        sys.exit(130)
