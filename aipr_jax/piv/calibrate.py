"""From target images or marker lists to camera files."""

import contextlib
import glob
import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from aipr_jax.calibration.markers import MarkerFit
from aipr_jax.calibration.outliers import fit_without_outliers
from aipr_jax.calibration.target import Dots, find_dots
from aipr_jax.errors import InputError, naming
from aipr_jax.io.camera_files.own import write_camera
from aipr_jax.io.folders import find_images, natural_order
from aipr_jax.io.images import looks_like_image, read_image
from aipr_jax.io.markers import Markers, read_markers
from aipr_jax.io.tables import write_table
from aipr_jax.io.units import METRES, unit_factor, unit_name
from aipr_jax.piv.calibration_plots import draw_residuals
from aipr_jax.piv.cameras import check_fit

log = logging.getLogger(__name__)

_DIRECTIONS = {"right": (1, 0), "left": (-1, 0), "down": (0, 1), "up": (0, -1)}
_NUMBER = r"(?:(?<![a-y\d])(-|m|minus|neg)|[+p]?)(\d+(?:[.,p]\d+)?)"


@dataclass(frozen=True)
class Calibration:
    path: Path  # the camera file
    fit: MarkerFit
    markers: Markers
    outliers: np.ndarray  # (n,) the markers that were left out


def depth_in_name(path: Path, unit: str) -> float:
    """From a name such as -6mm_cam0.tif, z=+2.5.png or cam1_zm3.tif."""
    name = path.stem.lower().replace("−", "-")
    found = re.findall(_NUMBER + r"[ _]?(mm|cm|um|µm)(?![a-z])", name) or [
        (*parts, unit) for parts in re.findall(r"(?<![a-z])z[ _=]?" + _NUMBER, name)
    ]
    if len(found) != 1 or re.search(r"[a-y\d]-\d[\d.,p]*[ _]?(mm|cm|um|µm)", name):  # is that a dash or a minus?
        raise InputError(f"{path}: cannot tell the depth from its name; name it like z=-6.tif, or give --depths")
    minus, digits, own = found[0]
    return float(re.sub("[,p]", ".", digits)) * (-1 if minus else 1) * unit_factor(own, unit)


def _depths(images: Sequence[Path], given: Sequence[float] | None, unit: str) -> Sequence[float]:
    """Where the names state the very depths that were given, they also say which is which."""
    try:
        named = [depth_in_name(path, unit) for path in images]
    except InputError:
        if not given:
            raise
        named = []
    depths = given if given and sorted(given) != sorted(named) else named
    if len(set(depths)) != len(images) or len(depths) != len(images):
        raise InputError(f"{images[0].parent}: {len(images)} images need as many different depths, not {list(depths)}")
    return depths


def _origin(dots: Dots, near: Sequence[float] | None) -> np.ndarray:
    if near is not None:
        distances = np.linalg.norm(dots.pixels - near, axis=1)
        if (nearest := np.sort(distances))[0] > nearest[1] / 2:
            raise InputError(f"no dot is plainly the nearest to the origin given, {tuple(near)}")
        return dots.indices[distances.argmin()]
    if dots.marked is None:
        raise InputError(
            f"found {len(dots.pixels)} dots, but none that is marked as the origin (framed, larger or missing): "
            "give --origins, the column and row of one and the same dot in each image"
        )
    return dots.marked


def target_markers(
    images: Sequence[Path],
    depths: Sequence[float],
    pitch: float,
    axes: str = "right,up",
    origins: Sequence[Sequence[float]] | None = None,
) -> Markers:
    """The dots of one camera's images of a flat target with a square grid, moved to those `depths`.

    `axes` are the ways that x and y run in the images. `origins` are a pixel near the origin's dot in each image;
    without them, the target must mark it.
    """
    ways = [_DIRECTIONS.get(word, (0, 0)) for word in re.findall("[a-z]+", axes.lower())]
    if len(ways) != 2 or not np.linalg.det(ways):
        raise InputError(f"--axes {axes}: give the ways that x and y run in the image, such as right,up")
    points, pixels = [], []
    for i, (path, depth) in enumerate(zip(images, depths, strict=True)):
        image = read_image(path)
        with naming(path):
            dots = find_dots(image)
            steps = (dots.indices - _origin(dots, origins[i] if origins else None)) @ np.transpose(ways)
        points.append(np.c_[pitch * steps, np.full(len(steps), depth)])
        pixels.append(dots.pixels)
    return Markers(np.concatenate(points), np.concatenate(pixels))


def _target_images(source: Path) -> list[Path]:
    """By rising depth where their names give it, and else in natural order. Empty for a marker list."""
    if source.is_file() and not looks_like_image(source):
        return []
    paths = find_images(source) if source.is_dir() else sorted(map(Path, glob.glob(str(source))), key=natural_order)  # noqa: PTH207
    if len(paths) < 2:
        raise InputError(
            f"{source}: found {len(paths)} images. Give each camera as a marker list, or as a folder or quoted pattern "
            "of target images at two depths or more"
        )
    with contextlib.suppress(InputError):
        return sorted(paths, key=lambda path: depth_in_name(path, "mm"))
    return paths


