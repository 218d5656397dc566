"""Decides among the histories once all frames are seen, by handing their chances back from the last to the first."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from aipr_jax.tracking.linking import Histories


class Trace(NamedTuple):
    """What is remembered of a frame's (m,) histories."""

    place: np.ndarray
    parent: np.ndarray
    chance: np.ndarray
    ended: np.ndarray  # the chance that a history was true, and did not reach the next frame

    @classmethod
    def of(cls, histories: Histories, ended: np.ndarray) -> "Trace":
        return cls(histories.place, histories.parent, histories.chance, ended)


class Linked(NamedTuple):
    """A frame's (n,) detections."""

    track: np.ndarray  # numbers that hold in all frames; each detection has one
    real: np.ndarray  # the chance that there is a particle, by all frames


def _in_hindsight(trace: Trace, later: Trace, later_chance: np.ndarray) -> np.ndarray:
    has_parent = later.parent >= 0
    before, after = (
        np.bincount(later.parent[has_parent], chance[has_parent], len(trace.place))
        for chance in (later.chance, later_chance)
    )
    left_before, left_after = (1 - np.bincount(trace.place, own)[trace.place] for own in (before, after))
    ending = np.bincount(trace.place, trace.ended)[trace.place]
    return after + trace.ended * left_after.clip(0) / np.maximum(left_before, ending + 1e-12)


def decide(traces: Sequence[Trace], counts: Sequence[int]) -> list[Linked]:
    """From successive frames' traces, and their numbers of detections. A link is made if it is likelier than not."""
    linked, numbers, chance, later_track = [], 0, traces[-1].chance, np.zeros(0, int)
    for i in reversed(range(len(traces))):
        trace = traces[i]
        track = numbers + np.arange(places := max(trace.place.max(initial=-1) + 1, counts[i]))
        if i + 1 < len(traces):
            later = traces[i + 1]
            has_parent = later.parent >= 0
            links, link = np.unique(
                later.place[has_parent] * places + trace.place[later.parent[has_parent]], return_inverse=True
            )
            link_chance = np.bincount(link, chance[has_parent])
            order = np.argsort(-link_chance)[: (link_chance > 0.5).sum()]
            to, start = np.divmod(links[order], max(places, 1))
            start, likeliest = np.unique(start, return_index=True)
            to, once = np.unique(to[likeliest], return_index=True)
            track[start[once]] = later_track[to]
            chance = _in_hindsight(trace, later, chance)
        real = np.bincount(trace.place, chance, places).clip(0, 1)
        linked.append(Linked(track[: counts[i]], real[: counts[i]]))
        numbers, later_track = numbers + places, track
    return linked[::-1]
