"""Measures images, folders and recordings of any length, reading them as it goes."""

import collections
import contextlib
import logging
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from aipr_jax.errors import InputError, naming
from aipr_jax.io.images import Page, read_picture
from aipr_jax.parallel import Progress, cores, in_threads, quiet
from aipr_jax.spray.data.frames import read_empty_frame, read_mask
from aipr_jax.spray.data.recordings import Recording, find_recordings, shared_start, spread
from aipr_jax.spray.measure.contrast import binned
from aipr_jax.spray.measure.finding import Hints, amount_of_change
from aipr_jax.spray.measure.frame import Drawing, Gauge, Measurement
from aipr_jax.spray.measure.settings import FOUND, MeasureSettings
from aipr_jax.spray.measure.survey import survey

log = logging.getLogger(__name__)

_WORKING_PIXELS = 110_000  # the fewest that a frame is binned to; outlines are found to a fraction of one
_SURVEYED = 24  # frames spread over a recording, and then...
_SURVEYED_FIRST = 4  # ...its first few, which are the likeliest to be empty
_FEW_SPRAYS = 4  # among them, below which the whole recording is searched
_EMPTY_NAME = re.compile(r"empty|background|(?<![a-z])bg(?![a-z])", re.IGNORECASE)


class Binning(NamedTuple):
    """Between a file's pixels and those that are measured."""

    shape: tuple[int, ...]

    @property
    def factor(self) -> int:
        return max(1, math.isqrt(math.prod(self.shape) // _WORKING_PIXELS))

    def shrink(self, image: np.ndarray, source: object) -> np.ndarray:
        if image.shape != self.shape:
            sizes = ("×".join(map(str, shape[::-1])) for shape in (image.shape, self.shape))
            raise InputError("{}: it has {} pixels, and the recording's first frame {}".format(source, *sizes))
        return binned(image, self.factor)

    def read(self, page: Page) -> np.ndarray:
        return self.shrink(read_picture(page, upright=True).counts, page)

    def to_file(self, points: np.ndarray) -> np.ndarray:
        return (points + 0.5) * self.factor - 0.5

    def from_file(self, points: Sequence[float]) -> np.ndarray:
        return (np.array(points) + 0.5) / self.factor - 0.5


@dataclass(frozen=True)
class SprayMeasurements:
    """Of one recording, a value for each frame. Lengths are in pixels, or in the unit of the settings' `scale`."""

    recording: Recording
    penetration: np.ndarray  # NaN where the note says why
    cone_angle: np.ndarray  # degrees
    area: np.ndarray
    notes: list[str]
    errors: list[str]  # why frames were unreadable
    kind: str | None = None  # this and the rest are None where no spray was found
    nozzle: tuple[float, float] | None = None  # (column, row) in pixels
    direction: float | None = None  # degrees from the image's right towards its bottom

    def __str__(self) -> str:
        if self.nozzle is None:
            return f"{self.recording.source}: no spray found"
        notes = "".join(f", {count:,} {note}" for note, count in collections.Counter(filter(None, self.notes)).items())
        return (
            f"{self.recording.source}: {self.kind} spray from column {self.nozzle[0]:.1f}, row {self.nozzle[1]:.1f} "
            f"towards {self.direction:.1f}°; {len(self.notes):,} frames{notes}"
        )


class Panel(NamedTuple):
    """A frame to be looked at."""

    title: str
    image: np.ndarray
    binning: Binning
    drawing: Drawing


class Measurer:
    """Surveys one recording, and then measures its frames."""

    def __init__(self, recording: Recording, background: Path | None, settings: MeasureSettings) -> None:
        self._recording, self._binning, self._gauge = recording, Binning(()), None
        count, frames = len(recording.pages), dict[int, np.ndarray]()
        for i in sorted({*spread(count, _SURVEYED), *range(min(count, _SURVEYED_FIRST))}):
            with contextlib.suppress(InputError):  # it is named when its turn comes
                counts = read_picture(recording.pages[i], upright=True).counts
                self._binning = self._binning if frames else Binning(counts.shape)
                frames[i] = self._binning.shrink(counts, recording.pages[i])
        self._unit = self._binning.factor * (settings.scale or 1)
        if not frames:
            return
        hints = self._hints(background, settings)
        with naming(recording.source):
            scene = survey([frames[i] for i in sorted(frames)], hints)
            if len(frames) < count and (scene is None or scene.sprays < _FEW_SPRAYS):
                frames |= self._most_changed(np.median(list(frames.values()), 0))
                scene = survey([frames[i] for i in sorted(frames)], hints)
        between = settings.between and (settings.between[0] / self._unit, settings.between[1] / self._unit)
        self._gauge = scene and Gauge(scene, settings.threshold, between)
        if self._gauge and settings.nozzle is None and self._gauge.nozzle_is_hidden():
            message = (
                "%s: the spray is already wide where it is first seen; if the nozzle lies before that, state --nozzle"
            )
            log.warning(message, recording.source)

    def _most_changed(self, usual: np.ndarray) -> dict[int, np.ndarray]:
        """The frames of an injection that is short beside its recording."""
        pages = self._recording.pages
        changes = np.array(
            [np.nan if isinstance(own, str) else amount_of_change(own, usual) for own in map(self._read, pages)]
        )
        changes -= np.nanmedian(changes)
        changed = np.flatnonzero(changes > 0.05 * np.nanmax(changes))
        changed = np.sort(changed[np.argsort(-changes[changed])[: len(pages) // _FEW_SPRAYS]])
        return {i: self._binning.read(pages[i]) for i in changed[spread(len(changed), _SURVEYED)]}

    def _hints(self, background: Path | None, settings: MeasureSettings) -> Hints:
        shrink = self._binning.shrink
        return Hints(
            shrink(read_empty_frame(background).counts, background) if background else None,
            shrink(read_mask(Path(settings.mask)), settings.mask) > 0.99 if settings.mask else None,
            settings.kind,
            settings.nozzle and self._binning.from_file(settings.nozzle),
            None if settings.direction is None else math.radians(settings.direction),
            settings.threshold,
        )

    def _gauged(self, frame: np.ndarray) -> tuple[Measurement, Drawing]:
        if self._gauge is None:
            return Measurement(note="no spray found"), Drawing()
        (penetration, angle, area, note), drawing = self._gauge.measure(frame)
        return Measurement(self._unit * penetration, angle, self._unit**2 * area, note), drawing

    def _read(self, page: Page) -> np.ndarray | str:
        try:
            return self._binning.read(page)
        except InputError as error:
            return str(error)

    def _measure(self, item: Page | np.ndarray | str) -> Measurement | str:
        frame = self._read(item) if isinstance(item, Page) else item
        return frame if isinstance(frame, str) else self._gauged(frame)[0]

    def measure(self, on_progress: Progress = quiet) -> SprayMeasurements:
        recording, results, errors = self._recording, [], []
        # A video decodes only in order, so one thread reads a multi-frame file.
        items = (page if page.index is None else self._read(page) for page in recording.pages)
        for result in in_threads(self._measure, items, min(cores(), 8)):
            errors += [result] if isinstance(result, str) else []
            results.append(Measurement(note="unreadable") if isinstance(result, str) else result)
            on_progress(len(results), len(recording.pages), recording.source.name)
        penetration, angle, area, notes = zip(*results, strict=True)
        series = SprayMeasurements(
            recording, np.array(penetration), np.array(angle), np.array(area), list(notes), errors
        )
        if self._gauge is None:
            return series
        background, _, axis, *_ = self._gauge.scene
        column, row = self._binning.to_file(axis.nozzle).tolist()
        return replace(series, kind=background.kind, nozzle=(column, row), direction=math.degrees(axis.direction) % 360)

    def panel(self, index: int) -> Panel:
        frame = self._binning.read(self._recording.pages[index])
        (penetration, angle, _, note), drawing = self._gauged(frame)
        facts = (
            [f"penetration {penetration:.4g}"] * (penetration > 0) + [f"{angle:.1f}°"] * math.isfinite(angle) + [note]
        )
        return Panel(f"{self._recording.title(index)}\n{', '.join(filter(None, facts))}", frame, self._binning, drawing)


def plan(source: Path, settings: MeasureSettings) -> list[tuple[Recording, Path | None]]:
    """Each recording with its background file. Images that are not successive frames need not share a nozzle.

    Images named as empty are not measured: each serves the frames in its folder that are named most like it.
    """
    recordings = find_recordings(source, settings.fps)
    pages = [page for recording in recordings for page in recording.pages]
    empties = [page.path for page in pages if page.index is None and _EMPTY_NAME.search(page.path.name)]
    if settings.background:
        empties = [Path(settings.background)]
    unmeasured = {path.resolve() for path in empties}
    sprays = [one for one in recordings if not all(page.path.resolve() in unmeasured for page in one.pages)]

    def background_of(page: Page) -> Path | None:
        beside = [path for path in empties if settings.background or (sprays and path.parent == page.path.parent)]
        return max(beside, key=lambda path: len(shared_start([path.name, page.path.name])), default=None)

    jobs = []
    for recording in sprays or recordings:
        whole = recording.continuous and background_of(recording.pages[0]) == background_of(recording.pages[-1])
        for one in [recording] if whole else (Recording(p.path, [p], [0], continuous=False) for p in recording.pages):
            jobs.append((one, background := background_of(one.pages[0])))
            if background and not settings.background:
                log.info("%s: the background is %s", one.source, background.name)
    return jobs


def measure_spray(
    source: Path | str, settings: MeasureSettings = FOUND, on_progress: Progress = quiet
) -> list[SprayMeasurements]:
    """Penetration, cone angle and area in each frame of an image, a recording, or a folder of them."""
    return [Measurer(*job, settings).measure(on_progress) for job in plan(Path(source), settings)]
