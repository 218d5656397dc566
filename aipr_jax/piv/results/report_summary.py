"""The table at the head of the report."""

import collections
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from aipr_jax.geometry.tracks import Tracks, track_spans
from aipr_jax.io.records import Record, releases
from aipr_jax.io.tracks import TracksSummary, iter_tracks, summarise_tracks, track_parts
from aipr_jax.piv.results.field_notes import field_summary


class Tracked(NamedTuple):
    """A result's tracks in brief."""

    summary: TracksSummary
    lengths: np.ndarray  # rows of each track
    per_frame: collections.Counter[int]  # rows
    velocity_sigma: float | None  # typical, of the vector


def count_tracks(out: Path) -> Tracked | None:
    if not track_parts(out / "tracks") or not (summary := summarise_tracks(out)).rows:
        return None
    per_frame, sigmas = collections.Counter[int](), []

    def counted(part: Tracks) -> Tracks:
        frames, counts = np.unique(part.frame, return_counts=True)
        per_frame.update(dict(zip(frames.tolist(), counts.tolist(), strict=True)))
        if part.velocity_sigma is not None and np.isfinite(sigma := np.linalg.norm(part.velocity_sigma, axis=1)).any():
            sigmas.append(np.nanmedian(sigma))
        return part

    lengths = track_spans(map(counted, iter_tracks(out))).rows
    return Tracked(summary, lengths, per_frame, float(np.median(sigmas)) if sigmas else None)


def even_pairs(record: Record) -> list[Record]:
    uneven = {pair["index"] for pair in record.get("uneven_pairs", [])}
    return [pair for pair in record["pairs"] if pair["index"] not in uneven]


def summary_rows(run: Record, tracked: Tracked | None, flow: Record) -> list[tuple[str, str]]:
    """From run.json, the tracks and velocity.json, of which any may be missing."""
    return [*_run_summary(run, flow), *_track_summary(tracked), *_flow_summary(flow)]


def _run_summary(run: Record, flow: Record) -> Iterator[tuple[str, str]]:
    if run:
        frames, grid = run["frames"], run["settings"]["grid"]
        particles = np.mean([frame["particles"] for frame in frames])
        yield "Volume", f"{' × '.join(map(str, grid['shape'][::-1]))} voxels of {grid['voxel_size']:g} {grid['unit']}"
        yield "Frames", f"{len(frames):,} by {run['settings']['method']}, with {particles:,.0f} particles each"
        shares = {
            "unexplained": ("Images", "of the light (rms) is explained by neither particles nor noise"),
            "ghost_share": ("Ghosts", "of the particles, by estimate"),
        }
        for key, (label, meaning) in shares.items():
            if values := [frame[key] for frame in frames if frame.get(key) is not None]:
                yield label, f"{np.median(values):.1%} {meaning}; {max(values):.1%} in the worst frame"
        hand = (flow or run).get("handedness", "unknown")
        yield "Axes", "their handedness cannot be told from the cameras" if hand == "unknown" else f"{hand}-handed"
    if run or flow:
        yield "Made by", f"aipr_jax {' and '.join(releases(run, 'frames') if run else releases(flow, 'pairs'))}"


def _track_summary(tracked: Tracked | None) -> Iterator[tuple[str, str]]:
    if tracked:
        summary, lengths = tracked.summary, np.sort(tracked.lengths)
        frames = f"in frames {summary.frames[0]:,} to {summary.frames[-1]:,}"
        yield (
            "Tracks",
            f"{len(lengths):,} {frames}, with {summary.rows / len(tracked.per_frame):,.0f} particles a frame",
        )
        typical = lengths[np.searchsorted(lengths.cumsum(), summary.rows / 2)]
        yield (
            "Their lengths",
            f"half the particles are in tracks of {typical:,} frames or more; the longest has {lengths[-1]:,}",
        )
        if tracked.velocity_sigma is not None:
            yield (
                "Their velocity",
                f"typically uncertain by {tracked.velocity_sigma:.2g} {summary.unit}/{summary.time_unit}",
            )


def _flow_summary(flow: Record) -> Iterator[tuple[str, str]]:
    if flow:
        settings, pairs = flow["settings"], even_pairs(flow)
        timing = f"dt = {settings['dt']:g} s" if settings["dt"] else "no dt, so displacement per frame"
        yield "Pairs", f"{len(flow['pairs']):,} by {settings['technique']}; {settings['pairing']}; {timing}"
        counts = {flag: sum(pair["vectors"][flag] for pair in pairs) for flag in pairs[0]["vectors"]}
        yield "Vectors", ", ".join(f"{count / sum(counts.values()):.1%} {flag}" for flag, count in counts.items())
        yield from field_summary(flow)
