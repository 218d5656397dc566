"""The smoothing under which a sample of the tracks is most probable."""

from dataclasses import replace

import numpy as np
from scipy.optimize import minimize

from aipr_jax.geometry.tracks import Tracks
from aipr_jax.tracking.smoothing_model import (
    RARE,
    Batch,
    Smoothing,
    level_likelihoods,
    prepare,
    side_by_side,
    without_outliers,
)
from aipr_jax.tracking.smoothing_runs import Runs, cut, whole_tracks, without_breaks

_SAMPLE_ROWS = 4000  # give the noise to about 2 %
_PIECE_ROWS = 48  # in the sample, at most; each piece has one level of acceleration
_FEWEST_DIFFERENCES = 8  # from which noise is measured
_MAD = 0.6745  # the median size of a normal variable of deviation 1
_LEVELS = 3.0 ** np.arange(-7, 9)  # over the median second difference
# Levels for particles unlike any in the sample, as multiples of its calmest or its most violent, and their shares.
_CALMER, _WILDER = {1 / 6: 1e-3}, {5.0: 1e-3, 40.0: 1e-6, 400.0: 1e-9}
_MEMORIES = (0.5, 4.0, 3000.0)  # steps: the least, the first guess and the most
_FLAT = 1e-4  # noise along an axis, over the largest, where all tracks lie in a plane


def choose_smoothing(tracks: Tracks, *, least_factor: float = 0.0) -> Smoothing:
    """Measures the noise of the positions and how the particles accelerate, by marginal likelihood on a sample.

    Tracks of under four rows cannot show noise. If there are no others, `position_sigma` is taken as it is.

    Args:
        tracks: As measured.
        least_factor: The noise is at least so many times `position_sigma`. Errors that last from frame to frame, as
            those of a fit that starts from predictions, look like motion, and only the sigma tells of them.
    """
    runs = whole_tracks(tracks)
    elapsed = np.delete(np.diff(tracks.t[runs.order]), runs.start[1:] - 1)
    step = float(np.quantile(elapsed, 0.5, method="lower")) if len(elapsed) else 1.0
    if not len(tracks):
        return _as_stated(step, np.zeros((0, 3)), 1.0)
    batch = _sample(tracks, without_breaks(tracks, runs, step), step)
    size = float(np.abs(batch.position[batch.measured]).max(initial=0)) or 1.0
    smoothing = _as_stated(step, batch.sigma[batch.measured], size)
    if not len(bends := _differences(batch, 2)):
        return smoothing
    rough = next((own for n in (4, 3) if len(own := _differences(batch, n)) >= _FEWEST_DIFFERENCES), None)
    if rough is not None:
        smoothing = _with_noise_of(rough, batch, smoothing, size)
    accelerations = bends @ np.array(smoothing.axes).T * np.sqrt(6) / step**2  # undoes the scaling to unit noise
    mean = np.median(accelerations, axis=0)
    spread = np.maximum(np.median(abs(accelerations - mean), axis=0) / _MAD, np.array(smoothing.noise) / step**2)
    smoothing = replace(smoothing, mean_acceleration=_floats(_mean_acceleration(batch, smoothing)))
    smoothing = replace(smoothing, stretch=_floats(spread / spread.max()))
    levels = _LEVELS * spread.max()
    smoothing = _with_levels(batch, smoothing, levels)
    paths = without_outliers(*prepare(batch, smoothing)[:2], smoothing)
    batch = batch._replace(measured=np.isfinite(paths.noise[:, ::3]))
    for _ in range(2):  # the levels that matter change with the noise and the memory
        smoothing = _with_levels(batch, _most_probable(batch, smoothing, rough is not None, least_factor), levels)
    return _with_spare_levels(smoothing)


def _floats(values: np.ndarray) -> tuple[float, ...]:
    return tuple(np.asarray(values, float).tolist())


def _sample(tracks: Tracks, runs: Runs, step: float) -> Batch:
    """Pieces at random, so that a row of a long track is as likely to be in it as one of a short track."""
    pieces, _, _ = cut(runs, _PIECE_ROWS, 0)
    order = np.random.default_rng(0).permutation(len(pieces.start))
    first, last = (tracks.position[pieces.order[pieces.start + nth]] for nth in (0, pieces.length - 1))
    moves = (first != last).any(axis=1)  # a position that never changes was rounded or copied, and shows no noise
    order = order[moves[order]] if moves.any() else order
    order = order[np.argsort(-np.minimum(pieces.length[order], 4), kind="stable")]  # short ones for want of others
    chosen = order[: np.searchsorted(pieces.length[order].cumsum(), _SAMPLE_ROWS) + 1]
    return side_by_side(tracks, pieces, chosen, step)


def _typical(sigma: np.ndarray) -> np.ndarray | None:
    stated = sigma[np.isfinite(sigma).all(axis=1) & sigma.any(axis=1)]
    return np.median(stated, axis=0) if len(stated) else None


def _as_stated(step: float, sigma: np.ndarray, size: float) -> Smoothing:
    typical, least = _typical(sigma), np.full(3, 1e-10 * size)
    return Smoothing(
        step=step,
        axes=tuple(map(_floats, np.eye(3))),
        factor=(1.0, 1.0, 1.0),
        floor=_floats(least),
        noise=_floats(least if typical is None else np.maximum(typical, least)),
        noise_known=typical is not None,
        mean_acceleration=(0.0, 0.0, 0.0),
        stretch=(1.0, 1.0, 1.0),
        memory=_MEMORIES[1] * step,
        levels=(),
        shares=(),
    )


