"""`aipr track` from start to end beside OpenLPT's Shake-The-Box, on clean recordings of a steady flow."""

import argparse
import importlib.util
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from harness import SIZES, VOXEL, Row, first_and_second, flow, in_new_process, run_command

import aipr_jax

PPP = 0.05
FRAMES = {"small": (24, 200), "paper": (24,), "large": (8,)}


def _film(size: str, frames: int) -> list[aipr_jax.Scene]:
    grid = aipr_jax.Grid.centred(SIZES[size][0], VOXEL)
    cameras, shape = aipr_jax.make_rig(grid, distance=6000)
    conditions = aipr_jax.Conditions(ppp=PPP)
    return aipr_jax.make_recording(cameras, grid, shape, conditions, lambda at: VOXEL * flow(at / VOXEL), frames, 2027)


def write_recording(folder: Path, size: str, frames: int) -> list[np.ndarray]:
    """An experiment; returns the true positions in each frame."""
    aipr_jax.write_experiment(folder, scenes := _film(size, frames))
    return [scene.particles.positions for scene in scenes]


def _peer(size: str, frames: int) -> tuple[float, list[np.ndarray]]:
    from peers import openlpt_stb

    return openlpt_stb.track(_film(size, frames))


def _scores(found: Sequence[np.ndarray], true: Sequence[np.ndarray]) -> Row:
    scores = [aipr_jax.match_particles(*own, VOXEL) for own in zip(found, true, strict=True)]
    return [f"{100 * np.mean([getattr(own, name) for own in scores]):.2f}" for name in ("found", "ghosts")]


def rows(args: argparse.Namespace) -> Iterator[Row]:
    yield "Size", "Frames", "Program", "First run, s", "Second run, s", "Peak GB", "Found, %", "Ghosts, %"
    for size, frames in [(own, count) for own in args.sizes for count in FRAMES[own]]:
        with tempfile.TemporaryDirectory() as name:
            scene, out, runs = Path(name, "scene"), Path(name, "out"), []
            true, is_long = in_new_process(write_recording, scene, size, frames), size == "large" or frames > 100
            for _ in range(1 if is_long else 2):
                shutil.rmtree(out, ignore_errors=True)
                arguments = "track", scene / "experiment.toml", "--out", out, "--pairing", "time-resolved"
                runs.append(run_command(arguments, Path(name, "cache")))
            tracks = aipr_jax.read_tracks(out)
            found = [tracks.position[tracks.frame == frame] for frame in range(frames)]
        yield size, frames, "`aipr track`", *first_and_second(runs), *_scores(found, true)
        if not is_long and importlib.util.find_spec("pyopenlpt"):
            seconds, found = in_new_process(_peer, size, frames)
            yield size, frames, "OpenLPT", seconds, "", "", *_scores(found, true)
