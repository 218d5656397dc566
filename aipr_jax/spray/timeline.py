"""The events in a recording's sequence of regimes."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.ndimage import binary_closing, binary_opening, find_objects, label

from aipr_jax.errors import InputError

_USUAL_NAMES = {
    "idle": r"(prepost|preorpost|preandpost|pre|post)(injection)?|idle|empty|background|blank|no(spray|injection)",
    "collapse": r"(full|fully)?collapsed?",
}
_SHORTEST = 3  # frames that a state must last to count


class Injection(NamedTuple):
    """Frames from 0. `start` and `end` are None where the recording cuts them off."""

    start: int | None  # the first with spray
    end: int | None  # the last with spray
    collapse: int | None  # the first that is collapsed, if any is


def classes_meaning(role: str, classes: Sequence[str], given: str | None = None) -> list[int]:
    """The classes that mean "idle" or "collapse": the `given` one, or those with a usual name for it."""
    if given is None:
        return [i for i, n in enumerate(classes) if re.fullmatch(_USUAL_NAMES[role], re.sub("[^a-z]", "", n.lower()))]
    if not (found := [i for i, name in enumerate(classes) if name.casefold() == given.casefold()]):
        raise InputError(f"--{role} {given}: the model's classes are {', '.join(classes)}")
    return found


def _steady(state: np.ndarray) -> np.ndarray:
    """A (frames,) mask without its short gaps, and then without its short runs."""
    padded, run = np.pad(state, 2 * _SHORTEST, "reflect"), np.ones(_SHORTEST)
    return binary_opening(binary_closing(padded, run), run)[2 * _SHORTEST : -2 * _SHORTEST]


def find_injections(probabilities: np.ndarray, idle: Sequence[int], collapse: Sequence[int]) -> list[Injection]:
    """From (frames, classes) probabilities. A frame without any, all NaN, takes after the one before it."""
    known = np.isfinite(probabilities).all(1)
    filled = probabilities[np.maximum.accumulate(np.where(known, np.arange(len(known)), known.argmax()))]
    spraying, collapsed = _steady(filled[:, list(idle)].sum(1) < 0.5), _steady(np.isin(filled.argmax(1), collapse))
    return [
        Injection(
            run.start or None,
            run.stop - 1 if run.stop < len(filled) else None,
            run.start + int(collapsed[run].argmax()) if collapsed[run].any() else None,
        )
        for (run,) in find_objects(label(spraying)[0])
    ]
