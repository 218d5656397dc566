"""Finds the dots of a flat target with a square grid, and counts them from its origin."""

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from aipr_jax.errors import InputError

_FEWEST = 9
_MOST_BLOBS = 20_000
_TOLERANCE = 0.15  # of the spacing, between a dot and where its neighbours put it


class Dots(NamedTuple):
    pixels: np.ndarray  # (n, 2) column, row
    indices: np.ndarray  # (n, 2) steps to the right and downwards, from an arbitrary dot
    marked: np.ndarray | None  # (2,) the indices of the one place that looks unlike all others


def find_dots(image: np.ndarray) -> Dots:
    """In a (rows, columns) image of bright or dark dots of any size."""
    best, found = 0.0, None
    for sign, sigma, blobs, strength in _blobs(image):
        if strength.sum() > best and len(lattice := _largest_lattice(blobs)) >= _FEWEST:
            members = np.array(list(lattice.values()))
            if (score := len(members) * np.median(strength[members])) > best:
                best, found = score, (sign, sigma, blobs[members], np.array(list(lattice)))
    if found is None:
        raise InputError(f"found no regular grid of {_FEWEST} dots or more")
    sign, sigma, pixels, indices = found
    indices = _upright(pixels, indices)
    cell = _steps(pixels, indices)
    window = cell * min(3.5 * sigma / np.sqrt(abs(np.linalg.det(cell))), 0.5)
    for _ in range(3):  # each time, the background is taken from a better centred ring
        pixels = np.array([_centre(sign, image, pixel, sigma, window) for pixel in pixels])
    whole = np.isfinite(pixels).all(1)
    if whole.sum() < _FEWEST:
        raise InputError(f"fewer than {_FEWEST} dots lie wholly in the image")
    return Dots(pixels[whole], indices[whole], _marked(image, pixels[whole], indices[whole]))


