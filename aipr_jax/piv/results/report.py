"""One HTML page that shows a run, and needs no other file."""

import base64
import functools
import gzip
import io
import json
import logging
from collections.abc import Iterator
from pathlib import Path

import h5netcdf
import jinja2
import numpy as np
from matplotlib.figure import Figure

from aipr_jax.errors import InputError
from aipr_jax.io.atomic import replacing
from aipr_jax.io.guard import refuse_to_replace
from aipr_jax.io.records import Record, differences, read_record
from aipr_jax.io.tracks import track_parts
from aipr_jax.io.vectors import read_field
from aipr_jax.piv.results.field_plots import draw_planes, draw_series
from aipr_jax.piv.results.findings import findings
from aipr_jax.piv.results.report_summary import Tracked, count_tracks, even_pairs, summary_rows
from aipr_jax.piv.results.run_record import RECORD_FILE, essence
from aipr_jax.piv.results.scene import Scene, build_scene, relative_pressure, tracks_around
from aipr_jax.piv.results.series import SERIES_FILE, VELOCITY_RECORD, field_file, units_of
from aipr_jax.piv.results.track_plots import draw_tracks
from aipr_jax.velocimetry.derived import vorticity

log = logging.getLogger(__name__)

REPORT_FILE, REPORT_MARK = "report.html", "<title>aipr_jax: "
MAX_BYTES = 18_000_000  # that the page is planned for; it stays under 20 MB
_MOST_FAILURES, _LONGEST_FAILURE = 200, 2000  # that are listed, and their letters
_DRAWN_ROWS = 6000  # in the picture of the tracks
_FRAME_CURVES = {
    "particles": "particles",
    "in_tracks": "particles in tracks",
    "ghost_share": "estimated share of ghosts",
    "moved": "largest shift of a camera (pixels)",
    "unexplained": "share of the light unexplained",
    "seconds": "seconds",
}
_PAIR_CURVES = {
    "matches": "matched particles",
    "measured": "measured vectors",
    "median_shift_voxels": "median shift (voxels)",
    "left_out_error": "error at tracks left out",
}

Picture = tuple[str, Figure | bytes]  # with its title


def write_report(out: Path | str, *, overwrite: bool = False) -> Path:
    """Writes report.html into a folder of `reconstruct`, `track`, `velocity` or `field`, and returns its path.

    Only `overwrite` replaces another's page.
    """
    out = Path(out)
    has_others = (out / VELOCITY_RECORD).exists() or track_parts(out / "tracks")
    run = read_record(out / RECORD_FILE, "frames") if (out / RECORD_FILE).exists() or not has_others else {}
    if not overwrite:
        refuse_to_replace([out / REPORT_FILE], REPORT_MARK)
    flow, tracked = _flow(out, run), count_tracks(out)
    failures = _failures(run, flow)
    run, flow = run if run.get("frames") else {}, flow if flow.get("pairs") else {}
    if not (run or flow or tracked):
        raise InputError(f"{out} holds no finished frames")
    notes = [note for own, items in ((run, "frames"), (flow, "pairs")) if own for note in findings(own, items)]
    figures = [*(_tracks(out, tracked) if tracked else ()), *(_fields(out, flow) if flow else ())]
    content: dict[str, object] = {
        "name": out.resolve().name,
        "summary": summary_rows(run, tracked, flow),
        "lists": [
            ("Warnings", [f"{note[0].upper()}{note[1:]}." for note in notes]),
            (f"{len(failures):,} failed", [line[:_LONGEST_FAILURE] for line in failures[:_MOST_FAILURES]]),
        ],
        "pictures": [(title, _encoded(own)) for title, own in (*figures, *_frames(out, run, tracked))],
        "settings": json.dumps((flow or run)["settings"], indent=2) if flow or run else None,
    }
    pages = jinja2.PackageLoader(__package__, "page")
    template = jinja2.Environment(loader=pages, autoescape=True, trim_blocks=True).get_template("report.html")
    if flow or tracked:
        room = max(MAX_BYTES - len(template.render(content)) - len(_plotly()), 0)
        content |= {"scene": _scene(out, tracked, flow, room), "plotly": _plotly()}
    with replacing(out / REPORT_FILE) as partial:
        partial.write_text(template.render(content), encoding="utf-8", errors="replace")
    return out / REPORT_FILE


def _scene(out: Path, tracked: Tracked | None, flow: Record, room: int) -> Scene | None:
    summary = tracked.summary if tracked else None
    if summary and not flow:
        return build_scene(out, summary, [], (summary.unit, summary.time_unit), room)
    units = units_of(flow)
    return build_scene(out, summary, [pair["index"] for pair in even_pairs(flow)], (units.length, units.time), room)


