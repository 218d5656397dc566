"""Time and peak memory of each reconstruction method on one frame, each in a process of its own.

    python benchmarks/methods.py                        # the paper's Table 1 scene: 780×780×140 at 0.15 ppp
    python benchmarks/methods.py --quick mlos fit
    python benchmarks/methods.py --experiment E.toml --peer "python their_mart.py" sf-mart-10

A peer is any command that prints a line of JSON with "seconds". It is timed in the same run, between the methods.
"""

import argparse
import json
import multiprocessing
import resource
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import aipr_jax

METHODS = ("mlos", "sf-mart-5", "sf-mart-10", "aipr", "aipr-loop", "fit")


def write_scene(folder: Path, quick: bool, ppp: float) -> Path:
    grid = aipr_jax.Grid.centred((48, 96, 120) if quick else (140, 780, 780), 0.05)
    cameras, image_shape = aipr_jax.make_rig(grid, distance=6000)
    scene = aipr_jax.make_scene(cameras, grid, image_shape, aipr_jax.Conditions(ppp=ppp), seed=2)
    return aipr_jax.write_experiment(folder, [scene])


def measure(path: Path, name: str, repeats: int) -> tuple[float, float, float]:
    """Seconds of set-up and compilation, median seconds of a warm frame, and peak GB."""
    settings = {"method": "sf-mart", "iterations": int(name[8:])} if name.startswith("sf-mart-") else {"method": name}
    experiment = aipr_jax.load_experiment(path)
    images = experiment.read_frame(0)
    started = time.perf_counter()
    reconstruct = aipr_jax.prepare(images, experiment.cameras, experiment.grid, valid=experiment.valid, **settings)
    cold = time.perf_counter() - started + reconstruct(images).seconds
    warm = statistics.median(reconstruct(images).seconds for _ in range(repeats))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return cold - warm, warm, peak / 1e9


def time_peer(command: str) -> float:
    output = subprocess.run(shlex.split(command), capture_output=True, text=True, check=True).stdout
    return float(json.loads([line for line in output.splitlines() if line.startswith("{")][-1])["seconds"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("methods", nargs="*", default=METHODS)
    parser.add_argument("--experiment", type=Path, help="time its first frame in place of a synthetic one")
    parser.add_argument("--quick", action="store_true", help="120×96×48 voxels")
    parser.add_argument("--ppp", type=float, default=0.15)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--peer")
    args = parser.parse_args()
    print(
        "| method | set-up and compilation, s | warm frame, s | peak GB | peer, s | peer / ours |\n" + "|---" * 6 + "|"
    )
    with tempfile.TemporaryDirectory() as folder:
        path = args.experiment or write_scene(Path(folder), args.quick, args.ppp)
        for name in args.methods:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                cold, warm, peak = process.submit(measure, path, name, args.repeats).result()
            peer = statistics.median(time_peer(args.peer) for _ in range(args.repeats)) if args.peer else None
            against = f"{peer:.2f} | {peer / warm:.1f}" if peer else "|"
            print(f"| {name} | {cold:.1f} | {warm:.2f} | {peak:.2f} | {against} |", flush=True)


if __name__ == "__main__":
    main()
