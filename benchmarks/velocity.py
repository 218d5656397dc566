"""Velocimetry through the library, on true particles and volumes of a known flow, beside OpenPIV and scipy."""

import argparse
import importlib.util
from collections.abc import Callable, Iterator

import numpy as np
from harness import SIZES, Row, flow, in_new_process, peak_gigabytes, timed
from scipy.interpolate import RBFInterpolator

import aipr_jax
from aipr_jax.fields.from_tracks import field_from_tracks
from aipr_jax.fields.samples import halfway
from aipr_jax.geometry.tracks import Tracks
from aipr_jax.geometry.vectors import node_points, vector_grid
from aipr_jax.tracking.smoothing import smooth_tracks

SHAPES = {"small": (128, 256, 256), "paper": (128, 768, 768), "large": SIZES["large"][0]}  # whole windows
_ONE_PASS, _PEER = "`correlate`, one 32³ pass", "OpenPIV, the same pass"
_FROM_PAIRS = "`track_particles`", "the same, divergence-free"
_FROM_TRACKS, _SCIPY = "`field_from_tracks`", "scipy's `RBFInterpolator`, the same tracks"
_WAYS = (_ONE_PASS, _PEER, "`correlate_volumes`", *_FROM_PAIRS, _FROM_TRACKS, _SCIPY)
_OURS = {_PEER: _ONE_PASS, _SCIPY: _FROM_TRACKS}  # the peers take too long for any size but the small one
_NOISE, _FRAMES = (0.1, 0.1, 0.2), 8  # voxels, of a position; of the tracks
Field = tuple[np.ndarray, np.ndarray]  # (..., 3) places and their vectors


def _tracks(middle: np.ndarray, grid: aipr_jax.Grid, rng: np.random.Generator) -> Tracks:
    """Smoothed, of particles that pass these places halfway through their frames."""
    paths = []
    for way in (-1, 1):
        points, steps = middle, []
        for _ in range(2 * _FRAMES):
            steps.append(points := points + way / 4 * flow(points + way / 8 * flow(points)))
        paths += steps[1::4][::way]
    frame, track = np.nonzero(grid.contains(np.array(paths)))
    return smooth_tracks(Tracks(track, frame, 1.0 * frame, rng.normal(np.array(paths)[frame, track], _NOISE)))


def _prepare(way: str, grid: aipr_jax.Grid) -> Callable[[], Field]:
    rng = np.random.default_rng(0)
    middle = rng.uniform(grid.bounds[:, 0], grid.bounds[:, 1], (int(7e-4 * grid.voxels), 3))
    ends, brightness = [middle + side * flow(middle) / 2 for side in (-1, 1)], rng.uniform(0.3, 1, len(middle))

    def at_nodes(field: aipr_jax.VectorField) -> Field:
        return node_points(field.grid), field.vectors

    def at_windows(vectors: np.ndarray) -> Field:
        return grid.to_world(15.5 + 16 * np.moveaxis(np.indices(vectors.shape[:3])[::-1], 0, -1)), vectors

    if way in (_FROM_TRACKS, _SCIPY):
        tracks, nodes, frame = _tracks(middle, grid, rng), vector_grid(grid, 8), _FRAMES // 2 - 1
        if way == _FROM_TRACKS:
            return lambda: at_nodes(field_from_tracks(tracks, frame, nodes, voxel=1).field)
        samples, places = halfway(tracks, frame), node_points(nodes).reshape(-1, 3)
        return lambda: (places, RBFInterpolator(samples.places, samples.values, kernel="cubic")(places))
    if way in _FROM_PAIRS:
        a, b = (points + rng.normal(0, _NOISE, points.shape) for points in ends)
        return lambda: at_nodes(aipr_jax.track_particles(a, b, grid, divergence_free=way == _FROM_PAIRS[1])[0])
    first, second = (aipr_jax.render_volume(aipr_jax.Particles(points, brightness), grid) for points in ends)
    if way == _ONE_PASS:
        return lambda: at_windows(np.asarray(aipr_jax.correlate(first, second).displacement))
    if way != _PEER:
        return lambda: at_nodes(aipr_jax.correlate_volumes(first, second, grid))
    from openpiv.pyprocess3D import extended_search_area_piv3D

    def peer() -> Field:
        found = extended_search_area_piv3D(first, second, (32,) * 3, (16,) * 3, (1,) * 3, (32,) * 3)
        return at_windows(np.stack([found[2], -found[0], found[1]], -1))

    return peer


def _measure(way: str, size: str) -> tuple[float, float, int, float, float]:
    """Seconds of the first and of a later call, the vectors, their rms error in voxels, and peak GB."""
    grid = aipr_jax.Grid.centred(SHAPES[size])
    run = _prepare(way, grid)
    first, (places, vectors) = timed(run)
    later = timed(run, 3 if first < 5 else 1)[0] if first < 20 else first
    inner = (abs(places) <= grid.counts / 2 - 16).all(-1)
    error = np.sqrt(np.nanmean(((vectors - flow(places))[inner] ** 2).sum(-1)))
    return first, later, vectors.size // 3, float(error), peak_gigabytes()


def rows(args: argparse.Namespace) -> Iterator[Row]:
    yield "Voxels", "", "Vectors", "Error", "First call, s", "Later, s", "ms a vector", "Peak GB", "Peer / ours"
    for size in args.sizes:
        seconds = {}
        for way in _WAYS:
            if (way in _OURS and size != "small") or (way == _PEER and not importlib.util.find_spec("openpiv")):
                continue
            first, seconds[way], count, error, peak = in_new_process(_measure, way, size)
            ratio = f"{seconds[way] / seconds[_OURS[way]]:.1f}" if way in _OURS else ""
            each, shape = f"{1e3 * seconds[way] / count:.3f}", "×".join(map(str, SHAPES[size][::-1]))
            yield shape, way, f"{count:,}", error, first, seconds[way], each, f"{peak:.1f}", ratio
