"""The subcommands. They import the library when called, so that `--help` is quick."""

import math
import shlex
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import App, Parameter

from aipr_jax.cli import rig, spray
from aipr_jax.cli.options import frame_slice
from aipr_jax.cli.terminal import join_job, keep_compilations, progress_bar
from aipr_jax.errors import InputError
from aipr_jax.learned.schedule import SCHEDULES, Network
from aipr_jax.reconstruction.settings import DEFAULT_METHOD, Method, VelocitySettings

_VELOCITY = VelocitySettings()

app = App(
    name="aipr",
    help="Volumetric PIV, from camera images to particles and velocity; and spray classification.",
    help_format="plaintext",
    result_action="return_value",
    suppress_keyboard_interrupt=False,
)
for command in (rig.calibrate, rig.init, rig.check, rig.selfcal, spray.app):
    app.command(command)


@app.command
def demo(*, out: Path = Path("aipr-demo")) -> None:
    """Reconstruct a small synthetic scene with each method; score and draw the results.

    Args:
        out: Folder for the picture, and for the scene as an example experiment.
    """
    keep_compilations()
    from aipr_jax.piv.demo import PICTURE, DemoScore, run_demo

    def show(score: DemoScore) -> None:
        print(
            f"{score.method:<10}{score.quality:7.3f}{score.found:8.1%}{score.ghosts:8.1%}{score.seconds:9.3f}",
            flush=True,
        )

    print(f"{'method':<10}{'Q':>7}{'found':>8}{'ghosts':>8}{'seconds':>9}", flush=True)
    run_demo(out, on_score=show)
    following = ["aipr", "reconstruct", str(out / "scene" / "experiment.toml"), "--out", str(out / "result")]
    print(f"\nPicture: {out / PICTURE}\nNext: {shlex.join(following)}")


@app.command
def reconstruct(
    experiment: Path,
    *,
    out: Path,
    method: Method = DEFAULT_METHOD,
    iterations: int | None = None,
    model: Path | None = None,
    frames: str = ":",
    volume: bool = True,
    overwrite: bool = False,
    check_cameras: bool = True,
    keep_doubtful: bool = False,
    jobs: int | None = None,
    distributed: bool = False,
) -> None:
    """Reconstruct the particles of an experiment, frame by frame. The same command resumes a stopped run.

    Args:
        experiment: The experiment file (TOML).
        out: Folder for the results.
        method: How to reconstruct.
        iterations: Of mart and sf-mart; 10 if not given.
        model: Weights from `aipr train`, for aipr and aipr-loop; the shipped ones if not given.
        frames: Places in the sequence as A:B, counted from 0 and without B; or a single one.
        volume: Write each frame's voxels as well as its particles.
        overwrite: Replace the frames that are in the folder; with --frames, only those.
        check_cameras: Refuse cameras that disagree about where the particles are.
        keep_doubtful: Keep a frame that would be refused, marked, with each particle's chance of being a ghost.
        jobs: Frames at once on each device; as many as cores and memory allow if not given.
        distributed: Share the frames among the processes of a SLURM or MPI job, through jax.distributed.
    """
    selection = frame_slice(frames)
    _start_run(distributed, overwrite)
    from aipr_jax.piv.runs import reconstruct as runs

    with progress_bar(method) as advance:
        record = runs.reconstruct(
            experiment,
            out,
            frames=selection,
            overwrite=overwrite,
            jobs=jobs,
            on_progress=advance,
            method=method,
            iterations=iterations,
            model=model,
            volume=volume,
            check_cameras=check_cameras,
            keep_doubtful=keep_doubtful,
        )
    counts = [frame["particles"] for frame in record["frames"]]
    shares = [frame["ghost_share"] for frame in record["frames"] if "ghost_share" in frame]
    print(
        f"{out}: {_some(len(counts), 'frame')}, "
        f"{sum(counts) / max(len(counts), 1):,.0f} particles per frame"
        + (f", of which about {sum(shares) / len(shares):.1%} are ghosts" if shares else "")
    )


