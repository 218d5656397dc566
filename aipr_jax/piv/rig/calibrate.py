"""From photographs of a target, or from marker lists, to camera files."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from aipr_jax.calibration.markers import MarkerFit, surroundings
from aipr_jax.errors import InputError, naming
from aipr_jax.io.camera_files.own import write_camera
from aipr_jax.io.markers import Markers
from aipr_jax.io.tables import write_table
from aipr_jax.io.units import METRES, unit_name
from aipr_jax.piv.experiment.cameras import fit_markers, marker_lists
from aipr_jax.piv.rig.calibration_plots import draw_residuals
from aipr_jax.piv.rig.camera_checks import FittedCamera, crooked_planes, left_handed, mislabelled, wrong_scale
from aipr_jax.piv.rig.photographs import Photographs, Sighting, photograph_paths
from aipr_jax.piv.rig.plate_markers import flat_plate, two_level_plate
from aipr_jax.piv.rig.target_markers import moved_board, shaped_target

log = logging.getLogger(__name__)

Paths = Sequence[Path | str]
_ENDINGS = ".json", "_markers.csv", "_residuals.png"
# Each kind of target, by the option that names it, and the others that it takes.
_KINDS = {
    "points": {"near", "picks"},
    "charuco": {"pitch"},
    "checkerboard": {"pitch"},
    "step": {"pitch", "thickness", "depths"},
    "pitch": {"depths", "axes", "origins", "columns"},
    "columns": {"depths", "axes", "origins"},
}


@dataclass(frozen=True)
class Calibration:
    """One camera, as `calibrate` fitted and saved it."""

    path: Path  # the camera file
    fit: MarkerFit
    markers: Markers
    outliers: np.ndarray  # (n,) the markers that were left out


def calibrate(
    sources: Paths,
    out: Path | str,
    *,
    pitch: float | None = None,
    depths: Sequence[float] | None = None,
    unit: str = "mm",
    axes: Sequence[str] = (),
    origins: Sequence[Sequence[float]] | None = None,
    step: float | None = None,
    thickness: float | None = None,
    points: Paths | Path | str = (),
    near: Paths = (),
    picks: Paths | Path | str = (),
    checkerboard: str | None = None,
    charuco: str | None = None,
    crops: Sequence[Sequence[int]] = (),
    mirrored: Sequence[int] = (),
    columns: str | None = None,
    check: bool = True,
    overwrite: bool = False,
) -> list[Calibration]:
    """Writes cam1.json, cam1_markers.csv and cam1_residuals.png into `out`, and so on for each camera.

    Args:
        sources: per camera, a marker list, or an image, folder or pattern of photographs.
        out: the folder.
        pitch: between a plate's dots (on one level), or the side of a board's squares, in `unit`.
        depths: of each camera's images in the order of their names; read from the names if not given.
        unit: of length.
        axes: the ways that a flat plate's x and y run in the images, "right,up" by default: once, or for each camera.
        origins: (column, row) near one and the same dot of a flat plate: by rising depth, and camera after camera.
        step: between the levels of a two-level plate.
        thickness: of a two-sided plate, from ridge to ridge.
        points: the list of points of a target of any shape: one, or one for each camera.
        near: for each camera a rough one, to find those points by.
        picks: or else a list of a few picked points, or OpenPTV's man_ori.dat.
        checkerboard: its squares across and down, such as "10x7".
        charuco: the same, for a ChArUco board.
        crops: each camera's (row from, row to, column from, column to), for an image splitter.
        mirrored: the numbers, from 1, of cameras that look through a mirror.
        columns: names for the marker lists' columns.
        check: whether to refuse a target that seems mirrored, out of scale or out of line, or only to warn.
        overwrite: whether to replace an earlier calibration.
    """
    out, unit = Path(out), unit_name(unit)
    lists, starts, picked = (
        [Path(p) for p in ([own] if isinstance(own, Path | str) else own)] for own in (points, near, picks)
    )
    kind = _kind(
        points=lists, near=starts, picks=picked, charuco=charuco, checkerboard=checkerboard, step=step, pitch=pitch,
        thickness=thickness, depths=depths, axes=axes, origins=origins, columns=columns,
    )  # fmt: skip
    if unit not in METRES or len(axes) not in (0, 1, len(sources)) or len(crops) not in (0, len(sources)):
        raise InputError(
            f"--unit must be one of {', '.join(METRES)}; give --axes once or per camera, --crops per camera"
        )
    if not set(mirrored) <= set(range(1, len(sources) + 1)):
        raise InputError(f"--mirrored takes cameras' numbers, from 1 to {len(sources)}")
    cameras = [
        Photographs(str(source), photograph_paths(Path(source)), crops[j] if crops else None, j + 1 in mirrored)
        for j, source in enumerate(sources)
    ]
    inputs = {Path(path).resolve() for path in (*sources, *lists, *starts, *picked)}
    _check_out(out, len(cameras), inputs, overwrite)
    if kind not in ("pitch", "columns") and (lacking := [own.source for own in cameras if not own.paths]):
        raise InputError(f"{lacking[0]} is not an image, which --{kind} needs")
    if kind != "points" and any(own.paths for own in cameras) and not 0 < (pitch or 0) < np.inf:
        raise InputError("photographs need --pitch, the distance between dots or the side of a square; or --points")
    if kind == "points":
        sightings = shaped_target(cameras, lists, starts, picked, unit)
    elif charuco or checkerboard:
        sightings = moved_board(cameras, charuco or checkerboard or "", pitch or 0, coded=bool(charuco))
    elif step is not None:
        sightings = two_level_plate(cameras, pitch or 0, step, thickness, depths, unit, check)
    else:
        cameras, sightings = _plates_and_lists(cameras, pitch or 0, depths, unit, axes, origins or [], columns)
        _check_out(out, len(cameras), inputs, overwrite)
    results = _fit(cameras, sightings, out, in_one_piece=kind in ("points", "step"))
    _judge(cameras, sightings, results, kind, check, axes_stated=len(axes) > 1)
    for camera, sighting, result in zip(cameras, sightings, results, strict=True):
        _write(result, camera.source, sighting, unit)
    return results


def _kind(**options: object) -> str:
    given = {name for name, value in options.items() if value is not None and (np.ndim(value) == 0 or np.size(value))}  # type: ignore[arg-type]
    kind = next((name for name in _KINDS if name in given), "columns")
    if stray := sorted(given - {kind} - _KINDS[kind]):
        homes = " or ".join(f"--{name}" for name, takes in _KINDS.items() if stray[0] in takes and name != "columns")
        raise InputError(
            f"--{stray[0]} goes only with {homes}" if homes else f"give --{kind} or --{stray[0]}, not both"
        )
    return kind


def _check_out(out: Path, count: int, inputs: set[Path], overwrite: bool) -> None:
    for path in (out / f"cam{j}{ending}" for j in range(1, count + 1) for ending in _ENDINGS):
        if path.resolve() in inputs or (path.exists() and not overwrite):
            raise InputError(
                f"{path} exists: choose another --out" + ", or --overwrite" * (path.resolve() not in inputs)
            )


def _plates_and_lists(
    cameras: Sequence[Photographs],
    pitch: float,
    depths: Sequence[float] | None,
    unit: str,
    axes: Sequence[str],
    origins: Sequence[Sequence[float]],
    columns: str | None,
) -> tuple[list[Photographs], list[Sighting]]:
    """One of DaVis's mark tables stands for all its cameras."""
    if len(origins) not in (0, images := sum(len(camera.paths) for camera in cameras)):
        raise InputError(f"--origins gives {len(origins)} pixels for {images} images")
    found, near = [], iter(origins)
    for j, camera in enumerate(cameras):
        if camera.paths:
            ways = axes[j % len(axes)] if axes else "left,up" if camera.mirrored else "right,up"
            found.append((camera, flat_plate(camera, pitch, depths, unit, ways, near)))
        else:
            found += [(camera, Sighting(own)) for own in marker_lists(Path(camera.source), unit, columns)]
    return [camera for camera, _ in found], [sighting for _, sighting in found]


