"""Looks an experiment over before a long run, and tries one frame."""

import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from aipr_jax.errors import InputError, naming
from aipr_jax.geometry.rays import pixels_per_unit, sees
from aipr_jax.io.figures import check_picture
from aipr_jax.piv.experiment.experiment import load_experiment
from aipr_jax.piv.experiment.synchrony import check_synchrony, spot_reader
from aipr_jax.piv.rig.calibration_plots import draw_views
from aipr_jax.piv.runs.surveying import survey_experiment
from aipr_jax.reconstruction.cleaning import spread_over
from aipr_jax.reconstruction.reconstructor import set_up
from aipr_jax.reconstruction.settings import Settings
from aipr_jax.reconstruction.survey import Survey

_PARTICLE_BYTES = 75
_QUICK = 20.0  # seconds; a quicker first frame is repeated, since much of it was compilation


def _duration(seconds: float) -> str:
    size, unit = next(
        (size, unit) for size, unit in ((3600, "hours"), (60, "minutes"), (1, "s")) if seconds > 2 * size or size == 1
    )
    return f"{seconds / size:.3g} {unit}"


def _findings(survey: Survey) -> Iterator[str]:
    cleaner, levels = survey.cleaner, survey.levels
    yield f"Seeding: about {survey.spots.ppp.mean():.2g} particles per pixel"
    yield f"Spots: sigma {survey.spots.sigma.mean():.2f} pixels" + ", dark" * bool(cleaner.sensor.dark_particles.any())
    yield f"Signal: a typical particle is {(levels.peak / levels.noise).min():.0f} times the noise"
    if cleaner.sensor.mosaic.any():
        yield "Sensor: a raw colour mosaic, whose colours are equalised"
    if cleaner.fixed:
        yield f"Fixed light: removed from {cleaner.fixed_share.mean():.1%} of the pixels"
    for pair in survey.agreement:
        verdict = "too few partners to tell" if pair.offset is None else f"{abs(pair.offset):.2f} pixels apart"
        yield f"Cameras {pair.cameras[0] + 1} and {pair.cameras[1] + 1}: {verdict}"


def check_experiment(path: Path | str, picture: Path | str, **settings: Any) -> Iterator[str]:
    """Yields findings as they come, and draws what each camera sees. Raises what would stop `reconstruct`."""
    experiment, chosen, picture = load_experiment(path), Settings(**settings), Path(picture)
    grid, count, unit = experiment.grid, len(experiment.frames), experiment.file.volume.unit
    if picture.resolve() in experiment.inputs():
        raise InputError(f"{picture} is an input, and is never replaced: choose another --out")
    check_picture(picture)
    yield f"Frames: {count:,}, from {experiment.frames[0][0]} to {experiment.frames[-1][0]}"
    yield f"Volume: {' × '.join(map(str, grid.counts))} voxels of {grid.voxel_size:g} {unit}"
    titles = [
        f"camera {j} sees {sees(camera, valid, grid.lattice(24)).mean():.0%} of the volume, "
        f"at {pixels_per_unit(camera, grid.bounds.mean(1)) * grid.voxel_size:.2f} pixels per voxel"
        for j, (camera, valid) in enumerate(zip(experiment.cameras, experiment.valid, strict=True), 1)
    ]
    yield from (title.capitalize() for title in titles)
    draw_views(picture, experiment.read_frame(0), experiment.valid, experiment.cameras, grid, titles)
    yield f"Picture: {picture}"
    process, peak, over = psutil.Process(), [0], threading.Event()

    def watch_memory() -> None:
        while not over.wait(0.05):
            peak[0] = max(peak[0], process.memory_info().rss)

    threading.Thread(target=watch_memory, daemon=True).start()
    try:
        sample, survey = survey_experiment(experiment, chosen)
        yield from _findings(survey)
        spots_of, index = spot_reader(experiment, survey.cleaner, survey.seeding), sample.places[survey.typical[0]]
        with naming(experiment.path):
            for place in spread_over(count, 3):
                check_synchrony(place, spots_of, experiment.cameras, grid)
            reconstruct = set_up(sample.frames, experiment.cameras, grid, survey, chosen)
        del sample
        if (result := reconstruct(experiment.read_frame(index))).seconds < _QUICK:
            del result
            result = reconstruct(experiment.read_frame(index))
    finally:
        over.set()
    disk = count * (_PARTICLE_BYTES * len(result.particles) + 4 * grid.voxels * chosen.volume)
    yield f"Frame {index}, by {chosen.method}: {len(result.particles):,} particles in {_duration(result.seconds)}"
    if "ghost_share" in result.report:
        yield f"Ghosts: about {result.report['ghost_share']:.1%} of those, by {result.report['found_by']}"
    yield f"Expect {_duration(count * result.seconds)} for all frames"
    yield f"Expect {peak[0] / 1e9:.1f} GB of memory and {disk / 1e9:.2g} GB on disk"
