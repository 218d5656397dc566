"""How the fields were made from tracks, in the words of the terminal and the report. From velocity.json's content."""

from collections.abc import Iterator

import numpy as np

from aipr_jax.io.records import Record
from aipr_jax.piv.results.series import units_of

_MOST_LISTED = 8  # pairs
_UNRELIABLE = 0.5  # share of the particles' speed by which tracks left out are missed


def _from_tracks(record: Record) -> list[Record]:
    uneven = {pair["index"] for pair in record.get("uneven_pairs", [])}
    return [pair for pair in record["pairs"] if "left_out_error" in pair and pair["index"] not in uneven]


def _median(entries: list[Record], key: str) -> float:
    return float(np.median([own[key] for own in entries if own.get(key) is not None] or [np.nan]))


def _named(some: list[Record], pairs: list[Record]) -> str:
    which = ", ".join(str(pair["index"]) for pair in some[:_MOST_LISTED]) + ", ..." * (len(some) > _MOST_LISTED)
    return f"{len(some):,} of {len(pairs):,} pairs ({which})"


def field_summary(record: Record) -> Iterator[tuple[str, str]]:
    """Names and sentences."""
    if not (pairs := _from_tracks(record)):
        return
    settings, unit = record["settings"], units_of(record).vector
    free, longer = (sum(pair[key] for pair in pairs) for key in ("divergence_free", "other_frames"))
    if settings["divergence_free"] is not None or settings.get("incompressible"):
        divergence = f"{'taken' if free else 'not taken'} as free of divergence, as stated"
    else:
        divergence = f"free of divergence in {free:,} of {len(pairs):,} pairs, by how tracks left out are predicted"
    others = f"; {longer:,} also draw on the frames around them" * bool(longer)
    yield "Field", f"from smoothed tracks; {divergence}{others}"
    yield "Tracks left out", f"are missed by {_median(pairs, 'left_out_error'):.3g} {unit} rms, their noise included"
    if verdicts := [pair["pressure"] for pair in pairs if "pressure" in pair]:
        text = f"given in {sum(own['nodes'] > 0 for own in verdicts):,} of {len(pairs):,} pairs"
        if np.isfinite(error := _median(verdicts, "error")):
            plain = _median(verdicts, "plain_error")
            text += f"; the equations miss tracks left out by {error:.3g} {unit}, and the plain field by {plain:.3g}"
        yield "Pressure", text


def field_findings(record: Record) -> Iterator[str]:
    """What to warn of."""
    pairs = _from_tracks(record)
    if rough := [pair for pair in pairs if pair["left_out_error"] > _UNRELIABLE * pair["rms_speed"]]:
        share = _median(rough, "left_out_error") / _median(rough, "rms_speed")
        yield (
            f"in {_named(rough, pairs)}, the field misses tracks left out by {100 * share:.0f} % of their speed: the "
            "tracks are too few for this flow, many of their links are wrong, or the particles hardly move"
        )
    pairs = [pair for pair in pairs if "pressure" in pair]
    withheld = [pair for pair in pairs if not pair["pressure"]["nodes"]]
    doubtful = [pair for pair in pairs if pair["pressure"]["nodes"] and pair["pressure"]["doubt"]]
    for some, fate in ((withheld, "there is no pressure"), (doubtful, "the pressure is in doubt")):
        if some:
            cause = some[0]["pressure"]["doubt"] or "the equations reach none of the nodes"
            yield f"{fate} in {_named(some, pairs)}: {cause.rstrip('.')}"
