"""The subcommands that work on a result folder."""

from pathlib import Path

from aipr_jax.cli.options import frame_slice


def report(folder: Path) -> None:
    """Write one HTML page that shows a run. The velocity command does so by itself.

    Args:
        folder: Of reconstruct, track, velocity or field.
    """
    from aipr_jax.piv.results.report import write_report

    print(f"Open {write_report(folder)}")


def export(folder: Path, *, to: str, out: Path, frames: str = ":", overwrite: bool = False) -> None:
    """Write a result's tracks for another program.

    Args:
        folder: Of track, velocity or field.
        to: paraview (polylines; name the file NAME.vtkhdf), tecplot (as DaVis exports it), ptv_is (OpenPTV's) or csv.
        out: The file to write; for ptv_is, a folder.
        frames: Only these, as A:B, from A up to but not including B.
        overwrite: Replace the file, or all ptv_is files in the folder.
    """
    from aipr_jax.piv.results.export import export_tracks

    print(f"Wrote {export_tracks(folder, out, to=to, frames=frame_slice(frames), overwrite=overwrite)}")


COMMANDS = (report, export)
