"""Regions where there are particles, but no vectors. Often they are where the flow is fastest."""

import numpy as np
from scipy import ndimage

from aipr_jax.geometry.grid import Grid
from aipr_jax.geometry.vectors import Flag
from aipr_jax.io.records import Record

# Nodes. Tracking rejects only where many particles are unmatched; one bad peak spoils 2 × 2 × 2 overlapping windows.
_SMALLEST = {"tracking": 4, "correlation": 9}
_FRINGE = 0.02  # share of its nodes that may lie beyond each of a hole's bounds, as strays cling to it
_MOST_LISTED = 20


def _regions(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each node's label, and each label's number of nodes. Both are 0 outside the mask."""
    labels, _ = ndimage.label(mask)
    return labels, np.bincount(labels[mask], minlength=1)


class Holes:
    """Gathers the holes of a series of fields. Those of different pairs that overlap are one."""

    def __init__(self, grid: Grid, technique: str) -> None:
        self._grid, self._smallest = grid, _SMALLEST[technique]
        self._count = np.zeros(grid.shape, np.int32)  # of the pairs in which a node lies in a hole
        self._found: list[tuple[int, int, float]] = []  # a pair, one of its hole's nodes, and the hole's share

    def add(self, index: int, flag: np.ndarray) -> None:
        rejected, seeded = flag == Flag.REJECTED, flag != Flag.MASKED
        labels, sizes = _regions(rejected)
        # Stray outliers clump by chance. Strewn at random, they show how much.
        strays = sizes[sizes < self._smallest].sum() / max(1, (seeded & (sizes[labels] < self._smallest)).sum())
        chance = _regions(seeded & (np.random.default_rng(0).random(flag.shape) < strays))[1].max()
        in_hole = sizes[labels] >= max(self._smallest, 2 * chance)
        self._count += in_hole
        nodes = np.flatnonzero(in_hole)
        for label, first in zip(*np.unique(labels.flat[nodes], return_index=True), strict=True):
            self._found.append((index, nodes[first], sizes[label] / seeded.sum()))

    def listed(self) -> list[Record]:
        """The largest first, each with its `pairs`, its mean `share` of their unmasked nodes, and its `x`, `y`, `z`.

        These are the bounds, in world units, of the part that is there most of the time.
        """
        labels, shares = _regions(self._count > 0)[0], dict[int, dict[int, float]]()
        for index, node, share in self._found:
            own = shares.setdefault(labels.flat[node], {})
            own[index] = own.get(index, 0) + share
        holes = []
        for label in sorted(shares, key=lambda label: -sum(shares[label].values()))[:_MOST_LISTED]:
            count = np.where(labels == label, self._count, 0)
            nodes = np.argwhere(2 * count > count.max())[:, ::-1]
            low, high = np.quantile(nodes, [_FRINGE, 1 - _FRINGE], 0, method="nearest")
            bounds = self._grid.to_world([low - 0.5, high + 0.5]).T
            where = dict(zip("xyz", (bounds.round(3 - int(np.log10(self._grid.voxel_size))) + 0).tolist(), strict=True))
            holes.append({"pairs": list(shares[label]), "share": round(np.mean([*shares[label].values()]), 6), **where})
        return holes
