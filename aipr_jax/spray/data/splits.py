"""Splits that keep neighbouring frames on one side, and the reasons to doubt a score."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import cdist, pdist

from aipr_jax.spray.data.dataset import Dataset

_THUMBNAIL = 8  # pixels along a side
_ALIKE = 0.2  # of the median distance between thumbnails
_SAME = 0.004
_RUNS = 10  # that a class of unknown recordings is cut into


class SplitGroups(NamedTuple):
    """The groups of images that a split into training and validation must not part."""

    number: np.ndarray  # (n,) images with the same number stay together
    are_recordings: bool
    doubts: list[str]


def thumbnails(images: np.ndarray) -> np.ndarray:
    """(n, size, size) to (n, 64)."""
    block = images.shape[1] // _THUMBNAIL
    return images.reshape(-1, _THUMBNAIL, block, _THUMBNAIL, block).mean((2, 4)).reshape(len(images), -1)


def look_alikes(first: np.ndarray, second: np.ndarray, *, copies: bool = False) -> np.ndarray:
    """For each of the `first` thumbnails, its five nearest among `second` that are near-duplicates, as (m, 2) pairs.

    Blank images are left out: they look alike in any recording.
    """
    typical = np.median(pdist(second[:: 1 + len(second) // 1000])) if len(second) > 1 else 0.0

    def pairs() -> Iterator[tuple[int, int]]:
        for i in np.flatnonzero(first.std(1) * _THUMBNAIL > 0.1 * typical):
            distance = cdist(first[i : i + 1], second)[0]
            near = np.flatnonzero(distance <= typical * (_SAME if copies else _ALIKE))
            yield from ((int(i), j) for j in near[np.argsort(distance[near])[:5]])

    return np.array(list(pairs()), int).reshape(-1, 2)


def _runs(labels: np.ndarray) -> np.ndarray:
    """Numbers that cut each class into runs of successive images."""
    runs = np.zeros(len(labels), int)
    for label in np.unique(labels):
        members = np.flatnonzero(labels == label)
        runs[members] = label * _RUNS + np.arange(len(members)) * _RUNS // len(members)
    return runs


def find_units(data: Dataset) -> SplitGroups:
    """The recordings, or where they are unknown, runs of successive files joined with their near-duplicates."""
    known, small, doubts = data.groups != "", thumbnails(data.images), []
    named = np.unique(data.groups, return_inverse=True)[1]
    start = np.where(known, named, len(data) + _runs(data.labels))
    links = look_alikes(small, small, copies=bool(known.all()))
    links = links[start[links[:, 0]] != start[links[:, 1]]]
    if not known.all():
        doubts.append(
            f"the recordings of {(~known).sum()} images are unknown, so frames of one recording may be on both sides "
            "of the split; give a group column, or a sub-folder per recording in each class"
        )
        nodes = start.max() + 1
        graph = coo_array((np.ones(len(links)), tuple(start[links].T)), shape=(nodes, nodes))
        start = connected_components(graph, directed=False)[1][start]
    elif len(links):
        first, second = data.names[links[0]]
        doubts.append(f"{len(set(links[:, 0]))} images have copies in other groups, such as {first} and {second}")
    lone = [
        c for c in np.unique(data.labels) if np.bincount(start[data.labels == c]).max() > 0.8 * sum(data.labels == c)
    ]
    if lone:
        doubts.append(
            f"the images of {', '.join(data.classes[c] for c in lone)} are nearly all "
            f"{'from one recording' if known.all() else 'near-duplicates, as from one recording'} each, so they were "
            "tested on their own neighbours: the score says nothing about a new recording"
        )
        start = np.where(np.isin(data.labels, lone), start.max() + 1 + _runs(data.labels), start)
    return SplitGroups(np.unique(start, return_inverse=True)[1], bool(known.all()) and not lone, doubts)


def divide(units: np.ndarray, labels: np.ndarray, shares: Sequence[float], seed: int = 0) -> np.ndarray:
    """(n,) each image's part. SplitGroups stay whole, and every class comes as near to the `shares` as they allow."""
    units, target = np.unique(units, return_inverse=True)[1], np.array(shares)[:, None] / sum(shares)
    held = np.zeros((units.max() + 1, labels.max() + 1))
    np.add.at(held, (units, labels), 1)
    held /= np.maximum(held.sum(0), 1)
    shuffled = np.random.default_rng(seed).permutation(len(held))
    filled, part = np.zeros((len(target), held.shape[1])), np.zeros(len(held), int)
    for unit in shuffled[np.argsort(-held[shuffled].max(1), kind="stable")]:
        part[unit] = np.argmin((filled / target) @ held[unit] + 1e-6 * (filled / target).sum(1))
        filled[part[unit]] += held[unit]
    return part[units]
