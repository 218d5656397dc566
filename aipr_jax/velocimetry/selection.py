"""Chooses the samples and the covariance by which particles that were left out are best predicted."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from aipr_jax.geometry.solids import Solid
from aipr_jax.velocimetry.neighbours import NEIGHBOURS, nearest
from aipr_jax.velocimetry.regression import CURL_LENGTH, Noise
from aipr_jax.velocimetry.samples import WIDE, Model, Samples, estimate

_LENGTHS = 0.8 * CURL_LENGTH ** np.arange(-1, 7)  # particle spacings
_NOISES = np.array([1e-5, 1e-4, 5e-4, 2e-3, 1e-2, 5e-2, 0.3, 2.0])  # variances, as a share of the field's
_START = 2, 3  # among those
_NEIGHBOURHOODS, _CONSIDERED = 40, 2000  # in which particles are left out; and places among which they are chosen
_LEFT_OUT = range(0, 28, 4)  # of the particles around the middle of each, by their distance
_NEARLY = 0.03  # freedom of a flow that has a little divergence
_FREER, _LONGER = 0.97, 0.96  # of the error: what a freer flow, and further frames, must bring it down to
_QUANTILES = {0.25: 0.319, 0.5: 0.674, 0.75: 1.150}  # shares of normal errors, and the sigmas that they stay below
_FACTORS = np.geomspace(0.75, 2.5, 30)  # by which sigma may be corrected
_WILD = 5.0  # sigmas, beyond which a miss counts no further


class Choice(NamedTuple):
    samples: Samples
    model: Model
    error: float  # the rms length by which the particles left out are missed, their own noise included
    usual: float  # the length of sigma where the flow is calm


class Trial:
    """Neighbourhoods about (b, 3) middles, each without the whole tracks of its (b, w) `witnesses`.

    These index the first samples, which are those of the instant.
    """

    def __init__(self, samples: Samples, middles: np.ndarray, witnesses: np.ndarray, solids: Sequence[Solid]) -> None:
        count, track = min(WIDE + witnesses.shape[1], len(samples)), samples.numbers
        distance, near = nearest(samples.tree, samples.at_instant(middles), count, solids)
        real = np.isfinite(distance) & (track[near, None] != track[witnesses][:, None]).all(-1)
        order = np.argsort(~real, 1, kind="stable")[:, :WIDE]
        self._near, self._real = (np.take_along_axis(own, order, 1) for own in (near, real))
        self.samples, self.witnesses, self._errors = samples, witnesses, functools.cache(self._mean_errors)

    def misses(self, model: Model, *, with_sigma: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """(b, w, 3) their sizes, and the field's sigma there."""
        places, values = self.samples.places[self.witnesses], self.samples.values[self.witnesses]
        found = estimate(self.samples, model, self._near, self._real, places, with_sigma=with_sigma)
        return np.nan_to_num(abs(found[0] - values), nan=np.ptp(values)), found[-1]

    def model(self, length: int, noise: int | np.ndarray, freedom: float) -> Model:
        """From places in the lists of lengths and noises."""
        return Model(_LENGTHS[length] * self.samples.spacing, Noise(_NOISES[noise] * np.ones(3), np.zeros(3)), freedom)

    def _mean_errors(self, length: int, noise: int, freedom: float) -> np.ndarray:
        misses = self.misses(self.model(length, noise, freedom))[0]
        return np.average(misses.reshape(-1, 3), 0, self.samples.doubt[self.witnesses].ravel() ** -0.5)

    def error(self, length: int, noise: int, freedom: float) -> float:
        is_listed = 0 <= length < len(_LENGTHS) and 0 <= noise < len(_NOISES)
        return float(self._errors(length, noise, freedom).sum()) if is_listed else np.inf

    def descend(self, length: int, noise: int, freedom: float) -> tuple[int, int, float]:
        """To where no step gains a hundredth. A longer scale with less noise is much the same, so that is a step."""
        for _ in range(2):
            start = length, noise
            for longer, noisier in ((0, 1), (0, -1), (1, -1), (-1, 1)):
                while self.error(length + longer, noise + noisier, freedom) < 0.99 * self.error(length, noise, freedom):
                    length, noise = length + longer, noise + noisier
            if (length, noise) == start:
                break
        return length, noise, freedom

    def noises(self, length: int, noise: int, freedom: float) -> np.ndarray:
        """(3,) the best for each independent component."""
        if freedom < 1:
            return np.full(3, noise)
        return np.argmin([self._errors(length, own, freedom) for own in range(len(_NOISES))], 0)


