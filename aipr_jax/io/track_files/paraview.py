"""Tracks as polylines in a VTKHDF file."""

import tempfile
from collections.abc import Iterable
from pathlib import Path

import h5py
import numpy as np

from aipr_jax.geometry.tracks import Tracks, TrackSpans
from aipr_jax.io.hdf5 import hdf5_stream

FORMAT_VERSION = 1


def write_polylines(path: Path, parts: Iterable[Tracks], spans: TrackSpans, unit: str, time_unit: str) -> None:
    """A line for each track, or a vertex if it has one row. `parts`, the points, come in order of time."""
    total, single = int(spans.rows.sum()), spans.rows == 1
    cells = np.argsort(~single, kind="stable")  # VTK numbers vertices before lines
    offsets = np.r_[0, spans.rows[cells].cumsum()]
    free = offsets[:-1][np.argsort(cells)]  # where each track's next point goes in the list of all cells' points
    with hdf5_stream(path) as stream, h5py.File(stream, "w") as file, tempfile.TemporaryFile(dir=path.parent) as spare:
        file.attrs.update(format_version=FORMAT_VERSION, unit=unit, time_unit=time_unit)
        root = file.create_group("VTKHDF")
        root.attrs.update(Version=[2, 0], Type=np.bytes_("PolyData"))
        root["NumberOfPoints"], root["CellData/track"], root["CellData/length"] = (
            [total],
            spans.track[cells],
            spans.rows[cells],
        )
        connectivity, done = np.memmap(spare, np.int64, "w+", shape=total), 0
        for part in parts:
            for name, values in part.arrays().items():
                kind = np.float32 if values.dtype.kind == "f" and name not in ("position", "t") else values.dtype
                key, shape = "Points" if name == "position" else f"PointData/{name}", (total, *values.shape[1:])
                unknown = np.nan if values.dtype.kind == "f" else 0
                root.require_dataset(key, shape, kind, fillvalue=unknown)[done : done + len(part)] = values
            order = np.lexsort((part.frame, part.track))
            own, first, counts = np.unique(spans.place(part.track[order]), return_index=True, return_counts=True)
            connectivity[(free[own] - first).repeat(counts) + np.arange(len(part))] = done + order
            free[own] += counts
            done += len(part)
        vertices = single.sum()
        kinds = {"Vertices": offsets[: vertices + 1], "Lines": offsets[vertices:]}
        for name, own in (kinds | dict.fromkeys(("Polygons", "Strips"), offsets[:1])).items():
            group = root.create_group(name)
            group["NumberOfCells"], group["NumberOfConnectivityIds"] = [len(own) - 1], [own[-1] - own[0]]
            group["Offsets"], group["Connectivity"] = own - own[0], connectivity[own[0] : own[-1]]
