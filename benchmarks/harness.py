"""What the benchmarks share: scenes, fresh processes, clocks and tables."""

import multiprocessing
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

import aipr_jax

Result = TypeVar("Result")
Row = Sequence[object]

# (z, y, x) voxels, and particles per pixel. The large one is a rig of four 4-megapixel cameras.
SIZES = {"small": ((48, 96, 120), 0.15), "paper": ((140, 780, 780), 0.15), "large": ((256, 2048, 2048), 0.05)}
VOXEL = 0.05  # mm
_RSS_UNIT = 1 if sys.platform == "darwin" else 1024


class Usage(NamedTuple):
    seconds: float
    gigabytes: float  # at the peak


def flow(points: np.ndarray) -> np.ndarray:
    """An Arnold-Beltrami-Childress flow on a stream, in voxels per frame, at (..., 3) points in voxels."""
    phase = points * (2 * np.pi / np.array([90, 110, 130]))
    return np.array([3, -1, 0.5]) + 1.3 * (np.sin(np.roll(phase, 1, -1)) + np.cos(np.roll(phase, 2, -1)))


def make_scene(size: str, ppp: float | None = None) -> aipr_jax.Scene:
    """Clean images by four pinhole cameras in a cross."""
    grid = aipr_jax.Grid.centred(SIZES[size][0], VOXEL)
    cameras, image_shape = aipr_jax.make_rig(grid, distance=6000)
    return aipr_jax.make_scene(cameras, grid, image_shape, aipr_jax.Conditions(ppp=ppp or SIZES[size][1]), seed=2027)


def write_pair(folder: Path, size: str, ppp: float) -> Path:
    """An experiment of two frames of `flow`."""
    from aipr_jax.synthetic.scenes import photograph

    first, conditions = make_scene(size, ppp), aipr_jax.Conditions(ppp=ppp)
    moved = replace(first.particles, positions=(at := first.particles.positions) + VOXEL * flow(at / VOXEL))
    rows, columns = first.images.shape[1:]
    images = photograph(moved, first.cameras, (rows, columns), conditions, np.random.default_rng(0))
    return aipr_jax.write_experiment(folder, [first, replace(first, particles=moved, images=images)])


def timed(run: Callable[[], Result], repeats: int = 1) -> tuple[float, Result]:
    """The median seconds of some calls, and the last one's result."""
    seconds = []
    for _ in range(repeats):
        result: Any = None  # so that two are never held at once
        started, result = time.perf_counter(), run()
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds), result


def peak_gigabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * _RSS_UNIT / 1e9


def in_new_process(function: Callable[..., Result], *arguments: object) -> Result:
    """So that it finds nothing compiled, and has a peak of memory of its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def run_command(arguments: Sequence[object], cache: Path) -> Usage:
    """Runs `aipr`, with its compiled code kept in `cache`."""
    command = [sys.executable, "-m", "aipr_jax", *map(str, arguments)]
    with tempfile.TemporaryFile("w+") as log:
        started, variables = time.perf_counter(), os.environ | {"JAX_COMPILATION_CACHE_DIR": str(cache)}
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=log, stderr=log, env=variables).pid, 0)
        if status:
            log.seek(0)
            raise RuntimeError(f"{' '.join(command)} failed:\n{log.read()}")
    return Usage(time.perf_counter() - started, usage.ru_maxrss * _RSS_UNIT / 1e9)


def first_and_second(runs: Sequence[Usage]) -> Row:
    """The cells for one or two runs of a command."""
    return runs[0].seconds, runs[1].seconds if runs[1:] else "", f"{runs[-1].gigabytes:.1f}"


def print_table(rows: Iterable[Row]) -> None:
    """As Markdown, each row as soon as it is measured. The first is the header."""
    for i, row in enumerate(rows):
        cells = [f"{c:.{sum(c < top for top in (0.1, 10, 100))}f}" if isinstance(c, float) else str(c) for c in row]
        print(f"| {' | '.join(cells)} |" + ("" if i else "\n" + "|---" * len(row) + "|"), flush=True)
    print()
