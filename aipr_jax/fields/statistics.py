"""Means and Reynolds stresses of the particles that pass through bins.

Fluctuations are taken about a quadratic fitted in each bin (Agüera and others, 2016), so that the mean flow's change
across the bin is not counted as turbulence.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
from scipy.special import exprel

from aipr_jax.fields.statistics_bins import Bins, basis
from aipr_jax.fields.statistics_intervals import interval
from aipr_jax.geometry.tracks import Tracks, TrackSpans, scrambled

STRESSES = ("uu", "vv", "ww", "uv", "uw", "vw")
_FIRST, _SECOND = np.array([["uvw".index(letter) for letter in name] for name in STRESSES]).T
FEWEST_PASSES = 15  # of particles through a bin, for it to have values and a linear fit
_PASSES_A_TERM = 6  # for the quadratic fit
_MOST_INFLATION = 2.0  # of a mean's variance by the polynomial; beyond it, the samples do not span the bin
_STRETCHES, _GROUPS = 64, 32  # of frames and of tracks, for the intervals
_FOLDS = 8  # of either, for what the fit takes from the stresses
_CHUNK_ROWS, _CHUNK_BINS = 2**15, 2**12


class Statistics(NamedTuple):
    """Arrays of the bins' shape, with a last axis for u, v, w or for `STRESSES`. NaN where too few particles pass."""

    bins: Bins
    frames: range
    mean: np.ndarray  # over the bin
    mean_ci95: np.ndarray  # half the width of the 95 % interval
    stress: np.ndarray  # covariances of velocity, without the density
    stress_ci95: np.ndarray
    stress_noise: np.ndarray  # what was taken off for the errors of the velocities
    centroid: np.ndarray  # x, y, z of the samples
    samples: np.ndarray  # rows of tracks
    independent: np.ndarray  # the number of independent samples that would give as good a mean


class _Samples(NamedTuple):
    bin: np.ndarray
    terms: np.ndarray  # (n, terms)
    velocity: np.ndarray
    position: np.ndarray
    excess: np.ndarray  # (n, 3) variance that the velocity's error adds
    scatter: np.ndarray  # (n, 3) measured less smoothed position
    enters: np.ndarray  # the first row of a track in its bin, in this part
    stretch: np.ndarray
    group: np.ndarray


class _Fit(NamedTuple):
    """(bins, ...) arrays."""

    coefficients: np.ndarray  # (bins, terms, 3)
    inverse: np.ndarray  # (bins, terms, terms) of the normal equations
    weights: np.ndarray  # (bins, terms): times a sample's terms, its weight in the mean
    mean: np.ndarray
    centroid: np.ndarray
    rows: np.ndarray
    passes: np.ndarray
    leverage: np.ndarray  # the share of the passes that the terms use up
    correlation: np.ndarray  # (6,) of the noise along two axes


