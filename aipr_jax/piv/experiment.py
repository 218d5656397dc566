"""The experiment file."""

import difflib
import re
import tomllib
from pathlib import Path
from typing import Annotated, Any

import tomli_w
from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
)

from aipr_jax.errors import InputError, check_version
from aipr_jax.io.atomic import replacing
from aipr_jax.io.markers import METRES
from aipr_jax.io.text import read_text
from aipr_jax.piv.calibration_keys import CalibrationKeys
from aipr_jax.piv.settings import Pairing
from aipr_jax.piv.tables import BACKSLASH_HINT, PathText, Range, Table, rising

FORMAT_VERSION = 1


def _unit(name: str) -> str:
    plain = name.strip(" .").lower()
    return plain if plain in METRES else name.strip()


def _dashed(name: object) -> str:
    return "-".join(re.findall("[a-z]+", str(name).lower()))


Rectangle = Annotated[tuple[NonNegativeInt, NonNegativeInt, NonNegativeInt, NonNegativeInt], AfterValidator(rising)]


class CameraTable(CalibrationKeys):
    images: PathText
    pages: Annotated[str, Field(pattern=r"^\d*:\d*(:[1-9]\d*)?$")] | NonNegativeInt | None = None
    crop: Rectangle | None = None
    mask: PathText | None = None
    exclude: tuple[Rectangle, ...] = ()

    @property
    def pages_used(self) -> slice:
        if isinstance(self.pages, int):
            return slice(self.pages, self.pages + 1)
        return slice(*(int(end) if end else None for end in (self.pages or ":").split(":")))


class VolumeTable(Table):
    unit: Annotated[str, Field(min_length=1), AfterValidator(_unit)]
    x: Range
    y: Range
    z: Range
    voxel_size: PositiveFloat | None = None


class TimingTable(Table):
    dt: PositiveFloat | None = None
    pairing: Annotated[Pairing, BeforeValidator(_dashed)] | None = None


class ExperimentFile(Table):
    format_version: PositiveInt = 1
    camera: list[CameraTable] = Field(min_length=2)
    volume: VolumeTable
    timing: TimingTable = TimingTable()


_KEYS = sorted({key for table in (CameraTable, VolumeTable, TimingTable, ExperimentFile) for key in table.model_fields})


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


def experiment_text(file: ExperimentFile) -> str:
    content = file.model_dump(exclude_defaults=True)
    blocks = [f"[[camera]]\n{tomli_w.dumps(camera)}" for camera in content.pop("camera")]
    text = "\n".join([f"format_version = {FORMAT_VERSION}\n", *blocks, tomli_w.dumps(content)])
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
    if "pages" in problem["loc"]:
        return f'pages = {problem["input"]!r}: write one page, such as 0, or a range, such as "0:2" or "1::4"'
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
