"""Training scenes that imitate a user's own rig, as measured on their images."""

from pathlib import Path

import numpy as np

from aipr_jax.geometry.camera import Camera
from aipr_jax.geometry.grid import Grid
from aipr_jax.geometry.rays import across, depth_axes, pixels_per_voxel
from aipr_jax.learned.recipes import FIELD, Recipe, Setup
from aipr_jax.piv.experiment.experiment import Experiment, load_experiment
from aipr_jax.reconstruction.survey import check_agreement, survey_rig
from aipr_jax.synthetic.scenes import Conditions

_PEAK = 800.0  # counts of the brightest particle
_DIMMEST = 0.35
_TYPICAL = 0.78  # mean cube over mean square of brightness from there to 1, which is what `measure_spots` finds


def rig_recipe(experiment: Experiment | Path | str) -> Recipe:
    """Columns of the experiment's volume at random places, through its cameras.

    Seeding, each camera's spot widths, noise and saturation are measured on some of its frames. The spread of the
    particles' brightness and size is not, and is drawn from a wide range.
    """
    experiment = load_experiment(experiment)
    cameras, grid = experiment.cameras, experiment.grid
    survey = survey_rig(experiment.sample().frames, cameras, grid, experiment.valid)
    check_agreement(survey.agreement)
    lit, centre, spots = grid.widened(survey.lit_depth), grid.bounds.mean(1), survey.spots
    depth_axis, counts = depth_axes(cameras, centre)[0], lit.counts.copy()
    sides = across(depth_axis)
    counts[sides] = np.minimum(counts[sides], FIELD.shape[-1])
    shape, spare = tuple(counts[::-1].tolist()), lit.counts - counts

    def column(corner: np.ndarray) -> Grid:
        return Grid(shape, tuple(lit.to_world(corner).tolist()), grid.voxel_size)

    outlines = np.array([[c.project(column(spare * end).lattice(3)) for c in cameras] for end in (0, 0.5, 1)])
    columns, rows = (np.ceil((np.ptp(outlines, axis=2).max((0, 1)) + 16) / 32) * 32).astype(int).tolist()
    sigma, ppp = float(spots.sigma.mean()), float(spots.ppp.mean())
    if not survey.lit_sides.any():  # the images thin out towards their edges, and a field's ppp is that of the middle
        area = np.mean([abs(np.linalg.det(camera.jacobian(centre)[:, sides])) for camera in cameras])
        ppp = max(ppp, float(1.1 * spots.number.mean() / (area * np.ptp(lit.bounds[sides], axis=1).prod())))
    typical = survey.levels.peak * spots.peak
    noise = float(np.mean(survey.levels.noise / typical)) * _TYPICAL  # of the brightest particle
    ceiling = float(np.min(survey.levels.ceiling / typical)) * _TYPICAL * _PEAK

    def centred(camera: Camera, field: Grid) -> Camera:
        return camera.shifted(np.array([columns - 1, rows - 1]) / 2 - camera.project(field.bounds.mean(1)))

    def draw(rng: np.random.Generator) -> Setup:
        field, seeding = column(rng.integers(spare + 1)), ppp * rng.uniform(0.8, 1.25)
        image_std = sigma * np.sqrt(np.pi * seeding * (1 + _DIMMEST + _DIMMEST**2) / 3)
        conditions = Conditions(
            ppp=seeding,
            sigma=sigma,
            dimmest=_DIMMEST + rng.uniform(-0.15, 0.15),
            noise=noise / image_std,
            size_spread=rng.uniform(0, 0.2),
            glint=rng.uniform(0, 0.2),
            peak=_PEAK,
            background=4 * noise * _PEAK,
            ceiling=min(ceiling + 4 * noise * _PEAK, 65535),
            overfill=int(survey.side_reach[sides].max()) * bool(survey.lit_sides.any()),
            blur=tuple(map(tuple, (spots.sigma.T / sigma).tolist())),
        )
        return Setup([centred(camera, field) for camera in cameras], field, (rows, columns), conditions)

    description = {
        "name": f"rig of {experiment.path.name}",
        "cameras": [len(cameras)] * 2,
        "ppp": [round(0.8 * ppp, 5), round(1.25 * ppp, 5)],
        "sigma": [round(sigma / pixels_per_voxel(cameras, grid), 2)] * 2,
        "noise": round(noise, 3),
        "shape": shape,
        "marker_rms_pixels": [round(fit.rms, 4) for fit in experiment.fits],
    }
    return Recipe(draw, description)
