"""A result's tracks in other programs' formats."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from aipr_jax.errors import InputError
from aipr_jax.geometry.tracks import Tracks, track_spans
from aipr_jax.io.track_files.paraview import write_polylines
from aipr_jax.io.track_files.ptv_is import ptv_is_files, write_ptv_is
from aipr_jax.io.track_files.tables import write_csv
from aipr_jax.io.track_files.tecplot import write_tecplot
from aipr_jax.io.tracks import iter_tracks, summarise_tracks, track_parts

FORMATS = ("paraview", "tecplot", "ptv_is", "csv")
_OTHER_NAMES = {"vtk": "paraview", "vtkhdf": "paraview", "davis": "tecplot", "openptv": "ptv_is", "ptv-is": "ptv_is"}


def export_tracks(
    folder: Path | str, out: Path | str, *, to: str, frames: slice = slice(None), overwrite: bool = False
) -> Path:
    """Writes a result's tracks for another program, a part at a time, and returns `out`.

    Args:
        folder: A result that has tracks/.
        out: The file; for ptv_is, a folder.
        to: One of paraview (polylines, for a name that ends in .vtkhdf), tecplot, ptv_is and csv.
        frames: Only these.
        overwrite: Replaces the file, or all ptv_is files in the folder.
    """
    out, kind = Path(out), _OTHER_NAMES.get(to.lower(), to.lower())
    if kind not in FORMATS:
        raise InputError(f"cannot export to {to!r}; choose one of {', '.join(FORMATS)}")
    summary = summarise_tracks(folder)
    chosen, units = summary.chosen(frames, folder), (summary.unit, summary.time_unit)
    if out.resolve().is_relative_to(track_parts(folder)[0].parent.resolve()):
        raise InputError(f"{out} is among the stored tracks, which could then no longer be read; choose another place")
    if out.exists() and out.is_dir() != (kind == "ptv_is"):
        raise InputError(f"{out}: {kind} needs the name of a {'folder' if kind == 'ptv_is' else 'file'}")
    earlier = list(ptv_is_files(out).values()) if kind == "ptv_is" else [out] * out.exists()
    if earlier and not overwrite:
        raise InputError(f"{earlier[0]} exists; choose another --out, or replace it with --overwrite")

    def parts() -> Iterator[Tracks]:
        return filter(len, iter_tracks(folder, chosen))

    def each_frame() -> Iterator[Tracks]:
        for part in parts():
            yield from (part[rows] for rows in np.split(np.arange(len(part)), np.flatnonzero(np.diff(part.frame)) + 1))

    if next(parts(), None) is None:
        raise InputError(f"{folder} has no tracks in frames {chosen.start} to {chosen.stop - 1}")
    if kind == "paraview":
        write_polylines(out, parts(), track_spans(parts()), *units)
    elif kind == "tecplot":
        write_tecplot(out, each_frame(), *units)
    elif kind == "csv":
        write_csv(out, parts(), summary.columns)
    else:
        for path in earlier:  # one that stayed would link to rows that are gone
            path.unlink()
        write_ptv_is(out, each_frame(), summary.unit)
    return out
