"""Tracks one stretch of an experiment's frames, judges each, and stores it."""

import functools
import logging
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from aipr_jax.errors import InputError, OtherResultsError, ReconstructionError
from aipr_jax.geometry.tracks import Tracks
from aipr_jax.io.ledger import Ledger
from aipr_jax.io.links import FrameLinks, write_links
from aipr_jax.io.records import Record
from aipr_jax.io.results import write_particles
from aipr_jax.piv.results.recognition import digest
from aipr_jax.piv.results.run_record import untracked_file
from aipr_jax.piv.results.track_record import links_file
from aipr_jax.piv.runs.frame_work import FrameWork
from aipr_jax.piv.runs.scheduler import HOPELESS, Outcome, Progress
from aipr_jax.piv.runs.spans import Span
from aipr_jax.piv.runs.surveying import naming_files
from aipr_jax.reconstruction.fit_method import as_reconstruction
from aipr_jax.tracking.stretches import TrackedFrame, TrackedStretch, track_stretch

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Done:
    span: Span
    stretch: TrackedStretch
    contents: dict[int, str]  # the digests of the frames that could be read
    unread: dict[int, InputError]
    seconds: float  # a frame
    device: object


class TrackWork:
    """Stores the `pending` frames of some spans in run.json's ledger, `frames`, and in that of the `tracks`."""

    def __init__(
        self,
        work: FrameWork,
        frames: Ledger,
        tracks: Ledger,
        spans: Sequence[Span],
        pending: Collection[int],
        max_shift: float | None,
        on_progress: Progress,
    ) -> None:
        self.work, self.frames, self.tracks, self.pending, self.max_shift = work, frames, tracks, pending, max_shift
        self.spans = {max(index for index in span.own if index in pending): span for span in spans}  # by what ends each
        self._visits, self._on_progress = dict.fromkeys(self.spans, 0.0), on_progress
        self._advance(next(iter(self.spans)), 0)

    def _advance(self, key: int, share: float) -> None:
        self._visits[key] = share * len(self.spans[key].own)
        self._on_progress(int(sum(self._visits.values())), sum(len(span.own) for span in self.spans.values()))

    def _is_hopeless(self) -> bool:
        return not self.frames.done and len(self.frames.failed) >= HOPELESS

    def compute(self, key: int, _read: None, device: object) -> Outcome:
        """The outcome of a span's last frame, the writing of which stores the frames before it."""
        if self._is_hopeless():
            raise ReconstructionError("no frame before it could be reconstructed")
        span, started = self.spans[key], time.perf_counter()
        contents, unread = dict[int, str](), dict[int, InputError]()

        def read(frame: int) -> np.ndarray:
            try:
                images = self.work.experiment.read_frame(index := span.tracked[frame])
            except InputError as error:
                unread[index] = error
                raise
            contents[index] = contents.get(index) or digest(images)
            return images

        method, advance = self.work.method(device), functools.partial(self._advance, key)
        stretch = track_stretch(method, read, span.tracked, self.max_shift, advance)
        done = _Done(span, stretch, contents, unread, (time.perf_counter() - started) / len(span.own), device)
        numbering, (entry, _) = digest(stretch.rows.track, stretch.rows.position), self._outcome(done, key, "")

        def write(_is_first: bool) -> None:
            for index in (index for index in span.own if index in self.pending):
                if self.frames.pending([index]) and not self._is_hopeless():
                    self._store_frame(done, index)
                if index != key:
                    self.tracks.commit(index, *self._outcome(done, index, numbering))
            self._outcome(done, key, numbering)[1](False)
            advance(1)

        return entry, write

    def _outcome(self, done: _Done, index: int, numbering: str) -> Outcome:
        """For tracks.json."""
        frame, rows = done.stretch.frames.get(index), done.stretch.rows
        entry: Record = {"particles": 0, "content": done.contents.get(index)}
        if frame:
            inside = frame.tracked & self.work.experiment.grid.contains(frame.found.particles.positions)
            entry["particles"] = int(inside.sum())
            entry["ghost_share"] = round(float(frame.found.chance[inside].sum() / max(inside.sum(), 1)), 4)
            entry["unexplained"] = round(frame.found.unexplained, 4)
        if index in done.stretch.breaks:
            entry["all_tracks_end"] = True

        def write(_is_first: bool) -> None:
            beyond = [i for i in (index - 1, index + 1) if i not in done.span.own or i not in self.pending]
            own: Tracks = rows[np.isin(rows.frame, [index, *beyond])]
            write_links(links_file(self.work.out, index), FrameLinks(index, numbering, own))

        return entry, write

    def _store_frame(self, done: _Done, index: int) -> None:
        """A frame without tracks is reconstructed by itself, or refused, as `reconstruct` would."""
        work, frame = self.work, done.stretch.frames.get(index)
        try:
            if index in done.unread:
                raise done.unread[index]
            if index in done.stretch.failed:
                raise naming_files(done.stretch.failed[index], work.experiment, index)
            if frame is None:
                result = work.attempt(index, work.experiment.read_frame(index), done.device)
                self.frames.commit(index, *work.outcome(index, result, done.contents[index]))
            else:
                self.frames.commit(index, *self._tracked_outcome(frame, index, done))
        except OtherResultsError:
            raise
        except InputError as error:
            self.frames.fail(index, error)
            log.warning("frame %d failed, and the others go on: %s", index, error)

    def _tracked_outcome(self, frame: TrackedFrame, index: int, done: _Done) -> Outcome:
        work, method = self.work, self.work.first
        found = replace(frame.found, report=frame.found.report | {"tracked": True})
        result = as_reconstruction(found, frame.tracked, None, method.cameras, method.grid, work.settings, done.seconds)
        entry, write_frame = work.outcome(index, result, done.contents[index])

        def write(is_first: bool) -> None:
            untracked = found.particles[frame.untracked & method.grid.contains(found.particles.positions)]
            write_particles(untracked_file(work.out, index), untracked)
            write_frame(is_first)

        return entry, write