def _fit(
    cameras: Sequence[Photographs], sightings: Sequence[Sighting], out: Path, in_one_piece: bool
) -> list[Calibration]:
    """A target that is photographed `in_one_piece` is seldom as deep as the volume, and each camera sees only part."""
    everything, results = np.concatenate([own.markers.points for own in sightings]), []
    volume = surroundings(everything) if in_one_piece else None
    for j, (camera, own) in enumerate(zip(cameras, sightings, strict=True), 1):
        with naming(camera.source):
            fit, outliers = fit_markers(
                own.markers, camera.source, volume, None if own.image is None else own.image.shape
            )
        if in_one_piece:
            fit = replace(fit, bounds=np.c_[everything.min(0), everything.max(0)])
        results.append(Calibration(out / f"cam{j}.json", fit, own.markers, outliers))
    return results


def _judge(
    cameras: Sequence[Photographs],
    sightings: Sequence[Sighting],
    results: Sequence[Calibration],
    kind: str,
    check: bool,
    axes_stated: bool,
) -> None:
    fitted = [
        FittedCamera(
            c.source, r.fit, r.markers.take(~r.outliers), None if s.image is None else s.image.shape, c.mirrored
        )
        for c, s, r in zip(cameras, sightings, results, strict=True)
    ]
    (left, right), photographed = left_handed(fitted), [own for own in fitted if own.image_shape]
    doubts = list(crooked_planes(photographed)) if kind == "pitch" else []
    if left and right and photographed and not axes_stated:
        doubts.append(
            f"cameras {left} see the target mirrored, against {right}; name those that look through a mirror with "
            f"--mirrored, and check {'the picks' if kind == 'points' else 'the --axes of those that look from behind'}"
        )
    elif left:
        effect = "they differ from the others'" if right else "vorticity gets the opposite sign"
        log.warning("the axes are left-handed for camera %s, unless --mirrored, so %s; see --axes", left, effect)
    lengths = {"pitch": "--pitch and the depths", "step": "--pitch and --step"}
    if kind == "points":
        doubts += mislabelled(photographed)
    if photographed and kind in lengths and not doubts:
        doubts += wrong_scale(photographed, lengths[kind])
    if doubts and check:
        raise InputError(f"{doubts[0]}. If all is as stated, pass --no-check")
    for doubt in doubts:
        log.warning("%s", doubt)


def _write(result: Calibration, source: str, sighting: Sighting, unit: str) -> None:
    fit, markers, outliers = result.fit, result.markers, result.outliers
    table, picture = (result.path.with_name(result.path.stem + ending) for ending in _ENDINGS[1:])
    made = {
        "from": source,
        "model": fit.model,
        "markers": int((~outliers).sum()),
        "rms_pixels": round(fit.rms, 4),
        "held_out_rms_pixels": round(fit.held_out_rms, 4),
        "outliers": markers.points[outliers].tolist(),
    }
    shape = None if sighting.image is None else sighting.image.shape
    write_camera(result.path, fit.camera, unit=unit, bounds=fit.bounds, image_shape=shape, made=made)
    header = [*(f"{axis} [{unit}]" for axis in "XYZ"), "col", "row"]
    write_table(table, header, np.c_[markers.points, markers.pixels][~outliers].round(6).tolist())
    draw_residuals(picture, source, fit, sighting, outliers, unit)
