"""Matches particles from one frame to the next. A particle without a partner, as most ghosts are, is dropped."""

from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from aipr_jax.errors import NoMatchError
from aipr_jax.velocimetry.outliers import normalised_residual

NEIGHBOURS = 12
_SEEDS = 3000
_STRAIN = 0.12  # by which neighbours' displacements may differ, per distance between them
_ROUNDS = 12


class Matches(NamedTuple):
    first: np.ndarray  # (n,) indices
    second: np.ndarray


def particle_spacing(points: np.ndarray) -> float:
    """The side of the cube that holds one of the (n, 3) points, where they are."""
    k = min(8, len(points) - 1)
    distance = KDTree(points).query(points[:: 1 + len(points) // 2000], [k + 1])[0]
    return float(np.median(distance) * (4 / 3 * np.pi / (k - 1 / 3)) ** (1 / 3))


def _vote(first: np.ndarray, second: np.ndarray, reach: float, spacing: float, count: int) -> tuple[Matches, float]:
    """For some particles, the partner whose displacement plainly suits their neighbours best; and their share."""
    seeds = np.random.default_rng(0).permutation(len(first))[:count]
    tree, most = KDTree(second), min(len(second), int(6 * (reach / spacing) ** 3) + 4)
    distance, candidates = tree.query(first[seeds], most, distance_upper_bound=reach)
    candidates = np.minimum(candidates, len(second) - 1)
    shifts = second[candidates] - first[seeds, None]
    apart, neighbours = KDTree(first).query(first[seeds], range(2, NEIGHBOURS + 2))
    support = np.zeros(distance.shape)
    seed, candidate = np.nonzero(np.isfinite(distance))
    for k in range(NEIGHBOURS):
        room = np.minimum(0.7 + _STRAIN * apart[seed, k], 0.3 * spacing)
        miss = tree.query(
            first[neighbours[seed, k]] + shifts[seed, candidate], distance_upper_bound=0.3 * spacing, workers=-1
        )[0]
        support[seed, candidate] += np.maximum(1 - (miss / room) ** 2, 0)
    rival, best = np.sort(support, 1)[:, -2:].T
    clear = best > np.maximum(3.2, 1.5 * rival)
    return Matches(seeds[clear], candidates[clear, support[clear].argmax(1)]), float(clear.mean())


def _predict(
    first: np.ndarray, second: np.ndarray, matches: Matches, wanted: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For the `wanted` particles, from their matched neighbours alone: a displacement and its likely error."""
    places, shifts = first[matches.first], second[matches.second] - first[matches.first]
    distance, near = KDTree(places).query(first[wanted], min(NEIGHBOURS + 4, len(places)), workers=-1)
    scale = distance[:, -1:] + 1e-9
    design = np.concatenate([np.ones((*near.shape, 1)), (places[near] - first[wanted, None]) / scale[..., None]], -1)
    closeness = np.exp(-2 * (distance / scale) ** 2) * (matches.first[near] != wanted[:, None])
    weight, shifts = closeness, shifts[near]
    for _ in range(2):  # an affine fit, and again with little weight on the neighbours that it misses
        weighted = design.mT * weight[:, None]
        ridge = np.diag([1e-9, 0.01, 0.01, 0.01]) * weight.sum(1)[:, None, None]
        fit = np.linalg.solve(weighted @ design + ridge, weighted @ shifts)
        miss = np.linalg.norm(shifts - design @ fit, axis=-1)
        scatter = np.median(miss, 1) + 0.05
        weight = closeness / (1 + (miss / (2 * scatter[:, None])) ** 2) ** 2
    return fit[:, 0], scatter


def _consistent(first: np.ndarray, second: np.ndarray, matches: Matches) -> Matches:
    places, shifts = first[matches.first], second[matches.second] - first[matches.first]
    near = KDTree(places).query(places, range(2, NEIGHBOURS + 2), workers=-1)[1]
    keep = normalised_residual(shifts, shifts[near.T]) < 4
    return Matches(matches.first[keep], matches.second[keep])


def match_frames(first: np.ndarray, second: np.ndarray, *, max_shift: float | None = None) -> Matches:
    """Pairs (n, 3) and (m, 3) positions in voxels, one to one.

    Displacements are sought within `max_shift` voxels, or within a reach that grows until it finds them. From there
    the matches spread along the flow, so faster parts that join on are found too.
    """
    if min(len(first), len(second)) <= 2 * NEIGHBOURS:
        raise NoMatchError(f"{len(first)} and {len(second)} particles are too few for a field")
    spacing = particle_spacing(second)
    reaches = [max_shift] if max_shift else spacing * np.array([1.3, 2.6, 5.2])
    tries = []
    for reach in reaches:
        tries.append(
            _vote(first, second, reach, spacing, int(np.clip(3 * _SEEDS * (spacing / reach) ** 3, 200, _SEEDS)))
        )
        if tries[-1][1] > 0.35:
            break
    matches, share = max(tries, key=lambda attempt: attempt[1])
    failure = NoMatchError(f"the two frames show no common pattern of particles within {reach:.0f} voxels")
    if share < 0.08 or len(matches.first) <= NEIGHBOURS + 1:
        raise failure
    tree, everyone, counts = KDTree(second), np.arange(len(first)), [0]
    for _ in range(_ROUNDS):
        if len((matches := _consistent(first, second, matches)).first) <= NEIGHBOURS + 1:
            raise failure
        shift, scatter = _predict(first, second, matches, everyone)
        (miss, runner_up), (partner, _) = (array.T for array in tree.query(first + shift, 2, workers=-1))
        found = np.flatnonzero((miss < np.minimum(0.4 + 5 * scatter, 0.3 * spacing)) & (runner_up > 1.5 * miss))
        found = found[np.argsort(miss[found])]
        found = np.sort(found[np.unique(partner[found], return_index=True)[1]])
        matches = Matches(found, partner[found])
        counts.append(len(found))
        if len(found) <= NEIGHBOURS + 1:
            raise failure
        if len(counts) > 3 and counts[-1] < 1.003 * counts[-2]:
            break
    # Where the flow was lost, a tenth of the particles still find some partner by chance.
    matched = np.isin(everyone, matches.first)
    company = (
        matched[KDTree(first).query(first[matches.first], range(2, 2 * NEIGHBOURS + 1), workers=-1)[1]].mean(1) > 0.33
    )
    if company.sum() <= max(NEIGHBOURS + 1, 0.1 * len(first)):
        raise failure
    return _consistent(first, second, Matches(matches.first[company], matches.second[company]))
