"""The choices of a reconstruction. Light to import, so that the command line can show its help at once."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

from aipr_jax.errors import InputError

Method = Literal["fit", "aipr-loop", "aipr", "sf-mart", "mart", "mlos"]
METHODS: tuple[Method, ...] = get_args(Method)
DEFAULT_METHOD: Method = "fit"
Pairing = Literal["time-resolved", "double-frame"]  # frames 1-2, 2-3, ... or 1-2, 3-4, ...


@dataclass(frozen=True)
class Settings:
    method: Method = DEFAULT_METHOD
    iterations: int | None = None  # of `mart` and `sf-mart`; 10 if not given
    model: Path | str | None = None  # weights for `aipr` and `aipr-loop`; the shipped ones if not given
    volume: bool = True  # whether the volume is wanted as well as the particles
    check_cameras: bool = True  # whether to refuse cameras that disagree about the particles

    @property
    def mart_iterations(self) -> int | None:
        """`iterations` with its default filled in; None for a method that takes none."""
        return (self.iterations or 10) if self.method in ("mart", "sf-mart") else None

    @property
    def is_learned(self) -> bool:
        return self.method in ("aipr", "aipr-loop")

    def __post_init__(self) -> None:
        if self.method not in METHODS:
            raise InputError(f"unknown method {self.method!r}: choose one of {', '.join(METHODS)}")
        if self.iterations is not None and self.mart_iterations is None:
            raise InputError(f"--iterations is for --method mart or sf-mart, not {self.method}")
        if self.iterations is not None and self.iterations < 1:
            raise InputError(f"--iterations must be at least 1, not {self.iterations}")
        if self.model is not None and not self.is_learned:
            raise InputError(f"--model is for --method aipr or aipr-loop, not {self.method}")
