"""The errors that users are meant to read."""

import contextlib
import re
from collections.abc import Iterator


class InputError(ValueError):
    """A file or setting cannot be used. The message names it and the cause."""

    def __str__(self) -> str:
        return re.sub(r"(\S{400})\S+", r"\1…", super().__str__())  # it may quote a file of rubbish


class ReconstructionError(InputError):
    """The images are readable, but support no trustworthy reconstruction."""


class OutOfStepError(ReconstructionError):
    """A camera's image is of another instant than the others'."""


class NoParticlesError(InputError):
    """A frame shows no particles to measure a rig on."""


class NoMatchError(ReconstructionError):
    """Two frames show no common pattern of particles."""


class OtherResultsError(InputError):
    """A folder holds results of other settings or inputs."""


class FramesFailedError(InputError):
    """Some frames of a run failed. The others are finished and saved."""


@contextlib.contextmanager
def naming(source: object) -> Iterator[None]:
    """Puts a file's name in front of an `InputError` from code that sees only arrays."""
    try:
        yield
    except InputError as error:
        raise type(error)(f"{source}: {error}") from error


def check_version(found: int, known: int, source: object) -> None:
    """Refuses a file of a later format than this release knows."""
    if found > known:
        raise InputError(f"{source}: format version {found} is from a newer aipr_jax; upgrade to read it")
