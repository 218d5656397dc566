"""Which frames make a pair."""

import logging
from collections.abc import Callable, Sequence

from aipr_jax.errors import InputError
from aipr_jax.piv.experiment.experiment import Experiment
from aipr_jax.reconstruction.settings import Pairing

log = logging.getLogger(__name__)

_TRIED = 5  # pairs that must alternate; fewer could be a starting flow, or a dropped frame
_NO_SHIFT = 0.1  # voxels
HOW_TO_STATE = 'state pairing = "time-resolved" or "double-frame" under [timing], or pass --pairing'


def choose_pairing(experiment: Experiment, given: Pairing | None) -> tuple[Pairing, bool]:
    """The pairing, and whether it is only assumed, which it then says."""
    if stated := given or experiment.file.timing.pairing:
        return stated, False
    if len(experiment.frames) == 2:
        return "time-resolved", False
    if experiment.timeline.in_twos:
        log.warning("the frames come in twos, and are paired as double frames, 0-1, 2-3, ...; %s", HOW_TO_STATE)
        return "double-frame", False
    log.warning("the frames are taken as evenly spaced in time, and paired 0-1, 1-2, ...; %s", HOW_TO_STATE)
    return "time-resolved", True


def find_pairs(experiment: Experiment, pairing: Pairing) -> list[int]:
    """The place of each pair's first frame. No pair spans a jump in the frame numbers."""
    ticks = experiment.timeline.ticks
    starts = [i for i in range(len(ticks) - 1) if pairing == "time-resolved" or ticks[i] % 2 == 0]
    pairs = [i for i in starts if ticks[i + 1] == ticks[i] + 1]
    if not pairs:
        raise InputError(f"{experiment.path}: velocity needs two successive frames, and there are none")
    if alone := sorted(set(range(len(ticks))) - {*pairs, *(i + 1 for i in pairs)}):
        log.warning("%d frames have no partner, the first being %s", len(alone), experiment.frames[alone[0]][0])
    return pairs


def _differ(a: float | None, b: float | None) -> bool:
    return (a is None) != (b is None) or (a is not None and b is not None and abs(a - b) > max(0.3, 0.2 * max(a, b)))


def check_evenly_spaced(
    pairs: Sequence[int], shift_of: Callable[[int], float | None], *, has_tracks: bool = False
) -> None:
    """Refuses an assumed pairing if the first pairs' shifts, in voxels and None where none is found, alternate."""
    shifts: list[float | None] = []
    for place, index in enumerate(pairs[:_TRIED]):
        if index != pairs[0] + place:
            break
        shifts.append(shift := shift_of(index))
        is_still, goes_on = shift is not None and shift < _NO_SHIFT, place > 0 and not _differ(shift, shifts[-2])
        if is_still or goes_on or (place > 1 and None not in shifts and _differ(shift, shifts[-3])):
            return
    if len(shifts) > 1:
        moves = " and ".join("no common way" if shift is None else f"{shift:.2g} voxels" for shift in shifts[:2])
        raise InputError(
            f"the particles of pairs {pairs[0]} and {pairs[1]} move {moves}, as double frames would: {HOW_TO_STATE}"
            + ". For double frames, add --overwrite, which replaces the tracks" * has_tracks
        )
