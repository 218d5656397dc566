"""Which particles lie near a place, on its own side of any solid. Points are (n, 3)."""

from collections.abc import Sequence

import numpy as np
from scipy.spatial import KDTree

from aipr_jax.geometry.solids import Solid, parted

NEIGHBOURS = 12  # that judge a particle's displacement
UNIT_BALL = 4 / 3 * np.pi  # its volume
_SAMPLE = 2000  # points that give a median or a share to about 1 %
_SPACING_NEIGHBOUR = 8  # whose distance scatters by only 12 % among random points


def sample_of(values: np.ndarray, most: int = _SAMPLE) -> np.ndarray:
    """Evenly chosen rows."""
    return values[:: 1 + len(values) // most]


def particle_spacing(points: np.ndarray) -> float:
    """The side of the cube that holds one of the points, where they are.

    Among random points, the ball that reaches the k-th neighbour has a median volume of k − 1/3 such cubes.
    """
    k = min(_SPACING_NEIGHBOUR, len(points) - 1)
    distance = KDTree(points).query(sample_of(points), [k + 1])[0]
    return float(np.median(distance) * (UNIT_BALL / (k - 1 / 3)) ** (1 / 3))


def nearest(
    tree: KDTree, places: np.ndarray, count: int, solids: Sequence[Solid] = (), skip: int = 0
) -> tuple[np.ndarray, np.ndarray]:
    """(n, count) distances and indices of the tree's points, but for the `skip` closest.

    Where there are too few that no solid parts from a place, the last distances are infinite. A fourth
    coordinate is time.
    """

    def query(places: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        distance, index = tree.query(places, range(1 + skip, count + 1 + skip), workers=-1)
        index = np.minimum(index, tree.n - 1)
        if solids:
            distance[parted(solids, places[:, None, :3], tree.data[index, :3])] = np.inf
        return distance, index

    distance, index = query(places, count)
    if solids and (short := np.isinf(distance).any(1)).any():
        further, more = query(places[short], 2 * count)
        order = np.argsort(further, 1)[:, :count]
        distance[short], index[short] = (np.take_along_axis(own, order, 1) for own in (further, more))
    return distance, index
