"""The odds that a set of blobs is a particle and not a coincidence.

They start as a likelihood ratio: the density of such sets among particles, over their density by chance. A logistic
regression of likely particles against decoys then corrects it for the recording, as in proteomics (Käll and others
2007). Decoys are the sets that the same search finds with the cameras displaced, of which none is real.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree
from scipy.special import expit

from aipr_jax.geometry.camera import monomials
from aipr_jax.geometry.grid import Grid
from aipr_jax.imaging.blobs import Blobs, ImageBlobs
from aipr_jax.triangulation.candidates import Candidates
from aipr_jax.triangulation.intersection import FIRST_ERRORS, Meeting, error_terms
from aipr_jax.triangulation.likeness import Likeness, first_likeness, log_likeness, traits_of

_NEIGHBOURS = 24  # blobs over which their density is measured
_PLACE_TERMS = 10  # up to quadratic
_LIGHT_KNOTS = np.log([0.03, 0.15, 0.4, 1.0, 3.0])  # light where a blob is missing, over the height of those found
_FIRST_MISSING = np.array([-4.5, -3.0, -1.0, 0.0, 0.0])  # log odds for a camera without a blob, at each of those
_STIFFNESS = 2.0  # of the regression's pull towards the likelihood ratio
_LEAST_CLUTTER = 0.02


class BlobTable(NamedTuple):
    """All blobs of a frame, one camera after another."""

    blobs: Blobs
    camera: np.ndarray  # (n,)
    terms: np.ndarray  # `error_terms`
    traits: np.ndarray  # (n, TRAITS)
    log_density: np.ndarray  # (n,) of blobs per pixel there
    log_usual: np.ndarray  # (n,) density of its traits among the image's blobs


class Odds(NamedTuple):
    """What a recording teaches about its particles."""

    errors: np.ndarray  # (4,) coefficients of `error_terms`
    likeness: Likeness
    correction: np.ndarray | float  # to the log odds, as coefficients of `Evidence.terms`
    clutter: np.ndarray  # (cameras, 2) the logit that a blob has no partners, linear in its first trait


class Evidence(NamedTuple):
    """What speaks for each set of blobs being a particle."""

    log_ratio: np.ndarray  # (n,)
    terms: np.ndarray  # (n, k)
    place: np.ndarray  # (n, _PLACE_TERMS)


def first_odds(cameras: int) -> Odds:
    """Before anything is learned."""
    return Odds(FIRST_ERRORS, first_likeness(cameras, _PLACE_TERMS), 0.0, np.zeros((cameras, 2)))


def tabulate(views: Sequence[ImageBlobs]) -> BlobTable:
    """Every view must hold two blobs or more."""
    each = [view.blobs for view in views]
    blobs, densities = Blobs(*map(np.concatenate, zip(*each, strict=True))), []
    for own in each:
        count = min(_NEIGHBOURS, len(own.centre) - 1)
        densities.append(count / np.pi / (KDTree(own.centre).query(own.centre, [count + 1])[0][:, 0] ** 2 + 1))
    traits, usual = map(np.concatenate, zip(*map(traits_of, each), strict=True))
    camera = np.repeat(np.arange(len(each)), [len(own.centre) for own in each])
    return BlobTable(blobs, camera, error_terms(blobs), traits, np.log(np.concatenate(densities)), usual)


def weigh(candidates: Candidates, meeting: Meeting, table: BlobTable, likeness: Likeness, box: Grid) -> Evidence:
    """The likelihood ratio, and the terms by which the regression may correct it."""
    blob, has = candidates.blob, candidates.blob >= 0
    views, missing = has.sum(1), ~has & candidates.in_view

    def total(values: np.ndarray) -> np.ndarray:
        return np.r_[values, 0][blob].sum(1)

    scaled = ((meeting.point - box.bounds.mean(1)) / (np.ptp(box.bounds, axis=1) / 2)).clip(-1, 1)
    place = np.stack(monomials(scaled[:, 0], scaled[:, 1], scaled[:, 2], _PLACE_TERMS), 1)
    alike = log_likeness(likeness, table.traits[blob], has, place) - total(table.log_usual)
    height = np.exp(total(np.log(table.blobs.height)) / views)
    light = np.log(np.maximum(candidates.light / height[:, None], 1e-9))[missing]
    owner = np.nonzero(missing)[0]
    knots = np.stack(
        [np.bincount(owner, np.interp(light, _LIGHT_KNOTS, one), len(blob)) for one in np.eye(len(_LIGHT_KNOTS))], 1
    )
    crowd, bright = total(table.log_density), total(table.traits[:, 0]) / views
    particles = len(table.camera) / blob.shape[1] / 2 / box.voxels
    ratio = np.log(particles) + meeting.log_density + alike + knots @ _FIRST_MISSING - crowd
    glimmer = ((candidates.light / candidates.noise).clip(-2, 4) * missing).sum(1)
    terms = np.column_stack(
        [
            place,
            knots,
            knots * bright[:, None],
            missing,
            glimmer,
            (~candidates.in_view).sum(1),
            views == 2,
            bright,
            alike,
            np.log1p(meeting.squares),
            crowd - views * table.log_density.mean(),
            total(table.blobs.contact),
        ]
    )
    return Evidence(ratio, terms, place)


def log_odds(evidence: Evidence, blob: np.ndarray, table: BlobTable, odds: Odds) -> np.ndarray:
    """(n,) against the blobs being clutter, which few are if most have partners."""
    offset, slope = odds.clutter[table.camera].T
    clutter = np.r_[np.log(np.maximum(expit(offset + slope * table.traits[:, 0]), _LEAST_CLUTTER)), 0]
    return evidence.log_ratio + (evidence.terms * odds.correction).sum(1) - clutter[blob].sum(1)


def regress(terms: np.ndarray, offset: np.ndarray | float, yes: np.ndarray, no: np.ndarray) -> np.ndarray:
    """(k,) ridge logistic coefficients of (n, k) terms, each row counting `yes` times for and `no` times against."""
    found = np.zeros(terms.shape[1])

    def cost(coefficients: np.ndarray) -> float:
        logit = offset + terms @ coefficients
        return (
            yes @ np.logaddexp(0, -logit) + no @ np.logaddexp(0, logit) + _STIFFNESS / 2 * coefficients @ coefficients
        )

    for _ in range(12):
        chance = expit(offset + terms @ found)
        curvature = (terms.T * ((yes + no) * chance * (1 - chance))) @ terms + _STIFFNESS * np.eye(len(found))
        step = np.linalg.solve(curvature, terms.T @ (yes - (yes + no) * chance) - _STIFFNESS * found)
        found = min((found + share * step for share in (1, 0.3, 0.05)), key=cost)
        if abs(step).max() < 0.01:
            break
    return found
