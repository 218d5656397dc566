"""Which of a stretch's linked detections are believed to be tracks. Lengths are about pixels."""

import numpy as np

from aipr_jax.tracking.passes import Stretch, lengths
from aipr_jax.velocimetry.pairs import FramePair, Matches
from aipr_jax.velocimetry.specks import find_specks

_SHORTEST = 3  # detections: two may pair by chance
_BEYOND_CHANCE = 6  # successive frames
_LASTING_DOUBT = 0.15  # share of one frame's doubt that a track does not dispel; measured on synthetic recordings
_STILL, _DOZEN = 2.0, 12  # pixels that a speck may seem to move in all its frames, or in so many
_SAMPLE = 20_000  # particles that show where the light ends
_STRAYS = 0.003  # share of the particles that lie beyond what is taken for each face of the light


def _specks(stretch: Stretch) -> np.ndarray:
    """By track number: which stay in one place while the fluid around them moves, as dirt on a window does."""
    frames = sorted(stretch.linked)
    track = np.concatenate([stretch.linked[frame].track for frame in frames])
    position = np.concatenate([stretch.found[frame].position for frame in frames])
    time = np.repeat(frames, [len(stretch.linked[frame].track) for frame in frames])
    count = np.maximum(np.bincount(track), 1)
    time = time - (np.bincount(track, time) / count)[track]
    spread = np.maximum(np.bincount(track, time**2), 1e-9)
    velocity = np.stack([np.bincount(track, time * own) / spread for own in position.T], 1)
    unjudged = (count >= _SHORTEST) & (np.linalg.norm(velocity, axis=1) * count.clip(max=_DOZEN) < _STILL)
    is_speck = np.zeros(len(count), bool)
    for frame in frames:
        own = np.flatnonzero(count[stretch.linked[frame].track] >= _SHORTEST)
        if unjudged[numbers := stretch.linked[frame].track[own]].any():
            start, rows = stretch.found[frame].position[own], np.arange(len(own))
            pair = FramePair(start, start + velocity[numbers])
            is_speck[numbers] |= unjudged[numbers] & find_specks(pair, Matches(rows, rows))
            unjudged[numbers] = False
    return is_speck


def believed(stretch: Stretch) -> dict[int, np.ndarray]:
    """By frame, a mask of the detections in tracks. A pair counts if time or the light allowed no more."""
    length, last = lengths(stretch), len(stretch.linked) - 1
    is_track = length >= _SHORTEST
    some = np.concatenate([stretch.found[frame].position[own.real > 0.5] for frame, own in stretch.linked.items()])
    some = some[:: 1 + len(some) // _SAMPLE] if len(some) else np.zeros((1, 3))
    box = np.quantile(some, [_STRAYS, 1 - _STRAYS], axis=0).T
    for frame in range(last):
        numbers, (start, end) = stretch.shared(frame, frame + 1), stretch.steps(frame, frame + 1)
        before, after = (((own < box[:, 0]) | (own > box[:, 1])).any(1) for own in (2 * start - end, 2 * end - start))
        is_track[numbers] |= (before | (frame == 0)) & (after | (frame + 1 == last))
    is_track &= ~_specks(stretch)
    # Among many breaks, a few frames may follow one another by chance, at a wrong pace.
    piece = np.searchsorted(sorted(stretch.breaks), np.arange(last + 1))
    is_long = np.bincount(piece)[piece] >= min(_SHORTEST + len(stretch.breaks), _BEYOND_CHANCE) * bool(stretch.breaks)
    return {frame: is_track[own.track] & (own.real > 0.5) & is_long[frame] for frame, own in stretch.linked.items()}


def ghost_chances(stretch: Stretch, frame: int) -> np.ndarray:
    """(n,) that a tracked detection is a ghost, or over a pixel off."""
    return 1 - stretch.linked[frame].real * (1 - _LASTING_DOUBT * (1 - stretch.found[frame].real))
