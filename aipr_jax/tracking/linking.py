"""Follows particles from frame to frame, and keeps several histories of each open until later frames decide.

A history's odds of going on to a detection are the density of its prediction there, over that of new particles and
ghosts. Belief propagation turns the odds into chances, given that no two particles share a detection (the
multi-Bernoulli filter of Williams 2015). A particle that is missed goes on as a place without a measurement, which
bridges short gaps. Lengths are about pixels, and times frames.
"""

from typing import Any, NamedTuple

import jax
import numpy as np
from scipy.spatial import KDTree

from aipr_jax.tracking.motion import Motion, advanced, at_first_sight, density, updated
from aipr_jax.triangulation.assignment import share_out

# Priors, set by trial on synthetic and real recordings.
_DETECTED = 0.85  # chance that a particle in view is detected
_SURVIVES = 0.97  # and that it stays in the light for another frame
NEW_SHARE = 0.1  # of the particles in a frame, which no history foresees
_LONGEST_GAP = 3  # frames
_NEGLIGIBLE = 2e-3  # chance below which a history is dropped
_CANDIDATES = 2, 12  # detections tried for a narrow prediction, and for a wide one
_NARROW = 0.08  # particle spacings of standard deviation
_DECIDED = 1e3  # odds from which wide predictions need not be tried for a particle or a detection
_COMMON = 1, 0.7, 0.2  # what a miss that all particles have in common adds to position, velocity and acceleration
_FEWEST = 20  # sure histories from which anything is learned of them all


class Detections(NamedTuple):
    """One frame's particles, and ghosts."""

    position: np.ndarray  # (n, 3)
    sigma: np.ndarray  # (n, 3)
    real: np.ndarray  # (n,) the chance that there is a particle, by this frame's images alone
    looks: np.ndarray  # (n, k) intensity, and what else the detector wants to be told of it in the next frame

    def take(self, which: Any) -> "Detections":
        return Detections(*(array[which] for array in self))


class Histories(NamedTuple):
    """Ways in which particles may have come to a frame. Those of one place exclude each other."""

    place: np.ndarray  # (m,) a detection; or, numbered after those, where a particle was missed
    parent: np.ndarray  # (m,) among the frame before's histories; −1 for none
    chance: np.ndarray  # (m,)
    age: np.ndarray  # (m,) its detections so far
    gap: np.ndarray  # (m,) frames since the last
    looks: np.ndarray  # (m, k)
    motion: Motion

    def take(self, which: Any) -> "Histories":
        return jax.tree.map(lambda array: array[which], self)

    def joined(self, *others: "Histories") -> "Histories":
        return jax.tree.map(lambda *arrays: np.concatenate(arrays), self, *others)