def _differences(batch: Batch, order: int) -> np.ndarray:
    """(n, 3) divided differences of measurements in a row, scaled so that they have the noise of one position."""
    if len(batch.time) <= order:
        return np.zeros((0, 3))
    packed = np.argsort(~batch.measured, axis=0, kind="stable"), np.arange(batch.time.shape[1])
    time, position, measured = (
        np.lib.stride_tricks.sliding_window_view(values[packed], order + 1, axis=0)
        for values in (batch.time, batch.position, batch.measured)
    )
    time, position = time[measured.all(axis=-1)], position[measured.all(axis=-1)]
    weights = 1 / (time[:, :, None] - time[:, None] + np.eye(order + 1)).prod(axis=-1)
    return np.einsum("nak,nk->na", position, weights / np.linalg.norm(weights, axis=1, keepdims=True))


def _mean_acceleration(batch: Batch, smoothing: Smoothing) -> np.ndarray:
    """The median of the pieces' parabolas, with a say for each row."""
    count = batch.measured.sum(axis=0)
    powers = (batch.measured[..., None] * batch.time[..., None] ** np.arange(3)).transpose(1, 0, 2)[count > 2]
    position = np.where(batch.measured[..., None], batch.position, 0).transpose(1, 0, 2)[count > 2]
    each = 2 * (np.linalg.pinv(powers) @ position)[:, 2] @ np.array(smoothing.axes).T
    return np.median(each.repeat(count[count > 2], axis=0), axis=0) / smoothing.step**2


def _with_noise_of(rough: np.ndarray, batch: Batch, smoothing: Smoothing, size: float) -> Smoothing:
    """A first guess from high differences, in which motion has little part, with half of it put down to the sigmas."""
    length = np.linalg.norm(rough, axis=1)
    usual = rough[length <= 3 * np.median(length)]
    axes = np.linalg.eigh(usual.T @ usual)[1].T
    noise = np.median(abs(rough @ axes.T), axis=0) / _MAD
    noise = np.maximum(noise, max(_FLAT * noise.max(), 1e-10 * size))
    smoothing = replace(smoothing, axes=tuple(map(_floats, axes)), noise_known=True)
    return _with_noise(smoothing, noise, 0.5, _typical(batch.sigma[batch.measured]))


def _with_noise(
    smoothing: Smoothing, noise: np.ndarray, share: float, typical: np.ndarray | None, least_factor: float = 0.0
) -> Smoothing:
    """`share` of a typical position's variance follows its stated sigma."""
    stated = np.zeros(3) if typical is None else np.square(smoothing.axes) @ typical**2
    shares = np.where(stated > 0, share, 0)
    factor = np.maximum(noise * np.sqrt(shares / np.where(stated > 0, stated, 1)), least_factor)
    floor = noise * np.sqrt(1 - shares)
    noise = np.sqrt(factor**2 * stated + floor**2)
    return replace(smoothing, noise=_floats(noise), factor=_floats(factor), floor=_floats(floor))


def _mixture(batch: Batch, smoothing: Smoothing) -> tuple[float, np.ndarray]:
    """The sample's log likelihood with the best shares of the levels, and those shares, by expectation maximisation."""
    logs = level_likelihoods(*prepare(batch, smoothing)[:2], smoothing, smoothing.levels).sum(axis=0)
    likelihood, shares = np.exp(logs - logs.max(axis=0)), np.full(len(logs), 1 / len(logs))
    for _ in range(50):
        shares = shares * (likelihood / (shares @ likelihood)).mean(axis=1)
    return float((np.log(shares @ likelihood) + logs.max(axis=0)).sum()), shares


def _with_levels(batch: Batch, smoothing: Smoothing, levels: np.ndarray) -> Smoothing:
    _, shares = _mixture(batch, replace(smoothing, levels=_floats(levels)))
    kept = shares > RARE
    return replace(smoothing, levels=_floats(levels[kept]), shares=_floats(shares[kept] / shares[kept].sum()))


def _with_spare_levels(smoothing: Smoothing) -> Smoothing:
    spare = {smoothing.levels[0] * times: share for times, share in _CALMER.items()}
    spare |= {smoothing.levels[-1] * times: share for times, share in _WILDER.items()}
    levels, shares = np.array(sorted((dict(zip(smoothing.levels, smoothing.shares, strict=True)) | spare).items())).T
    return replace(smoothing, levels=_floats(levels), shares=_floats(shares / shares.sum()))


def _most_probable(batch: Batch, first: Smoothing, with_noise: bool, least_factor: float) -> Smoothing:
    """Fits the memory and the stretch and, if the tracks can show it, the noise."""
    typical, rows = _typical(batch.sigma[batch.measured]), batch.measured.sum()
    start = [np.log(first.memory / first.step), 0, 0, 0]
    bounds = [np.log(_MEMORIES[::2]), *[(-4, 4)] * 3]
    if with_noise:
        start, bounds = [*start, 0, 0, 0], bounds + [(-4, 2)] * 3
        if typical is not None:
            start, bounds = [*start, 1 - (first.floor[-1] / first.noise[-1]) ** 2], [*bounds, (0, 0.99)]

    def changed(values: np.ndarray) -> Smoothing:
        memory, stretch = float(np.exp(values[0]) * first.step), _floats(np.exp(values[1:4]) * first.stretch)
        smoothing = replace(first, memory=memory, stretch=stretch)
        return (
            _with_noise(smoothing, np.exp(values[4:7]) * first.noise, values[-1], typical, least_factor)
            if with_noise
            else smoothing
        )

    def cost(values: np.ndarray) -> float:
        return (before - _mixture(batch, changed(values))[0]) / rows

    before = _mixture(batch, first)[0]
    options = {"eps": 1e-4, "ftol": 1e-4, "maxiter": 25}
    return changed(minimize(cost, start, method="L-BFGS-B", bounds=bounds, options=options).x)
