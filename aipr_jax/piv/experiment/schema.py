"""The experiment file."""

import difflib
import re
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal

import tomli_w
from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    model_validator,
)

from aipr_jax.errors import InputError, check_version
from aipr_jax.io.atomic import replacing
from aipr_jax.io.stated_order import Order, check_order
from aipr_jax.io.text import read_text
from aipr_jax.io.units import unit_name
from aipr_jax.piv.experiment.calibration_keys import CalibrationKeys
from aipr_jax.piv.experiment.solid_table import SolidTable
from aipr_jax.piv.experiment.tables import BACKSLASH_HINT, PathText, Range, Table, rising
from aipr_jax.reconstruction.settings import Pairing

FORMAT_VERSION = 1
_STACKINGS = {"a-above-b": "A above B", "true": "A above B", "b-above-a": "B above A", "false": False}


def _dashed(name: object) -> str:
    return "-".join(re.findall("[a-z]+", str(name).lower()))


def _stacking(value: object) -> object:
    return _STACKINGS.get(_dashed(value), value)


Rectangle = Annotated[tuple[NonNegativeInt, NonNegativeInt, NonNegativeInt, NonNegativeInt], AfterValidator(rising)]
Frames = Annotated[int, BeforeValidator(str)]  # so that true is not 1
Instant = Annotated[str, Field(pattern=r"^(0|[1-9]\d{0,9})$")]


class CameraTable(CalibrationKeys):
    images: PathText
    pages: Annotated[str, Field(pattern=r"^\d*:\d*(:[1-9]\d*)?$")] | NonNegativeInt | None = None
    order: Annotated[Order, BeforeValidator(check_order)] | None = None
    offset: Frames | Annotated[dict[Instant, Frames], Field(min_length=1)] | None = None
    stacked: Annotated[Literal["A above B", "B above A", False], BeforeValidator(_stacking)] | None = None
    crop: Rectangle | None = None
    calibrated_on: Annotated[Literal["crop", "frame"], BeforeValidator(_dashed)] | None = None
    sensor_corner: tuple[NonNegativeInt, NonNegativeInt] | None = None
    mask: PathText | None = None
    exclude: tuple[Rectangle, ...] = ()

    @property
    def pages_used(self) -> slice:
        if isinstance(self.pages, int):
            return slice(self.pages, self.pages + 1)
        return slice(*(int(end) if end else None for end in (self.pages or ":").split(":")))

    @property
    def offsets(self) -> dict[int, int] | None:
        """From each instant on, the offset in frames."""
        if isinstance(self.offset, dict):
            return {int(start): frames for start, frames in self.offset.items()}
        return None if self.offset is None else {0: self.offset}

    @property
    def halves(self) -> tuple[int, ...]:
        """Of stacked exposures, in order of time: 0 is the upper."""
        return {"A above B": (0, 1), "B above A": (1, 0)}[self.stacked] if self.stacked else ()

    @property
    def view_corner(self) -> tuple[int, int]:
        """The calibration's (row, column) of the top-left pixel that is used."""
        row, column = self.sensor_corner or (0, 0)
        if self.crop and (self.calibrated_on == "frame" or self.sensor_corner):
            return row + self.crop[0], column + self.crop[2]
        return row, column

    @model_validator(mode="after")
    def _one_origin(self) -> "CameraTable":
        if self.sensor_corner and self.calibrated_on == "crop":
            raise ValueError('`sensor_corner` is for a calibration of the whole sensor, not calibrated_on = "crop"')
        return self

    def recalibrated(self, calibration: str) -> "CameraTable":
        """With a camera file whose pixels count from the corner of the view, as `Experiment.cameras` do."""
        reset = {key: field.default for key, field in CalibrationKeys.model_fields.items()}
        origin = {"calibrated_on": self.crop and "crop", "sensor_corner": None}
        return self.model_copy(update=reset | origin | {"calibration": calibration})


class VolumeTable(Table):
    unit: Annotated[str, Field(min_length=1), AfterValidator(unit_name)]
    x: Range
    y: Range
    z: Range
    voxel_size: PositiveFloat | None = None


class TimingTable(Table):
    dt: PositiveFloat | None = None
    pairing: Annotated[Pairing, BeforeValidator(_dashed)] | None = None


class FluidTable(Table):
    """Says that the fluid is incompressible."""

    density: PositiveFloat | None = None  # kg/m³
    kinematic_viscosity: PositiveFloat | None = None  # m²/s


