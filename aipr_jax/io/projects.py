"""The cameras of other programs' project folders, as the keys of [[camera]] blocks."""

import re
from pathlib import Path
from typing import Any, NamedTuple

from aipr_jax.errors import InputError
from aipr_jax.io.camera_files import camera_numbers, read_camera_file
from aipr_jax.io.camera_files.opencv import load_yaml
from aipr_jax.io.images import pages_by_trigger, read_image
from aipr_jax.io.patterns import match_pattern
from aipr_jax.io.sequences import find_frames
from aipr_jax.io.text import read_text

_DAVIS = Path("Properties", "Calibration")
_QUADRANTS = (0, 0), (0, 1), (1, 1), (1, 0)  # of PyPTV's image splitter: clockwise from the top left
_BY_HAND = "give --images and --calibrations instead"


class Project(NamedTuple):
    """What another program's folder gives for an experiment file."""

    cameras: list[dict[str, Any]]  # `images` and `calibration` are paths
    pairing: str | None


def read_project(path: Path) -> Project:
    """Of an OpenPTV or PyPTV folder, a DaVis project, or one of a DaVis project's recordings."""
    if (path / "parameters" / "ptv.par").is_file() or any(path.glob("parameters_*.yaml")):
        return _openptv(path)
    for root in (path, *path.absolute().parents) if path.exists() else ():
        if (root / _DAVIS).is_dir():
            return _davis(root, None if root == path else path)
    raise InputError(f"{path} holds neither OpenPTV's parameters/ptv.par nor DaVis's {_DAVIS.as_posix()}: {_BY_HAND}")


def _openptv_names(folder: Path) -> list[tuple[list[str], list[str]]]:
    """For each camera, the names that the parameters give its images, and those of its .ori file."""

    def lines(name: str) -> list[str]:
        path = folder / "parameters" / name
        return [line.strip() for line in read_text(path).splitlines() if line.strip()] if path.is_file() else []

    try:
        if ptv := lines("ptv.par"):
            count, names = int(ptv[0]), ptv[1:]
            sequence, first, photographs = lines("sequence.par"), names[::2], names[1::2]
            oris = lines("cal_ori.par")[2::2]
        else:
            content = load_yaml(read_text(min(folder.glob("parameters_*.yaml"))))
            count, first, photographs = int(content["num_cams"]), content["ptv"]["img_name"], content["ptv"]["img_cal"]
            sequence, oris = content["sequence"]["base_name"], content["cal_ori"]["img_ori"]
        return [
            (
                [re.sub(r"\d*%\d*d|(?<=[._])$", "*", name, count=1) for name in sequence[j : j + 1]]
                + [re.sub(r"\d+(?=(\.[a-zA-Z]+)?$)", "*", first[j])],
                [*oris[j : j + 1], f"{photographs[j]}.ori"],
            )
            for j in range(count)
        ]
    except InputError:
        raise
    except (ValueError, LookupError, TypeError) as error:
        raise InputError(f"{folder}: OpenPTV's parameters are incomplete or damaged ({error!r}): {_BY_HAND}") from error


def _located(folder: Path, names: list[str]) -> Path | None:
    """The first name or pattern that there is. Folders get copied and renamed, so it may lie in another one."""
    paths = [Path(name.replace("\\", "/")) for name in names]
    for path in paths:
        if match_pattern(folder, str(path)):
            return folder / path
    for path in paths:
        others = [own for own in sorted(folder.iterdir()) if own.name != "cal" or path.suffix == ".ori"]
        if len(homes := [own for own in others if own.is_dir() and match_pattern(own, path.name)]) > 1:
            raise InputError(f"{folder}: {path} is not there, and may be in {homes[0]} or {homes[1]}: {_BY_HAND}")
        if homes:
            return homes[0] / path.name
    return None


def _openptv(folder: Path) -> Project:
    names = _openptv_names(folder)
    cameras: list[dict[str, Any]] = [
        {"images": _located(folder, i), "calibration": _located(folder, c)} for i, c in names
    ]
    first = cameras[0] if cameras else {}
    if (
        len(cameras) == len(_QUADRANTS)
        and all(first.values())
        and {c["images"] for c in cameras} <= {first["images"], None}
    ):
        file = read_camera_file(first["calibration"])
        rows, columns = file.image_shape if file and file.image_shape else (0, 0)
        if read_image(next(iter(find_frames(Path(), str(first["images"])).values()))).shape == (2 * rows, 2 * columns):
            for camera, (i, k) in zip(cameras, _QUADRANTS, strict=True):
                camera |= {
                    "images": first["images"],
                    "crop": (i * rows, (i + 1) * rows, k * columns, (k + 1) * columns),
                }
    for j, (camera, own) in enumerate(zip(cameras, names, strict=True), 1):
        for (key, found), tried in zip(camera.items(), own, strict=False):
            if not found:
                raise InputError(f"{folder}: found no {key} for camera {j} at {' or '.join(tried)}: {_BY_HAND}")
    return Project(cameras, "time-resolved")


def _davis(root: Path, recording: Path | None) -> Project:
    calibrations = [root / _DAVIS / "Calibration.xml", *sorted((root / _DAVIS).rglob("MarkPositionTable.xml"))]
    if not (calibration := next(filter(Path.is_file, calibrations), None)):
        raise InputError(f"{root / _DAVIS} holds neither Calibration.xml nor MarkPositionTable.xml")
    if recording is None:
        found = [own for own in sorted(root.iterdir()) if own.name != "Properties" and any(own.glob("*.im[7s]"))]
        if len(found) != 1:
            listed = ", ".join(own.name for own in found) or "none at its top"
            raise InputError(f"{root}: name one of its recordings, such as {root / 'RECORDING.set'}; it has {listed}")
        recording = found[0]
    folder = recording.with_suffix("") if recording.suffix.lower() == ".set" else recording
    singles, numbers = match_pattern(folder, "*.im7"), camera_numbers(calibration)
    images = folder / "*.im7" if singles else Path(f"{folder}.set")
    pages = len(pages_by_trigger(singles[0] if singles else images, slice(None))[0])
    if pages not in (len(numbers), 2 * len(numbers)):
        raise InputError(f"{images} has {pages} frames a trigger, but {calibration} has cameras {numbers}: {_BY_HAND}")
    each = pages // len(numbers)
    cameras = [
        {"images": images, "pages": f"{each * j}:{each * (j + 1)}", "calibration": calibration, "camera_number": number}
        for j, number in enumerate(numbers)
    ]
    return Project(cameras, "double-frame" if each == 2 else "time-resolved")
