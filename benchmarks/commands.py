"""Each PIV command from start to end, on two frames: with nothing compiled and, unless large, again."""

import argparse
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from harness import Row, first_and_second, in_new_process, run_command, write_pair

PPP = 0.02  # which `selfcal` wants


def _commands(scene: Path, out: Path, size: str) -> Iterator[tuple[str, list[object]]]:
    experiment, markers = scene / "experiment.toml", sorted(scene.glob("cam*_markers.csv"))
    images = [scene / f"cam{j}" / "*.tif" for j in range(1, len(markers) + 1)]
    if size == "small":
        yield "--help", []
        yield "demo", ["--out", out]
        yield "train", ["--experiment", experiment, "--stages", 1, "--steps", 100, "--out", out]
    yield "calibrate", [*markers, "--out", out]
    yield "init", [out / "experiment.toml", "--images", *images, "--calibrations", *markers]
    yield "check", [experiment, "--no-volume", "--out", out / "check.png"]
    yield "selfcal", [experiment, "--out", out]
    yield "reconstruct", [experiment, "--out", out]
    yield "velocity", [experiment, "--out", out]
    yield "report", [out]


def rows(args: argparse.Namespace) -> Iterator[Row]:
    yield "Size", "Command", "First run, s", "Second run, s", "Peak GB"
    for size in args.sizes:
        with tempfile.TemporaryDirectory() as name:
            scene, out = Path(name, "scene"), Path(name, "out")
            in_new_process(write_pair, scene, size, PPP)
            for command, arguments in _commands(scene, out, size):
                if args.only and command not in args.only:
                    continue
                runs = []
                for _ in range(1 if size == "large" else 2):
                    if command != "report":
                        shutil.rmtree(out, ignore_errors=True)
                    runs.append(run_command([command, *arguments], Path(name, f"cache {command}")))
                yield size, f"`{command}`", *first_and_second(runs)