def bin_statistics(parts: Callable[[], Iterable[Tracks]], bins: Bins, spans: TrackSpans, frames: range) -> Statistics:
    """Goes twice through smoothed tracks, with one part in memory at a time.

    Args:
        parts: Yields the rows to use, anew at each call.
        bins: Where, and at which phases.
        spans: Of the whole tracks, as they were smoothed.
        frames: Those that the rows are in.
    """

    def samples() -> Iterator[_Samples]:
        return (chunk for part in parts() for chunk in _samples(part, bins, spans, frames))

    fit = _fit(samples(), bins)
    size, stretches = len(fit.rows), min(_STRETCHES, len(frames))
    # For each stretch or group: the shares in the mean, the products of fluctuations, and the rows.
    over_time, over_groups = (np.zeros((size, count, 10), np.float32) for count in (stretches, _GROUPS))
    pulls, noise = np.zeros((2, size, _FOLDS, bins.terms[2] * 3), np.float32), np.zeros((size, 6))
    for own in samples():
        fluctuation = own.velocity - np.einsum("nk,nka->na", own.terms, fit.coefficients[own.bin])
        root = np.sqrt(abs(own.excess))
        excess = fit.correlation * (np.sign(own.excess) * root)[:, _FIRST] * root[:, _SECOND]
        shares = fluctuation * np.einsum("nk,nk->n", own.terms, fit.weights[own.bin])[:, None]
        sums = np.c_[shares, fluctuation[:, _FIRST] * fluctuation[:, _SECOND] - excess, np.ones(len(shares))]
        pull = (own.terms[:, :, None] * fluctuation[:, None]).reshape(len(shares), -1)
        _add(over_time, own.bin * stretches + own.stretch, sums)
        _add(over_groups, own.bin * _GROUPS + own.group, sums)
        _add(pulls[0], own.bin * _FOLDS + own.stretch * _FOLDS // stretches, pull)
        _add(pulls[1], own.bin * _FOLDS + own.group % _FOLDS, pull)
        _add(noise, own.bin, excess)
    chunks = [slice(start, start + _CHUNK_BINS) for start in range(0, size, _CHUNK_BINS)]
    found = [_conclude(fit, own, over_time[own], over_groups[own], pulls[:, own], noise[own]) for own in chunks]
    stress, widths, independent = map(np.concatenate, zip(*found, strict=True))

    def shaped(values: np.ndarray) -> np.ndarray:
        return np.where(fit.passes >= FEWEST_PASSES, values.T, np.nan).T.reshape(*bins.shape, *values.shape[1:])

    arrays = fit.mean, widths[:, :3], stress, widths[:, 3:], noise / np.maximum(fit.rows, 1)[:, None], fit.centroid
    count = fit.rows.astype(np.int64).reshape(bins.shape)
    return Statistics(bins, frames, *map(shaped, arrays), samples=count, independent=shaped(independent))  # type: ignore[misc]


def _add(totals: np.ndarray, index: np.ndarray, values: np.ndarray) -> None:
    """Adds (n, columns) values to the rows of totals, counted over all axes but the last."""
    order = np.argsort(index, kind="stable")
    rows, first = np.unique(index[order], return_index=True)
    totals.reshape(-1, values.shape[1])[rows] += np.add.reduceat(values[order], first)


def _samples(part: Tracks, bins: Bins, spans: TrackSpans, frames: range) -> Iterator[_Samples]:
    if part.velocity is None:
        return
    place = spans.place(part.track)
    before, after = part.t - spans.start[place], spans.end[place] - part.t
    # The velocity of a track of two rows is that halfway between them.
    to_middle = np.where(spans.rows[place] == 2, (after - before) / 2, 0)
    position = part.position + part.velocity * to_middle[:, None]
    flat, within = bins.locate(position, part.t + to_middle)
    rows = np.lexsort((place, flat))
    rows = rows[(flat >= 0)[rows] & np.isfinite(part.velocity).all(axis=1)[rows]]
    enters = (np.diff(flat[rows], prepend=-1) != 0) | (np.diff(place[rows], prepend=-1) != 0)
    scatter = np.zeros_like(position) if part.measured is None else np.nan_to_num(part.measured - part.position)
    stretch = (part.frame - frames.start) * min(_STRETCHES, len(frames)) // len(frames)
    excess = _excess_variance(part, before, after)
    for start in range(0, len(rows), _CHUNK_ROWS):
        own = rows[(chunk := slice(start, start + _CHUNK_ROWS))]
        values = part.velocity[own], position[own], excess[own], scatter[own], enters[chunk], stretch[own]
        yield _Samples(flat[own], basis(within[own]), *values, group=scrambled(place[own]) % _GROUPS)


def _excess_variance(part: Tracks, before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """(n, 3): by how much a velocity's error is expected to raise its square, at these times from its track's ends.

    The error of a short track's slope is noise, and adds its variance. But well inside a long track, smoothing gives
    the velocity's expected value, which varies less than the true one by that same variance. In between, what counts
    is how alike the error is to that at the ends, which falls off over the time σ(velocity) / σ(acceleration).
    """
    if part.velocity_sigma is None:
        return np.zeros((len(part), 3))
    sigma = np.nan_to_num(part.velocity_sigma, posinf=0)
    if part.acceleration_sigma is None:
        return sigma**2
    rate = np.nan_to_num(part.acceleration_sigma, posinf=0) / np.where(sigma > 0, sigma, 1)
    alike = sum(np.exp(-((rate * time[:, None]) ** 2) / 2) for time in (before, after))
    return (alike - 1) * sigma**2


def _fit(samples: Iterable[_Samples], bins: Bins) -> _Fit:
    size, terms = math.prod(bins.shape), bins.terms[2]
    normal, right, plain = np.zeros((size, terms, terms)), np.zeros((size, terms, 3)), np.zeros((size, 4))
    scatter = np.zeros((3, 3))
    for own in samples:
        for total, values in ((normal, own.terms), (right, own.velocity)):
            products = (own.terms[:, :, None] * values[:, None]).reshape(len(values), -1)
            _add(total, own.bin, products)
        _add(plain, own.bin, np.c_[own.position, own.enters])
        directions = own.scatter / np.maximum(np.linalg.norm(own.scatter, axis=1, keepdims=True), 1e-300)
        scatter += directions.T @ directions  # of unit length, so that outliers have no more say than others
    count, passes = normal[:, 0, 0].copy(), plain[:, 3]
    normal += np.diag(np.r_[0, np.full(terms - 1, 1e-8)]) * count[:, None, None]  # samples may lie in a plane
    inverse, weights, used = np.zeros_like(normal), np.zeros((size, terms)), np.ones(size)
    for n in bins.terms:
        able = np.flatnonzero(passes >= (_PASSES_A_TERM * n if n == terms else FEWEST_PASSES))
        inverse[able, :n, :n], used[able] = np.linalg.inv(normal[able, :n, :n]), n
        spanned = able[inverse[able, 0, 0] * count[able] <= _MOST_INFLATION]
        weights[spanned] = inverse[spanned, 0]
    spread = np.sqrt(np.diag(scatter))
    correlation = np.where(
        _FIRST == _SECOND, 1, (scatter / np.maximum(np.outer(spread, spread), 1e-300))[_FIRST, _SECOND]
    )
    mean, centroid = np.einsum("bk,bka->ba", weights, right), plain[:, :3] / np.maximum(count, 1)[:, None]
    leverage = used / np.maximum(passes, FEWEST_PASSES)
    return _Fit(inverse @ right, inverse, weights, mean, centroid, count, passes, leverage, correlation)


def _conclude(
    fit: _Fit, chunk: slice, over_time: np.ndarray, over_groups: np.ndarray, pulls: np.ndarray, noise: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For some bins: the stresses; the half widths of the means' intervals and theirs; the independent samples."""
    count, left = np.maximum(fit.rows[chunk], 1)[:, None], 1 - fit.leverage[chunk, None]
    stress = over_time[..., 3:9].sum(axis=1, dtype=float) / count

    def shares(sums: np.ndarray) -> np.ndarray:
        in_stress = (sums[..., 3:9] - sums[..., 9:] * stress[:, None]) / count[:, None]
        return np.concatenate([sums[..., :3], in_stress], axis=-1) / np.sqrt(left[:, None])

    variance, widths = interval(shares(over_time), shares(over_groups))
    # The fitted polynomial follows the fluctuations a little. How far the folds pull it apart shows how much.
    pulls = pulls.reshape(*pulls.shape[:3], -1, 3).astype(float)
    absorbed = (pulls.mT @ fit.inverse[chunk, None] @ pulls).sum(axis=2)[..., _FIRST, _SECOND]
    by_time = absorbed[0, :, :3].sum(axis=1) > absorbed[1, :, :3].sum(axis=1)
    stress = stress + np.where(by_time[:, None], *absorbed) * _FOLDS / (_FOLDS - 1) / left / count
    # A variance that came out low has too narrow an interval. In its logarithm it has not: take that one's upper side.
    spread = (stress + noise / count)[:, :3]
    relative = (widths[:, 3:6] / np.maximum(spread, 1e-300)).clip(0, 1)
    widths[:, 3:] *= exprel((relative[:, _FIRST] + relative[:, _SECOND]) / 2)
    independent = spread.sum(axis=1).clip(1e-30) / variance[:, :3].sum(axis=1).clip(1e-60)
    return stress, widths, independent.clip(1, count[:, 0])