def calibrate(
    sources: Sequence[Path | str],
    out: Path | str,
    *,
    pitch: float | None = None,
    depths: Sequence[float] | None = None,
    unit: str = "mm",
    axes: Sequence[str] = ("right,up",),
    origins: Sequence[Sequence[float]] | None = None,
    columns: str | None = None,
    overwrite: bool = False,
) -> list[Calibration]:
    """Writes cam1.json, cam1_markers.csv and cam1_residuals.png into `out`, and so on for each source.

    Args:
        sources: per camera, a marker list, or a folder or pattern of target images.
        out: the folder.
        pitch: between the target's dots, in `unit`.
        depths: of each camera's images in the order of their names; read from the names if not given.
        unit: of length.
        axes: the ways that x and y run in the images: once for all cameras, or once for each.
        origins: (column, row) near one and the same dot, for every image of every camera in turn.
        columns: names for the marker lists' columns.
        overwrite: whether to replace an earlier calibration.
    """
    out, unit, images = Path(out), unit_name(unit), [_target_images(Path(source)) for source in sources]
    paths = [
        [out / f"cam{j}{end}" for end in (".json", "_markers.csv", "_residuals.png")]
        for j in range(1, len(sources) + 1)
    ]
    inputs = {Path(source).resolve() for source in sources}
    if taken := [p for own in paths for p in own if p.resolve() in inputs or (p.exists() and not overwrite)]:
        raise InputError(
            f"{taken[0]} exists: choose another --out" + ", or --overwrite" * (taken[0].resolve() not in inputs)
        )
    if unit not in METRES or len(axes) not in (1, len(sources)):
        raise InputError(f"--unit must be one of {', '.join(METRES)}, and --axes given once or once per camera")
    if any(images) and not (pitch and pitch > 0):
        raise InputError("target images need --pitch, the distance between their dots")
    if origins and len(origins) != sum(map(len, images)):
        raise InputError(f"--origins gives {len(origins)} pixels for {sum(map(len, images))} images")
    results = []
    for j, (source, own) in enumerate(zip(sources, images, strict=True)):
        if not own:
            markers = read_markers(source, columns=columns, unit=unit)
        else:
            planes = _depths(own, depths, unit)
            log.info("%s: %s", source, ", ".join(f"{p.name} at {z:g}" for p, z in zip(own, planes, strict=True)))
            near = origins and origins[sum(map(len, images[:j])) :][: len(own)]
            markers = target_markers(own, planes, pitch or 0, axes[j % len(axes)], near)
        results.append(_fit(source, markers, paths[j][0]))
    _check_handedness(results)
    for result, source, own, (_, table, picture) in zip(results, sources, images, paths, strict=True):
        _write(result, str(source), unit, read_image(own[0]).shape if own else None, table, picture)
    return results


def _fit(source: Path | str, markers: Markers, path: Path) -> Calibration:
    with naming(source):
        fit, outliers = fit_without_outliers(markers.points, markers.pixels)
        check_fit(fit, markers.points[~outliers])
    miss = np.linalg.norm(markers.pixels - fit.camera.project(markers.points), axis=1)
    for i in np.flatnonzero(outliers)[:20]:
        log.warning("%s: left out the marker at %s, %.1f pixels off", source, markers.points[i].tolist(), miss[i])
    return Calibration(path, fit, markers, outliers)


def _check_handedness(results: Sequence[Calibration]) -> None:
    """A real camera's column, row and distance form a right-handed set, and perspective shows which way is further."""
    cameras = {j: r.fit.camera for j, r in enumerate(results, 1) if np.linalg.norm(r.fit.camera.denominator) > 2e-3}
    if left := [j for j, c in cameras.items() if np.linalg.det([*c.jacobian(c.centre), c.denominator / c.scale]) < 0]:
        effect = "vorticity gets the opposite sign" if len(left) == len(cameras) else "they differ from the others'"
        log.warning("the axes are left-handed for camera %s, unless seen in a mirror, so %s; see --axes", left, effect)


def _write(
    result: Calibration, source: str, unit: str, shape: tuple[int, ...] | None, table: Path, picture: Path
) -> None:
    fit, markers, outliers = result.fit, result.markers, result.outliers
    made = {
        "from": source,
        "model": fit.model,
        "markers": int((~outliers).sum()),
        "rms_pixels": round(fit.rms, 4),
        "held_out_rms_pixels": round(fit.held_out_rms, 4),
        "outliers": markers.points[outliers].tolist(),
    }
    write_camera(result.path, fit.camera, unit=unit, bounds=fit.bounds, image_shape=shape, made=made)
    header = [*(f"{axis} [{unit}]" for axis in "XYZ"), "col", "row"]
    write_table(table, header, np.c_[markers.points, markers.pixels][~outliers].round(6).tolist())
    draw_residuals(picture, source, fit, markers, outliers, unit)
