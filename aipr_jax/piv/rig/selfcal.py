"""From an experiment whose cameras disagree to one whose cameras agree."""

import glob
import os
from pathlib import Path

import numpy as np

from aipr_jax.calibration.self_calibration import SelfCalibration
from aipr_jax.errors import InputError, naming
from aipr_jax.io.atomic import check_writable, write_json
from aipr_jax.io.camera_files.own import write_camera
from aipr_jax.piv.experiment.experiment import Experiment, load_experiment
from aipr_jax.piv.experiment.schema import ExperimentFile, write_experiment_file
from aipr_jax.piv.rig.calibration_plots import draw_disparity
from aipr_jax.piv.rig.camera_correction import correct_cameras
from aipr_jax.reconstruction.survey import check_coverage

FORMAT_VERSION = 1


def _check_out(experiment: Experiment, out: Path, names: list[str], overwrite: bool) -> None:
    inputs = experiment.inputs()
    for path in (out / name for name in names):
        if path.resolve() in inputs:
            raise InputError(f"{path} is an input, and is never replaced: choose another --out")
        if path.exists() and not overwrite:
            raise InputError(f"{path} exists: choose another --out, or pass --overwrite")
    check_writable(out / names[0])


def _moved(file: ExperimentFile, folder: Path, out: Path, calibrations: list[str]) -> ExperimentFile:
    """With those calibrations, and the same images, masks and solids as seen from `out`."""
    way, cameras = way_to(folder, out), []
    for table, calibration in zip(file.camera, calibrations, strict=True):
        images = (way if (folder / table.images).is_file() else Path(glob.escape(str(way)))) / table.images
        paths = {"images": images.as_posix(), "mask": table.mask and (way / table.mask).as_posix()}
        cameras.append(table.recalibrated(calibration).model_copy(update=paths))
    solids = [own.model_copy(update={"file": own.file and (way / own.file).as_posix()}) for own in file.solid]
    return file.model_copy(update={"camera": cameras, "solid": tuple(solids)})


def way_to(path: Path, start: Path) -> Path:
    """Relative to the folder `start`, unless it is on another drive."""
    path, start = path.resolve(), start.resolve()
    return Path(os.path.relpath(path, start)) if path.drive == start.drive else path


def median_disparity(disparity: np.ndarray) -> list[float]:
    """Per camera, in pixels, from (n, cameras, 2)."""
    return np.median(np.linalg.norm(disparity, axis=2), axis=0).round(3).tolist()


def selfcal(
    experiment: Experiment | Path | str, out: Path | str, *, frames: slice = slice(None), overwrite: bool = False
) -> SelfCalibration:
    """Corrects an experiment's cameras on its own particle images, and writes `out`/experiment.toml, ready to use.

    Beside it go the cameras, disparity.png and selfcal.json. A quarter of the frames only judge the result.
    """
    experiment, out = load_experiment(experiment), Path(out)
    names = [f"cam{j}.json" for j in range(1, len(experiment.fits) + 1)]
    _check_out(experiment, out, [*names, "experiment.toml", "selfcal.json", "disparity.png"], overwrite)
    selected, grid, unit = experiment.select(frames), experiment.grid, experiment.file.volume.unit
    with naming(experiment.path):
        check_coverage(experiment.cameras, grid, experiment.valid)
        result, fitting, judging = correct_cameras(experiment, selected)
    before, after = median_disparity(result.before), median_disparity(result.after)
    for j, (name, table) in enumerate(zip(names, experiment.file.camera, strict=True)):
        made = {"from": table.calibration, "by": "selfcal", "disparity_before": before[j], "disparity_after": after[j]}
        write_camera(out / name, result.cameras[j], unit=unit, bounds=grid.bounds, image_shape=None, made=made)
    draw_disparity(out / "disparity.png", result, grid, unit)
    counts = {"before": result.matches_before, "after": len(result.points), "by_chance": result.matches_by_chance}
    summary = {"fitted_frames": fitting, "judged_frames": judging, "degree": result.degree, "matches": counts}
    write_json(
        out / "selfcal.json",
        {"format_version": FORMAT_VERSION, **summary, "disparity_pixels": {"before": before, "after": after}},
    )
    volume = experiment.file.volume.model_copy(update={"voxel_size": grid.voxel_size})
    file = _moved(experiment.file, experiment.path.parent, out, names)
    write_experiment_file(out / "experiment.toml", file.model_copy(update={"volume": volume}))
    return result
