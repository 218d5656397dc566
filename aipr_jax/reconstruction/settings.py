"""The choices of a reconstruction. Light to import, so that the command line can show its help at once."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal, get_args

from aipr_jax.errors import InputError

if TYPE_CHECKING:
    from aipr_jax.learned.model import Model

Method = Literal["fit", "aipr-loop", "aipr", "sf-mart", "mart", "mlos"]
METHODS: tuple[Method, ...] = get_args(Method)
DEFAULT_METHOD: Method = "fit"
Pairing = Literal["time-resolved", "double-frame"]  # frames 1-2, 2-3, ... or 1-2, 3-4, ...


@dataclass(frozen=True)
class Settings:
    method: Method = DEFAULT_METHOD
    iterations: int | None = None  # of `mart` and `sf-mart`; 10 if not given
    model: "Path | str | Model | None" = None  # weights for `aipr` and `aipr-loop`; the shipped ones if not given
    volume: bool = True  # whether the volume is wanted as well as the particles
    check_cameras: bool = True  # whether to refuse cameras that disagree about the particles
    keep_doubtful: bool = False  # whether a frame that would be refused is kept, with its doubt

    @property
    def mart_iterations(self) -> int | None:
        """`iterations` with its default filled in; None for a method that takes none."""
        return (self.iterations or 10) if self.method in ("mart", "sf-mart") else None

    @property
    def work(self) -> str:
        """What decides the memory needed."""
        return "fit --no-volume" if self.method == "fit" and not self.volume else self.method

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


@dataclass(frozen=True)
class VelocitySettings:
    """How to measure velocity.

    Args:
        technique: Following particles, or correlating volumes. By default tracking after fit, and else correlation.
        pairing: Frames 0-1, 1-2, ... or 0-1, 2-3, ...; in place of the experiment file's.
        spacing: Voxels between vectors; about half of those between the particles if not given.
        window: Voxels across a correlation window; four spacings if not given.
        max_shift: A limit on the displacement to look for, in voxels. By default it is found from the particles.
        divergence_free: Fit an incompressible field. By default where [fluid] says so, or where tracks that are left
            out are then better predicted.
        check_steps: Reject pairs in which the particles show a repeated or a dropped frame.
        tracks: Follow the particles through all frames, and not pair by pair. By default as the folder's velocities
            were made, or else after fit.
        pressure: Fit the Navier-Stokes equations to the tracks, for pressure and finer velocities. It needs [fluid].
    """

    technique: Literal["tracking", "correlation"] | None = None
    pairing: Pairing | None = None
    spacing: int | None = None
    window: int | None = None
    max_shift: float | None = None
    divergence_free: bool | None = None
    check_steps: bool = True
    tracks: bool | None = None
    pressure: bool = False

    def __post_init__(self) -> None:
        if self.technique not in (None, "tracking", "correlation") or self.pairing not in (None, *get_args(Pairing)):
            raise InputError(f"unknown technique or pairing: {self.technique!r}, {self.pairing!r}")
        for name, least in (("spacing", 2), ("window", 8), ("max_shift", 1)):
            if (value := getattr(self, name)) is not None and not least <= value <= 512:
                raise InputError(f"--{name.replace('_', '-')} must be from {least} to 512 voxels, not {value}")
        if self.technique == "correlation" and (self.divergence_free or (self.spacing or 0) % 2):
            raise InputError("correlation takes an even --spacing, and --divergence-free is for --technique tracking")
        if self.technique == "tracking" and self.window:
            raise InputError("--window is for --technique correlation")
        if self.technique == "correlation" and (self.tracks or self.pressure):
            raise InputError("--tracks and --pressure are for --technique tracking")
        if self.pressure and False in (self.tracks, self.divergence_free):
            raise InputError("--pressure cannot do with --no-tracks or --no-divergence-free")


@dataclass(frozen=True)
class FieldSettings:
    """How to put anyone's tracks on a grid. Lengths are in the tracks' unit.

    Args:
        dt: Seconds from one frame number to the next, if the file states no times. Without either, the vectors are
            displacements per frame.
        unit: Of the positions, such as mm. A file that states another is converted to it.
        bounds: Of the grid, as X0 X1 Y0 Y1 Z0 Z1; around the tracks if not given.
        spacing: Between vectors; about half of that between the particles if not given.
        divergence_free: Fit an incompressible field. By default with --pressure, or where tracks that are left out are
            then better predicted.
        check_steps: Reject pairs in which the particles show a repeated or a dropped frame.
        pressure: Fit the Navier-Stokes equations to the tracks, for pressure and finer velocities.
        density: In kg/m³, for --pressure.
        viscosity: Kinematic, in m²/s, for --pressure.
    """

    dt: float | None = None
    unit: str | None = None
    bounds: tuple[float, float, float, float, float, float] | None = None
    spacing: float | None = None
    divergence_free: bool | None = None
    check_steps: bool = True
    pressure: bool = False
    density: float | None = None
    viscosity: float | None = None

    def __post_init__(self) -> None:
        for name in ("dt", "spacing", "density", "viscosity"):
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise InputError(f"--{name} must be above 0, not {value}")
        if self.pressure and not (self.density and self.viscosity):
            raise InputError("--pressure needs --density in kg/m³ and --viscosity in m²/s; water has 1000 and 1e-6")
        if not self.pressure and (self.density or self.viscosity):
            raise InputError("--density and --viscosity are for --pressure")
        if self.pressure and self.divergence_free is False:
            raise InputError("--pressure cannot do with --no-divergence-free")