@functools.cache
def _plotly() -> str:
    from plotly.offline import get_plotlyjs

    return _encoded(gzip.compress(get_plotlyjs().encode(), compresslevel=3, mtime=0))


def _encoded(content: Figure | bytes) -> str:
    if isinstance(content, Figure):
        content.savefig(buffer := io.BytesIO(), format="png", dpi=90)
        content = buffer.getvalue()
    return base64.b64encode(content).decode()


def _flow(out: Path, run: Record) -> Record:
    """The content of velocity.json, if it is of these frames."""
    if not (out / VELOCITY_RECORD).exists():
        return {}
    try:
        flow = read_record(out / VELOCITY_RECORD, "pairs")
    except InputError as error:
        log.warning("%s; the report shows no velocities", error)
        return {}
    settings = flow["settings"]
    if run and "source" not in settings and differences(essence(settings["reconstruction"]), essence(run["settings"])):
        log.warning("the velocities in %s are of earlier frames, and the report leaves them out", out)
        return {}
    return flow


def _failures(run: Record, flow: Record) -> list[str]:
    records = (("Frame", run), ("Pair", flow))
    failed = [f"{noun} {f['index']}: {f['error']}" for noun, own in records for f in own.get("failed", [])]
    doubtful = [frame for frame in run.get("frames", []) if "doubtful" in frame]
    return failed + [f"Frame {frame['index']} is doubtful, and kept: {frame['doubtful']}" for frame in doubtful]


def _tracks(out: Path, tracked: Tracked) -> Iterator[Picture]:
    summary, frames = tracked.summary, sorted(tracked.per_frame)
    tracks, _ = tracks_around(out, summary, frame := frames[len(frames) // 2], _DRAWN_ROWS)
    figure = draw_tracks(tracks, tracked.lengths, summary.unit, f"{summary.unit}/{summary.time_unit}")
    yield f"{len(np.unique(tracks.track)):,} tracks around frame {frame}, and the lengths of all", figure


def _fields(out: Path, record: Record) -> Iterator[Picture]:
    pairs, units = even_pairs(record), units_of(record)
    field, name = read_field(field_file(out, pairs[0]["index"])), units.quantity.capitalize()

    def magnitudes(vectors: np.ndarray, shown: np.ndarray) -> Figure:
        size = np.linalg.norm(shown, axis=-1, keepdims=True).repeat(3, -1)
        return draw_planes(field.grid, vectors, size, units.length, f"magnitude ({units.vector})")

    yield f"{name} of pair {pairs[0]['index']}; grey has no vectors", magnitudes(field.vectors, field.vectors)
    label = f"vorticity along each plane's third axis (1/{units.time})"
    yield "Its vorticity", draw_planes(field.grid, field.vectors, vorticity(field), units.length, label, signed=True)
    yield "Its uncertainty", magnitudes(field.vectors, field.sigma)
    middle = pairs[len(pairs) // 2]["index"]
    if (pressure := relative_pressure(own := read_field(field_file(out, middle)))) is not None:
        shades, label = pressure[..., None].repeat(3, -1), "pressure about its median (Pa)"
        yield f"Pressure of pair {middle}", draw_planes(own.grid, own.vectors, shades, units.length, label, signed=True)
    if len(pairs) > 1 and (out / SERIES_FILE).exists():
        with h5netcdf.File(out / SERIES_FILE) as file:
            mean, rms = (np.stack([file[f"{axis}_{kind}"][...] for axis in "uvw"], -1) for kind in ("mean", "rms"))
            count = (file["time_steps"][...] == 1).sum() if "time_steps" in file else len(file["t"])
        yield f"Mean of {count:,} pairs", magnitudes(mean, mean)
        yield "Rms about that mean", magnitudes(mean, rms)
    entries = [pair | pair["vectors"] for pair in record["pairs"]]
    yield "Per pair", draw_series(entries, _PAIR_CURVES, "pair, by its first frame")


def _frames(out: Path, run: Record, tracked: Tracked | None) -> Iterator[Picture]:
    entries = {frame["index"]: dict(frame) for frame in run.get("frames", [])}
    for entry in entries.values():
        if shifts := entry.get("shifts_pixels"):
            entry["moved"] = np.linalg.norm(shifts, axis=1).max()
    if tracked and any(entries.get(frame, {}).get("particles") != rows for frame, rows in tracked.per_frame.items()):
        for frame in {*entries, *tracked.per_frame}:
            entries.setdefault(frame, {"index": frame})["in_tracks"] = tracked.per_frame[frame]
    if entries:
        yield "Per frame", draw_series([entries[frame] for frame in sorted(entries)], _FRAME_CURVES, "frame")
    for path in sorted(out.glob("overview_*.png"))[:1]:
        yield "Particles and residuals", path.read_bytes()