class Expected(NamedTuple):
    """Where the frames on one side say that particles will be."""

    position: np.ndarray  # (n, 3)
    variance: np.ndarray  # (n, 3)
    velocity: np.ndarray  # (n, 3)
    chance: np.ndarray  # (n,)
    looks: np.ndarray  # (n, k)
    spacing: float  # between particles

    def nearest(self, position: np.ndarray, variance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For (n, 3) places of that variance: (n, k) expected particles, and the odds that each speaks for."""
        tree = KDTree(self.position, balanced_tree=False)
        near = tree.query(position, range(1, min(_CANDIDATES[0], tree.n) + 1))[1]
        each = (self.chance[i] * density(position - self.position[i], variance + self.variance[i]) for i in near.T)
        return near, np.stack(list(each), 1) * self.spacing**3

    def support(self, position: np.ndarray, variance: np.ndarray) -> np.ndarray:
        """(n,) the factor by which it raises the odds of particles there."""
        return NEW_SHARE + self.nearest(position, variance)[1].sum(1) if len(self.chance) else np.ones(len(position))


def predicted(histories: Histories) -> Histories:
    return histories._replace(motion=advanced(histories.motion))


def expected_of(ahead: Histories, spacing: float) -> Expected:
    """From `predicted` histories: those that are likely and narrow enough to help a detector."""
    variance = ahead.motion.variance()
    useful = (ahead.chance > 0.1) & (variance.mean(1) < (2 * _NARROW * spacing) ** 2)
    some = ahead.take(useful)
    return Expected(some.motion.position, variance[useful], some.motion.velocity, some.chance, some.looks, spacing)


def _new(found: Detections, unclaimed: np.ndarray | float) -> Histories:
    count, chance = len(found.real), unclaimed * NEW_SHARE / _strangers(found)
    numbers = np.arange(count), np.full(count, -1), chance, np.ones(count, int), np.zeros(count, int)
    return Histories(*numbers, found.looks, at_first_sight(found.position, found.sigma**2))


def first_histories(found: Detections) -> Histories:
    """Where all particles are new."""
    return _new(found, 1.0)._replace(chance=found.real)


def _strangers(found: Detections) -> np.ndarray:
    """(n,) new particles and ghosts that look like each detection, for each particle that does."""
    return NEW_SHARE + (1 - found.real) / found.real


def _nearest(tree: KDTree, ahead: Histories, asked: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    count = min(count, tree.n)
    near = tree.query(ahead.motion.position[asked], range(1, count + 1))[1] if count else np.zeros(0, int)
    return asked.repeat(count), near.ravel()


def in_step(ahead: Histories, found: Detections) -> Histories:
    """Without the miss that all particles have in common, as where cameras shake or the flow pulsates."""
    sure = np.flatnonzero((ahead.chance > 0.5) & (ahead.age > 1))
    if min(len(sure), len(found.real)) < _FEWEST:
        return ahead
    position = ahead.motion.position[sure[:: 1 + len(sure) // 1000]]
    miss = np.median(found.position[KDTree(found.position, balanced_tree=False).query(position)[1]] - position, 0)
    mean = ahead.motion.mean + np.float32(np.outer(miss, _COMMON))
    return ahead._replace(motion=ahead.motion._replace(mean=mean))


def continued(ahead: Histories, found: Detections, spacing: float, box: np.ndarray) -> tuple[Histories, np.ndarray]:
    """This frame's histories from the `predicted` ones; and for each of those, the chance that it has ended.

    Particles are detected within the (3, 2) `box`.
    """
    motion, places, count = ahead.motion, ahead.place.max(initial=-1) + 1, len(found.real)
    stays = _SURVIVES * ((motion.position > box[:, 0]) & (motion.position < box[:, 1])).all(1)
    seen = ahead.chance * _DETECTED * np.maximum(stays, NEW_SHARE)  # a prediction may err across a face
    unseen = np.maximum(1 - np.bincount(ahead.place, seen, places), 1 - _DETECTED)[ahead.place]
    room = spacing**3 / _strangers(found)

    def odds_of(history: np.ndarray, detection: np.ndarray) -> np.ndarray:
        variance = motion.factor[history, None] * (motion.covariance[history, :, 0, 0] + found.sigma[detection] ** 2)
        miss = found.position[detection] - motion.position[history]
        return (seen / unseen)[history] * density(miss, variance) * room[detection]

    is_narrow = motion.variance().mean(1) < (_NARROW * spacing) ** 2
    narrow = _nearest(KDTree(found.position, balanced_tree=False), ahead, np.flatnonzero(is_narrow), _CANDIDATES[0])
    decided = (odds := odds_of(*narrow)) > _DECIDED
    free = np.flatnonzero(np.bincount(narrow[1][decided], minlength=count) == 0)
    asked = ~is_narrow & (np.bincount(ahead.place[narrow[0][decided]], minlength=places) == 0)[ahead.place]
    history, near = _nearest(KDTree(found.position[free]), ahead, np.flatnonzero(asked), _CANDIDATES[1])
    odds = np.r_[odds, odds_of(history, free[near])]
    history, detection = (
        np.r_[own, more][odds > _NEGLIGIBLE] for own, more in zip(narrow, (history, free[near]), strict=True)
    )
    odds = odds[odds > _NEGLIGIBLE]

    pairs, pair = np.unique(ahead.place[history] * count + detection, return_inverse=True)
    pair_odds, ends = np.bincount(pair, odds), np.stack(np.divmod(pairs, max(count, 1)), 1) + np.array([0, places])
    pair_chance, left_over = share_out(ends, np.log(pair_odds), places + count)
    chance = (pair_chance / pair_odds)[pair] * odds
    history, detection, chance = (own[chance > _NEGLIGIBLE] for own in (history, detection, chance))
    age = ahead.age[history]
    weight = 1 / np.minimum(age + 1, 3, dtype=np.float32)[:, None]
    looks = ahead.looks[history] + weight * (found.looks[detection] - ahead.looks[history])
    moved = updated(motion.take(history), found.position[detection], found.sigma[detection] ** 2, age)
    detected = Histories(detection, history, chance, age + 1, np.zeros_like(age), looks, moved)

    lost = left_over[ahead.place] * (ahead.chance - seen) / unseen
    waiting = lost * (ahead.chance * stays * (1 - _DETECTED)) / (ahead.chance - seen + 1e-30)
    waiting *= (ahead.gap < _LONGEST_GAP) & (ahead.age > 1) & (waiting > 10 * _NEGLIGIBLE)
    missed = ahead.take(which := np.flatnonzero(waiting))
    place = count + np.unique(missed.place, return_inverse=True)[1]
    missed = missed._replace(place=place, parent=which, chance=waiting[which], gap=missed.gap + 1)
    new = _new(found, left_over[places:])
    return detected.joined(missed, new.take(new.chance > _NEGLIGIBLE)), lost - waiting