class ExperimentFile(Table):
    format_version: PositiveInt = 1
    camera: list[CameraTable] = Field(min_length=2)
    volume: VolumeTable
    timing: TimingTable = TimingTable()
    fluid: FluidTable | None = None
    solid: Annotated[tuple[SolidTable, ...], BeforeValidator(lambda own: [own] if isinstance(own, dict) else own)] = ()


_FORMS = {
    "pages": 'one page, such as 0, or a range, such as "0:2" or "1::4"',
    "offset": "a whole number of frames, such as -1, or one from each frame on, such as { 0 = 0, 250 = -1 }",
    "stacked": '"A above B", "B above A" or false',
    "calibrated_on": '"frame" or "crop"',
    "sensor_corner": "[row, column] in whole pixels",
}
_TABLES = CameraTable, VolumeTable, TimingTable, FluidTable, SolidTable, ExperimentFile
_KEYS = sorted({key for table in _TABLES for key in table.model_fields})


def read_experiment_file(path: Path) -> ExperimentFile:
    """Parses and checks the TOML. Keys may be in any letter case."""
    try:
        content = _lower_keys(tomllib.loads(read_text(path)), path)
        if isinstance(version := content.get("format_version"), int):
            check_version(version, FORMAT_VERSION, path)
        return ExperimentFile.model_validate(content)
    except ValidationError as error:
        # A misspelt key also leaves the right one missing; the misspelling is the cause.
        first = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        raise InputError(f"{path}: {_explain(first)}") from error
    except InputError:
        raise
    except (ValueError, RecursionError) as error:
        hint = f"; {BACKSLASH_HINT}" if any(word in str(error) for word in ("\\", "hex", "scape")) else ""
        raise InputError(f"{path}: not valid TOML: {error}{hint}") from error


def _block(name: str, keys: dict[str, Any]) -> str:
    inner = re.compile(r"^\[(?=\w+\]$)", re.MULTILINE)  # the heading of a table within it
    return f"[[{name}]]\n" + inner.sub(f"[{name}.", tomli_w.dumps(keys))


def experiment_text(file: ExperimentFile) -> str:
    content = file.model_dump(exclude_defaults=True)
    cameras, solids = ([_block(name, own) for own in content.pop(name, ())] for name in ("camera", "solid"))
    text = "\n".join([f"format_version = {FORMAT_VERSION}\n", *cameras, tomli_w.dumps(content), *solids])
    return re.sub(r"\[\n[-+\de.,\s]+\]", lambda row: f"[{' '.join(row[0][1:-1].split()).rstrip(',')}]", text)


def write_experiment_file(path: Path, file: ExperimentFile) -> None:
    with replacing(path) as partial:
        partial.write_text(experiment_text(file), encoding="utf-8")


def _lower_keys(value: Any, path: Path) -> Any:
    if isinstance(value, list):
        return [_lower_keys(item, path) for item in value]
    if not isinstance(value, dict):
        return value
    lowered = {key.lower(): _lower_keys(item, path) for key, item in value.items()}
    if len(lowered) < len(value):
        raise InputError(f"{path}: a key stands twice, in different letter case, among {', '.join(value)}")
    return lowered


def _explain(problem: Any) -> str:
    if len(problem["loc"]) > 2 and problem["loc"][0] == "camera" and (key := problem["loc"][2]) in _FORMS:
        return f"camera {problem['loc'][1] + 1} {key} = {problem['input']!r}: write {_FORMS[key]}"
    if problem["type"] == "value_error" and len(problem["loc"]) == 2 and isinstance(problem["loc"][1], int):
        return f"{problem['loc'][0]} {problem['loc'][1] + 1}: {problem['ctx']['error']}"
    *tables, key = (str(part + 1) if isinstance(part, int) else part for part in problem["loc"])
    where = f" in {' '.join(tables)}" if tables else ""
    if problem["type"] == "extra_forbidden":
        similar = [name for name in difflib.get_close_matches(key, _KEYS, 1) if name != key]
        return f"unknown key {key!r}{where}" + (f"; did you mean {similar[0]!r}?" if similar else "")
    if problem["type"] == "missing":
        return f"{'value ' + key if key.isdigit() else repr(key)} is missing{where}"
    if problem["loc"] == ("camera",):
        return "there must be at least two [[camera]] blocks"
    return f"{' '.join([*tables, key])} = {problem['input']!r}: {problem['msg'].removeprefix('Value error, ')}"