def choose(candidates: Sequence[Samples], divergence_free: bool | None, solids: Sequence[Solid]) -> Choice:
    """The first candidate is the instant's samples, and every other starts with those and adds further frames'.

    If `divergence_free` is None, that is chosen too.
    """
    instant, rng = candidates[0], np.random.default_rng(0)
    places = rng.permutation(len(instant))[:_CONSIDERED]
    roughness = _roughness(instant, places, solids)
    # Most of the squared error is made where the flow is rough, so that is where most neighbourhoods lie.
    rough = places[np.argsort(rng.exponential(size=len(places)) / (roughness + 1e-300))]
    trial, *longer = (Trial(samples, *_witnesses(instant, rough, solids), solids) for samples in candidates)
    best = trial.descend(*_START, 1.0)
    if longer:
        rival = min(longer, key=lambda own: own.error(*best))
        if rival.error(*(theirs := rival.descend(*best))) < _LONGER * trial.error(*best):
            trial, best = rival, theirs
    if divergence_free is not False:
        free, best = best, trial.descend(min(best[0] + 1, len(_LENGTHS) - 1), best[1], 0.0)
        for freer in [(*best[:2], _NEARLY), free] if divergence_free is None else []:
            best = freer if trial.error(*freer) < _FREER * trial.error(*best) else best
    anywhere = Trial(trial.samples, *_witnesses(instant, places, solids), solids)
    return _judged(anywhere, trial.model(best[0], trial.noises(*best), best[2]))


def _roughness(instant: Samples, rows: np.ndarray, solids: Sequence[Solid]) -> np.ndarray:
    """(n,) by how much a uniform gradient misses most values around each of these samples."""
    near = nearest(instant.tree, instant.places[rows], min(NEIGHBOURS, len(instant)), solids)[1]
    places, values = (own[near] - own[near].mean(1, keepdims=True) for own in (instant.places, instant.values))
    return np.median(np.linalg.norm(values - places @ (np.linalg.pinv(places) @ values), axis=-1), 1)


def _witnesses(instant: Samples, rows: np.ndarray, solids: Sequence[Solid]) -> tuple[np.ndarray, np.ndarray]:
    """The middles and witnesses of a `Trial` around the first of these samples."""
    middles = instant.places[rows[:_NEIGHBOURHOODS]]
    distance, around = nearest(instant.tree, middles, min(_LEFT_OUT.stop, len(instant)), solids)
    return middles, np.where(np.isfinite(distance), around, around[:, :1])[:, :: _LEFT_OUT.step]


def _judged(trial: Trial, model: Model) -> Choice:
    """With what the misses tell of the values' noise and of sigma."""
    misses, stated = trial.misses(model)[0].reshape(-1, 3), trial.samples.sigma
    # The least of several estimates, since too large a noise would take a weak flow for calm.
    typical = np.min([np.quantile(misses, share, 0) / sigmas for share, sigmas in _QUANTILES.items()], 0)
    noise = typical if stated is None else np.minimum(typical, 2 * np.median(stated, 0))
    model = model._replace(noise=Noise(model.noise.share, noise**2))
    misses, sigma = (own.reshape(-1, 3) for own in trial.misses(model, with_sigma=True))
    usual = np.fmin(np.quantile(np.linalg.norm(sigma, axis=-1), 0.2), np.linalg.norm(typical) / 2)
    if stated is not None:
        expected = (_FACTORS[:, None, None] * np.nan_to_num(sigma)) ** 2 + stated[trial.witnesses.ravel()] ** 2
        factor = _FACTORS[abs(np.minimum(misses**2 / (expected + 1e-300), _WILD**2).mean((1, 2)) - 1).argmin()]
        model = model._replace(factor=factor)
    return Choice(trial.samples, model, float(np.sqrt((misses**2).sum(1).mean())), float(usual))
