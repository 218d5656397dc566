"""Takes out of the tracks what shaking cameras have in common, which no single frame can show.

That part moves all of a frame's particles alike, and anew in each frame, while the fluid's mean acceleration is smooth.
How far the cameras shake against one another tells its size, so a flow that jerks before still cameras is left alone.
"""

import numpy as np

from aipr_jax.geometry.tracks import Tracks

_SMOOTH = 3.0  # frames over which the mean acceleration keeps its value
_AMPLITUDES = np.geomspace(1e-3, 1e3, 25)  # its variances that are tried, over that of the shaking
_FEWEST = 10  # particles that tell a frame's mean acceleration


def shaking_variance(shifts: np.ndarray, slopes: np.ndarray) -> np.ndarray:
    """(3,) of the common part, from (frames, cameras, 2) pixel shifts and (cameras, 2, 3) pixels per unit."""
    lever, changes = slopes.reshape(-1, 3), np.diff(shifts.reshape(len(shifts), -1), axis=0)
    against = changes - changes @ (lever @ np.linalg.pinv(lever))
    pixels = np.median((against**2).sum(1)) / (2 * (len(lever) - 3))  # the median passes over a single bump
    return pixels * np.diag(np.linalg.inv(lever.T @ lever))


def common_offsets(rows: Tracks, frames: range, variance: np.ndarray) -> np.ndarray:
    """(frames, 3) by which each frame's particles lie off, given the (3,) `shaking_variance`. Rows have no gaps."""
    rows = rows[np.lexsort((rows.frame, rows.track))]
    middle = 1 + np.flatnonzero((rows.track[2:] == rows.track[:-2]) & (rows.frame[2:] - rows.frame[:-2] == 2))
    bend, at = rows.position[middle - 1] - 2 * rows.position[middle] + rows.position[middle + 1], rows.frame[middle]
    places, offsets = np.flatnonzero(np.bincount(at) >= _FEWEST), np.zeros((len(frames), 3))
    if not (len(places) and variance.all()):
        return offsets
    each = [bend[at == place] for place in places]
    mean, error = np.array([np.median(own, 0) for own in each]), np.array([own.var(0) / len(own) for own in each])
    second = np.diff(np.eye(len(frames)), 2, axis=0)[places - frames.start - 1]
    smooth = np.exp(-(((places - places[:, None]) / _SMOOTH) ** 2) / 2)
    for axis, own in enumerate(variance):
        tried = own * (second @ second.T + _AMPLITUDES[:, None, None] * smooth) + np.diag(error[:, axis])
        pulls = np.linalg.solve(tried, mean[:, axis])
        likeliest = np.argmin(pulls @ mean[:, axis] + np.linalg.slogdet(tried)[1])
        offsets[:, axis] = own * second.T @ pulls[likeliest]
    return offsets
