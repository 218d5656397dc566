"""Which of a frame's particles are reported, whether that is enough of them, and if not, why."""

from collections.abc import Sequence

import numpy as np

from aipr_jax.calibration.one_camera import REACH, Showing
from aipr_jax.fit.rig import crowding_of
from aipr_jax.reconstruction.finders import Found, Standard
from aipr_jax.reconstruction.survey import Survey

_AIM = 0.035  # share of ghosts among the particles that are kept; 0.05 is promised, and the estimate has its errors
_ABSENT = 0.7  # share of the particles that a camera may fail to show
_SUSPECT_OFFSET = 0.4  # pixels between cameras, from which a failure is put down to them
_CROWDED = 0.08  # particles per pixel, scaled to four cameras and a sigma of 0.75, from which seeding may be the cause
_FAINT = 6.0  # a typical particle's peak over the noise, below which the noise may be the cause


def believable(chance: np.ndarray, standard: Standard) -> np.ndarray:
    """(n,) from each particle's chance of being a ghost: the most that can be kept, with few ghosts among them."""
    order, kept = np.argsort(chance, kind="stable"), np.zeros(len(chance), bool)
    kept[order] = (np.cumsum(chance[order]) <= _AIM * np.arange(1, len(chance) + 1)) & (
        chance[order] < standard.worst_chance
    )
    return kept


def left_share(found: Found) -> float:
    """How much of what the images show is in believable particles."""
    return float(found.support[believable(found.chance, found.standard)].sum())


def is_sound(found: Found) -> bool:
    return left_share(found) >= found.standard.enough and found.absence.max() < _ABSENT


def cause(found: Found, showings: Sequence[Showing], survey: Survey, contrast: float) -> str:
    """Of a frame that is not sound. `showings` test each camera against the others; `contrast` is peak over noise."""
    symptom = f"only {left_share(found):.0%} of what the images show is in particles that can be told from ghosts"
    same_instant = "Check that its images and calibration are its own, and from the same instant as the others'"
    if found.absence.max() >= _ABSENT:
        return (
            f"the cameras disagree: camera {found.absence.argmax() + 1} does not show the particles that the others "
            f"agree on, within {REACH:.0f} pixels. {same_instant}"
        )
    offset = max(pair.apart for pair in survey.agreement)
    crowding = crowding_of(found.ppp, found.sigma.mean(), len(found.shifts))
    if offset > _SUSPECT_OFFSET:
        return (
            f"the cameras disagree: they see the same particles up to {offset:.1f} pixels apart, and {symptom}. "
            "Correct them with `aipr selfcal`"
        )
    lost = any(pair.missing for pair in survey.agreement)
    if not lost and crowding > _CROWDED and (found.unexplained < 0.5 or crowding > 2.5 * _CROWDED):
        return (
            f"the seeding is too dense to resolve: at about {found.ppp:.2g} particles per pixel and spots of sigma "
            f"{found.sigma.mean():.1f}, {symptom}. Seed less, thin the light sheet or add cameras; --method aipr-loop "
            "and sf-mart give a volume that holds ghosts but may still correlate"
        )
    if contrast < _FAINT:
        return f"the particles are too faint: they are {contrast:.0f} times the noise, and {symptom}. Use more light"
    if lost or (showings and not any(own.is_clear for own in showings)):
        return (
            f"the cameras disagree: {symptom}. Check that the images are of one instant and that the volume holds the "
            "particles, then correct the cameras with `aipr selfcal`"
        )
    few = "Two cameras cannot check one another: add a third, or" if len(found.shifts) == 2 else "Add cameras, or"
    return (
        f"too many lines of sight meet by chance: at about {found.ppp:.2g} particles per pixel, with spots as uneven "
        f"as these, {symptom}. {few} seed less or thin the light sheet"
    )
