"""The subcommands that make fields."""

from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from aipr_jax.cli.options import frame_slice, start_run
from aipr_jax.cli.terminal import counted, progress_bar
from aipr_jax.reconstruction.settings import FieldSettings, Method, VelocitySettings

_VELOCITY, _FIELD = VelocitySettings(), FieldSettings()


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
    start_run(distributed, overwrite)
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
    _sum_up(record, out)


def field(
    tracks: Path,
    *,
    out: Path,
    settings: Annotated[FieldSettings, Parameter(name="*")] = _FIELD,
    frames: str = ":",
    overwrite: bool = False,
    jobs: int | None = None,
    distributed: bool = False,
) -> None:
    """From anyone's particle tracks to velocity, vorticity and pressure on a grid. It resumes a stopped run.

    Args:
        tracks: A CSV or Parquet table of track, frame, x, y, z; a folder of ptv_is files; MyPTV's trajectories; a
            Tecplot file; or a result of `aipr track`.
        out: Folder for the results.
        frames: The pairs whose first frame has a number from A up to, but without, B; as A:B.
        overwrite: Replace the tracks and velocities in the folder; with --frames, only those velocities.
        jobs: Fields at once; by default as many as there are cores, up to 4.
        distributed: As for reconstruct.
    """
    selection = frame_slice(frames)
    start_run(distributed, overwrite)
    from aipr_jax.piv.runs.field import field

    with progress_bar("field") as advance:
        record = field(tracks, out, settings, frames=selection, overwrite=overwrite, jobs=jobs, on_progress=advance)
    _sum_up(record, out)


def _sum_up(record: dict[str, Any], out: Path) -> None:
    from aipr_jax.piv.results.field_notes import field_summary

    counts = [pair["vectors"]["measured"] for pair in record["pairs"]]
    summary = f"{out}: {counted(len(counts), record['settings']['pairing'] + ' pair')}"
    summary += f", {sum(counts) / max(len(counts), 1):,.0f} measured vectors per pair"
    if record.get("pairs_gathered") == len(counts):  # or else another run is still at work
        if uneven := record["uneven_pairs"]:
            summary += f"; {counted(len(uneven), 'pair')} rejected for a repeated or dropped frame"
        if holes := record["holes"]:
            summary += f"; {counted(len(holes), 'hole')} without vectors"
        summary += "".join(f"\n{name}: {text}" for name, text in field_summary(record))
        summary += f"\nOpen {out / 'report.html'}"
    print(summary)


COMMANDS = (velocity, field)
