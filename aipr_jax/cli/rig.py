"""The subcommands that set a rig up."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from aipr_jax.cli.options import frame_slice
from aipr_jax.cli.terminal import keep_compilations
from aipr_jax.errors import InputError
from aipr_jax.piv.settings import DEFAULT_METHOD, Method

_MANY = Parameter(consume_multiple=True, negative=())


def calibrate(
    *cameras: Path,
    out: Path,
    pitch: float | None = None,
    depths: Annotated[list[float] | None, _MANY] = None,
    unit: str = "mm",
    axes: Annotated[list[str] | None, _MANY] = None,
    origins: Annotated[list[str] | None, _MANY] = None,
    columns: str | None = None,
    overwrite: bool = False,
) -> None:
    """Make camera files from images of a dot target, or from marker lists.

    Args:
        cameras: For each camera, a folder or quoted pattern of target images, or a marker list.
        out: Folder for cam1.json, its markers and a picture of its residuals; then cam2, and so on.
        pitch: Distance between the target's dots.
        depths: Of each camera's images, in the order of their names; read from names such as z=-6.tif if not given.
        unit: Of length.
        axes: The ways that x and y run in the images; right,up if not given. Once for all cameras, or once for each.
        origins: If the target marks no origin: column,row near one and the same dot, for every image, by rising depth
            (or by name, where names give none), and camera after camera.
        columns: Names for the marker lists' columns, such as "col row X Y Z".
        overwrite: Replace an earlier calibration.
    """
    if not cameras:
        raise InputError("give each camera's target images or marker list")
    try:
        near = [(float(column), float(row)) for column, row in (pixel.split(",") for pixel in origins or [])]
    except ValueError as error:
        raise InputError(f"--origins {' '.join(origins or [])}: expected column,row for each image") from error
    from aipr_jax.piv.calibrate import calibrate

    results = calibrate(
        cameras,
        out,
        pitch=pitch,
        depths=depths,
        unit=unit,
        axes=axes or ["right,up"],
        origins=near,
        columns=columns,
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
    from aipr_jax.piv.selfcal import median_disparity, selfcal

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
    unit: str = "mm",
) -> None:
    """Write a starting experiment file: for your cameras and the volume that they all see, or else a template.

    Args:
        experiment: The file to write.
        images: For each camera, a quoted pattern or one multi-frame file.
        calibrations: For each camera, a camera file or marker list.
        unit: Of length.
    """
    from aipr_jax.piv.starter import start_experiment

    start_experiment(experiment, images or [], calibrations or [], unit)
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
