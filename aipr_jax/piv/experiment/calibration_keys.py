"""The keys of a [[camera]] block that say where its calibration is, and how to read it."""

import re
from typing import Annotated

from pydantic import BeforeValidator, PositiveInt

from aipr_jax.io.camera_files.dlt import Origin
from aipr_jax.piv.experiment.tables import PathText, Table


class CalibrationKeys(Table):
    """A calibration file, and what some formats need beside it."""

    calibration: PathText
    camera_number: PositiveInt | None = None
    columns: str | None = None
    parameters: PathText | None = None
    addpar: PathText | None = None
    old_scx: bool | None = None
    dlt_origin: (
        Annotated[Origin, BeforeValidator(lambda name: re.sub(r"[\W_]+", "-", str(name).strip().lower()))] | None
    ) = None
