"""tracks.json: what a folder's tracks were made from, and which frames are tracked."""

import re
from collections.abc import Collection
from pathlib import Path

from aipr_jax.errors import OtherResultsError
from aipr_jax.io.ledger import Kind, Ledger
from aipr_jax.io.tracks import track_parts
from aipr_jax.piv.results.run_record import essence
from aipr_jax.reconstruction.settings import Pairing

TRACKS_RECORD = "tracks.json"
_RESULT = re.compile(r"links_\d{6,}\.npz")


def links_file(out: Path, index: int) -> Path:
    return out / f"links_{index:06d}.npz"


def open_tracks(
    frames: Ledger, pairing: Pairing, max_shift: float | None, overwrite: bool, asked: Collection[int] | None
) -> Ledger:
    """Beside the record of the `frames`, which has recognised their images. The rest is the ledger's."""
    out = frames.kind.path.parent
    if not (overwrite or (out / TRACKS_RECORD).exists()) and track_parts(out):
        raise OtherResultsError(f"{out} holds other tracks: choose another --out, or pass --overwrite to replace them")
    kind = Kind(
        out / TRACKS_RECORD,
        "frames",
        frames.kind.stamp,
        lambda index: [links_file(out, index)],
        _RESULT,
        essence=lambda resolved: resolved | {"reconstruction": essence(resolved.get("reconstruction", {}))},
    )
    resolved = {"pairing": pairing, "max_shift": max_shift, "reconstruction": frames.settings}
    return Ledger(kind, resolved, overwrite=overwrite, asked=asked, keep_sound=True)


def tracked_frames(tracks: Ledger, frames: Ledger) -> list[int]:
    """Those whose links are of the images that run.json has now; and failed ones, which tracks may bridge."""
    return [
        index
        for index in sorted(tracks.done.keys() - set(tracks.pending(tracks.done)))
        if index in frames.failed
        or (index in frames.done and frames.done[index].get("content") in (None, tracks.done[index]["content"]))
    ]
