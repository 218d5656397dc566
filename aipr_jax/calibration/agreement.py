"""What the particle images say about a rig, without reconstructing anything.

A spot in one camera has a partner somewhere along its line of sight in every other. Averaged over thousands of
spots, the other images are therefore brighter exactly on those lines, and only at the depths that hold particles.
"""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from aipr_jax.geometry.camera import Camera
from aipr_jax.geometry.grid import Grid
from aipr_jax.geometry.shifts import fewest_moved
from aipr_jax.geometry.sightlines import LINES_PER_CALL, cross_box, lines_in_grid
from aipr_jax.imaging.filters import gaussian_blur
from aipr_jax.imaging.levels import Levels, spot_mask
from aipr_jax.imaging.sampling import nearest
from aipr_jax.imaging.vertex import vertex
from aipr_jax.parallel import over_cores
from aipr_jax.xla import materialise

REACH = 8  # pixels searched on either side of a line
_MOST_SPOTS = 3 * LINES_PER_CALL
_LINES = 256  # that are summed at once
BRIGHT = 0.3  # typical peaks
_SURE = 2.5  # standard errors
_CLEAR = 4.5  # standard errors


@dataclass(frozen=True)
class PairAgreement:
    """How well two cameras agree on the particles."""

    cameras: tuple[int, int]
    offset: float | None  # pixels by which the partners miss the lines; None if no partners were found
    missing: float  # standard errors by which partners should have shown, where they plainly do not; else 0
    error: float = 0.0  # pixels, the standard error of `offset`

    @property
    def apart(self) -> float:
        """Pixels by which the cameras disagree beyond doubt."""
        return max(abs(self.offset or 0) - _SURE * self.error, 0)


@jax.jit
def _detail(images: Array) -> Array:
    """Cleaned (cameras, rows, columns) images with zero local mean, and no spot far brighter than a typical one."""
    images = jnp.minimum(images, 2)
    return images - gaussian_blur(images, 2.0, 5)


