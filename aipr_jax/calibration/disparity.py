"""A smooth field of offsets from candidate matches, of which most are false (after Wieneke 2008).

True matches in one part of the volume share an offset and pile up in a histogram, while false ones spread evenly.
"""

import numpy as np
from scipy import ndimage

from aipr_jax.geometry.camera import DEGREES, monomials

CUBIC_DEGREES = DEGREES[DEGREES <= 3]
_PRIOR = np.array([20.0, 4.0, 1.5, 0.7])[CUBIC_DEGREES]  # pixels that a term of each degree is expected to reach
_BIN = 0.5  # pixels
_CLEAR = 5.5  # standard errors


def cubic_terms(scaled: np.ndarray) -> np.ndarray:
    """(n, 20) for (n, 3) positions from −1 to 1."""
    return np.stack(monomials(*scaled.T)[: len(CUBIC_DEGREES)], 1)


def _peak(offsets: np.ndarray, reach: float) -> tuple[float, np.ndarray, float]:
    """The significance, place and width of the clearest pile among (n, 1 or 2) offsets within `reach`."""
    side, dimensions = 2 * int(reach / _BIN) + 1, offsets.shape[1]
    bins = np.rint(offsets / _BIN).astype(int) + side // 2
    flat = np.ravel_multi_index(tuple(bins[((bins >= 0) & (bins < side)).all(1)].T), (side,) * dimensions)
    counts = np.bincount(flat, minlength=side**dimensions).reshape((side,) * dimensions).astype(float)
    found = []
    for width in (w for w in (0.4, 0.9, 2.0) if 5 * w < reach):
        sigma = width / _BIN
        near, around = (ndimage.gaussian_filter(counts, s, mode="reflect") for s in (sigma, 2 * sigma + 2))
        variance = around / (4 * np.pi * sigma**2) ** (dimensions / 2) + 1 / (2 * np.pi * sigma**2) ** dimensions
        rim = int(1.5 * sigma) + 1
        score = ((near - around) / np.sqrt(variance))[(slice(rim, -rim),) * dimensions]
        score /= max(1.0, 1.48 * np.median(abs(score))) if dimensions == 2 else 1  # candidates share their spots
        place = np.array(np.unravel_index(score.argmax(), score.shape)) + rim - side // 2
        found.append((float(score.max()), place * _BIN, width))
    return max(found, key=lambda peak: peak[0])


def _regress(terms: np.ndarray, offsets: np.ndarray, weight: np.ndarray) -> np.ndarray:
    return np.linalg.solve((terms.T * weight) @ terms + np.diag(_PRIOR**-2), (terms.T * weight) @ offsets)


def fit_offsets(scaled: np.ndarray, offsets: np.ndarray, reach: float) -> np.ndarray | None:
    """(20, 1 or 2) coefficients of `cubic_terms`, from (n, 3) positions and their offsets. None if nothing piles up."""
    terms, field = cubic_terms(scaled.astype(np.float32)), None
    for cells, window in ((1, reach), (2, 12.0), (3, 10.0), (4, 6.0), (5, 5.0)):
        left = offsets if field is None else offsets - terms @ field.astype(np.float32)
        window = reach if field is None else window
        near = np.flatnonzero(abs(left).max(1) < window + _BIN)
        cell = np.clip((scaled[near] + 1) / 2 * cells, 0, cells - 1).astype(np.int16) @ cells ** np.arange(
            3, dtype=np.int16
        )
        order, peaks = np.argsort(cell, kind="stable"), []
        for members in np.split(near[order], np.flatnonzero(np.diff(cell[order])) + 1):
            score, place, width = _peak(left[members], window)
            if score > _CLEAR:
                pile = members[np.linalg.norm(left[members] - place, axis=1) < 1.5 * width]
                peaks.append((terms[pile].mean(0), offsets[pile].mean(0), (0.1 + 3 * width / score) ** -2))
        if peaks:
            where, value, weight = map(np.array, zip(*peaks, strict=True))
            trust = np.ones(len(peaks)) if field is None else 1 / (1 + ((value - where @ field) ** 2).sum(1) / 9)
            for _ in range(5):
                field = _regress(where, value, weight * trust)
                trust = 1 / (1 + ((value - where @ field) ** 2).sum(1) / 0.5) ** 2
    if field is None:
        return None
    near = np.linalg.norm(offsets - terms @ field, axis=1) < 3
    terms, offsets = terms[near], offsets[near]
    for _ in range(20):  # each candidate pulls the field its way, the more the nearer it lies
        field = _regress(terms, offsets, np.exp(-((offsets - terms @ field) ** 2).sum(1) / (2 * 0.5**2)))
    return field
