"""The subcommands that work on a result folder."""

from pathlib import Path

from aipr_jax.cli.options import frame_slice
from aipr_jax.errors import InputError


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


def statistics(
    folder: Path,
    *,
    x: str | None = None,
    y: str | None = None,
    z: str | None = None,
    size: float | None = None,
    period: float | None = None,
    phases: int | None = None,
    phase_zero: float = 0.0,
    frames: str = ":",
    out: Path | None = None,
    overwrite: bool = False,
) -> None:
    """Bin all tracks into means and Reynolds stresses, with 95 % intervals.

    Args:
        folder: Of track, velocity or field.
        x: The bins along x: their number, as 20; from, to and number, as --x=-5:5:20; or their edges, as 0,0.1,0.3,1.
        y: The same along y.
        z: The same along z.
        size: Of the bins along the other axes. By default each holds some 2,000 rows.
        period: Of a periodic flow, to bin by phase as well. In seconds, or in frames if the tracks have no dt.
        phases: The number of bins in a period; 12 by default.
        phase_zero: A time at which the phase is 0.
        frames: Only these, as A:B, from A up to but not including B.
        out: The netCDF file; statistics.nc in the folder by default. A picture is written beside it.
        overwrite: Replace files of these names that are not earlier statistics.
    """
    from aipr_jax.piv.results.statistics import write_statistics

    axes = {name: _bins_along(name, text) for name, text in zip("xyz", (x, y, z), strict=True) if text is not None}
    options = {"size": size, "period": period, "phases": phases, "phase_zero": phase_zero, **axes}
    path = write_statistics(folder, out, overwrite=overwrite, frames=frame_slice(frames), **options)
    print(f"Wrote {path} and {path.with_suffix('.png')}")


def _bins_along(axis: str, text: str) -> int | list[float]:
    from aipr_jax.fields.statistics_bins import check_count

    try:
        if ":" not in text:
            return [float(edge) for edge in text.split(",")] if "," in text else int(text)
        first, last, number = text.split(":")
        start, stop, count = float(first), float(last), int(number)
    except ValueError as error:
        raise InputError(f"--{axis} {text}: expected a number of bins, FROM:TO:NUMBER, or edges with commas") from error
    check_count(count)
    return [start + (stop - start) * nth / max(count, 1) for nth in range(count + 1)]


COMMANDS = (report, export, statistics)
