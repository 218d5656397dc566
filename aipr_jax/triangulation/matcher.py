"""From a frame's blobs to its particles, each with the chance that it is a ghost; and the learning of the odds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.optimize import isotonic_regression
from scipy.spatial import KDTree

from aipr_jax.geometry.doubles import doubles
from aipr_jax.geometry.shifts import camera_shifts
from aipr_jax.imaging.blobs import ImageBlobs
from aipr_jax.parallel import cores, in_threads
from aipr_jax.triangulation.assignment import against_leftovers, share_out, winners
from aipr_jax.triangulation.candidates import Candidates, Rig, find_candidates
from aipr_jax.triangulation.intersection import Meeting, error_sums, improve_errors, meet, trust
from aipr_jax.triangulation.likeness import learn_likeness
from aipr_jax.triangulation.odds import BlobTable, Evidence, Odds, first_odds, log_odds, regress, tabulate, weigh

_HOPELESS = -5.0  # log odds below which a candidate takes no part in the sharing out
_DOUBTFUL = 0.2  # chance of being real, below which a match is not even listed
_DISPLACEMENT = 14.0  # standard deviations of a typical centre by which decoy cameras miss one another, at least
_SAME_PLACE = 2.0  # pixels within which two candidates that share a blob are one particle
_ROUNDING = 1e-6  # of a chance
_LESSONS = (2, 3)  # rounds of learning after each search


@dataclass(frozen=True)
class Triangulated:
    """Particles, the likeliest first."""

    point: np.ndarray  # (n, 3) in the rig's units
    sigma: np.ndarray  # (n, 3)
    blob: np.ndarray  # (n, cameras) rows of `table`; −1 for none
    in_view: np.ndarray  # (n, cameras)
    ghost_chance: np.ndarray  # (n,)
    weight: np.ndarray  # (n,) per pixel², the precision of its blobs' centres
    shifts: np.ndarray  # (cameras, 2) pixels by which the images lie off the calibration
    disparity: float  # pixels, the median distance of a blob from its particle
    table: BlobTable


class _Search(NamedTuple):
    table: BlobTable
    real: Candidates
    decoys: Candidates
    shifts: np.ndarray


class _Judged(NamedTuple):
    candidates: Candidates
    meeting: Meeting
    evidence: Evidence
    odds: np.ndarray


def _displacements(rig: Rig, apart: float, seed: int) -> np.ndarray:
    """(cameras, 2) pixels, no longer than it takes for every pair's lines of sight to miss by `apart`."""
    slopes = np.stack([camera.jacobian(rig.box.bounds.mean(1)) for camera in rig.cameras])
    tries = np.random.default_rng(seed).uniform(-1, 1, (200, len(slopes), 2))
    misses = [
        abs(tries[:, pair].reshape(-1, 4) @ np.linalg.svd(slopes[list(pair)].reshape(4, 3))[0][:, 3])
        for pair in rig.pairs
    ]
    least = np.min(misses, 0)
    return tries[least.argmax()] * apart / least.max()


def _search(views: Sequence[ImageBlobs], known: np.ndarray, rig: Rig, odds: Odds, seed: int | None) -> _Search:
    """Without a `seed`, there are no decoys."""
    table = tabulate(views)
    errors = np.tensordot(odds.errors, table.terms, 1)
    apart = max(_DISPLACEMENT * np.sqrt(np.median(errors[:, 0, 0])), 3 * np.median(table.blobs.width))

    def find(shifts: np.ndarray) -> Candidates:
        moved = [camera.shifted(by) for camera, by in zip(rig.cameras, shifts, strict=True)]
        found = find_candidates(views, errors, replace(rig, cameras=moved))
        return found._replace(pixel=found.pixel - known)

    if seed is None:
        return _Search(table, real := find(known), real.take(np.zeros(0, int)), known)
    real, decoys = in_threads(find, (known, known + _displacements(rig, apart, seed)), cores())
    return _Search(table, real, decoys, known)


def _meet(candidates: Candidates, search: _Search, odds: Odds) -> Meeting:
    table = search.table
    return meet(candidates, table.blobs.centre - search.shifts[table.camera], np.tensordot(odds.errors, table.terms, 1))


def _judge(candidates: Candidates, search: _Search, rig: Rig, odds: Odds) -> _Judged:
    meeting = _meet(candidates, search, odds)
    evidence = weigh(candidates, meeting, search.table, odds.likeness, rig.box)
    return _Judged(candidates, meeting, evidence, log_odds(evidence, candidates.blob, search.table, odds))


