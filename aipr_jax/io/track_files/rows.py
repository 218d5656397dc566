"""What the readers of other programs' tracks share: the names of columns, and the way from columns to `Tracks`."""

import logging
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from aipr_jax.errors import InputError
from aipr_jax.geometry.tracks import Tracks
from aipr_jax.io.units import METRES, unit_factor, unit_name

log = logging.getLogger(__name__)

# Without case or punctuation. Of two columns for one role, the earlier name here wins.
_NAMES = {
    "track": "track trackid trackno tracknumber trajectory trajectoryid traj trajid particle particleid partid pid id",
    "frame": "frame frameid frameno framenr framenumber frameindex snapshot timestep step",
    "t": "t time positiont",
    **{axis: f"{axis} position{axis} {axis}position pos{axis} {axis}pos coordinate{axis}" for axis in "xyz"},
}
_SECONDS = {"s": 1.0, "sec": 1.0, "seconds": 1.0, "ms": 1e-3, "us": 1e-6, "µs": 1e-6, "μs": 1e-6, "min": 60.0}
_UNLINKED = -1  # the track of a particle that is in none
_SAME_STEP = 0.01  # relative difference within which two time steps are taken as one
_MOST_FRAMES = 2**31


class LoadedTracks(NamedTuple):
    tracks: Tracks
    unit: str | None  # None if neither the file nor the caller names one
    time_unit: str  # "s" or "frame"


class Rows(NamedTuple):
    """A file's columns by role: x, y, z, and some of track, frame and t."""

    table: pd.DataFrame
    units: dict[str, str]  # by role, where stated


def stated_unit(word: str) -> str | None:
    """The unit of length or time that a cell such as "(mm)" names."""
    word = word.strip(" []()").lower()
    return word if word in _SECONDS else own if (own := unit_name(word)) in METRES else None


def find_roles(names: Sequence[str]) -> tuple[dict[str, int], dict[str, str]]:
    """The column of each role that the names have, and the units that they state, as in "X [mm]" or "x_mm"."""
    plain, units = [], []
    for name in names:
        words = re.findall(r"[^\W_]+", re.sub(r"[\[(].*", "", name).lower())
        bracket = re.search(r"[\[(](.*?)[\])]", name)
        unit = (stated_unit(bracket[1]) or bracket[1].strip()) if bracket else None
        if not bracket and len(words) > 1 and (unit := stated_unit(words[-1])):
            words = words[: -2 if words[-2] == "in" else -1]
        plain.append("".join(words))
        units.append(unit)
    best = {role: next((own for own in aliases.split() if own in plain), None) for role, aliases in _NAMES.items()}
    if twice := next((name for name in best.values() if name and plain.count(name) > 1), None):
        raise InputError(f"two columns are called {twice}; delete or rename one")
    columns = {role: plain.index(name) for role, name in best.items() if name}
    return columns, {role: unit for role, column in columns.items() if (unit := units[column])}


def to_tracks(rows: Rows, unit: str | None, dt: float | None) -> LoadedTracks:
    table = rows.table
    if "track" not in table:
        raise InputError("no column tells which rows are of one particle; name it track")
    if "frame" not in table and "t" not in table:
        raise InputError("no column tells the frame; name it frame, or give a folder with a numbered file for each")
    used = table[[*"xyz"]].notna().any(axis=1) & table["track"].notna() & (table["track"] != _UNLINKED)
    if not used.all():
        log.info("left out %s rows that have no position, or are in no track", f"{(~used).sum():,}")
    table, clock = table[used], "frame" if "frame" in table else "t"
    for role in (*"xyz", clock):
        if (bad := ~np.isfinite(table[role].to_numpy(float))).any():
            raise InputError(f"a row of track {table['track'][bad].iloc[0]} has no finite {role}")
    track = _numbers(table["track"])
    order = np.lexsort((table[clock], track))
    table, track = table.iloc[order], track[order]
    if not (linked := track[1:] == track[:-1]).any():
        raise InputError(
            "no track has two rows, so there is no motion in it. If each frame has a file, give the folder"
        )
    if (twice := linked & (np.diff(table[clock]) == 0)).any():
        label, when = (table[role].iloc[int(twice.argmax())] for role in ("track", clock))
        raise InputError(f"track {label} has two rows at {clock} {when:g}; a particle can have only one")
    frame = _whole(table["frame"].to_numpy(float)) if clock == "frame" else _frames_of(table["t"].to_numpy(), linked)
    if "t" in table:
        dt = _time_step(table["t"].to_numpy(float), frame, linked, _SECONDS.get(rows.units.get("t", "")), dt)
    factors, unit = _length_factors(rows.units, unit)
    tracks = Tracks(track, frame, frame * (dt or 1.0), table[[*"xyz"]].to_numpy(float) * factors)
    return LoadedTracks(tracks[np.argsort(frame, kind="stable")], unit, "s" if dt else "frame")


