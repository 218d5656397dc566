"""The distance between vectors that suits a whole recording."""

import contextlib

import numpy as np

from aipr_jax.errors import InputError
from aipr_jax.fields.from_tracks import NODES_APART
from aipr_jax.io.ledger import Ledger
from aipr_jax.io.results import read_particles
from aipr_jax.piv.experiment.experiment import Experiment
from aipr_jax.piv.results.run_record import particles_file
from aipr_jax.piv.runs.surveying import prepare_experiment
from aipr_jax.reconstruction.settings import Settings, VelocitySettings
from aipr_jax.velocimetry.particle_field import default_spacing


def _usual_particles(experiment: Experiment, frames: Ledger, chosen: Settings) -> np.ndarray:
    """(n, 3) of the frame that the survey found typical, so that every stretch of a recording gets the same.

    If that has far fewer than the finished frames, those of the frame that holds their median particle.
    """
    out, survey = frames.kind.path.parent, frames.notes["survey"]
    finished = sorted(frames.done.keys() - frames.pending(frames.done), key=lambda i: frames.done[i]["particles"])
    counts = np.cumsum([frames.done[index]["particles"] for index in finished])
    usual = finished[np.searchsorted(counts, counts[-1] / 2)]
    with contextlib.suppress(InputError):
        if (index := survey["frame"]) in finished:
            typical = read_particles(particles_file(out, index))
        else:
            method = prepare_experiment(experiment, chosen, survey.get("frames"))[1]
            typical = method.attempt(experiment.read_frame(index)).particles
        if 2 * len(typical) >= frames.done[usual]["particles"]:
            return typical.positions
    return read_particles(particles_file(out, usual)).positions


def usual_spacing(experiment: Experiment, frames: Ledger, chosen: Settings, settings: VelocitySettings) -> int:
    """In voxels, for some reconstructed `frames`."""
    if settings.window:
        return max(2, settings.window // 8 * 2)
    particles = _usual_particles(experiment, frames, chosen)
    if settings.tracks:
        return default_spacing(particles, experiment.grid, NODES_APART, range(4, 129))
    spacing = default_spacing(particles, experiment.grid)
    return spacing if settings.technique == "tracking" else max(spacing, 8)
