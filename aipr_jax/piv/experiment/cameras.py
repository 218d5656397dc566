"""From a camera's calibration, of whatever kind, to the one camera model."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from aipr_jax.calibration.approximation import TOLERABLE, approximate
from aipr_jax.calibration.markers import MarkerFit
from aipr_jax.calibration.outliers import fit_without_outliers
from aipr_jax.errors import InputError, naming
from aipr_jax.io.camera_files import camera_numbers, read_camera_file, read_mark_table
from aipr_jax.io.camera_files.parts import CameraFile
from aipr_jax.io.markers import Markers, read_markers
from aipr_jax.io.units import unit_factor
from aipr_jax.piv.experiment.calibration_keys import CalibrationKeys

log = logging.getLogger(__name__)

WORST_MARKER_RMS = 5.0  # pixels
_NAMED = 3  # of the markers that are left out


def read_calibration(path: Path, unit: str, columns: str | None = None, **options: Any) -> CameraFile | Markers:
    """Whichever the file holds, in `unit`. The `options` are `read_camera_file`'s."""
    if marks := read_mark_table(path, options.get("camera_number")):
        with naming(path):
            return Markers(marks.points * unit_factor("mm", unit), marks.pixels)
    if columns or (file := read_camera_file(path, **options)) is None:
        return read_markers(path, columns=columns, unit=unit)
    with naming(path):
        return _in_unit(file, unit)


def marker_lists(path: Path, unit: str, columns: str | None) -> list[Markers]:
    """The one in a file, or every camera's in one of DaVis's mark tables."""
    lists = [read_calibration(path, unit, columns, camera_number=number) for _, number in numbered([path])]
    if not (markers := [own for own in lists if isinstance(own, Markers)]):
        raise InputError(f"{path} is a camera already: give it to `aipr init`, or as --near")
    return markers


def numbered(paths: Sequence[Path]) -> list[tuple[Path, int | None]]:
    """Each camera's file and its number there. A file of several stands for them all, however often it is given."""
    cameras: list[tuple[Path, int | None]] = []
    for j, path in enumerate(paths):
        numbers = camera_numbers(path)
        if len(numbers) < 2:
            cameras.append((path, None))
        elif path not in paths[:j]:
            cameras += [(path, number) for number in numbers]
    return cameras


def load_camera(
    path: Path | str,
    bounds: np.ndarray,
    *,
    unit: str = "mm",
    columns: str | None = None,
    image_shape: tuple[int, ...] | None = None,
    **options: Any,
) -> MarkerFit:
    """Reads a marker list or any supported camera file, for use within (3, 2) `bounds` in `unit`.

    `image_shape` is the images' (rows, columns). `columns` is as for `read_markers`, and the `options` are those of
    `read_camera_file`: `parameters`, `addpar`, `old_scx`, `camera_number` and `dlt_origin`.
    """
    path, bounds, image_shape = Path(path), np.asarray(bounds, float), image_shape or None
    file = read_calibration(path, unit, columns, image_shape=image_shape, **options)
    with naming(path):
        if isinstance(file, Markers):
            fit, _ = fit_markers(file, path, bounds, image_shape)
            log.info(
                "%s: %s from %d markers, residual %.3f pixels rms", path.name, fit.model, len(fit.residuals), fit.rms
            )
            return fit
        fit = _from_file(file, bounds)
    if image_shape and file.image_shape and tuple(image_shape) != file.image_shape:
        log.warning("%s is for images of %s rows and columns, but these have %s", path, file.image_shape, image_shape)
    if file.camera is None:
        log.info("%s: %s, followed to %.4f pixels", path.name, fit.model, abs(fit.residuals).max())
    return fit


def _options(keys: CalibrationKeys, folder: Path) -> dict[str, Any]:
    options = {name: getattr(keys, name) for name in CalibrationKeys.model_fields if name != "calibration"}
    return options | {name: folder / options[name] for name in ("parameters", "addpar") if options[name]}


def camera_of(keys: CalibrationKeys, folder: Path, bounds: np.ndarray, unit: str, shape: tuple[int, ...]) -> MarkerFit:
    """`load_camera` for a [[camera]] block of the experiment file in `folder`."""
    return load_camera(folder / keys.calibration, bounds, unit=unit, image_shape=shape, **_options(keys, folder))


def camera_anywhere(keys: CalibrationKeys, folder: Path, unit: str, shape: tuple[int, ...]) -> CameraFile:
    """The same before the volume is known."""
    path = folder / keys.calibration
    if not isinstance(file := read_calibration(path, unit, image_shape=shape, **_options(keys, folder)), Markers):
        return file
    with naming(path):
        fit, _ = fit_without_outliers(file.points, file.pixels, None, shape)
    return CameraFile(fit.model, fit.camera.project, bounds=fit.bounds)


def rough_cameras(paths: Sequence[Path], unit: str, shapes: Sequence[tuple[int, ...]]) -> list[CameraFile]:
    """Those that --near names, for images of those shapes."""
    if len(cameras := numbered(paths)) != len(shapes):
        raise InputError(f"--near gives {len(cameras)} cameras for {len(shapes)} photographs")
    keys = [
        CalibrationKeys(calibration=str(path), camera_number=number, old_scx=False if path.suffix == ".ori" else None)
        for path, number in cameras
    ]
    return [camera_anywhere(own, Path(), unit, shape) for own, shape in zip(keys, shapes, strict=True)]


def fit_markers(
    markers: Markers, source: object, volume: np.ndarray | None, image_shape: tuple[int, ...] | None
) -> tuple[MarkerFit, np.ndarray]:
    """`fit_without_outliers`, which names those in a warning, and refuses markers that no camera fits."""
    fit, outliers = fit_without_outliers(markers.points, markers.pixels, volume, image_shape)
    miss = np.linalg.norm(markers.pixels - fit.camera.project(markers.points), axis=1)
    worst = [f"{markers.points[i].round(6).tolist()} by {miss[i]:.1f}" for i in np.argsort(-miss)[:_NAMED]]
    if not fit.rms <= WORST_MARKER_RMS:
        raise InputError(
            f"no camera fits these markers ({fit.rms:.3g} pixels rms; {worst[0]}); "
            "check the order of a list's columns, or each image's depth and origin"
        )
    if count := int(outliers.sum()):
        named = ", ".join(worst[:count]) + ", ..." * (count > _NAMED)
        log.warning(
            "%s: left out %d of %d markers, which miss the camera (in pixels): %s", source, count, len(miss), named
        )
    return fit, outliers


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
    if not (worst := abs(fit.residuals).max()) <= TOLERABLE:
        raise InputError(
            f"over this volume the camera bends too much to follow ({worst:.2g} pixels off): "
            "check the bounds and their unit, and keep them to the region that was calibrated"
        )
    return fit if file.bounds is None else replace(fit, bounds=file.bounds)