def _blobs(image: np.ndarray) -> Iterator[tuple[int, float, np.ndarray, np.ndarray]]:
    """For each polarity and size: the polarity, sigma, and the (n, 2) blobs and their strengths, strongest first."""
    step = 1
    while min(image.shape) >= 32:
        for sigma in (1.5, 2.1):
            curvature = -(sigma**2) * ndimage.gaussian_laplace(image - image.mean(), sigma, truncate=5)
            for sign in (1, -1):
                response = sign * curvature
                peaks = np.argwhere((response == ndimage.maximum_filter(response, 5)) & (response > 0))
                peaks = peaks[np.argsort(-response[tuple(peaks.T)])[:_MOST_BLOBS]]
                if len(peaks) >= _FEWEST:
                    strength = response[tuple(peaks.T)]
                    keep = strength > 0.2 * strength[_FEWEST - 1]
                    keep[KDTree(peaks).query_pairs(3, output_type="ndarray")[:, 1]] = False  # a flat top
                    yield sign, sigma * step, (peaks[keep, ::-1] + 0.5) * step - 0.5, strength[keep]
        rows, columns = (side // 2 for side in image.shape)
        image, step = image[: 2 * rows, : 2 * columns].reshape(rows, 2, columns, 2).mean((1, 3)), 2 * step


def _largest_lattice(blobs: np.ndarray) -> dict[tuple[int, int], int]:
    """Indices to blobs, grown from the best of a few seeds."""
    largest: dict[tuple[int, int], int] = {}
    tree = KDTree(blobs)
    for seed in range(0, len(blobs) * (len(blobs) >= _FEWEST), 1 + len(blobs) // 30):
        if seed in largest.values():
            continue
        offsets = blobs[tree.query(blobs[seed], _FEWEST)[1][1:]] - blobs[seed]
        lengths = np.linalg.norm(offsets, axis=1)
        mirrored = tree.query(blobs[seed] - offsets)[0] < _TOLERANCE * lengths
        steps, units = offsets[mirrored], (offsets / lengths[:, None])[mirrored]
        if len(steps) and (across := abs(units @ units[0]) < 0.7).any():
            largest = max(largest, _grow(blobs, tree, seed, np.stack([steps[0], steps[across.argmax()]])), key=len)
    return largest


def _grow(blobs: np.ndarray, tree: KDTree, seed: int, basis: np.ndarray) -> dict[tuple[int, int], int]:
    """Outwards from the seed, each dot handing its own two steps on, so that perspective is followed."""
    lattice, used, queue = {(0, 0): seed}, {seed}, deque([((0, 0), basis)])
    while queue:
        place, basis = queue.popleft()
        for axis, way in ((0, 1), (0, -1), (1, 1), (1, -1)):
            beside = (place[0] + way * (axis == 0), place[1] + way * (axis == 1))
            if beside in lattice:
                continue
            miss, blob = tree.query(blobs[lattice[place]] + way * basis[axis])
            if miss < _TOLERANCE * np.linalg.norm(basis, axis=1).min() + 1 and blob not in used:
                own = basis.copy()
                own[axis] = (own[axis] + way * (blobs[blob] - blobs[lattice[place]])) / 2
                lattice[beside] = blob
                used.add(blob)
                queue.append((beside, own))
    return lattice


def _steps(pixels: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """(2, 2): the mean pixel step along each index."""
    return np.linalg.lstsq(np.c_[indices, np.ones(len(indices))], pixels, rcond=None)[0][:2]


def _upright(pixels: np.ndarray, indices: np.ndarray) -> np.ndarray:
    steps = _steps(pixels, indices)
    units = steps / np.maximum(np.linalg.norm(steps, axis=1, keepdims=True), 1e-9)
    turn = np.rint(units * (abs(units) > np.cos(np.radians(28)))).astype(int)
    if abs(np.linalg.det(turn)) != 1:
        raise InputError(
            "the rows of dots do not run along the image's sides; a flat target with a square grid is needed "
            "(for a two-level or hexagonal one, give a marker list)"
        )
    return indices @ turn


def _centre(sign: int, image: np.ndarray, pixel: np.ndarray, sigma: float, window: np.ndarray) -> np.ndarray:
    """The point about which a dot's light, above the sloping background, balances. NaN if the image cuts it.

    The rows of `window` are conjugate half-axes of the ellipse that is looked at.
    """
    radius, to_circle = np.linalg.norm(window, axis=0), np.linalg.inv(window)
    if not ((pixel >= 2 * sigma) & (pixel <= np.array(image.shape[::-1]) - 1 - 2 * sigma)).all():
        return np.full(2, np.nan)
    first, last = np.floor(pixel - radius).astype(int), np.ceil(pixel + radius).astype(int)
    patch = sign * image[max(first[1], 0) : last[1] + 1, max(first[0], 0) : last[0] + 1].astype(float)
    places = np.indices(patch.shape).reshape(2, -1)[::-1].T + np.maximum(first, 0)
    plane, distance = np.c_[places - pixel, np.ones(len(places))], np.linalg.norm((places - pixel) @ to_circle, axis=1)
    rim = abs(distance - 0.9) < 0.1 + 0.5 / radius.min()
    light = patch.ravel() - plane @ np.linalg.lstsq(plane[rim], patch.ravel()[rim], rcond=None)[0]
    for _ in range(6):
        weight = light * np.maximum(1 - (((places - pixel) @ to_circle) ** 2).sum(1) / 0.9**2, 0)
        if weight.sum() <= 0:
            return np.full(2, np.nan)
        pixel = weight @ places / weight.sum()
    return pixel


def _marked(image: np.ndarray, pixels: np.ndarray, indices: np.ndarray) -> np.ndarray | None:
    """The one place in the grid whose surroundings stand out: a framed, larger or missing dot."""
    have = {tuple(index): pixel for index, pixel in zip(indices.tolist(), pixels, strict=True)}
    sides = np.array([[1, 0], [-1, 0], [0, 1], [0, -1]])
    cell = np.indices((31, 31)).reshape(2, -1).T / 30 * 0.9 - 0.45
    smooth = ndimage.gaussian_filter(image, max(0.7, KDTree(pixels).query(pixels, 2)[0][:, 1].min() / 50))
    places, patches = [], []
    for place in np.unique((indices[:, None] + sides).reshape(-1, 2), axis=0):
        around = np.array([have.get(tuple(side), (np.nan, np.nan)) for side in (place + sides).tolist()])
        if np.isfinite(around).all():
            at = have.get(tuple(place), around.mean(0)) + cell @ (around[::2] - around[1::2]) / 2
            places.append(place)
            patches.append(ndimage.map_coordinates(smooth, at.T[::-1], order=1))
    if len(places) < 5:
        return None
    above = np.array(patches) - np.median(patches, 1, keepdims=True)
    usual = np.median(above, 0)
    gain = above @ usual / (usual @ usual)
    nearby = np.median(gain[KDTree(places).query(places, 5)[1]], 1)  # lighting varies over a target
    excess = above / np.maximum(nearby, 1e-3)[:, None] - usual
    noise = 1.5 * np.median(abs(excess), 0) + 0.003 * np.ptp(usual)
    oddness = np.maximum(abs(excess) / noise - 3, 0).mean(1)
    second, first = np.argsort(oddness)[-2:]
    return places[first] if oddness[first] > 3 * oddness[second] + 0.05 else None
