"""The commands that take a recording or its tracks, from start to end, with only `reconstruct`'s code cached."""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path

from harness import Row, in_new_process, run_command
from tracking import write_recording

FRAMES = {"small": 40, "paper": 8, "large": 6}


def _commands(experiment: Path, out: Path) -> Iterator[tuple[str, list[object]]]:
    for jobs in (1, 2):
        yield f"reconstruct --no-volume --jobs {jobs}", [experiment, "--out", out / f"frames {jobs}"]
    yield "track", [experiment, "--pairing", "time-resolved", "--out", tracks := out / "tracks"]
    yield "export --to csv", [tracks, "--out", out / "tracks.csv"]
    yield "export --to paraview", [tracks, "--out", out / "tracks.vtkhdf"]
    yield "statistics", [tracks]
    yield "field", [tracks, "--out", out / "field"]


def rows(args: argparse.Namespace) -> Iterator[Row]:
    yield "Size", "Frames", "Command", "Seconds", "Peak GB"
    for size in args.sizes:
        with tempfile.TemporaryDirectory() as name:
            experiment, cache = Path(name, "scene", "experiment.toml"), Path(name, "cache")
            in_new_process(write_recording, experiment.parent, size, FRAMES[size])
            run_command(["reconstruct", experiment, "--no-volume", "--frames", 0, "--out", Path(name, "first")], cache)
            for command, arguments in _commands(experiment, Path(name)):
                verb, *options = command.split()
                seconds, gigabytes = run_command([verb, *arguments, *options], cache)
                yield size, FRAMES[size], f"`{command}`", seconds, f"{gigabytes:.1f}"
