"""The subcommands that set a rig up."""

import math
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from aipr_jax.cli.options import frame_slice
from aipr_jax.cli.terminal import keep_compilations
from aipr_jax.errors import InputError
from aipr_jax.reconstruction.settings import DEFAULT_METHOD, Method

_MANY = Parameter(consume_multiple=True, negative=())


def _rows(option: str, words: list[str] | None, form: str) -> list[list[float]]:
    """Words such as 1,2 as rows of numbers."""
    try:
        rows = [[float(number) for number in word.split(",")] for word in words or []]
    except ValueError:
        rows = [[]]
    if any(len(row) != len(form.split(",")) or not all(map(math.isfinite, row)) for row in rows):
        raise InputError(f"--{option} {' '.join(words or [])}: expected {form} for each")
    return rows


def calibrate(
    *cameras: Path,
    out: Path,
    pitch: float | None = None,
    depths: Annotated[list[float] | None, _MANY] = None,
    unit: str = "mm",
    axes: Annotated[list[str] | None, _MANY] = None,
    origins: Annotated[list[str] | None, _MANY] = None,
    step: float | None = None,
    thickness: float | None = None,
    points: Annotated[list[Path] | None, _MANY] = None,
    near: Annotated[list[Path] | None, _MANY] = None,
    picks: Annotated[list[Path] | None, _MANY] = None,
    checkerboard: str | None = None,
    charuco: str | None = None,
    crops: Annotated[list[str] | None, _MANY] = None,
    mirrored: Annotated[list[int] | None, _MANY] = None,
    columns: str | None = None,
    check: bool = True,
    overwrite: bool = False,
) -> None:
    """Make camera files from photographs of a plate, a board or any other target, or from marker lists.

    Args:
        cameras: For each camera, an image, folder or quoted pattern of photographs, or a marker list.
        out: Folder for cam1.json, its markers and a picture of them; then cam2, and so on.
        pitch: Distance between a plate's dots (on one level), or the side of a board's squares.
        depths: Of each camera's images, in the order of their names; read from names such as z=-6.tif if not given.
        unit: Of length.
        axes: The ways that a flat plate's x and y run in the images; right,up if not given. Once, or for each camera.
        origins: If a flat plate marks no origin: column,row near one and the same dot, for every image, by rising
            depth, and camera after camera.
        step: For a two-level plate: the depth between its levels.
        thickness: For a two-level plate that is seen from both sides: from ridge to ridge.
        points: For a target of any shape: the list of its points, X Y Z or id X Y Z. Once, or for each camera.
        near: With --points: a rough camera file for each camera.
        picks: With --points: a table of camera,id,col,row with four or more points a camera, or OpenPTV's man_ori.dat.
        checkerboard: For a checkerboard moved by hand: its squares across and down, such as 10x7.
        charuco: The same for a ChArUco board.
        crops: For an image splitter: top,bottom,left,right of each camera's view.
        mirrored: The numbers, from 1, of cameras that look through a mirror.
        columns: Names for the marker lists' columns, such as "col row X Y Z".
        check: Refuse a target that seems mirrored, out of scale or out of line.
        overwrite: Replace an earlier calibration.
    """
    if not cameras:
        raise InputError("give each camera's target images or marker list")
    pixels, views = _rows("origins", origins, "column,row"), _rows("crops", crops, "top,bottom,left,right")
    from aipr_jax.piv.rig.calibrate import calibrate

    results = calibrate(
        cameras,
        out,
        pitch=pitch,
        depths=depths,
        unit=unit,
        axes=axes or (),
        origins=pixels,
        step=step,
        thickness=thickness,
        points=points or (),
        near=near or (),
        picks=picks or (),
        checkerboard=checkerboard,
        charuco=charuco,
        crops=[list(map(int, view)) for view in views],
        mirrored=mirrored or (),
        columns=columns,
        check=check,
        overwrite=overwrite,
    )
    for result in results:
        fit = result.fit
        print(
            f"{result.path}: {fit.model} from {len(fit.residuals)} markers, residual {fit.rms:.3f} pixels rms "
            f"({fit.held_out_rms:.3f} held out), {result.outliers.sum()} outliers"
        )


def selfcal(experiment: Path, *, out: Path, frames: str = ":", overwrite: bool = False) -> None:
    """Correct the cameras on the particle images, for errors of up to about 5 pixels.

    Args:
        experiment: The experiment file. It and its cameras stay as they are.
        out: Folder for the new experiment.toml, its cameras and a picture of the disparity.
        frames: Places in the sequence to draw on, as A:B.
        overwrite: Replace an earlier self-calibration.
    """
    selection = frame_slice(frames)
    keep_compilations()
    from aipr_jax.piv.rig.selfcal import median_disparity, selfcal

    result = selfcal(experiment, out, frames=selection, overwrite=overwrite)
    print(
        f"On frames that it did not fit, all cameras agree on {len(result.points):,} particles "
        f"(before: {result.matches_before:,}; by chance: {result.matches_by_chance:,})"
    )
    for j, pair in enumerate(zip(median_disparity(result.before), median_disparity(result.after), strict=True), 1):
        print("camera {}: median disparity from {:.2f} to {:.2f} pixels".format(j, *pair))
    print(f"Picture: {out / 'disparity.png'}\nNext: aipr reconstruct {out / 'experiment.toml'} --out DIR")


def init(
    experiment: Path = Path("experiment.toml"),
    *,
    images: Annotated[list[str] | None, _MANY] = None,
    calibrations: Annotated[list[Path] | None, _MANY] = None,
    project: Path | None = None,
    unit: str = "mm",
) -> None:
    """Write a starting experiment file, with the volume where the particles are; without cameras, a template.

    Args:
        experiment: The file to write; or a project's folder, to write experiment.toml into.
        images: For each camera, a quoted pattern or one multi-frame file.
        calibrations: For each camera, a camera file or marker list; or one file that holds all cameras.
        project: In place of those: an OpenPTV folder, a DaVis project, or one of its recordings.
        unit: Of length.
    """
    from aipr_jax.piv.rig.starter import start_experiment

    keep_compilations()
    experiment = start_experiment(experiment, images or [], calibrations or [], unit, project)
    print(f"Edit {experiment}, then run: aipr check {experiment}")


def check(experiment: Path, *, out: Path | None = None, method: Method = DEFAULT_METHOD, volume: bool = True) -> None:
    """Look an experiment over before a long run: frames, views, camera agreement, seeding, time and memory.

    Args:
        experiment: The experiment file.
        out: The picture; the experiment's name with _check.png, in the current folder, if not given.
        method: The one to try on a frame.
        volume: As for reconstruct.
    """
    keep_compilations()
    from aipr_jax.piv.check import check_experiment

    for line in check_experiment(experiment, out or f"{experiment.stem}_check.png", method=method, volume=volume):
        print(line, flush=True)
