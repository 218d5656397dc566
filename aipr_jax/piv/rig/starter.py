"""A first experiment file."""

import contextlib
import json
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from aipr_jax.errors import InputError
from aipr_jax.geometry.epipolar import Spots
from aipr_jax.io.atomic import replacing
from aipr_jax.io.camera_files import camera_numbers
from aipr_jax.io.images import Page, read_image
from aipr_jax.io.projects import Project, read_project
from aipr_jax.io.sequences import find_frames, match_frames
from aipr_jax.piv.experiment.cameras import camera_anywhere, numbered
from aipr_jax.piv.experiment.schema import CameraTable, ExperimentFile, TimingTable, VolumeTable, experiment_text
from aipr_jax.piv.rig.first_volume import brightest_spots, calibrated_box, common_volume, particle_volume
from aipr_jax.reconstruction.cleaning import spread_over

log = logging.getLogger(__name__)

_FRAMES = 6  # in which particles are looked for
_PLAINLY_BETTER = 0.9  # of the disparity that another reading of the calibrations leaves
_ADVICE = """
# Paths are relative to this file. {volume}, then run: aipr check {name}
#
# In [[camera]], if needed:
# crop = [0, 512, 512, 1024]    # row from, row to, column from, column to; for image splitters
# mask = "cam1_mask.png"        # white where pixels are to be used
# pages = "0:2"                 # of each file, where it holds several cameras
#
# For velocity, in [timing]:
# dt = 0.002                    # seconds between the two frames of a pair
# pairing = "time-resolved"     # 1-2, 2-3, ...; or "double-frame": 1-2, 3-4, ...
"""


def _view(page: Page, table: CameraTable) -> np.ndarray:
    return read_image(page)[slice(*table.crop[:2]), slice(*table.crop[2:])] if table.crop else read_image(page)


def _readings(tables: list[CameraTable], unit: str, shapes: Sequence[tuple[int, ...]]) -> list[list[CameraTable]]:
    """The ways in which the calibrations can be meant, the usual one first. Only the particles can tell."""
    paths = [Path(table.calibration) for table in tables]
    if all(path.suffix.lower() == ".ori" for path in paths):
        both = [[table.model_copy(update={"old_scx": old}) for table in tables] for old in (False, True)]
        cameras = [[camera_anywhere(t, Path(), unit, s) for t, s in zip(own, shapes, strict=True)] for own in both]
        corners = common_volume(cameras[0], shapes, None).T
        if any(
            abs(new.project(corners) - old.project(corners)).max() > 0.01 for new, old in zip(*cameras, strict=True)
        ):
            return both
    if all(path.suffix.lower() != ".xml" and camera_numbers(path) for path in paths):
        return [[t.model_copy(update={"dlt_origin": corner}) for t in tables] for corner in ("top-left", "bottom-left")]
    return [tables]


def _stated(table: CameraTable) -> str:
    keys = table.model_dump(include={"old_scx", "dlt_origin"}, exclude_none=True)
    return "".join(f" with {key} = {json.dumps(value)}" for key, value in keys.items())


