"""The two ways of `fit` as a tracker's detectors: each is told where particles are expected."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from jax import Array

from aipr_jax.errors import InputError
from aipr_jax.fit.model import FitParticles, Frame
from aipr_jax.fit.rig import FitRig
from aipr_jax.fit.solver import Status, finished, result, start, step
from aipr_jax.fit.streaks import NO_EXPOSURE
from aipr_jax.geometry.grid import Grid
from aipr_jax.imaging.blobs import ImageBlobs
from aipr_jax.parallel import in_threads
from aipr_jax.reconstruction.cleaning import CleanFrame
from aipr_jax.reconstruction.finders import BlobMatcher, Found, JointFitter, joint_frame, views_of
from aipr_jax.reconstruction.reconstructor import Reconstructor, measure_shifts
from aipr_jax.tracking.linking import Detections, Expected
from aipr_jax.tracking.warm_fit import Carried, carried_from, first_guess, fit_warm, looks_of
from aipr_jax.triangulation.matcher import Pool, gather_candidates, match_expected

_REAL = 0.02, 0.99  # bounds on the chance that one frame's images can give a particle
_LEAST_SIGMA = 0.02  # pixels
_PICTURED = 4  # first frames whose residuals are kept for a picture; all would take too much memory

_Finding = tuple[Found, np.ndarray, np.ndarray]  # with `Detections.real` and `looks`


class Detector(ABC):
    """Finds the particles of a stretch's frames, which it knows by their places from 0.

    Its coordinates are the voxel indices of `space`, about one to a pixel, and it looks within the (3, 2) `box`.
    """

    space: Grid
    box: np.ndarray
    looks: int  # columns of `Detections.looks`
    least_gain: float  # share of the tracked particles that another visit to a frame must promise, to be worth its time

    def __init__(self, method: Reconstructor, read: Callable[[int], np.ndarray]) -> None:
        self.method, self._read = method, read
        self.found: dict[int, Found] = {}  # at each frame's last visit
        self.failed: dict[int, InputError] = {}
        self._ahead: Iterator[Any] = iter(())
        self._in_hand: tuple[int, Any] = -1, None

    def plan(self, frames: Sequence[int]) -> None:
        """Reads ahead for the frames that `detect` will be asked for, in turn, and each perhaps twice."""
        self._ahead, self._in_hand = in_threads(self._prepared, frames, 1), (-1, None)

    def detect(self, frame: int, expected: Sequence[Expected], earlier: Detections | None) -> tuple[Detections, bool]:
        """The particles, and whether they are final. `earlier` is what it found there last time."""
        nothing = Detections(*(np.zeros((0, *shape), np.float32) for shape in ((3,), (3,), (), (self.looks,))))
        if self._in_hand[0] != frame:
            self._in_hand = frame, next(self._ahead)
        if (prepared := self._in_hand[1]) is None:
            self.found.pop(frame, None)
            return nothing, True
        expected = [own for own in expected if len(own.chance)]
        found, real, looks = self._detect(frame, prepared, expected, earlier or nothing)
        self.found[frame] = found if frame < _PICTURED else replace(found, residual=lambda: self._residual(frame))
        particles = found.particles
        assert particles.uncertainty is not None
        position, sigma = self.space.to_voxels(particles.positions), particles.uncertainty / self.space.voxel_size
        columns = position, np.hypot(sigma, _LEAST_SIGMA), real.clip(*_REAL), looks
        return Detections(*(own.astype(np.float32) for own in columns)), found.report["status"] == Status.EXACT

    def _prepared(self, frame: int) -> Any:
        method, known = self.method, self.found.get(frame)
        try:
            clean = method.clean(self._read(frame))
        except InputError as error:
            self.failed[frame] = error
            return None
        shifts = known.shifts if known else measure_shifts(clean, method.cameras, method.grid, method.survey)
        return self._prepare(frame, clean, shifts)

    def _residual(self, frame: int) -> tuple[np.ndarray, np.ndarray]:
        return self.method.attempt(self._read(frame)).residual()

    @abstractmethod
    def _prepare(self, frame: int, clean: CleanFrame, shifts: np.ndarray) -> Any:
        """What can be done before it is known what to expect; None if the frame shows nothing."""

    @abstractmethod
    def _detect(self, frame: int, prepared: Any, expected: Sequence[Expected], earlier: Detections) -> _Finding: ...


class JointDetector(Detector):
    least_gain = 0.003

    def __init__(self, method: Reconstructor, read: Callable[[int], np.ndarray], fitter: JointFitter) -> None:
        super().__init__(method, read)
        self.fitter, self.space, self.box, self.looks = (
            fitter,
            fitter.rig.space,
            fitter.rig.box,
            2 + len(method.cameras),
        )
        self._carried: Carried | None = None
        self._fringes: dict[int, FitParticles] = {}  # the particles that too few cameras see

    def _prepare(self, frame: int, clean: CleanFrame, shifts: np.ndarray) -> tuple[FitRig, Frame, Array, np.ndarray]:
        survey = self.fitter.survey
        return *joint_frame(clean, self.fitter.rig, survey), (shifts / survey.seeding.binning).astype(np.float32)

    def _detect(self, frame: int, prepared: Any, expected: Sequence[Expected], earlier: Detections) -> _Finding:
        rig, canvases, lit, shifts = prepared
        optics, exposure = (
            (self._carried.optics, self._carried.exposure) if self._carried else (rig.first_optics(), NO_EXPOSURE)
        )
        optics = optics._replace(shift=shifts)
        guess = first_guess(expected, earlier, exposure)
        if expected and self._carried and len(guess.brightness):
            guess = guess.joined(self._fringes[frame]) if frame in self._fringes else guess
            fit = fit_warm(rig, canvases, lit, self._carried._replace(optics=optics), guess)
        else:
            fit = start(rig, canvases, lit, optics=optics)
            while not finished(fit):
                fit = step(fit)
        fitted, self._carried = result(fit), carried_from(fit, canvases, exposure)
        self._fringes[frame], found = (
            fitted.fringe._replace(hold=0 * fitted.fringe.hold),
            self.fitter.found(fitted, rig),
        )
        return found, 1 - found.chance, looks_of(fitted.fitted)


class BlobDetector(Detector):
    least_gain = 0.0005  # the candidates are kept, so a visit costs little

    def __init__(self, method: Reconstructor, read: Callable[[int], np.ndarray], matcher: BlobMatcher) -> None:
        super().__init__(method, read)
        self.matcher, self.space, self.box, self.looks = matcher, matcher.space, matcher.rig.box.bounds, 1
        self._pools: dict[int, Pool] = {}

    def _prepare(self, frame: int, clean: CleanFrame, shifts: np.ndarray) -> tuple[CleanFrame, list[ImageBlobs]] | None:
        matcher = self.matcher
        if not (views := views_of(clean, matcher.rig, matcher.survey)):
            return None
        if frame not in self._pools:
            self._pools[frame] = gather_candidates(views, shifts, matcher.rig, matcher.odds)
        return clean, views

    def _detect(self, frame: int, prepared: Any, expected: Sequence[Expected], earlier: Detections) -> _Finding:
        def support(position: np.ndarray, variance: np.ndarray) -> np.ndarray:
            return np.prod([np.ones(len(position)), *(own.support(position, variance) for own in expected)], 0)

        matches, real = match_expected(self._pools[frame], support)
        found = self.matcher.found(prepared[0], prepared[1], matches)
        return found, real, found.particles.intensity[:, None]


def make_detector(method: Reconstructor, read: Callable[[int], np.ndarray]) -> Detector:
    """For a `fit` that is set up. `read` gives the (cameras, rows, columns) counts of a stretch's frames."""
    if isinstance(method.finder, BlobMatcher):
        return BlobDetector(method, read, method.finder)
    assert method.finder is not None
    return JointDetector(method, read, method.finder)
