"""Surveys an experiment's recording, and sets a method up for it."""

from collections.abc import Sequence

import numpy as np

from aipr_jax.errors import InputError, NoParticlesError, naming
from aipr_jax.io.records import Record
from aipr_jax.piv.experiment.experiment import Experiment, Sample
from aipr_jax.piv.experiment.synchrony import MOVED, check_synchrony, spot_reader
from aipr_jax.reconstruction.reconstructor import Reconstructor, set_up, survey_frames
from aipr_jax.reconstruction.settings import Settings
from aipr_jax.reconstruction.survey import Survey, worst_offset


def naming_files(error: InputError, experiment: Experiment, index: int) -> InputError:
    return type(error)(f"{', '.join(map(str, dict.fromkeys(experiment.frames[index])))}: {error}")


def survey_experiment(
    experiment: Experiment, settings: Settings, places: Sequence[int] | None = None
) -> tuple[Sample, Survey]:
    """On frames from the whole recording, whichever are asked for, so that all runs share one survey.

    A run that goes on gives the `places` that it surveyed before, since the recording may have grown.
    """
    sample = experiment.sample([index for index in places or () if index < len(experiment.frames)])
    try:
        survey = survey_frames(
            sample.frames, experiment.cameras, experiment.grid, experiment.valid, settings, experiment.solids
        )
    except NoParticlesError as error:
        raise naming_files(error, experiment, sample.places[0]) from error
    except InputError as error:
        raise type(error)(f"{experiment.path}: {error}") from error
    return sample, survey


def prepare_experiment(
    experiment: Experiment, settings: Settings, places: Sequence[int] | None = None
) -> tuple[list[int], Reconstructor]:
    """The places of the frames that were surveyed, as `survey_experiment` takes them, and the method."""
    (sample, survey), cameras, grid = (
        survey_experiment(experiment, settings, places),
        experiment.cameras,
        experiment.grid,
    )
    with naming(experiment.path):
        if settings.check_cameras and worst_offset(survey.agreement) > MOVED:
            spots_of = spot_reader(experiment, survey.cleaner, survey.seeding)
            check_synchrony(sample.places[survey.typical[0]], spots_of, cameras, grid)
        return sample.places, set_up(sample.frames, cameras, grid, survey, settings)


def describe_survey(places: Sequence[int], survey: Survey) -> Record:
    """For run.json."""
    cleaner = survey.cleaner
    return {
        "frame": places[survey.typical[0]],
        "frames": list(places),
        "coverage": survey.coverage,
        "ppp": round(float(survey.spots.ppp.mean()), 5),
        "spot_sigma_pixels": round(float(survey.spots.sigma.mean()), 2),
        "noise_counts": survey.levels.noise.tolist(),
        "peak_counts": survey.levels.peak.tolist(),
        "ceiling_counts": [level if np.isfinite(level) else None for level in survey.levels.ceiling.tolist()],
        "dark_particles": cleaner.sensor.dark_particles.tolist(),
        "mosaic": cleaner.sensor.mosaic.tolist(),
        "fixed_light_share": cleaner.fixed_share.round(4).tolist(),
        "offsets_pixels": {f"{pair.cameras[0] + 1}-{pair.cameras[1] + 1}": pair.offset for pair in survey.agreement},
        "lit_depth_voxels": survey.lit_depth.tolist(),
        "lit_sides": survey.lit_sides.tolist(),
    }