@app.command
def velocity(
    experiment: Path,
    *,
    out: Path,
    settings: Annotated[VelocitySettings, Parameter(name="*")] = _VELOCITY,
    method: Method | None = None,
    iterations: int | None = None,
    model: Path | None = None,
    frames: str = ":",
    volume: bool | None = None,
    overwrite: bool = False,
    check_cameras: bool = True,
    keep_doubtful: bool = False,
    jobs: int | None = None,
    distributed: bool = False,
) -> None:
    """From images to velocity. It uses the reconstructions that are in the folder, and resumes a stopped run.

    Args:
        experiment: The experiment file (TOML).
        out: Folder for the results.
        method: How to reconstruct; as already in the folder, or else fit.
        iterations: As for reconstruct.
        model: As for reconstruct; the one that made the frames in the folder if not given.
        frames: The pairs whose first frame has a place from A up to, but without, B; as A:B.
        volume: Write each frame's voxels; by default only where correlation needs them.
        overwrite: Replace the velocities in the folder, and its reconstructions if they are of other settings or
            images; with --frames, only those.
        check_cameras: As for reconstruct.
        keep_doubtful: As for reconstruct.
        jobs: As for reconstruct.
        distributed: As for reconstruct.
    """
    selection = frame_slice(frames)
    _start_run(distributed, overwrite)
    from aipr_jax.piv.runs.velocity import velocity

    reconstruction: dict[str, Any] = dict(
        method=method,
        iterations=iterations,
        model=model,
        volume=volume,
        check_cameras=check_cameras,
        keep_doubtful=keep_doubtful,
    )
    with progress_bar("velocity") as advance:
        record = velocity(
            experiment,
            out,
            settings,
            frames=selection,
            overwrite=overwrite,
            jobs=jobs,
            on_progress=advance,
            **reconstruction,
        )
    counts = [pair["vectors"]["measured"] for pair in record["pairs"]]
    summary = f"{out}: {_some(len(counts), record['settings']['pairing'] + ' pair')}"
    summary += f", {sum(counts) / max(len(counts), 1):,.0f} measured vectors per pair"
    if record.get("pairs_gathered") == len(counts):  # or else another run is still at work
        if uneven := record["uneven_pairs"]:
            summary += f"; {_some(len(uneven), 'pair')} rejected for a repeated or dropped frame"
        if holes := record["holes"]:
            summary += f"; {_some(len(holes), 'hole')} without vectors"
        summary += f"\nOpen {out / 'report.html'}"
    print(summary)


def _some(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


@app.command
def report(folder: Path) -> None:
    """Write one HTML page that shows a run. The velocity command does so by itself.

    Args:
        folder: Of reconstruct or velocity.
    """
    from aipr_jax.piv.results.report import write_report

    print(f"Open {write_report(folder)}")


def _start_run(distributed: bool, overwrite: bool) -> None:
    if distributed and overwrite:
        raise InputError("with --overwrite, the processes of a job would erase each other's results: use a new folder")
    keep_compilations()
    if distributed:
        join_job()


@app.command
def train(
    *,
    out: Path,
    method: Network = "aipr-loop",
    experiment: Path | None = None,
    preset: Literal["mixed", "paper"] | None = None,
    steps: int | None = None,
    stages: int | None = None,
    batch: int | None = None,
    fields: int | None = None,
    learning_rate: float | None = None,
    checkpoint_every: int | None = None,
    seed: int | None = None,
    distributed: bool = False,
) -> None:
    """Train a reconstruction network on scenes made on the fly. The same command resumes a stopped run.

    Args:
        out: Folder for the model, checkpoints, metrics and learning curve. Give it to `reconstruct --model`.
        method: Which network.
        experiment: Train for this experiment's own cameras, spots, seeding and noise.
        preset: Without an experiment: mixed (the default, and the shipped weights') or the paper's recipe.
        steps: Optimiser steps per stage. This and the next five default to the preset's.
        stages: Of aipr-loop.
        batch: Sub-fields per step, over all devices.
        fields: Whole fields held in memory, about 0.1 GB each.
        learning_rate: Adam's highest.
        checkpoint_every: Steps between checkpoints and validations.
        seed: Of the scenes, batches and first weights.
        distributed: Join the other processes of a SLURM or MPI job, through jax.distributed.
    """
    if experiment and preset:
        raise InputError("give --experiment or --preset, not both")
    given = dict(
        steps=steps,
        stages=stages,
        batch=batch,
        fields=fields,
        learning_rate=learning_rate,
        checkpoint_every=checkpoint_every,
        seed=seed,
    )
    changes: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    schedule = replace(SCHEDULES[method, "rig" if experiment else preset or "mixed"], **changes)
    keep_compilations()
    import jax

    if distributed:
        join_job()
    from aipr_jax.learned.recipes import preset_recipe
    from aipr_jax.learned.train import train_model
    from aipr_jax.piv.rig.rig_recipe import rig_recipe

    recipe = rig_recipe(experiment) if experiment else preset_recipe(preset or "mixed", method)
    if batch is None:
        schedule = replace(schedule, batch=math.lcm(schedule.batch, jax.device_count()))
    with progress_bar(method) as advance:
        train_model(recipe, out, schedule, advance)
    print(f"Use it with: aipr reconstruct EXPERIMENT --out DIR --method {method} --model {shlex.quote(str(out))}")
