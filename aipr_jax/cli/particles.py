"""The subcommands that find particles."""

import shlex
from pathlib import Path
from typing import Any

from aipr_jax.cli.options import frame_slice, start_run
from aipr_jax.cli.terminal import counted, keep_compilations, progress_bar
from aipr_jax.reconstruction.settings import DEFAULT_METHOD, Method, Pairing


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
    start_run(distributed, overwrite)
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
    print(_summary(out, record["frames"]))


def _summary(out: Path, frames: list[dict[str, Any]]) -> str:
    counts = [frame["particles"] for frame in frames]
    shares = [frame["ghost_share"] for frame in frames if "ghost_share" in frame]
    ghosts = f", of which about {sum(shares) / len(shares):.1%} are ghosts" if shares else ""
    return (
        f"{out}: {counted(len(counts), 'frame')}, {sum(counts) / max(len(counts), 1):,.0f} particles per frame{ghosts}"
    )


def track(
    experiment: Path,
    *,
    out: Path,
    frames: str = ":",
    pairing: Pairing | None = None,
    max_shift: float | None = None,
    overwrite: bool = False,
    check_cameras: bool = True,
    keep_doubtful: bool = False,
    jobs: int | None = None,
    distributed: bool = False,
) -> None:
    """From time-resolved images or double frames to particle tracks. The same command resumes a stopped run.

    Args:
        experiment: The experiment file (TOML).
        out: Folder for the results.
        frames: Places in the sequence as A:B, counted from 0 and without B.
        pairing: Whether the frames are evenly spaced or come in twos; in place of the experiment file's.
        max_shift: A limit on the first search for the flow, in voxels a frame; found from the particles if not given.
        overwrite: Replace the tracks and the frames that are in the folder; with --frames, only those.
        check_cameras: As for reconstruct.
        keep_doubtful: As for reconstruct.
        jobs: Stretches of frames at once on each device; as many as cores and memory allow if not given.
        distributed: As for reconstruct.
    """
    selection = frame_slice(frames)
    start_run(distributed, overwrite)
    from aipr_jax.piv.runs.track import track

    with progress_bar("tracking") as advance:
        record = track(
            experiment,
            out,
            frames=selection,
            pairing=pairing,
            max_shift=max_shift,
            overwrite=overwrite,
            jobs=jobs,
            on_progress=advance,
            check_cameras=check_cameras,
            keep_doubtful=keep_doubtful,
        )
    print(f"{_summary(out, record['frames'])}\nOpen {out / 'report.html'}")


COMMANDS = demo, reconstruct, track
