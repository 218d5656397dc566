"""From a frame's particles, however they were found, to its entry in run.json and its files."""

import functools
import itertools
import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np

from aipr_jax.errors import InputError, OutOfStepError, ReconstructionError
from aipr_jax.io.atomic import check_writable
from aipr_jax.io.ledger import Ledger
from aipr_jax.io.results import write_particles, write_volume
from aipr_jax.piv.experiment.experiment import Experiment
from aipr_jax.piv.experiment.synchrony import MOVED, SpotReader, check_synchrony, spot_reader
from aipr_jax.piv.results.findings import findings
from aipr_jax.piv.results.frame_plots import draw_overview
from aipr_jax.piv.results.run_record import keep_model, particles_file, refusal_picture, volume_file
from aipr_jax.piv.results.series import VELOCITY_RECORD
from aipr_jax.piv.results.track_record import TRACKS_RECORD
from aipr_jax.piv.runs.scheduler import Outcome
from aipr_jax.piv.runs.surveying import describe_survey, naming_files, prepare_experiment
from aipr_jax.reconstruction.reconstructor import Reconstructor
from aipr_jax.reconstruction.settings import Settings
from aipr_jax.reconstruction.volume_methods import Reconstruction

log = logging.getLogger(__name__)

_MOST_PICTURES = 10  # of refused frames, in one run
_BEYOND_SHAKING = 2.5  # times as far as the next camera, which one must have moved to be suspected
_NOTABLE = 0.1  # pixels by which a camera has moved


class FrameWork:
    """A method that is set up for an experiment, and the folder of a `ledger` that its frames go to."""

    def __init__(self, experiment: Experiment, ledger: Ledger, settings: Settings) -> None:
        check_writable(ledger.kind.path)
        self.experiment, self.settings, self.out = experiment, settings, ledger.kind.path.parent
        self._surveyed, self.first = prepare_experiment(
            experiment, settings, ledger.notes.get("survey", {}).get("frames")
        )
        survey, grid = self.first.survey, experiment.grid
        ledger.notes["survey"] = describe_survey(self._surveyed, survey)
        self._on_device: dict[object, Reconstructor] = {jax.local_devices()[0]: self.first}
        self._spots_of, self._pictures = spot_reader(experiment, survey.cleaner, survey.seeding), itertools.count()
        log.info("%s voxels (z, y, x) of %g %s; all cameras see %.0f %% of them", grid.shape, grid.voxel_size,
                 experiment.file.volume.unit, 100 * survey.coverage["all_cameras"])  # fmt: skip

    def method(self, device: object) -> Reconstructor:
        if device not in self._on_device:
            self._on_device[device] = prepare_experiment(self.experiment, self.settings, self._surveyed)[1]
        return self._on_device[device]

    def attempt(self, index: int, images: np.ndarray, device: object) -> Reconstruction:
        try:
            return self.method(device).attempt(images)
        except InputError as error:
            raise naming_files(error, self.experiment, index) from error

    def outcome(self, index: int, result: Reconstruction, content: str) -> Outcome:
        """Refuses a doubtful result. `content` is the digest of the frame's pixels."""
        experiment, result = self.experiment, _with_synchrony(result, index, self._spots_of, self.first)
        if result.doubt and not self.settings.keep_doubtful:
            advice = ". --keep-doubtful keeps the result, marked"
            if next(self._pictures) < _MOST_PICTURES:
                _draw(picture := refusal_picture(self.out, index), result, experiment, f"frame {index}, refused")
                advice = f". See {picture}{advice}"
            raise naming_files(ReconstructionError(result.doubt + advice), experiment, index)
        entry = {"seconds": round(result.seconds, 4), "particles": len(result.particles), **result.report}
        entry["shifts_pixels"] = (result.shifts.astype(float).round(2) + 0).tolist()
        entry["images"] = [page.path.name for page in experiment.frames[index]]
        entry["content"] = content
        if result.doubt:
            entry["doubtful"] = result.doubt
        return entry, functools.partial(_write, result, experiment, self.settings, self.out, index)


def warn_of_earlier(out: Path, *results: str) -> None:
    """After frames were replaced, from which the folder's "tracks" or "velocities" were made."""
    made_by = {"tracks": (TRACKS_RECORD, "track"), "velocities": (VELOCITY_RECORD, "velocity")}
    for name in results:
        if (out / (record := made_by[name])[0]).exists():
            log.warning(
                "the %s in %s are of the earlier frames, until `aipr %s --overwrite` is run", name, out, record[1]
            )


def _with_synchrony(result: Reconstruction, index: int, spots_of: SpotReader, method: Reconstructor) -> Reconstruction:
    """A frame that fails, or in which a camera seems to have moved, may be one in which a camera is out of step."""
    *_, shaking, moved = np.sort(np.linalg.norm(result.shifts, axis=1))
    if method.settings.check_cameras and (result.doubt or moved > max(MOVED, _BEYOND_SHAKING * shaking)):
        try:
            check_synchrony(index, spots_of, method.cameras, method.grid, shaking)
        except OutOfStepError as error:
            return replace(result, doubt=str(error))
    return result


def sum_up(ledger: Ledger, selected: Sequence[int]) -> None:
    """Says what a user must know of the finished frames."""
    frames = [ledger.done[index] for index in selected if index in ledger.done]
    if doubtful := [frame for frame in frames if "doubtful" in frame]:
        log.warning("%d doubtful frames are kept, and marked in run.json. Frame %d: %s", len(doubtful),
                    doubtful[0]["index"], doubtful[0]["doubtful"])  # fmt: skip
    if cut := [frame["index"] for frame in frames if frame.get("status") == "round limit"]:
        log.warning("the fit of frames %s was still improving when its rounds ran out", cut)
    if frames := [frame for frame in frames if "shifts_pixels" in frame]:
        for j, moved in enumerate(np.linalg.norm([frame["shifts_pixels"] for frame in frames], axis=2).T, 1):
            if moved.max() > _NOTABLE:
                log.info("camera %d moved: by %.2f pixels rms, and by %.2f in frame %d. That is corrected", j,
                         np.sqrt((moved**2).mean()), moved.max(), frames[moved.argmax()]["index"])  # fmt: skip
    for finding in findings(ledger.record, "frames"):
        log.warning("%s", finding)


def _draw(path: Path, result: Reconstruction, experiment: Experiment, title: str) -> None:
    draw_overview(path, result.particles, *result.residual(), experiment.grid, experiment.file.volume.unit, title)


def _write(
    result: Reconstruction, experiment: Experiment, settings: Settings, out: Path, index: int, is_first: bool
) -> None:
    unit = experiment.file.volume.unit
    write_particles(particles_file(out, index), result.particles, with_chances=bool(result.doubt))
    if result.volume is not None:
        write_volume(volume_file(out, index), result.volume, experiment.grid, unit, settings.method, index)
    if is_first:
        keep_model(out, settings)
        _draw(out / f"overview_{index:06d}.png", result, experiment, f"{settings.method}, frame {index}")
    refusal_picture(out, index).unlink(missing_ok=True)
