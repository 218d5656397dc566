"""Puts a folder's tracks/ together from its frames' links: one number for each track, and smoothed."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from aipr_jax.geometry.tracks import Tracks, join_tracks
from aipr_jax.io.ledger import Ledger
from aipr_jax.io.links import read_links
from aipr_jax.io.tracks import part_path, track_parts, write_tracks
from aipr_jax.piv.experiment.experiment import Experiment
from aipr_jax.piv.results.recognition import digest
from aipr_jax.piv.results.track_record import links_file, tracked_frames
from aipr_jax.tracking.joining import numbered
from aipr_jax.tracking.smoothing import Smoothing, choose_smoothing, smooth_tracks

_PART_FRAMES = 24
_CONTEXT = 8  # frames on each side that are smoothed with a part; further ones hardly bear on it


def _with_context(experiment: Experiment, out: Path, frames: Sequence[int]) -> Iterator[tuple[range, Tracks]]:
    """Each part's frames; and their rows, with those of the frames around."""
    each = zip(
        frames, numbered((read_links(links_file(out, i)) for i in frames), experiment.grid.voxel_size), strict=True
    )
    ticks, held = np.array(experiment.timeline.ticks) * float(experiment.file.timing.dt or 1), dict[int, Tracks]()
    for start in sorted({index - index % _PART_FRAMES for index in frames}):
        wanted = range(start - _CONTEXT, start + _PART_FRAMES + _CONTEXT)
        more = sum(index in wanted and index not in held for index in frames)
        held = {index: rows for index, rows in held.items() if index in wanted} | dict(itertools.islice(each, more))
        rows = join_tracks(held.values())
        yield range(start, start + _PART_FRAMES), replace(rows, t=ticks[rows.frame])


def gather_tracks(experiment: Experiment, tracks: Ledger, frames: Ledger) -> None:
    """Brings tracks/ up to date with the links, but for failed frames. Call it while holding the folder."""
    out, dt = tracks.kind.path.parent, experiment.file.timing.dt
    earlier, parts, smoothing = tracks.notes.get("parts", {}), {}, None
    for own, rows in _with_context(experiment, out, tracked_frames(tracks, frames)):
        rows = rows[~np.isin(rows.frame, list(frames.failed))] if frames.failed else rows
        if not (wanted := (rows.frame >= own.start) & (rows.frame < own.stop)).any():
            continue
        if smoothing is None or not smoothing.levels:
            chosen_on = digest(rows.t, rows.position)
            if (known := tracks.notes.get("smoothing", {})).get("chosen_on") != chosen_on:
                known = tracks.notes["smoothing"] = {
                    "chosen_on": chosen_on,
                    "values": choose_smoothing(rows, least_factor=1.0).to_json(),
                }
            smoothing = Smoothing.from_json(known["values"])
        path = part_path(out, own.start)
        parts[path.name] = digest(chosen_on.encode(), rows.track, rows.t, rows.position)
        if parts[path.name] != earlier.get(path.name) or not path.exists():
            smooth = smooth_tracks(rows, smoothing)[wanted & experiment.grid.contains(rows.position)]
            write_tracks(path, smooth, experiment.file.volume.unit, "s" if dt else "frame")
    for path in track_parts(out):
        if path.name not in parts:
            path.unlink()
    tracks.notes["parts"] = parts
    tracks.save()
