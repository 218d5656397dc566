"""Cuts a recording into the stretches that are tracked apart."""

import itertools
from collections.abc import Collection, Sequence
from typing import NamedTuple

_STRETCH = 48  # frames that are held in memory together; starting one costs about as much as five of them
_SHORTEST = 12  # frames that a cut must leave on each side
_OVERLAP = 3  # frames tracked beyond each end of a stretch, which are enough to confirm a track


class Span(NamedTuple):
    own: range  # the frames that are stored
    tracked: range  # with those that overlap the next stretches


def spans_of(selected: Sequence[int], pairs: Collection[int]) -> list[Span]:
    """Successive frames that `pairs` join, cut at multiples of a fixed length, so that --jobs changes no result."""
    pairs, runs = set(pairs), list[range]()
    for index in selected:
        goes_on = runs and runs[-1].stop == index and index - 1 in pairs
        if goes_on and (index % _STRETCH or min(len(runs[-1]), selected[-1] - index) < _SHORTEST):
            runs[-1] = range(runs[-1].start, index + 1)
        else:
            runs.append(range(index, index + 1))

    def overlap(pair: int, direction: int) -> int:
        beyond = range(pair, pair + direction * _OVERLAP, direction)
        return len(list(itertools.takewhile(pairs.__contains__, beyond)))

    return [Span(own, range(own.start - overlap(own.start - 1, -1), own.stop + overlap(own[-1], 1))) for own in runs]
