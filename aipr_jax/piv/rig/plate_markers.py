"""Markers from photographs of dot plates: a flat one at several depths, or one of two levels."""

import logging
import re
from collections.abc import Iterator, Sequence

import numpy as np

from aipr_jax.calibration.targets.flat import Dots, find_dots
from aipr_jax.calibration.targets.two_level import face_depths, find_face, looks_mirrored
from aipr_jax.errors import InputError, naming
from aipr_jax.io.markers import Markers
from aipr_jax.piv.rig.photographs import Photographs, Sighting, by_depth

log = logging.getLogger(__name__)

_DIRECTIONS = {"right": (1, 0), "left": (-1, 0), "down": (0, 1), "up": (0, -1)}


def _origin(dots: Dots, near: Sequence[float] | None) -> np.ndarray:
    if near is not None:
        distances = np.linalg.norm(dots.pixels - near, axis=1)
        if (nearest := np.sort(distances))[0] > nearest[1] / 2:
            raise InputError(f"no dot is plainly the nearest to the origin given, {tuple(near)}")
        return dots.indices[distances.argmin()]
    if dots.marked is None:
        raise InputError(
            f"found {len(dots.pixels)} dots, but not just one that is marked as the origin (larger, framed or "
            "missing): give --origins, the column and row of one and the same dot in each image"
        )
    return dots.marked


def _joined(planes: Sequence[Markers], first_image: np.ndarray) -> Sighting:
    points, pixels = np.concatenate([own.points for own in planes]), np.concatenate([own.pixels for own in planes])
    return Sighting(Markers(points, pixels), first_image, np.arange(len(points)) < len(planes[0].points))


def flat_plate(
    camera: Photographs,
    pitch: float,
    depths: Sequence[float] | None,
    unit: str,
    axes: str,
    origins: Iterator[Sequence[float]],
) -> Sighting:
    """A square grid of dots, moved to several depths.

    `axes` are the ways that x and y run in the images. `origins` yield a pixel near the origin's dot in each image, by
    rising depth; without them, the plate must mark it.
    """
    ways = [_DIRECTIONS.get(word, (0, 0)) for word in re.findall("[a-z]+", axes.lower())]
    if len(ways) != 2 or not np.linalg.det(ways):
        raise InputError(f"--axes {axes}: give the ways that x and y run in the image, such as right,up")
    if len(camera.paths) < 2:
        raise InputError(
            f"{camera.source}: a flat plate needs images at two depths or more, as a folder or quoted pattern. "
            "For one image, give the --step of a two-level plate, or the --points of another target"
        )
    paths, planes = by_depth(camera.paths, depths, unit), []
    log.info("%s: %s", camera.source, ", ".join(f"{path.name} at {depth:g}" for depth, path in paths.items()))
    for depth, path in paths.items():
        image = camera.read(path)
        with naming(path):
            dots = find_dots(image)
            steps = (dots.indices - _origin(dots, next(origins, None))) @ np.transpose(ways)
        planes.append(Markers(np.c_[pitch * steps, np.full(len(steps), depth)], dots.pixels))
    return _joined(planes, camera.read(paths[min(paths)]))


def two_level_plate(
    cameras: Sequence[Photographs],
    pitch: float,
    step: float,
    thickness: float | None,
    depths: Sequence[float] | None,
    unit: str,
    check: bool,
) -> list[Sighting]:
    """From one photograph a camera, or from several with the plate moved along its z."""
    if not 0 < step < pitch / 2 or (thickness is not None and not thickness > step):
        raise InputError("--step must lie between 0 and half the --pitch, and --thickness above it")
    paths = [by_depth(c.paths, depths, unit) if depths or c.paths[1:] else {0.0: c.paths[0]} for c in cameras]
    faces = []
    for j, (camera, own) in enumerate(zip(cameras, paths, strict=True), 1):
        for depth, path in own.items():
            image = camera.read(path)
            with naming(path):
                face = find_face(camera.unmirrored(image), step / pitch)
                if check and looks_mirrored(face):
                    raise InputError(
                        f"the plate is seen mirrored: {'leave out' if camera.mirrored else 'pass'} --mirrored {j}. "
                        "If it is of another make, whose triangle points the other way, pass --no-check"
                    )
            faces.append((j, depth, face._replace(pixels=camera.as_taken(face.pixels, image))))
    levels = face_depths([(j, face) for j, _, face in faces], step, thickness)
    planes: list[list[Markers]] = [[] for _ in cameras]
    for (j, depth, face), z in zip(faces, levels, strict=True):
        planes[j - 1].append(Markers(np.c_[pitch * face.places, depth + z], face.pixels))
        log.info("camera %d sees the levels z = %g and %g from %sz", j, *np.unique(depth + z), "+-"[face.facing < 0])
    return [_joined(own, c.read(p[min(p)])) for own, c, p in zip(planes, cameras, paths, strict=True)]
