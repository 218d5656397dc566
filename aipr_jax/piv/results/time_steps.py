"""Checks the time steps against the particles: a repeated frame makes a pair of no step, and a dropped one of two.

The flow's speed over a few successive pairs is taken as a smooth curve in time. Every way of giving a minority of them
another number of steps is tried, and one is believed only if the curve then fits many times better.
"""

import functools
import itertools
from collections.abc import Callable, Sequence

import numpy as np
from scipy import ndimage

_WINDOW = 9  # pairs
_MOST_FAULTS, _MOST_STEPS = 3, 4  # in a window; in a pair
_NODES = 20_000  # that are compared, of a larger field
_STILL = 0.05  # voxels a frame, about the error of a vector
_FAST = 0.3  # share of the fastest nodes' speed, from which a node counts; a jet may fill little of the volume
_ALIKE = 0.5  # cosine between two fields of one flow
_FLAT = 1e-4  # share of 3 × 3 patches within one count; noise of two counts leaves fewer
# Set on simulated steady, starting, pulsating and reversing flows:
_FIRST_FAULT, _NEXT_FAULT, _TERM = 3.5, 1.5, 1.25  # times better that a curve must fit, to be allowed each of these
_ROUGHNESS = 0.015  # share of the speed within which every fit is as good
_LONG_PAIR = 0.6  # weight of a pair of several steps, whose fastest particles may be lost
_LONGER = 1.3  # times as far as a neighbour, that a pair of several steps must at least have moved
_PERIODS = 1 / np.linspace(1 / 12, 1 / 3.5, 18)  # frames, of pulsations too quick for a polynomial


def _is_possible(steps: tuple[int, ...]) -> bool:
    """Two alike at an end are rather a flow that starts, stops or changes its speed."""
    return not any(steps[end] == steps[inner] != 1 for end, inner in ((0, 1), (-1, -2)))


