"""How much the blobs of a set look like one particle: in brightness, size and elongation, at that place.

A Student's t over all cameras' traits is learned from the recording, so it holds whatever the rig does to a particle:
unequal scattering, streaks along the flow, astigmatism that changes with depth.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from aipr_jax.imaging.blobs import Blobs
from aipr_jax.triangulation.intersection import student

TRAITS = 4
_FIRST_CORRELATION = (0.5, 0.3, 0.0, 0.0)  # of each trait between two cameras, before any is learned
_PRIOR_MATCHES = 30.0  # the weight of those first values
_LEAST_VARIANCE = 0.03


class Likeness(NamedTuple):
    """A normal distribution of one particle's traits in all cameras."""

    trend: np.ndarray  # (terms, cameras × TRAITS) the mean traits, as coefficients of the place's terms
    covariance: np.ndarray  # (cameras × TRAITS,) × 2 about that


def traits_of(blobs: Blobs) -> tuple[np.ndarray, np.ndarray]:
    """(n, TRAITS) normal scores of the blobs' ranks in one image, and the (n,) log density of each among them."""
    (xx, xy), (_, yy) = np.moveaxis(blobs.spread, 0, -1)
    raw = np.c_[blobs.flux, blobs.area, (xx - yy) / (xx + yy), xy / (xx + yy)]
    # The count below each value, and half of those that equal it.
    ranks = [sum(np.sort(own).searchsorted(own, side) for side in ("left", "right")) / 2 for own in raw.T]
    traits = ndtri(np.stack(ranks, 1) / max(len(raw), 1))
    return traits, _log_density(traits, (traits.T @ traits + 5 * np.eye(TRAITS)) / (len(traits) + 5))


def _log_density(values: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    scale = 0.75 * covariance  # Student's t is wider than its scale
    squares = ((values @ np.linalg.inv(scale)) * values).sum(1)
    return student(squares, len(scale)) - np.linalg.slogdet(scale)[1] / 2


def first_likeness(cameras: int, terms: int) -> Likeness:
    """Before anything is learned: alike in all cameras and places."""
    shared = np.kron(np.ones((cameras, cameras)) - np.eye(cameras), np.diag(_FIRST_CORRELATION))
    return Likeness(np.zeros((terms, cameras * TRAITS)), np.eye(cameras * TRAITS) + shared)


def log_likeness(likeness: Likeness, traits: np.ndarray, has: np.ndarray, place: np.ndarray) -> np.ndarray:
    """(n,) log density of (n, cameras, TRAITS) traits, of which (n, cameras) exist, at (n, terms) places."""
    left, found = traits.reshape(len(traits), len(likeness.covariance)) - place @ likeness.trend, np.zeros(len(has))
    pattern = has @ 2 ** np.arange(has.shape[1])
    for own in np.unique(pattern):
        rows = np.flatnonzero(pattern == own)
        known = has[rows[0]].repeat(TRAITS)
        found[rows] = _log_density(left[rows][:, known], likeness.covariance[known][:, known])
    return found


def learn_likeness(traits: np.ndarray, has: np.ndarray, place: np.ndarray, chance: np.ndarray) -> Likeness:
    """From sets as `log_likeness` takes them, each with the (n,) chance that it is a particle."""
    first, known = first_likeness(has.shape[1], place.shape[1]), has.repeat(TRAITS, 1)
    values, weight = traits.reshape(known.shape), known * chance[:, None]
    normal = np.einsum("nk,na,nb->kab", weight, place, place, optimize=True) + 0.3 * _PRIOR_MATCHES * np.eye(
        place.shape[1]
    )
    trend = np.linalg.solve(normal, ((weight * values).T @ place)[..., None])[..., 0].T
    left = (values - place @ trend) * known
    covariance = ((left * weight).T @ left + _PRIOR_MATCHES * first.covariance) / (weight.T @ known + _PRIOR_MATCHES)
    variances, axes = np.linalg.eigh(covariance)
    return Likeness(trend, axes * np.maximum(variances, _LEAST_VARIANCE) @ axes.T)