def clear_spots(cleaned: Array, levels: Levels, region: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
    """Of cleaned (cameras, rows, columns) images: their details, and each one's (n, 2) bright spots within a mask."""
    bright = np.asarray(_bright(cleaned, levels.noise / levels.peak)) & region
    return np.asarray(_detail(cleaned)), [np.c_[np.divmod(np.flatnonzero(own), own.shape[1])[::-1]] for own in bright]


@jax.jit
def _bright(cleaned: Array, noise: Array) -> Array:
    smooth = gaussian_blur(cleaned, 0.5, 1)  # a grainy spot would have many tops
    return spot_mask(smooth, noise) & (smooth > BRIGHT)


def _lines(camera: Camera, spots: np.ndarray, grid: Grid) -> list[np.ndarray]:
    lines = lines_in_grid(camera, spots[:: len(spots) // _MOST_SPOTS + 1], grid)
    return np.split(lines, lines.shape[-1] // LINES_PER_CALL, -1)


def in_voxels(cameras: Sequence[Camera], grid: Grid) -> list[Camera]:
    """The cameras in float32, taking the grid's voxel indices."""
    return [jax.tree.map(np.float32, camera.in_voxels(grid)) for camera in cameras]


@jax.jit
def _sums_beside_lines(lines: Array, other: Camera, image: Array, box: Array) -> Array:
    """(offsets, spots) sums of `image` along lines beside each spot's."""
    near, far, hits = cross_box(*lines, box)
    ends = materialise(other.column_row(*jnp.stack([near, far], 1)))
    along = ends[:, 1] - ends[:, 0]
    length = jnp.maximum(jnp.linalg.norm(along, axis=0), 1e-6)
    beside = jnp.arange(-REACH, REACH + 1)[:, None] * (jnp.stack([-along[1], along[0]]) / length)[:, None]

    def add(step: Array, total: Array) -> Array:
        pixel = materialise(other.column_row(*(near + (far - near) * jnp.minimum(step / length, 1))))
        return total + jnp.where(hits & (step <= length), nearest(image, *(pixel[:, None] + beside)), 0)

    steps = jnp.minimum(jnp.where(hits, length, 0).max(), sum(image.shape)).astype(jnp.int32) + 1
    return lax.fori_loop(0, steps, add, jnp.zeros(beside.shape[1:]))


def measure_agreement(
    details: Iterable[ArrayLike],
    spots: Sequence[np.ndarray],
    cameras: Sequence[Camera],
    grid: Grid,
    most: int = _MOST_SPOTS,
) -> list[PairAgreement]:
    """Each pair of cameras, from what `clear_spots` gives. Up to `most` spots of each camera are used."""
    spots = [own[np.linspace(0, len(own), min(len(own), most), endpoint=False, dtype=int)] for own in spots[:-1]]
    lines = [lines_in_grid(camera, pixels, grid) for camera, pixels in zip(cameras, spots, strict=False)]
    scaled, images = in_voxels(cameras, grid), [jnp.asarray(image) for image in details]

    def measure(pair: tuple[int, int]) -> PairAgreement:
        i, j = pair
        chunks = (lines[i][..., start : start + _LINES] for start in range(0, max(len(spots[i]), 1), _LINES))
        sums = [_sums_beside_lines(chunk, scaled[j], images[j], grid.voxel_bounds) for chunk in chunks]
        column, row = np.rint(spots[i]).astype(int).T
        return _judge(pair, np.concatenate(sums, 1), np.asarray(images[i])[row, column])

    return list(over_cores(measure, itertools.combinations(range(len(cameras)), 2)))


def shifts_from_pairs(pairs: Sequence[PairAgreement], cameras: Sequence[Camera], grid: Grid) -> np.ndarray:
    """The (cameras, 2) shifts of the images, in pixels, that explain the pairs' offsets. They move few cameras.

    Where most pairs found no partners, the peaks of the others may be chance, and no camera is moved.
    """
    centre, count = grid.bounds.mean(1), len(cameras)
    slopes = np.stack([camera.jacobian(centre) for camera in cameras])
    known = [pair for pair in pairs if pair.offset is not None]
    if 2 * len(known) < len(pairs):
        return np.zeros((count, 2))
    design, offsets = (
        np.zeros((len(known), count, 2)),
        np.array([pair.offset if pair.apart else 0 for pair in known], float),
    )
    for row, (i, j) in zip(design, (pair.cameras for pair in known), strict=True):
        along = slopes[j] @ cameras[i].direction(centre)
        row[j] = np.array([-along[1], along[0]]) / max(np.linalg.norm(along), 1e-12)
        row[i] = -row[j] @ slopes[j] @ np.linalg.pinv(slopes[i])
    rows, lengths = design.reshape(len(known), 2 * count), np.ones(count)
    for _ in range(30):  # reweighting makes the sum of the shifts' lengths least
        spread = rows * lengths.repeat(2)
        shifts = (
            spread.T @ np.linalg.solve(spread @ rows.T + np.diag([0.01 + pair.error**2 for pair in known]), offsets)
        ).reshape(count, 2)
        lengths = np.linalg.norm(shifts, axis=1) + 1e-3
    return fewest_moved(shifts, slopes)


def _judge(cameras: tuple[int, int], sums: np.ndarray, heights: np.ndarray) -> PairAgreement:
    sums = sums[:, sums.any(0)]
    sums = sums - sums.mean(0)  # what a line's whole neighbourhood holds says nothing
    if sums.shape[1] < 10:
        return PairAgreement(cameras, None, 0.0)
    error = max(np.median(sums.std(1)), sums.std() / 2) / np.sqrt(sums.shape[1])
    profile = sums.mean(1) / error
    best = int(profile[1:-1].argmax()) + 1
    before, peak, after = profile[best - 1 : best + 2]
    if peak > max(_CLEAR, before, after):
        # Streaks that cross the lines make a wide, flat top, whose middle says more than its highest point.
        cap, places = (
            np.maximum(profile - peak / 2, 0) * (abs(np.arange(len(profile)) - best) <= 6),
            np.arange(-REACH, REACH + 1),
        )
        offset = cap @ places / cap.sum() if (cap > 0).sum() > 3 else places[best] + vertex(before, peak, after)
        pulls = ((places - offset) * ((cap > 0) | (abs(places - offset) < 1.5))) @ sums / error
        return PairAgreement(cameras, float(offset), 0.0, float(pulls.std() / np.sqrt(len(pulls)) / (2 * cap.sum())))
    expected = float(np.median(heights) / error)  # a partner adds about its own height
    return PairAgreement(cameras, None, expected if expected > _CLEAR and peak < 0.4 * expected else 0.0)


@jax.jit(static_argnames="axis")
def _sums_by_depth(lines: Array, other: Camera, image: Array, depths: Array, axis: int) -> Array:
    """(depths, 2) sums and squared sums of `image` where the spots' lines reach each depth."""
    point, direction = lines

    def at(depth: Array) -> Array:
        there = point + direction * (depth - point[axis]) / direction[axis]
        values = nearest(image, *materialise(other.column_row(*there)))
        return jnp.stack([values.sum(), (values**2).sum()])

    return lax.map(at, depths)


def lit_depth_beyond(
    details: np.ndarray,
    spots: Sequence[np.ndarray],
    cameras: Sequence[Camera],
    grid: Grid,
    axis: int,
    looking: Sequence[int],
) -> list[int]:
    """Voxels of particles below and above the grid along `axis`, which the cameras `looking` look along."""
    lines = {i: _lines(cameras[i], spots[i], grid) for i in looking}
    cameras, depth = in_voxels(cameras, grid), int(grid.counts[axis])
    reach = max(depth, 192)
    depths = np.arange(-reach, depth + reach, dtype=np.float32)
    jobs = [
        (chunk, cameras[j], details[j]) for i in looking for j in range(len(cameras)) for chunk in lines[i] if i != j
    ]
    signal, squares = np.sum(list(over_cores(lambda job: _sums_by_depth(*job, depths, axis), jobs)), axis=0).T
    inside = signal[reach:-reach].mean()
    margins = []
    for outwards in (slice(reach - 1, None, -1), slice(-reach, None)):
        # The stretch that best stays above a third of the inside's level. Neighbouring depths share their noise.
        count = int(np.cumsum(signal[outwards] - inside / 3).argmax()) + 1
        clear = signal[outwards][:count].sum() > _CLEAR * np.sqrt(3 * squares[outwards][:count].sum())
        margins.append(count + 3 if clear and inside > 0 else 0)
    return margins
