"""Option values that several subcommands take."""

import re

from aipr_jax.cli.terminal import join_job, keep_compilations
from aipr_jax.errors import InputError


def frame_slice(text: str) -> slice:
    """The value of --frames: one number, or A:B without B."""
    if text.isdecimal():
        return slice(int(text), int(text) + 1)
    if not (ends := re.fullmatch(r"(\d*):(\d*)", text)):
        raise InputError(f"--frames {text}: expected A:B, such as 0:100")
    return slice(*(int(end) if end else None for end in ends.groups()))


def start_run(distributed: bool, overwrite: bool) -> None:
    """Sets the process up for a long run: the compilation cache, and the cluster job if there is one."""
    if distributed and overwrite:
        raise InputError("with --overwrite, the processes of a job would erase each other's results: use a new folder")
    keep_compilations()
    if distributed:
        join_job()
