"""Markers from photographs of a target of any shape, and of boards that were moved by hand."""

import functools
import logging
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from aipr_jax.calibration.physical_fit import some_of
from aipr_jax.calibration.targets.boards import charuco_corners, checkerboard_corners, recognise_charuco
from aipr_jax.calibration.targets.bundle import adjust_bundle
from aipr_jax.calibration.targets.shaped import find_points, misplaced_pick, suits_mirror_image, views_from_picks
from aipr_jax.errors import InputError, naming
from aipr_jax.io.images import list_pages
from aipr_jax.io.markers import Markers
from aipr_jax.io.target_points import read_picks, read_target
from aipr_jax.piv.experiment.cameras import rough_cameras
from aipr_jax.piv.rig.photographs import Photographs, Sighting
from aipr_jax.reconstruction.cleaning import spread_over

log = logging.getLogger(__name__)

_MOST_POSES = 40  # of a longer series or a film; more add time and little else


def shaped_target(
    cameras: Sequence[Photographs], points: Sequence[Path], near: Sequence[Path], picks: Sequence[Path], unit: str
) -> list[Sighting]:
    """From one photograph a camera, the target's `points`, and either rough cameras `near` the true ones or `picks`."""
    if bool(near) == bool(picks) or len(points) not in (1, len(cameras)):
        raise InputError("give --points once or once per camera, and either --near with rough cameras or --picks")
    if several := [camera for camera in cameras if len(camera.paths) > 1]:
        raise InputError(f"{several[0].source}: --points takes one photograph a camera, not {len(several[0].paths)}")
    targets = [read_target(points[j % len(points)], unit) for j in range(len(cameras))]
    images = [camera.read(camera.paths[0]) for camera in cameras]
    rough = rough_cameras(near, unit, [image.shape for image in images]) if near else []
    picked, sightings = read_picks(picks, targets, unit) if picks else [], []
    for j, (camera, target, image) in enumerate(zip(cameras, targets, images, strict=True)):
        with naming(f"{camera.source} (camera {j + 1})"), np.errstate(all="ignore"):
            if rough:
                pixels = find_points(image, target.points, [view := rough[j].project(target.points)])
                if suits_mirror_image(image, target.points, view, pixels):
                    raise InputError("the rough camera suits its mirror image better: was the photograph flipped?")
            else:
                views = views_from_picks(target.points, picked[j].points, picked[j].pixels, image.shape)
                pixels = find_points(image, target.points, views, anchored=True)
                if (wrong := misplaced_pick(target.points, pixels, picked[j].points, picked[j].pixels)) is not None:
                    raise InputError(
                        f"the pick at {picked[j].pixels[wrong].tolist()} is not on the point that it names"
                    )
        found = np.isfinite(pixels).all(1)
        log.info("%s: found %d of the target's %d points", camera.source, found.sum(), len(found))
        sightings.append(Sighting(Markers(target.points[found], pixels[found]), image, np.ones(found.sum(), bool)))
    return sightings


def moved_board(cameras: Sequence[Photographs], squares: str, pitch: float, coded: bool) -> list[Sighting]:
    """A checkerboard, or a `coded` ChArUco board, of `squares` such as "10x8". The first pose gives the axes."""
    if (
        not (sides := re.fullmatch(r"\s*(\d{1,3})\s*[x×*, ]\s*(\d{1,3})\s*", squares.lower()))
        or min(map(int, sides.groups())) < 4
    ):
        raise InputError(f"{squares!r}: give the board's squares across and down, four or more each, such as 10x8")
    size = int(sides[1]), int(sides[2])
    pages = [[page for path in camera.paths for page in list_pages(path)] for camera in cameras]
    if len(counts := {len(own) for own in pages}) > 1:
        raise InputError(
            f"the cameras have {[len(own) for own in pages]} images: each needs one of every pose, in one order"
        )
    poses = spread_over(counts.pop(), _MOST_POSES)

    def image(j: int, pose: int) -> np.ndarray:
        return cameras[j].unmirrored(cameras[j].read(pages[j][pose]))

    find = functools.partial(checkerboard_corners, squares=size)
    if coded:
        with naming(cameras[0].source):
            board = recognise_charuco((image(0, poses[k]) for k in np.sort(some_of(len(poses), 8))), size)
        find = functools.partial(charuco_corners, board=board)
    views = [{pose: corners for pose in poses if (corners := find(image(j, pose)))} for j in range(len(cameras))]
    for camera, own in zip(cameras, views, strict=True):
        log.info("%s: found the board in %d of %d poses", camera.source, len(own), len(poses))
    shown = [image(j, min(own, default=0)) for j, own in enumerate(views)]
    bundle = adjust_bundle(views, [own.shape for own in shown], symmetric=not coded)
    log.info("x and y are the board's in %s, and z runs into it", pages[0][bundle.first])
    if bundle.astray:
        names = ", ".join(str(pages[j][pose]) for j, pose in bundle.astray)
        log.warning("left out, since the other cameras saw the board elsewhere: %s", names)
    return [
        Sighting(Markers(pitch * points, c.as_taken(pixels, picture)), c.unmirrored(picture), pose == min(own))
        for c, points, pixels, pose, picture, own in zip(cameras, *bundle[:3], shown, views, strict=True)
    ]
