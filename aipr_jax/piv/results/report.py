"""One HTML page that shows a run, and needs no other file."""

import base64
import io
import json
import logging
from collections.abc import Iterator
from html import escape
from pathlib import Path

import h5netcdf
import numpy as np
from matplotlib.figure import Figure

from aipr_jax.errors import InputError
from aipr_jax.io.atomic import replacing
from aipr_jax.io.guard import refuse_to_replace
from aipr_jax.io.records import Record, differences, read_record, releases
from aipr_jax.io.vectors import read_field
from aipr_jax.piv.results.field_plots import draw_planes, draw_series
from aipr_jax.piv.results.findings import findings
from aipr_jax.piv.results.run_record import RECORD_FILE, essence
from aipr_jax.piv.results.series import SERIES_FILE, VELOCITY_RECORD, field_file, units_of
from aipr_jax.velocimetry.derived import vorticity

log = logging.getLogger(__name__)

REPORT_FILE, REPORT_MARK = "report.html", "<title>aipr_jax: "
_STYLE = (
    "body{font:16px/1.5 system-ui,sans-serif;max-width:75rem;margin:2rem auto;padding:0 1rem;"
    "color:#222;background:#fff}"
    "img{max-width:100%}th{text-align:left;padding-right:2rem}pre{overflow:auto}li{overflow-wrap:anywhere;color:#a00}"
)
_FRAME_CURVES = {
    "particles": "particles",
    "ghost_share": "estimated share of ghosts",
    "moved": "largest shift of a camera (pixels)",
    "unexplained": "share of the light unexplained",
    "seconds": "seconds",
}
_PAIR_CURVES = {
    "matches": "matched particles",
    "measured": "measured vectors",
    "median_shift_voxels": "median shift (voxels)",
}


def _picture(title: str, content: Figure | bytes) -> str:
    if isinstance(content, Figure):
        content.savefig(buffer := io.BytesIO(), format="png", dpi=90)
        content = buffer.getvalue()
    title, encoded = escape(title), base64.b64encode(content).decode()
    return f'<h2>{title}</h2><img alt="{title}" src="data:image/png;base64,{encoded}">'


def _list(title: str, lines: list[str]) -> str:
    return f"<h2>{title}</h2><ul>{''.join(f'<li>{escape(line)}' for line in lines)}</ul>" if lines else ""


def _even_pairs(record: Record) -> list[Record]:
    uneven = {pair["index"] for pair in record.get("uneven_pairs", [])}
    return [pair for pair in record["pairs"] if pair["index"] not in uneven]


def _fields(out: Path, record: Record) -> Iterator[str]:
    pairs, units = _even_pairs(record), units_of(record)
    field, name = read_field(field_file(out, pairs[0]["index"])), units.quantity.capitalize()

    def magnitudes(title: str, vectors: np.ndarray, shown: np.ndarray) -> str:
        size = np.linalg.norm(shown, axis=-1, keepdims=True).repeat(3, -1)
        return _picture(title, draw_planes(field.grid, vectors, size, units.length, f"magnitude ({units.vector})"))

    yield magnitudes(f"{name} of pair {pairs[0]['index']}; grey has no vectors", field.vectors, field.vectors)
    label = f"vorticity along each plane's third axis (1/{units.time})"
    yield _picture(
        "Its vorticity", draw_planes(field.grid, field.vectors, vorticity(field), units.length, label, signed=True)
    )
    yield magnitudes("Its uncertainty", field.vectors, field.sigma)
    if len(pairs) > 1 and (out / SERIES_FILE).exists():
        with h5netcdf.File(out / SERIES_FILE) as file:
            mean, rms = (np.stack([file[f"{axis}_{kind}"][...] for axis in "uvw"], -1) for kind in ("mean", "rms"))
            count = (file["time_steps"][...] == 1).sum() if "time_steps" in file else len(file["t"])
        yield magnitudes(f"Mean of {count:,} pairs", mean, mean)
        yield magnitudes("Rms about that mean", mean, rms)
    entries = [pair | pair["vectors"] for pair in record["pairs"]]
    yield _picture("Per pair", draw_series(entries, _PAIR_CURVES, "pair, by its first frame"))