@functools.cache
def _explanations(pairs: int) -> tuple[np.ndarray, ...]:
    """(n, pairs) steps, (n, pairs, pairs) matrices that turn the pairs' shifts into misfits, and (n,) costs."""
    odd = [count for count in range(_MOST_STEPS + 1) if count != 1]
    every = [
        tuple(dict(zip(places, counts, strict=True)).get(place, 1) for place in range(pairs))
        for faults in range(min(_MOST_FAULTS, pairs // 2) + 1)
        for places in itertools.combinations(range(pairs), faults)
        for counts in itertools.product(odd, repeat=faults)
    ]
    steps = np.array([own for own in every if _is_possible(own)])
    times = np.cumsum(np.pad(steps, ((0, 0), (1, 0))), 1)[..., None]  # of the frames
    powers = (times / pairs) ** np.arange(1, 6)
    families = [(steps, powers[..., :terms]) for terms in range(1, (pairs + 1) // 2)]
    families += [(steps[:1], powers[:1, :, : min(5, pairs - 1)])]  # an even recording has the benefit of the doubt
    for period in _PERIODS if pairs > 5 else ():
        phase = 2 * np.pi * times[:1] / period
        families.append((steps[:1], np.concatenate([times[:1], np.sin(phase), np.cos(phase)], -1)))
    misfits = []
    for own, travelled in families:
        weights, terms = np.where(own > 1, _LONG_PAIR, 1)[..., None], travelled.shape[-1]
        design = weights * np.diff(travelled, axis=1)
        faults = (own != 1).sum(1)
        cost = np.where(faults, _FIRST_FAULT * _NEXT_FAULT ** (faults - 1.0), 1) * _TERM**terms
        misfit = (np.eye(pairs) - design @ np.linalg.pinv(design)) * weights.mT / np.sqrt(pairs - terms)
        misfits.append((own, misfit, cost))
    return tuple(map(np.concatenate, zip(*misfits, strict=True)))


def likeliest_steps(shifts: np.ndarray) -> np.ndarray:
    """(pairs,) time steps, from how far the flow has moved in each of three or more successive pairs."""
    steps, misfits, costs = _explanations(len(shifts))
    roughness = np.linalg.norm(misfits @ shifts, axis=1) + _ROUGHNESS * np.median(abs(shifts))
    beside = np.pad(abs(shifts), 1, constant_values=np.inf)
    is_long = abs(shifts) > _LONGER * np.minimum(beside[:-2], beside[2:])
    return steps[np.where(((steps > 1) & ~is_long).any(1), np.inf, costs * roughness).argmin()]


def _steps_of_window(fields: np.ndarray) -> np.ndarray:
    """(pairs,) time steps of (pairs, nodes, 3) displacements in voxels, which are NaN where there is none."""
    even, lengths = np.ones(len(fields), int), np.linalg.norm(fields, axis=-1)
    known = np.isfinite(lengths).sum(0)
    usual = np.take_along_axis(np.sort(lengths, 0), (known[None] - 1) // 2, 0)[0]
    usual[2 * known <= len(fields)] = 0
    moving = usual > max(_STILL, _FAST * np.quantile(usual, 0.998))
    fields, lengths = fields[:, moving], lengths[:, moving]
    if not moving.any():
        return even
    # Each pair is compared with the most ordinary one, node by node and by the median, as some vectors are wild.
    ordinary = lengths[np.isclose(lengths, usual[moving], rtol=0.2).sum(1).argmax()]
    ratios = lengths / np.maximum(ordinary, _STILL)
    if not np.isfinite(ratios).any(1).all():
        return even
    shifts, units = np.nanmedian(ratios, 1), fields / np.maximum(lengths[..., None], _STILL)
    directions = np.nan_to_num(units).reshape(len(fields), -1)
    directions /= np.maximum(np.linalg.norm(directions, axis=1, keepdims=True), 1)
    cosines, lead = directions @ directions.T, 0
    for j in range(1, len(shifts)):  # a flow that reverses goes smoothly through zero
        shifts[j] *= np.copysign(1, shifts[lead]) * (-1 if cosines[lead, j] < -_ALIKE else 1)
        lead = j if abs(shifts[j]) > _FAST * abs(shifts[lead]) else lead
    steps = likeliest_steps(shifts)
    timed = np.flatnonzero(steps)
    return steps if np.median(cosines[timed[:-1], timed[1:]]) > _ALIKE else even  # or it is noise that varies


def has_noise(images: np.ndarray, valid: np.ndarray) -> bool:
    """Whether one of the (cameras, rows, columns) images plainly has a sensor's noise, which never repeats."""
    flat = ndimage.morphological_gradient(images, (1, 3, 3)) <= 1
    return bool((flat.mean((1, 2), where=valid) < _FLAT).any())


def count_steps(indices: Sequence[int], shifts_of: Callable[[int], np.ndarray]) -> dict[int, int]:
    """The time steps of those pairs that do not span one. Pairs with successive `indices` share a frame.

    `shifts_of` gives a pair's (z, y, x, 3) displacements in voxels. Only a few are in memory at once.
    """

    @functools.lru_cache(_WINDOW)
    def sample(index: int) -> np.ndarray:
        shifts = shifts_of(index).reshape(-1, 3)
        return shifts[np.random.default_rng(0).choice(len(shifts), min(len(shifts), _NODES), replace=False)]

    @functools.lru_cache(1)
    def judge(window: range) -> np.ndarray:
        return _steps_of_window(np.stack([sample(index) for index in window]))

    found = {}
    for _, run in itertools.groupby(enumerate(indices), lambda pair: pair[1] - pair[0]):
        stretch = [index for _, index in run]
        size = min(_WINDOW, len(stretch))
        for index in stretch if size > 2 else ():
            start = min(max(index - size // 2, stretch[0]), stretch[-1] + 1 - size)
            found[index] = int(judge(range(start, start + size))[index - start])
    return {index: steps for index, steps in found.items() if steps != 1}
