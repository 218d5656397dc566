"""From a stretch of frames to the tracks that are believed, in world units."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from aipr_jax.errors import InputError
from aipr_jax.geometry.tracks import Tracks, join_tracks
from aipr_jax.reconstruction.finders import Found
from aipr_jax.reconstruction.reconstructor import Reconstructor
from aipr_jax.reconstruction.verdict import is_sound
from aipr_jax.tracking.detectors import make_detector
from aipr_jax.tracking.passes import pass_to_and_fro
from aipr_jax.tracking.selection import believed, ghost_chances
from aipr_jax.tracking.steadying import common_offsets, shaking_variance
from aipr_jax.velocimetry.blas import one_blas_thread

_LIKELY = 0.7  # chance, by one frame's images, from which a particle without a track is listed


class TrackedFrame(NamedTuple):
    found: Found  # a tracked particle's chance of being a ghost is by all frames; the others' is 1
    tracked: np.ndarray  # (n,) masks
    untracked: np.ndarray  # likely particles that could not be followed


class TrackedStretch(NamedTuple):
    """Frames go by their places in the recording."""

    frames: dict[int, TrackedFrame]  # those in which enough of the light is in tracks
    rows: Tracks  # unsmoothed, with frames for times; a bridged gap has infinite sigma
    breaks: set[int]  # frames at which all tracks end
    failed: dict[int, InputError]


def _with_gaps(rows: Tracks) -> Tracks:
    """With a row for each frame that a track skips, on the straight line, and of infinite sigma."""
    rows = rows[np.lexsort((rows.frame, rows.track))]
    span, parts = np.diff(rows.frame) * (np.diff(rows.track) == 0), [rows]
    for skipped in range(1, span.max(initial=0)):
        at = np.flatnonzero(span > skipped)
        position = rows.position[at] + (rows.position[at + 1] - rows.position[at]) * (skipped / span[at])[:, None]
        frame, unknown = rows.frame[at] + skipped, np.full(position.shape, np.inf, np.float32)
        unseen = np.full(len(at), np.nan, np.float32)
        parts.append(Tracks(rows.track[at], frame, frame.astype(float), position, unknown, intensity=unseen))
    return join_tracks(parts)


def _rows(place: int, frame: TrackedFrame, track: np.ndarray) -> Tracks:
    particles = frame.found.particles[frame.tracked]
    assert particles.uncertainty is not None
    times, sigma = np.full(len(particles), place), particles.uncertainty.astype(np.float32)
    intensity = particles.intensity.astype(np.float32)
    return Tracks(track[frame.tracked], times, times.astype(float), particles.positions, sigma, intensity=intensity)


def _moved(frame: TrackedFrame, by: np.ndarray) -> TrackedFrame:
    particles = replace(frame.found.particles, positions=frame.found.particles.positions + by)
    return frame._replace(found=replace(frame.found, particles=particles))


@one_blas_thread()
def track_stretch(
    method: Reconstructor,
    read: Callable[[int], np.ndarray],
    places: range,
    max_shift: float | None = None,
    on_progress: Callable[[float], None] = lambda _: None,
) -> TrackedStretch:
    """Tracks evenly spaced frames.

    Args:
        method: `fit`, set up for the recording.
        read: gives the (cameras, rows, columns) counts of the stretch's frames, by their places from 0.
        places: theirs in the recording.
        max_shift: a limit on the first search for the flow, in voxels a frame.
        on_progress: called with about the share of the work that is done.
    """
    detector, frames = make_detector(method, read), {}
    reach = max_shift and max_shift * method.grid.voxel_size / detector.space.voxel_size
    stretch = pass_to_and_fro(detector, len(places), reach, on_progress)
    for frame, tracked in believed(stretch).items():
        if found := detector.found.get(frame):
            chance = np.where(tracked, ghost_chances(stretch, frame), 1)
            if is_sound(found := replace(found, particles=replace(found.particles, ghost_chance=chance))):
                frames[places[frame]] = TrackedFrame(found, tracked, ~tracked & (stretch.found[frame].real > _LIKELY))
    none, nowhere = np.zeros(0, int), np.zeros((0, 3), np.float32)
    each = (_rows(place, own, stretch.linked[place - places.start].track) for place, own in frames.items())
    rows = join_tracks([Tracks(none, none, nowhere[:, 0], nowhere, nowhere, intensity=nowhere[:, 0]), *each])
    rows = rows[np.bincount(rows.track)[rows.track] > 1]
    if len(frames) > 2:
        slopes = np.stack([camera.jacobian(method.grid.bounds.mean(1)) for camera in method.cameras])
        shifts = np.stack([own.found.shifts for own in frames.values()])
        offsets = common_offsets(rows, places, shaking_variance(shifts, slopes))
        rows = replace(rows, position=rows.position - offsets[rows.frame - places.start])
        frames = {place: _moved(own, -offsets[place - places.start]) for place, own in frames.items()}
    rows = _with_gaps(replace(rows, track=np.unique(rows.track, return_inverse=True)[1]))
    failed = {places[frame]: error for frame, error in detector.failed.items()}
    return TrackedStretch(frames, rows, {places[frame] for frame in stretch.breaks}, failed)