def _numbers(track: pd.Series) -> np.ndarray:
    """Whole numbers stay as they are; other labels are numbered."""
    if pd.api.types.is_numeric_dtype(track) and (track % 1 == 0).all() and (track.abs() < 2**63).all():
        return track.to_numpy(np.int64)
    return pd.factorize(track)[0]


def _whole(frame: np.ndarray) -> np.ndarray:
    if (bad := (abs(frame - frame.round()) > 1e-6) | (frame < 0) | (frame >= _MOST_FRAMES)).any():
        raise InputError(f"frame {frame[bad][0]:g} is no whole number from 0 up. If the column holds times, name it t")
    return frame.round().astype(np.int64)


def _frames_of(t: np.ndarray, linked: np.ndarray) -> np.ndarray:
    elapsed = np.diff(t)[linked]
    step = elapsed[elapsed < 1.5 * np.quantile(elapsed, 0.1)].mean()
    times, index = np.unique(t, return_inverse=True)
    return _whole(np.r_[max(times[0] / step, 0) % _MOST_FRAMES, np.diff(times) / step].round().cumsum()[index])


def _time_step(
    t: np.ndarray, frame: np.ndarray, linked: np.ndarray, seconds: float | None, dt: float | None
) -> float | None:
    """From times of which one is `seconds` long, if that is known. They must agree with the frames, and with `dt`."""
    elapsed, frames = np.diff(t)[linked], np.diff(frame)[linked]
    if not np.isfinite(t).all() or not elapsed.any():
        return dt
    step = elapsed.sum() / max(frames.sum(), 1)
    last_digit = next((10.0**-n for n in range(1, 12) if np.allclose(t, t.round(n), rtol=1e-13, atol=0)), 0)
    rounding = min(max(last_digit, 1e-7 * abs(t).max()), step) * (np.ptp(elapsed[frames == frames.min()]) > 0)
    if step <= 0 or not frames.all() or (abs(elapsed - step * frames) > rounding + _SAME_STEP * step * frames).any():
        raise InputError(
            f"its frames are not evenly spaced in time: steps along its tracks run from {elapsed.min():g} to "
            f"{elapsed.max():g}. If they were recorded evenly, give a column of frames in place of the times"
        )
    if seconds is None:
        return dt
    if dt and abs(step * seconds - dt) > _SAME_STEP * dt + rounding * seconds / np.ptp(frame):
        raise InputError(
            f"its frames are {step * seconds:.6g} s apart, and not {dt:g}; leave out --dt to use its times"
        )
    return dt or float(f"{step * seconds:.9g}")


def _length_factors(units: dict[str, str], unit: str | None) -> tuple[list[float], str | None]:
    stated = [units[axis] for axis in "xyz" if axis in units]
    unit = unit or next(iter(stated), None)
    factors = [unit_factor(own, unit or own) for own in stated]
    if len(stated) < 3 and set(factors) - {1}:
        raise InputError("only some of x, y and z state a unit; give each its own, as in x [mm]")
    return factors if len(stated) == 3 else [1.0] * 3, unit and unit_name(unit)