def _share_out(judged: _Judged, table: BlobTable) -> tuple[np.ndarray, np.ndarray]:
    hopeful, chance = judged.odds > _HOPELESS, np.zeros(len(judged.odds))
    chance[hopeful], left_over = share_out(judged.candidates.blob[hopeful], judged.odds[hopeful], len(table.camera))
    return chance, left_over


def _steadied(search: _Search, judged: _Judged, chance: np.ndarray) -> _Search:
    """With the shifts of the images that the likely particles ask for."""
    likely, meeting = chance > 0.5, judged.meeting
    weight = meeting.weight[likely] * (chance * trust(meeting))[likely, None, None, None]
    slope = judged.candidates.slope[likely]
    return search._replace(shifts=camera_shifts(slope, weight, meeting.miss[likely] + search.shifts))


class Pool(NamedTuple):
    """A frame's candidates, before the blobs are shared out among them."""

    judged: _Judged
    table: BlobTable
    shifts: np.ndarray


def _pool(search: _Search, real: _Judged, rig: Rig, odds: Odds, least: float) -> Pool:
    search = _steadied(search, real, _share_out(real, search.table)[0])
    return Pool(_judge(search.real.take(real.odds > least), search, rig, odds), search.table, search.shifts)


def _choose(pool: Pool, least: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The candidates above the `least` chance, the likeliest first; their chances; and each blob's of being left."""
    real = pool.judged
    chance, left_over = _share_out(real, pool.table)
    won = winners(real.candidates.blob, chance, least / 2)
    won = won[np.argsort(-real.odds[won], kind="stable")]
    has = real.candidates.blob[won] >= 0
    length = (pool.table.blobs.length[real.candidates.blob[won]] * has).sum(1) / has.sum(1)
    sure = _with_rivals_in_place(real, chance, won) * (1 - doubles(real.meeting.point[won], length, spare_first=True))
    order = np.argsort(-sure, kind="stable")[: (sure > least).sum()]
    return won[order], sure[order], left_over


def _variance(meeting: Meeting) -> np.ndarray:
    return np.einsum("nii->ni", meeting.covariance) / trust(meeting)[:, None]


def _triangulated(pool: Pool, won: np.ndarray, sure: np.ndarray, ghost_chance: np.ndarray) -> Triangulated:
    found, meeting = pool.judged.candidates.take(won), Meeting(*(array[won] for array in pool.judged.meeting))
    weight = np.einsum("ncaa->n", meeting.weight) / (2 * (found.blob >= 0).sum(1)) * trust(meeting)
    misses = np.linalg.norm(meeting.miss, axis=2)[(found.blob >= 0) & (sure > 0.9)[:, None]]
    disparity = float(np.median(misses)) if len(misses) else 0.0
    sigma = np.sqrt(_variance(meeting))
    return Triangulated(
        meeting.point, sigma, found.blob, found.in_view, ghost_chance, weight, pool.shifts, disparity, pool.table
    )


def match_blobs(views: Sequence[ImageBlobs], shifts: np.ndarray, rig: Rig, odds: Odds) -> Triangulated:
    """One frame, whose images lie about (cameras, 2) `shifts` off. Every view must hold two blobs or more."""
    search = _search(views, shifts, rig, odds, seed=0)
    real, decoys = in_threads(lambda own: _judge(own, search, rig, odds), (search.real, search.decoys), cores())
    won, sure, left_over = _choose(pool := _pool(search, real, rig, odds, 2 * _HOPELESS), _DOUBTFUL)
    decoy_chance = against_leftovers(decoys.candidates.blob, decoys.odds, left_over)
    decoy_chance = decoy_chance[winners(decoys.candidates.blob, decoy_chance, _DOUBTFUL)]
    # Each decoy that does as well as a particle stands for one ghost. Where they outnumber what the odds allow for,
    # the odds were too bold.
    counted = np.searchsorted(-decoy_chance, -sure, "right")
    return _triangulated(pool, won, sure, _rising(np.maximum(np.cumsum(1 - sure), counted)))


def gather_candidates(views: Sequence[ImageBlobs], shifts: np.ndarray, rig: Rig, odds: Odds) -> Pool:
    """For `match_expected`, from what `match_blobs` takes."""
    search = _search(views, shifts, rig, odds, seed=None)
    return _pool(search, _judge(search.real, search, rig, odds), rig, odds, 3 * _HOPELESS)


def match_expected(
    pool: Pool, support: Callable[[np.ndarray, np.ndarray], np.ndarray]
) -> tuple[Triangulated, np.ndarray]:
    """The particles, where other frames raise or lower their odds; and their (n,) chances by this frame alone.

    `support` gives the factor on the odds for (n, 3) points and their variance.
    """
    judged = pool.judged
    factor = support(judged.meeting.point, _variance(judged.meeting))
    won, sure, _ = _choose(pool._replace(judged=judged._replace(odds=judged.odds + np.log(factor))), _DOUBTFUL / 4)
    # Two particles at one place would share all their blobs, so the second is made of what the first left.
    kept = np.ones(len(won), bool)
    kept[KDTree(judged.meeting.point[won]).query_pairs(_SAME_PLACE, output_type="ndarray")[:, 1]] = False
    won, sure = won[kept], sure[kept]
    # The first rounds to nothing where the factor is huge; the second forgets which rivals the tracks have ruled out.
    without_factor = sure / (sure + factor[won] * np.maximum(1 - sure, _ROUNDING))
    unaided = _with_rivals_in_place(judged, _share_out(judged, pool.table)[0], won)
    return _triangulated(pool, won, sure, 1 - sure), np.maximum(without_factor, unaided * sure)


def _rising(ghosts: np.ndarray) -> np.ndarray:
    """The chances, rising and at most 1, whose running sum follows an (n,) running count of ghosts."""
    return isotonic_regression(np.diff(ghosts, prepend=0)).x.clip(0, 1)


def _with_rivals_in_place(judged: _Judged, chance: np.ndarray, won: np.ndarray) -> np.ndarray:
    """The chance of a particle at each winner's place, whichever blobs are its own."""
    blob, point = judged.candidates.blob, judged.meeting.point
    owner = np.full(blob.max(initial=0) + 2, -1)
    owner[blob[won]], owner[-1] = np.arange(len(won))[:, None], -1
    winner = owner[blob].max(1, initial=-1)
    rivals = np.flatnonzero(winner >= 0)
    rivals = rivals[np.linalg.norm(point[rivals] - point[won[winner[rivals]]], axis=1) < _SAME_PLACE]
    return np.minimum(np.bincount(winner[rivals], chance[rivals], len(won)), 1)


def learn_odds(frames: Sequence[tuple[Sequence[ImageBlobs], np.ndarray]], rig: Rig) -> Odds:
    """By expectation and maximisation on some frames of a recording, each as `match_blobs` takes it."""
    odds = first_odds(len(rig.cameras))
    for seed, lessons in enumerate(_LESSONS, 1):
        searches = [_search(*frame, rig, odds, seed) for frame in frames]
        for _ in range(lessons):
            odds, searches = _lesson(searches, rig, odds)
    return odds


def _lesson(searches: Sequence[_Search], rig: Rig, odds: Odds) -> tuple[Odds, list[_Search]]:
    steadied, likely, chances, left = [], [], [], []
    for search in searches:
        judged = _judge(search.real, search, rig, odds)
        chance, left_over = _share_out(judged, search.table)
        steadied.append(_steadied(search, judged, chance)._replace(real=search.real.take(judged.odds > 2 * _HOPELESS)))
        likely.append(search.real.take(chance > 0.02))
        chances.append(chance[chance > 0.02])
        left.append(left_over)
    for _ in range(6):
        sums = [
            error_sums(own, _meet(own, search, odds), search.table.terms, chance)
            for own, search, chance in zip(likely, steadied, chances, strict=True)
        ]
        odds = odds._replace(errors=improve_errors(odds.errors, np.sum(sums, 0)))

    def evidence(sets: Sequence[Candidates]) -> Evidence:
        each = (_judge(own, search, rig, odds).evidence for own, search in zip(sets, steadied, strict=True))
        return Evidence(*map(np.concatenate, zip(*each, strict=True)))

    chance, has = np.concatenate(chances), np.concatenate([own.blob >= 0 for own in likely])
    traits = np.concatenate([search.table.traits[own.blob] for own, search in zip(likely, searches, strict=True)])
    odds = odds._replace(likeness=learn_likeness(traits, has, evidence(likely).place, chance))
    real, decoys = evidence(likely), evidence([search.decoys for search in searches])
    hard = decoys.log_ratio > 3 * _HOPELESS
    ratio, terms, _ = (np.concatenate([own, other[hard]]) for own, other in zip(real, decoys, strict=True))
    yes = np.r_[chance, np.zeros(hard.sum())]
    correction = regress(terms, ratio, yes, 1.0 * (np.arange(len(yes)) >= len(chance)))
    camera = np.concatenate([search.table.camera for search in searches])
    bright, left_over = np.concatenate([search.table.traits[:, 0] for search in searches]), np.concatenate(left)
    clutter = [
        regress(np.vander(bright[own], 2, increasing=True), 0.0, left_over[own], 1 - left_over[own])
        for own in (camera == j for j in range(len(rig.cameras)))
    ]
    return odds._replace(correction=correction, clutter=np.array(clutter)), steadied