def _survey(tables: list[CameraTable], unit: str) -> tuple[list[CameraTable], np.ndarray, bool]:
    """The cameras as the particles show them to be meant, (3, 2) bounds, and whether those are the particles'."""
    found = [find_frames(Path(), table.images, table.pages_used) for table in tables]
    shapes = [_view(next(iter(own.values())), table).shape for own, table in zip(found, tables, strict=True)]
    spots: list[Spots] = []
    try:
        frames, _ = match_frames(found)
        spots = brightest_spots([list(map(_view, frames[i], tables)) for i in spread_over(len(frames), _FRAMES)])
    except InputError as error:
        log.warning("%s", error)
    readings, tried = _readings(tables, unit, shapes), []
    for reading in readings if spots else ():
        cameras = [camera_anywhere(table, Path(), unit, shape) for table, shape in zip(reading, shapes, strict=True)]
        with contextlib.suppress(InputError):  # read in the wrong way, they may share no view
            if where := particle_volume(cameras, shapes, spots):
                tried.append((where.disparity, reading, where.bounds))
                log.info("the cameras disagree by %.1f pixels%s", where.disparity, _stated(reading[0]))
    if tried:
        (least, reading, bounds), *others = sorted(tried, key=lambda own: own[0])
        if others and least > _PLAINLY_BETTER * others[0][0]:
            log.warning("the particles suit both about as well, so that key is left for you to state")
            return tables, bounds, True
        return reading, bounds, True
    log.warning("the cameras show too few particles in common to tell where those are: the volume is all that they see")
    cameras = [camera_anywhere(table, Path(), unit, shape) for table, shape in zip(tables, shapes, strict=True)]
    return tables, common_volume(cameras, shapes, calibrated_box(cameras)), False


def _given(images: Sequence[str], calibrations: Sequence[Path | str]) -> list[dict[str, Any]]:
    files = numbered([Path(own) for own in calibrations])
    if len(images) != len(files) or len(images) == 1:
        raise InputError(
            f"give --images and --calibrations for two or more cameras, not {len(images)} and {len(files)}"
        )
    return [{"images": i, "calibration": file, "camera_number": n} for i, (file, n) in zip(images, files, strict=True)]


def start_experiment(
    path: Path | str,
    images: Sequence[str] = (),
    calibrations: Sequence[Path | str] = (),
    unit: str = "mm",
    project: Path | str | None = None,
) -> Path:
    """Writes an experiment file, with the volume in which the particles are, and returns its path.

    Args:
        path: the file; or the folder of a `project`, to write experiment.toml into.
        images: each camera's pattern or multi-frame file. Without cameras, the file is a template.
        calibrations: each camera's file, or one that holds them all.
        unit: of length.
        project: in place of those, an OpenPTV folder, a DaVis project, or one of its recordings.
    """
    path = Path(path)
    if path.is_dir():
        path, project = path / "experiment.toml", project or (None if images else path)
    if path.exists():
        raise InputError(
            f"{path} exists, and is never replaced: choose another name" + f", with --project {project}" * bool(project)
        )
    if project and (images or calibrations):
        raise InputError("give a project, or --images and --calibrations, and not both")
    source = read_project(Path(project)) if project else Project(_given(images, calibrations), None)
    if len(source.cameras) == 1:
        raise InputError(f"{project} has one camera, and a volume needs two or more")
    if source.cameras:
        names = ("images", "calibration")
        tables = [CameraTable.model_validate(own | {name: str(own[name]) for name in names}) for own in source.cameras]
        tables, bounds, measured = _survey(tables, unit)
        bounds = bounds.round(2 - int(np.floor(np.log10(np.ptp(bounds, axis=1).min()))))
        tables = [
            own.model_copy(update={n: Path(os.path.relpath(getattr(own, n), path.parent)).as_posix() for n in names})
            for own in tables
        ]
        log.info("%s: x = %s, y = %s, z = %s %s", "particles" if measured else "in view", *bounds.tolist(), unit)
    else:
        tables = [CameraTable(images=f"cam{j}/*.tif", calibration=f"cam{j}.json") for j in range(1, 5)]
        bounds, measured = np.tile([-10.0, 10.0], (3, 1)), False
    volume = VolumeTable(unit=unit, **dict(zip("xyz", bounds.tolist(), strict=True)))
    file = ExperimentFile(
        camera=tables, volume=volume, timing=TimingTable.model_validate({"pairing": source.pairing} if project else {})
    )
    advice = "Look x, y and z over" if measured else "Narrow x, y and z to where the particles are"
    with replacing(path) as partial:
        partial.write_text(experiment_text(file) + _ADVICE.format(name=path.name, volume=advice), encoding="utf-8")
    return path
