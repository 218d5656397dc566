"""Draws particle images, with no code in common with the projector or the fit, which are tested on them."""

import numpy as np
from scipy.special import erf

_FINE = np.array([-1, 0, 1], np.float32) / 3  # places within a pixel at which a turned spot is sampled


def draw_spots(pixels: np.ndarray, peak: np.ndarray, sigma: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """A (rows, columns) sum of Gaussian spots at (n, 2) pixels, integrated over each pixel.

    `sigma` is (n, 2), along columns and rows, and includes the blur of the pixel itself.
    """
    reach = int(np.ceil(4 * sigma.max(initial=0)))
    near = ((pixels > -reach) & (pixels < np.array(shape[::-1]) + reach - 1)).all(1)
    pixels, peak, sigma = pixels[near], peak[near], sigma[near, :, None]
    first = np.rint(pixels).astype(int) - reach
    edges = first[..., None] + np.arange(2 * reach + 2) - 0.5 - pixels[..., None]
    profile = np.diff(erf(edges / np.sqrt(2 * sigma**2 - 1 / 6))) * sigma * np.sqrt(np.pi / 2)
    rows, columns = (side + 4 * reach for side in shape)
    at = first[..., None] + 2 * reach + np.arange(2 * reach + 1)
    index = at[:, 1, :, None] * columns + at[:, 0, None, :]
    value = (peak[:, None] * profile[:, 1])[:, :, None] * profile[:, 0, None, :]
    padded = np.bincount(index.ravel(), value.ravel(), rows * columns).reshape(rows, columns).astype(float)
    return padded[2 * reach : 2 * reach + shape[0], 2 * reach : 2 * reach + shape[1]]


def draw_turned_spots(
    pixels: np.ndarray, peak: np.ndarray, sigma: np.ndarray, degrees: float, shape: tuple[int, int]
) -> np.ndarray:
    """As `draw_spots`, with the first sigma's axis turned from along a row towards down a column."""
    reach = int(np.ceil(3.5 * sigma.max(initial=0)))
    near = ((pixels > -reach) & (pixels < np.array(shape[::-1]) + reach - 1)).all(1)
    pixels, peak, sigma = pixels[near], peak[near], sigma[near]
    at = np.rint(pixels).astype(int)[..., None] + np.arange(-reach, reach + 1)
    x, y = np.moveaxis((at - pixels[..., None]).astype(np.float32), 1, 0)
    sharp = np.sqrt(sigma**2 - _FINE.var())
    cos, sin = ((own(np.radians(degrees)) / sharp.T).astype(np.float32)[..., None, None] for own in (np.cos, np.sin))
    value = (
        sum(
            np.exp(-((dx * cos[0] + dy * sin[0]) ** 2 + (dy * cos[1] - dx * sin[1]) ** 2) / 2)
            for dx in x[:, None, :] + _FINE[:, None, None, None]
            for dy in y[:, :, None] + _FINE[:, None, None, None]
        )
        * (peak * sigma.prod(1) / sharp.prod(1) / len(_FINE) ** 2)[:, None, None]
    )
    rows, columns = (side + 4 * reach for side in shape)
    index = (at[:, 1, :, None] + 2 * reach) * columns + at[:, 0, None, :] + 2 * reach
    padded = np.bincount(index.ravel(), value.ravel(), rows * columns).reshape(rows, columns).astype(float)
    return padded[2 * reach : 2 * reach + shape[0], 2 * reach : 2 * reach + shape[1]]
