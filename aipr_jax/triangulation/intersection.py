"""Where the lines of sight of a set of blobs meet, how well, and how far blobs' centres usually miss."""

from typing import NamedTuple

import numpy as np
from scipy.special import gammaln

from aipr_jax.imaging.blobs import Blobs
from aipr_jax.triangulation.candidates import Candidates

TAILS = 5.0  # degrees of freedom of Student's t, since overlaps and glints make gross errors common
FIRST_ERRORS = np.array([0.1, 1.0, 0.01, 0.05])  # of `error_terms`, before any is learned
_PRIOR_MATCHES = 5.0  # the weight of those first values


class Meeting(NamedTuple):
    """The least-squares intersection of each set's lines of sight."""

    point: np.ndarray  # (n, 3)
    covariance: np.ndarray  # (n, 3, 3)
    miss: np.ndarray  # (n, cameras, 2) blobs minus the point's projections, in pixels; 0 without a blob
    weight: np.ndarray  # (n, cameras, 2, 2) inverse covariances of the blobs' centres; 0 without a blob
    squares: np.ndarray  # (n,) chi squared
    freedom: np.ndarray  # (n,) its degrees
    log_density: np.ndarray  # (n,) of such blobs, for particles at unit density


def student(squares: np.ndarray, freedom: np.ndarray | int) -> np.ndarray:
    """The logarithm of the density of Student's t with unit scale, in `freedom` dimensions."""
    power = (TAILS + freedom) / 2
    return gammaln(power) - gammaln(TAILS / 2) - freedom / 2 * np.log(TAILS * np.pi) - power * np.log1p(squares / TAILS)


def error_terms(blobs: Blobs) -> np.ndarray:
    """(4, n, 2, 2) parts of a centre's covariance: calibration, noise, an uneven shape, and a neighbour's light."""
    shares = np.stack([blobs.contrast**-2.0, np.ones(len(blobs.height)), blobs.contact**2])
    return np.concatenate(
        [np.broadcast_to(np.eye(2), (1, *blobs.spread.shape)), shares[..., None, None] * blobs.spread]
    )


def meet(candidates: Candidates, centres: np.ndarray, errors: np.ndarray) -> Meeting:
    """Weighted least squares, from all blobs' (blobs, 2) centres and their (blobs, 2, 2) covariances."""
    blob, has = candidates.blob, candidates.blob >= 0
    count, cameras = blob.shape
    weight = np.concatenate([np.linalg.inv(errors), np.zeros((1, 2, 2))])[blob]
    miss = np.where(has[..., None], centres[blob] - candidates.pixel, 0)
    slope = np.where(has[..., None, None], candidates.slope, 0.0)
    weighted = (weight @ slope).reshape(count, 2 * cameras, 3).mT
    a, b, c = np.moveaxis(weighted @ slope.reshape(count, 2 * cameras, 3) + 1e-9 * np.eye(3), 1, 0)
    adjugate = np.stack([np.cross(b, c), np.cross(c, a), np.cross(a, b)], 1)
    determinant = np.maximum((a * adjugate[:, 0]).sum(1), 1e-30)
    covariance = adjugate / determinant[:, None, None]
    move = np.einsum("nij,nj->ni", covariance, np.einsum("nik,nk->ni", weighted, miss.reshape(count, 2 * cameras)))
    miss = miss - np.einsum("ncai,ni->nca", slope, move)
    squares, freedom = np.einsum("nca,nca->n", miss, np.einsum("ncab,ncb->nca", weight, miss)), 2 * has.sum(1) - 3
    volume = np.r_[np.linalg.slogdet(errors)[1], 0][blob].sum(1) + np.log(determinant)
    return Meeting(
        candidates.point + move, covariance, miss, weight, squares, freedom, student(squares, freedom) - volume / 2
    )


def trust(meeting: Meeting) -> np.ndarray:
    """(n,) the weight that Student's t gives each set."""
    return (TAILS + meeting.freedom) / (TAILS + meeting.squares)


def error_sums(candidates: Candidates, meeting: Meeting, terms: np.ndarray, chance: np.ndarray) -> np.ndarray:
    """(2, 4) for each of the `error_terms`: the misses that it accounts for, and those that it is expected to.

    Their ratio corrects its coefficient (variance components by restricted maximum likelihood).
    """
    pull, lever = (meeting.weight @ meeting.miss[..., None]), meeting.weight @ candidates.slope
    found = pull @ pull.mT * trust(meeting)[:, None, None, None]
    expected = meeting.weight - lever @ meeting.covariance[:, None] @ lever.mT
    return np.einsum("sncab,kncab,n->sk", np.stack([found, expected]), terms[:, candidates.blob], chance, optimize=True)


def improve_errors(coefficients: np.ndarray, sums: np.ndarray) -> np.ndarray:
    """The coefficients of the centres' variance, rescaled to the misses found and drawn towards `FIRST_ERRORS`."""
    found, expected = sums * coefficients
    return (coefficients * found + _PRIOR_MATCHES * FIRST_ERRORS * 0.1) / (expected + _PRIOR_MATCHES * 0.1)
