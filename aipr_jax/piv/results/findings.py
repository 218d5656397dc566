"""What a user must know of a run, in the words of the terminal and the report."""

from collections.abc import Iterator

from aipr_jax.io.records import Record, releases
from aipr_jax.piv.results.field_notes import field_findings

_MOST_PAIRS, _MOST_HOLES = 10, 3  # that are described one by one


def _step(pair: Record) -> str:
    steps = pair["time_steps"]
    cause = f"frames were dropped, for it spans about {steps} time steps" if steps else "a frame is repeated"
    return f"in pair {pair['index']} ({' to '.join(pair['images'])}) {cause}"


def findings(record: Record, items: str) -> Iterator[str]:
    """Of the content of run.json, with `items` "frames", or of velocity.json, with "pairs"."""
    if len(made_by := releases(record, items)) > 1:
        yield f"the {items} were made by aipr_jax {' and '.join(made_by)}; the record gives each one's version"
    if items == "frames":
        return
    if record.get("handedness") == "left":
        yield (
            "the calibration's axes are left-handed, unless mirrors or flipped images make them seem so. Vorticity is "
            "the curl along these axes, so its physical sign is the opposite; or reverse one axis of the calibration"
        )
    if uneven := record.get("uneven_pairs"):
        more = f"; and {len(uneven) - _MOST_PAIRS:,} more, which velocity.json lists" * (len(uneven) > _MOST_PAIRS)
        yield (
            f"by the particles' motion, {'; '.join(map(_step, uneven[:_MOST_PAIRS]))}{more}. Such pairs are rejected, "
            "and kept out of the statistics. If the flow itself jerks so, run again with --no-check-steps"
        )
    holes, unit = record.get("holes", []), record["settings"]["reconstruction"]["grid"]["unit"]
    kept = len(record["pairs"]) - len(uneven or ())
    for hole in holes[:_MOST_HOLES]:
        where = ", ".join(f"{axis} = {hole[axis][0]:.4g} to {hole[axis][1]:.4g}" for axis in "xyz")
        yield (
            f"a hole at {where} {unit}, in {len(hole['pairs']):,} of {kept:,} pairs: "
            f"{100 * hole['share']:.3g} % of the nodes hold particles that could not be matched, and have no vectors. "
            "The flow there may be faster than any that was measured"
        )
    if len(holes) > _MOST_HOLES:
        yield "further, smaller holes are listed in velocity.json"
    yield from field_findings(record)
