"""The keys of a [[camera]] block that say where its calibration is, and how to read it."""

from aipr_jax.piv.tables import PathText, Table


class CalibrationKeys(Table):
    calibration: PathText
    columns: str | None = None
    parameters: PathText | None = None
    addpar: PathText | None = None
