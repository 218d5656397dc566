"""From a camera's calibration, of whatever kind, to the one camera model."""

import logging
from dataclasses import replace
from pathlib import Path

import numpy as np

from aipr_jax.calibration.approximation import approximate
from aipr_jax.calibration.markers import MarkerFit, fit_camera
from aipr_jax.errors import InputError, naming
from aipr_jax.io.camera_files import read_camera_file
from aipr_jax.io.camera_files.parts import CameraFile
from aipr_jax.io.markers import Markers, read_markers
from aipr_jax.io.units import unit_factor
from aipr_jax.piv.calibration_keys import CalibrationKeys

log = logging.getLogger(__name__)

WORST_MARKER_RMS = 5.0  # pixels
_WORST_APPROXIMATION = 0.1  # pixels


def read_calibration(
    path: Path,
    unit: str,
    columns: str | None = None,
    parameters: Path | None = None,
    addpar: Path | None = None,
    image_shape: tuple[int, ...] | None = None,
) -> CameraFile | Markers:
    """Whichever the file holds, in `unit`."""
    if (
        columns
        or (file := read_camera_file(path, parameters=parameters, addpar=addpar, image_shape=image_shape)) is None
    ):
        return read_markers(path, columns=columns, unit=unit)
    with naming(path):
        return _in_unit(file, unit)


def load_camera(
    path: Path | str,
    bounds: np.ndarray,
    *,
    unit: str = "mm",
    columns: str | None = None,
    parameters: Path | None = None,
    addpar: Path | None = None,
    image_shape: tuple[int, ...] | None = None,
) -> MarkerFit:
    """Reads a marker list or any supported camera file, for use within (3, 2) `bounds` in `unit`.

    The other arguments are the experiment file's keys of the same names, and the (rows, columns) of the images.
    """
    path, bounds = Path(path), np.asarray(bounds, float)
    file = read_calibration(path, unit, columns, parameters, addpar, image_shape)
    with naming(path):
        if isinstance(file, Markers):
            fit = fit_camera(file.points, file.pixels, bounds)
            check_fit(fit, file.points)
            log.info(
                "%s: %s from %d markers, residual %.3f pixels rms", path.name, fit.model, len(file.points), fit.rms
            )
            return fit
        fit = _from_file(file, bounds)
    if image_shape and file.image_shape and tuple(image_shape) != file.image_shape:
        log.warning("%s is for images of %s rows and columns, but these have %s", path, file.image_shape, image_shape)
    if file.camera is None:
        log.info("%s: %s, followed to %.4f pixels", path.name, fit.model, abs(fit.residuals).max())
    return fit


def camera_of(keys: CalibrationKeys, folder: Path, bounds: np.ndarray, unit: str, shape: tuple[int, ...]) -> MarkerFit:
    """`load_camera` for a [[camera]] block of the experiment file in `folder`."""
    parameters, addpar = (folder / name if name else None for name in (keys.parameters, keys.addpar))
    return load_camera(
        folder / keys.calibration,
        bounds,
        unit=unit,
        columns=keys.columns,
        parameters=parameters,
        addpar=addpar,
        image_shape=shape,
    )


def check_fit(fit: MarkerFit, points: np.ndarray) -> None:
    if not fit.rms <= WORST_MARKER_RMS:
        worst = points[np.linalg.norm(fit.residuals, axis=1).argmax()]
        raise InputError(
            f"no camera fits these markers ({fit.rms:.3g} pixels rms, worst at {worst.tolist()}); "
            "check the order of the columns, and for misplaced markers, which `aipr calibrate` names and leaves out"
        )


def _in_unit(file: CameraFile, unit: str) -> CameraFile:
    """The same camera for world points in another unit of length. One that names none is taken to be in this one."""
    if (factor := unit_factor(file.unit or unit, unit)) == 1:
        return file
    camera = file.camera and file.camera._replace(centre=file.camera.centre * factor, scale=file.camera.scale * factor)
    bounds = None if file.bounds is None else file.bounds * factor
    return replace(file, project=lambda points: file.project(points / factor), unit=unit, camera=camera, bounds=bounds)


def _from_file(file: CameraFile, bounds: np.ndarray) -> MarkerFit:
    if file.camera is not None and file.bounds is not None:
        if not np.isfinite(file.project(bounds.T)).all():
            raise InputError("the camera gives no pixels for the volume")
        return MarkerFit(file.camera, file.kind, np.zeros((1, 2)), 0.0, file.bounds)
    try:
        fit = approximate(file.project, bounds, file.kind, file.image_shape)
    except np.linalg.LinAlgError as error:
        raise InputError(f"its numbers describe no camera ({error})") from error
    if not (worst := abs(fit.residuals).max()) <= _WORST_APPROXIMATION:
        raise InputError(
            f"over this volume the camera bends too much to follow ({worst:.2g} pixels off): "
            "check the bounds and their unit, and keep them to the region that was calibrated"
        )
    return fit