def _with_movement(frame: Record) -> Record:
    shifts = frame.get("shifts_pixels")
    return frame | {"moved": np.linalg.norm(shifts, axis=1).max()} if shifts else frame


def _summary(run: Record, flow: Record) -> Iterator[tuple[str, str]]:
    frames, grid = run["frames"], run["settings"]["grid"]
    yield "Volume", f"{' × '.join(map(str, grid['shape'][::-1]))} voxels of {grid['voxel_size']:g} {grid['unit']}"
    yield (
        "Frames",
        f"{len(frames):,} by {run['settings']['method']}, "
        f"with {np.mean([f['particles'] for f in frames]):,.0f} particles each",
    )
    hand = (flow or run).get("handedness", "unknown")
    yield "Axes", "their handedness cannot be told from the cameras" if hand == "unknown" else f"{hand}-handed"
    yield "Made by", f"aipr_jax {' and '.join(releases(run, 'frames'))}"
    if flow:
        settings, pairs = flow["settings"], _even_pairs(flow)
        timing = f"dt = {settings['dt']:g} s" if settings["dt"] else "no dt, so displacement per frame"
        yield "Pairs", f"{len(flow['pairs']):,} by {settings['technique']}; {settings['pairing']}; {timing}"
        counts = {flag: sum(pair["vectors"][flag] for pair in pairs) for flag in pairs[0]["vectors"]}
        yield "Vectors", ", ".join(f"{count / sum(counts.values()):.1%} {flag}" for flag, count in counts.items())


def _flow(out: Path, run: Record) -> Record:
    """The content of velocity.json, if it is of these frames."""
    if not (out / VELOCITY_RECORD).exists():
        return {}
    try:
        flow = read_record(out / VELOCITY_RECORD, "pairs")
    except InputError as error:
        log.warning("%s; the report shows no velocities", error)
        return {}
    if differences(essence(flow["settings"]["reconstruction"]), essence(run["settings"])):
        log.warning("the velocities in %s are of earlier frames, and the report leaves them out", out)
        return {}
    return flow


def write_report(out: Path | str, *, overwrite: bool = False) -> Path:
    """Writes report.html into a folder of `reconstruct` or `velocity`. Only `overwrite` replaces another's page."""
    out = Path(out)
    run = read_record(out / RECORD_FILE, "frames")
    if not overwrite:
        refuse_to_replace([out / REPORT_FILE], REPORT_MARK)
    flow = _flow(out, run)
    if not run["frames"]:
        raise InputError(f"{out} holds no finished frames")
    failures = [
        f"{noun} {f['index']}: {f['error']}"
        for noun, own in (("Frame", run), ("Pair", flow))
        for f in own.get("failed", [])
    ]
    failures += [f"Frame {f['index']} is doubtful, and kept: {f['doubtful']}" for f in run["frames"] if "doubtful" in f]
    flow = flow if flow.get("pairs") else {}
    notes = [*findings(run, "frames"), *(findings(flow, "pairs") if flow else ())]
    name = escape(out.resolve().name)
    parts = [
        f'<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        f"{REPORT_MARK}{name}</title><style>{_STYLE}</style><h1>aipr_jax: {name}</h1><table>",
        *(f"<tr><th>{name}<td>{escape(value)}" for name, value in _summary(run, flow)),
        "</table>",
        _list("Warnings", [f"{note[0].upper()}{note[1:]}." for note in notes]),
        _list(f"{len(failures):,} failed", failures[:200]),
        *(_fields(out, flow) if flow else []),
        _picture("Per frame", draw_series([_with_movement(frame) for frame in run["frames"]], _FRAME_CURVES, "frame")),
        *(_picture("Particles and residuals", path.read_bytes()) for path in sorted(out.glob("overview_*.png"))[:1]),
        "<details><summary>Settings</summary>",
        f"<pre>{escape(json.dumps((flow or run)['settings'], indent=2))}</pre></details></html>",
    ]
    with replacing(out / REPORT_FILE) as partial:
        partial.write_text("\n".join(parts), encoding="utf-8", errors="replace")
    return out / REPORT_FILE
