"""What `measure_spray` can be told. Light to import."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from aipr_jax.errors import InputError

Kind = Literal["bright", "dark", "schlieren"]


@dataclass(frozen=True)
class MeasureSettings:
    """What is left out is found from the frames.

    Args:
        background: An image or a recording without spray.
        mask: An image of the frames' size, black where they are not to be used.
        kind: bright for Mie scattering, dark for shadowgraphs, or schlieren.
        nozzle: Its column and row, in pixels from the centre of the top left one.
        direction: Of the spray, in degrees: 0 is to the right, 90 downwards.
        scale: The length of a pixel, such as 0.05 for results in millimetres.
        fps: Frames per second, where the file does not say.
        threshold: The outline's level, as a share of the spray's contrast.
        between: Two distances from the nozzle at which to read the cone angle; SAE J2715 has 5 and 15 mm.
    """

    background: Path | None = None
    mask: Path | None = None
    kind: Kind | None = None
    nozzle: tuple[float, float] | None = None
    direction: float | None = None
    scale: float | None = None
    fps: float | None = None
    threshold: float = 0.1
    between: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        if self.scale is not None and not 0 < self.scale < math.inf:
            raise InputError(f"--scale must be above 0, not {self.scale}")
        if not 0 < self.threshold <= 0.5:
            raise InputError(f"--threshold must be above 0 and at most 0.5, not {self.threshold}")
        if self.between and not 0 < self.between[0] < self.between[1] < math.inf:
            raise InputError(f"--between takes a distance above 0 and then a greater one, not {self.between}")
        if not all(map(math.isfinite, (*(self.nozzle or ()), self.direction or 0))):
            raise InputError("--nozzle and --direction must be numbers")


FOUND = MeasureSettings()  # with nothing stated
