"""Velocimetry on true particles and volumes of a known flow, beside OpenPIV if it is installed (pip install openpiv).

python benchmarks/velocity.py [--shape Z Y X]
"""

import argparse
import importlib.util
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import aipr_jax
from aipr_jax.geometry.vectors import node_points


def flow(points: np.ndarray) -> np.ndarray:
    """An Arnold-Beltrami-Childress flow on a stream, in voxels per frame."""
    phase = points * (2 * np.pi / np.array([90, 110, 130]))
    return np.array([3, -1, 0.5]) + 1.3 * (np.sin(np.roll(phase, 1, -1)) + np.cos(np.roll(phase, 2, -1)))


def measure(
    name: str, run: Callable[[], Any], read: Callable[[Any], tuple[np.ndarray, np.ndarray]], warm: bool = True
) -> float:
    """Prints and returns milliseconds per vector. `read` gives a result's (..., 3) places and vectors."""
    seconds = []
    for _ in range(1 + warm):
        started, result = time.perf_counter(), jax.block_until_ready(run())
        seconds.append(time.perf_counter() - started)
    places, vectors = read(result)
    inner = (abs(places) <= grid.counts / 2 - 16).all(-1)
    error, each = np.sqrt(np.nanmean(((vectors - flow(places))[inner] ** 2).sum(-1))), 3e3 * seconds[-1] / vectors.size
    print(f"{name:<26}{seconds[0]:8.2f}{seconds[-1]:8.2f}{vectors.size // 3:9}{each:10.3f}{error:8.3f}", flush=True)
    return each


def at_windows(vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return grid.to_world(15.5 + 16 * np.moveaxis(np.indices(vectors.shape[:3])[::-1], 0, -1)), vectors


def at_nodes(field: aipr_jax.VectorField) -> tuple[np.ndarray, np.ndarray]:
    return node_points(field.grid), field.vectors


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", nargs=3, type=int, default=(128, 256, 256), help="multiples of 16")
    grid, rng = aipr_jax.Grid.centred(tuple(parser.parse_args().shape)), np.random.default_rng(0)
    middle = rng.uniform(grid.bounds[:, 0], grid.bounds[:, 1], (int(7e-4 * grid.voxels), 3))
    ends, brightness = [middle + way * flow(middle) / 2 for way in (-1, 1)], rng.uniform(0.3, 1, len(middle))
    first, second = (aipr_jax.render_volume(aipr_jax.Particles(points, brightness), grid) for points in ends)
    a, b = (points + rng.normal(0, [0.1, 0.1, 0.2], points.shape) for points in ends)
    print(f"{'':<26}{'first s':>8}{'warm s':>8}{'vectors':>9}{'ms each':>10}{'rms':>8}")
    ours = measure(
        "one 32³ pass", lambda: aipr_jax.correlate(first, second).displacement, lambda d: at_windows(np.asarray(d))
    )
    measure("multi-pass", lambda: aipr_jax.correlate_volumes(first, second, grid), at_nodes)
    measure("tracking", lambda: aipr_jax.track_particles(a, b, grid)[0], at_nodes)
    measure(
        "tracking, divergence-free", lambda: aipr_jax.track_particles(a, b, grid, divergence_free=True)[0], at_nodes
    )
    if importlib.util.find_spec("openpiv"):
        from openpiv.pyprocess3D import extended_search_area_piv3D

        def peer() -> Any:
            return extended_search_area_piv3D(first, second, (32,) * 3, (16,) * 3, (1,) * 3, (32,) * 3)

        theirs = measure(
            "OpenPIV, one 32³ pass", peer, lambda r: at_windows(np.stack([r[2], -r[0], r[1]], -1)), warm=False
        )
        print(f"One pass is {theirs / ours:.1f} times OpenPIV's rate")
