"""A first experiment file."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

from aipr_jax.calibration.outliers import fit_without_outliers
from aipr_jax.errors import InputError, naming
from aipr_jax.geometry.grid import box_lattice
from aipr_jax.io.atomic import replacing
from aipr_jax.io.camera_files.parts import CameraFile
from aipr_jax.io.images import read_image
from aipr_jax.io.markers import Markers
from aipr_jax.io.sequences import find_frames
from aipr_jax.piv.cameras import read_calibration
from aipr_jax.piv.experiment import CameraTable, ExperimentFile, VolumeTable, experiment_text

_ADVICE = """
# Paths are relative to this file. Narrow x, y and z to where the particles are, then run: aipr check {name}
#
# In [[camera]], if needed:
# crop = [0, 512, 512, 1024]    # row from, row to, column from, column to; for image splitters
# mask = "cam1_mask.png"        # white where pixels are to be used
# pages = "0:2"                 # of each file, where it holds several cameras
#
# For velocity:
# [timing]
# dt = 0.002                    # seconds between the two frames of a pair
# pairing = "time-resolved"     # 1-2, 2-3, ...; or "double-frame": 1-2, 3-4, ...
"""


def _camera(path: Path, unit: str) -> CameraFile:
    if not isinstance(file := read_calibration(path, unit), Markers):
        return file
    with naming(path):
        fit, _ = fit_without_outliers(file.points, file.pixels)
    return CameraFile(fit.model, fit.camera.project, bounds=fit.bounds)


def common_volume(cameras: Sequence[CameraFile], shapes: Sequence[tuple[int, ...]]) -> np.ndarray:
    """(3, 2) bounds around what all cameras see, within the calibrated region where that is known."""

    def off_centre(points: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            return np.concatenate([c.project(points) / s[::-1] - 0.5 for c, s in zip(cameras, shapes, strict=True)], 1)

    if known := [camera.bounds for camera in cameras if camera.bounds is not None]:
        box = np.c_[np.max(known, 0)[:, 0], np.min(known, 0)[:, 1]]
    else:
        middle = least_squares(lambda point: off_centre(point[None])[0], np.zeros(3))
        box = middle.x[:, None] + np.outer(
            0.7 / np.maximum(abs(middle.jac).max(0), 0.3 * abs(middle.jac).max()), [-1, 1]
        )
    points = box_lattice(box, 31)
    seen = points[(abs(off_centre(points)) < 0.5).all(1)]
    if len(seen) < 10 or not np.ptp(seen, axis=0).all():
        raise InputError("the cameras see no volume in common: check that each has its own images and calibration")
    digits = 2 - int(np.floor(np.log10(np.ptp(seen, axis=0).min())))
    return np.quantile(seen, [0.02, 0.98], axis=0).T.round(digits)


def start_experiment(
    path: Path | str, images: Sequence[str] = (), calibrations: Sequence[Path | str] = (), unit: str = "mm"
) -> None:
    """Writes an experiment file for these cameras, with the volume that they all see; without any, a template."""
    path = Path(path)
    if path.exists():
        raise InputError(f"{path} exists, and is never replaced: choose another name")
    if len(images) != len(calibrations) or len(images) == 1:
        raise InputError(
            f"give --images and --calibrations for two or more cameras, not {len(images)} and {len(calibrations)}"
        )
    if images:
        cameras = [_camera(Path(own), unit) for own in calibrations]
        shapes = [
            c.image_shape or read_image(next(iter(find_frames(Path(), own).values()))).shape
            for c, own in zip(cameras, images, strict=True)
        ]
        bounds = common_volume(cameras, shapes)
        names = [
            [Path(os.path.relpath(own, path.parent)).as_posix() for own in pair]
            for pair in zip(images, calibrations, strict=True)
        ]
    else:
        bounds, names = np.tile([-10.0, 10.0], (3, 1)), [[f"cam{j}/*.tif", f"cam{j}.json"] for j in range(1, 5)]
    volume = VolumeTable(unit=unit, **dict(zip("xyz", bounds.tolist(), strict=True)))
    file = ExperimentFile(camera=[CameraTable(images=own, calibration=camera) for own, camera in names], volume=volume)
    with replacing(path) as partial:
        partial.write_text(experiment_text(file) + _ADVICE.format(name=path.name), encoding="utf-8")
