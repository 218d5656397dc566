"""Velocimetry through the library, on true particles and volumes of a known flow, beside OpenPIV."""

import argparse
import importlib.util
from collections.abc import Callable, Iterator

import numpy as np
from harness import SIZES, Row, flow, in_new_process, peak_gigabytes, timed

import aipr_jax
from aipr_jax.geometry.vectors import node_points

SHAPES = {"small": (128, 256, 256), "paper": (128, 768, 768), "large": SIZES["large"][0]}  # whole windows
_ONE_PASS, _PEER = "`correlate`, one 32³ pass", "OpenPIV, the same pass"
_WAYS = (_ONE_PASS, _PEER, "`correlate_volumes`", "`track_particles`", "the same, divergence-free")
Field = tuple[np.ndarray, np.ndarray]  # (..., 3) places and their vectors


def _prepare(way: str, grid: aipr_jax.Grid) -> Callable[[], Field]:
    rng = np.random.default_rng(0)
    middle = rng.uniform(grid.bounds[:, 0], grid.bounds[:, 1], (int(7e-4 * grid.voxels), 3))
    ends, brightness = [middle + side * flow(middle) / 2 for side in (-1, 1)], rng.uniform(0.3, 1, len(middle))

    def at_nodes(field: aipr_jax.VectorField) -> Field:
        return node_points(field.grid), field.vectors

    def at_windows(vectors: np.ndarray) -> Field:
        return grid.to_world(15.5 + 16 * np.moveaxis(np.indices(vectors.shape[:3])[::-1], 0, -1)), vectors

    if way in _WAYS[3:]:
        a, b = (points + rng.normal(0, [0.1, 0.1, 0.2], points.shape) for points in ends)
        return lambda: at_nodes(aipr_jax.track_particles(a, b, grid, divergence_free=way == _WAYS[4])[0])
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
            if way == _PEER and (size != "small" or not importlib.util.find_spec("openpiv")):
                continue
            first, seconds[way], count, error, peak = in_new_process(_measure, way, size)
            ratio = f"{seconds[way] / seconds[_ONE_PASS]:.1f}" if way == _PEER else ""
            each, shape = f"{1e3 * seconds[way] / count:.3f}", "×".join(map(str, SHAPES[size][::-1]))
            yield shape, way, f"{count:,}", error, first, seconds[way], each, f"{peak:.1f}", ratio
