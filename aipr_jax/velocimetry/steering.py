"""Regression where the flow changes abruptly, as at the edge of a jet, at a wall or in a vortex.

Such features are thin one way and long another, so each patch of them gets the ellipsoid of length scales under which
its displacements are most likely (Rasmussen and Williams 2006, eq. 5.8). A node then draws on the particles that lie
along the feature, and not on those across it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from aipr_jax.geometry.solids import Solid, parted
from aipr_jax.parallel import cores, in_threads
from aipr_jax.velocimetry.blas import one_blas_thread
from aipr_jax.velocimetry.neighbours import nearest
from aipr_jax.velocimetry.regression import NEAREST, Noise, Regression, covariance, falloff, with_noise
from aipr_jax.velocimetry.selection import Choice, Trial

PATCH = 2.5  # particle spacings across
_POOL, _TAUGHT = 600, 80  # particles around a patch, and those of them that its ellipsoid is fitted to
_ROUNDS, _STEPS = 3, 10  # the particles are chosen anew in each round
_LENGTHS = 0.3, 1.2, 30.0  # particle spacings: shortest, first and longest
_NOISES = 3e-4, 0.02, 3.0  # likewise, as a share of the field's variance
_FIRST_STEP = 0.2  # of the logarithm of a length, and half that of the noise
_WITNESSES = 24  # particles that are left out in turn, to choose among the rounds
_FOLDS = 6  # in which they are left out of the plain field
_RECENT = 0.5  # particle spacings: the age up to which other frames' samples count as the instant's
_BENEFIT = 0.8  # of the doubt for each later round, as a factor on its error
_CLOSEST = 3  # particles whose misses count towards sigma
_FITTED = 1.3  # times sigma, for the doubt about the ellipsoid itself; set on synthetic jets and vortices
_BATCH = 8  # patches at once


class _Scales(NamedTuple):
    metric: np.ndarray  # (3, 3) from particle spacings to length scales
    noise: float


def likelihood_slopes(places: np.ndarray, values: np.ndarray, real: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """(b, 10) slopes of the log likelihood of (b, k, 3) values, when the field's variance is the likeliest.

    Nine are by E, where the places are multiplied by 1 + E, and one by the logarithm of the (b,) noise's root.
    """
    inverse = np.linalg.inv(with_noise(covariance(places, places), noise[:, None], real))
    solved = inverse @ values
    scale = real.sum(1) / ((values * solved).sum((1, 2)) + 1e-30)
    by_covariance = (scale[:, None, None] * solved @ solved.mT - inverse) / 2
    pull = by_covariance * falloff(places, places) ** 2
    by_stretch = 2 * places.mT @ ((by_covariance + pull) @ places - pull.sum(2, keepdims=True) * places)
    return np.c_[by_stretch.reshape(-1, 9), 2 * noise * np.trace(by_covariance, axis1=1, axis2=2)]


def _likeliest(places: np.ndarray, values: np.ndarray, real: np.ndarray, noise: np.ndarray) -> tuple[np.ndarray, ...]:
    """A (b, 3, 3) matrix to apply to the places, and the noise. By Rprop, with a prior against large changes."""
    stretch, step = np.eye(3), np.full((len(noise), 10), _FIRST_STEP)
    change, last = np.zeros((2, *step.shape))
    for _ in range(_STEPS):
        way = np.sign(likelihood_slopes(places @ stretch.mT, values, real, noise).round(6) - 2 * change)
        step *= np.select([way * last > 0, way * last < 0], [1.2, 0.5], 1)
        move, last = way * np.minimum(step, 1.5 * _FIRST_STEP), way
        stretch, change = (np.eye(3) + move[:, :9].reshape(-1, 3, 3)) @ stretch, change + move
        noise = np.clip(noise * np.exp(2 * move[:, 9]), *_NOISES[::2])
    return stretch, noise


def _fit_patches(offsets: np.ndarray, values: np.ndarray, real: np.ndarray) -> list[list[_Scales]]:
    """For each of n patches with (n, k, 3) offsets in particle spacings, the scales after each round."""
    metric, noise = np.tile(np.eye(3) / _LENGTHS[1], (len(real), 1, 1)), np.full(len(real), _NOISES[1])
    rounds = [(metric, noise)]
    for _ in range(_ROUNDS):
        places = offsets @ metric.mT
        near = np.arange(len(real))[:, None], np.where(real, (places**2).sum(-1), np.inf).argsort(1)[:, :_TAUGHT]
        taught = real[near][..., None]
        mean = (values[near] * taught).sum(1, keepdims=True) / np.maximum(taught.sum(1, keepdims=True), 1)
        stretch, noise = _likeliest(places[near] * taught, (values[near] - mean) * taught, real[near], noise)
        _, strengths, axes = np.linalg.svd(stretch @ metric)
        metric = strengths.clip(1 / _LENGTHS[2], 1 / _LENGTHS[0])[..., None] * axes
        rounds.append((metric, noise))
    return [[_Scales(metrics[i], noises[i]) for metrics, noises in rounds] for i in range(len(real))]


@one_blas_thread()
def steered(
    choice: Choice, nodes: np.ndarray, patch: np.ndarray, plain: np.ndarray, solids: Sequence[Solid]
) -> np.ndarray:
    """A `plain` (5, n, 3) estimate at (n, 3) nodes anew, in each `patch` whose particles are then better predicted."""
    members = np.split(np.argsort(patch, kind="stable"), np.cumsum(np.bincount(patch))[:-1])
    result, samples, spacing = plain.copy(), choice.samples, choice.samples.spacing
    rows = np.arange(len(samples)) if samples.age is None else np.flatnonzero(abs(samples.age) < _RECENT * spacing)
    tree, values, doubt = KDTree(samples.places[rows]), samples.values[rows], samples.doubt[rows]

    def fill(some: list[np.ndarray]) -> None:
        middles = np.array([nodes[own].mean(0) for own in some])
        pool = nearest(tree, middles, min(_POOL, tree.n))[1]
        offsets = (tree.data[pool] - middles[:, None]) / spacing
        sides = nodes[[own[len(own) // 2] for own in some], None]
        rounds = _fit_patches(offsets, values[pool], ~parted(solids, sides, tree.data[pool]))
        for own, near, tried in zip(some, pool, rounds, strict=True):
            around, witnesses = (tree.data[near], values[near], doubt[near]), near[:_WITNESSES]
            # An ellipsoid chooses the particles that it is fitted to, and can so stray from those of its own patch.
            guesses = np.array([_at(tree.data[witnesses], *around, one, spacing, solids, skip=1)[0] for one in tried])
            errors = np.nansum(abs(guesses - values[witnesses]), (1, 2))
            best = (errors * _BENEFIT ** np.arange(len(tried))).argmin()
            if choice.model.freedom == 1 or errors[best] < _plain_error(choice, rows[witnesses], solids):
                result[:, own] = _at(nodes[own], *around, tried[best], spacing, solids)

    list(in_threads(fill, [members[i : i + _BATCH] for i in range(0, len(members), _BATCH)], cores()))
    return result


def _plain_error(choice: Choice, witnesses: np.ndarray, solids: Sequence[Solid]) -> float:
    """Summed over these samples, of which a few are left out at a time. Steering forgoes what divergence tells."""
    folds = witnesses[: len(witnesses) // _FOLDS * _FOLDS].reshape(-1, _FOLDS).T
    trial = Trial(choice.samples, choice.samples.places[folds[:, 0]], folds, solids)
    return float(trial.misses(choice.model)[0].sum())


def _at(
    nodes: np.ndarray,
    places: np.ndarray,
    values: np.ndarray,
    doubt: np.ndarray,
    scales: _Scales,
    spacing: float,
    solids: Sequence[Solid],
    skip: int = 0,
) -> np.ndarray:
    """(5, n, 3) field, slopes and sigma, from each node's nearest particles by the metric; (1, n, 3) if some `skip`.

    A smooth field overshoots beside a step, so the mean is held within the values. And it misses the particles on the
    step, so sigma includes by how much it misses the closest.
    """
    metric = scales.metric.T / spacing
    distance, near = KDTree(places @ metric).query(nodes @ metric, range(1 + skip, NEAREST + 1 + skip))
    near = np.minimum(near, len(places) - 1)
    real = np.isfinite(distance) & ~parted(solids, nodes[:, None], places[near])
    places, values = (places[near] - nodes[:, None]) @ metric, values[near]
    variance = values.var(1) + 1e-30
    shares = (scales.noise * variance.sum(1, keepdims=True) / variance).clip(*_NOISES[::2])
    targets = np.concatenate([0 * places[:, :1], places[:, :_CLOSEST]], 1)
    fit = Regression(places, values, np.where(real, doubt[near], np.inf), Noise(shares, np.zeros(3)), 1)
    mean, *slopes = fit.motion(targets)
    held = mean[:, 0].clip(values.min(1), values.max(1))
    if skip:
        return held[None]
    missed = (((mean[:, 1:] - values[:, :_CLOSEST]) * real[:, :_CLOSEST, None]) ** 2).mean(1)
    sigma = np.sqrt((_FITTED * fit.sigma(targets[:, :1])[:, 0]) ** 2 + missed + (held - mean[:, 0]) ** 2)
    return np.stack([held, *np.tensordot(metric, np.array(slopes)[:, :, 0], 1) * (held == mean[:, 0]), sigma])
