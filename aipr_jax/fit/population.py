"""Adds and merges particles. The number of them changes here, so this runs on the host."""

import jax
import numpy as np
from jax import Array
from scipy.spatial import KDTree

from aipr_jax.fit.model import FitParticles, Frame, Optics
from aipr_jax.fit.rig import FitRig
from aipr_jax.fit.search import find_residual_peaks, follow
from aipr_jax.geometry.sightlines import LINES_PER_CALL
from aipr_jax.imaging.vertex import vertex
from aipr_jax.parallel import over_cores
from aipr_jax.xla import WIDE_VECTORS, on_cpu

_find_residual_peaks = jax.jit(find_residual_peaks, compiler_options=WIDE_VECTORS)
_follow = jax.jit(follow, static_argnames="segments", compiler_options=WIDE_VECTORS)

# All of these were set by trial on synthetic scenes.
_FIRST_BRIGHTNESS = 0.15  # of a new particle's score, as most of them will prove wrong
_UNSEEN_SHARE = 0.4  # of a seed's brightness, which stands in for a camera that does not see a place
_NOISE_SIGMAS = 2.5  # that a peak among sparse particles must exceed
_FAINTEST_SEED, _SPARSE_FAINTEST_SEED = 0.004, 0.03  # typical peaks; the second is added as far as spots are sparse
_HIGHEST_LEVEL = 0.4  # typical peaks: a residual of a greater rms raises the seeds' floor no further
_LOWEST_SCORE = 0.85  # of the seeds' floor, for a place along a line
_CELL = 1.2  # pixels, within which only the best new particle is kept
_SAMPLED_ROWS = 3  # one in so many gives the residual's rms
_ACCELERATOR_LINES = 8 * LINES_PER_CALL  # fewer would leave it idle


def propose(
    residual: Array,
    frame: Frame,
    optics: Optics,
    rig: FitRig,
    lit: np.ndarray,
    seed_level: float,
    per_line: int,
    most: int,
    first_identity: int,
) -> FitParticles:
    """Up to `most` dim new particles: the best `per_line` places on the line of sight of each peak in the residual.

    Peaks under `seed_level` times the rms on the `lit` pixels are passed over.
    """
    residual_peaks = _find_residual_peaks(residual, frame, optics)
    brightness, peaks = np.asarray(residual_peaks.brightness), np.asarray(residual_peaks.peaks)
    sample = brightness[:, ::_SAMPLED_ROWS][lit[:, ::_SAMPLED_ROWS]]
    level = float(np.sqrt((sample**2).sum() / max(len(sample), 1)))
    # Among sparse particles, a peak that noise could make is not worth following. A crowded fit has absorbed the noise.
    faintest = max(_SPARSE_FAINTEST_SEED * rig.sparseness + _FAINTEST_SEED, seed_level * min(level, _HIGHEST_LEVEL))
    floors = np.maximum(_NOISE_SIGMAS * rig.sparseness * rig.brightness_noise, faintest)
    chunks, lines = [], LINES_PER_CALL if on_cpu() else _ACCELERATOR_LINES
    for j, floor in enumerate(floors):
        seeds = _refined_peaks(brightness[j], peaks[j] & (brightness[j] > floor))
        seeds[:2] -= frame.window
        seeds = np.pad(seeds, ((0, 0), (0, -seeds.shape[1] % lines)), constant_values=np.nan)
        chunks += [(chunk[:2], chunk[2], j) for chunk in np.moveaxis(seeds.reshape(3, -1, lines), 1, 0)]

    def search(chunk: tuple[np.ndarray, np.ndarray, int]) -> np.ndarray:
        followed = _follow(*chunk, residual_peaks.finer, frame, _UNSEEN_SHARE, rig.segments)
        return _best(followed, per_line, _LOWEST_SCORE * floors.mean())

    found = np.concatenate([np.zeros((4, 0), np.float32), *over_cores(search, chunks)], 1)
    found = found[:, np.argsort(-found[3])]
    cells = ((rig.metric @ found[:3]) // _CELL).astype(np.int64)
    _, first = np.unique(cells[0] + (cells[1] << 20) + (cells[2] << 40), return_index=True)
    found = found[:, np.sort(first)[:most]]
    return FitParticles.plain(found[:3], _FIRST_BRIGHTNESS * found[3], len(floors), first_identity)


def _refined_peaks(image: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """(3, n) column, row and height, from a parabola along each axis."""
    flat, width, index = image.ravel(), image.shape[1], np.flatnonzero(mask)
    height = flat[index]
    row, column = np.divmod(index, width)
    before, after = (flat[index + side * np.array([[1], [width]])] for side in (-1, 1))
    offset = vertex(before, height, after)
    return np.array([column + offset[0], row + offset[1], height], np.float32)


def _best(followed: tuple[Array, Array, Array], per_line: int, floor: float) -> np.ndarray:
    """(4, n) position and score."""
    score, along, (near, far) = map(np.array, followed)
    lines, found = np.arange(score.shape[1]), []
    for _ in range(min(per_line, len(score))):
        best = score.argmax(0), lines
        found.append(np.vstack([near + (far - near) * along[best], score[best]])[:, score[best] > floor])
        score[best] = 0
    return np.concatenate(found, 1)


def in_memory_order(particles: FitParticles, rig: FitRig) -> FitParticles:
    """Sorted so that successive particles draw on nearby pixels."""
    scaled = ((particles.position - rig.box[:, :1]) / np.ptp(rig.box, axis=1)[:, None]).clip(0, 1)
    # A 16-bit key, which NumPy sorts by radix: six bits for y and x, and four for z.
    x, y, z = (scaled * [[63], [63], [15]]).astype(np.uint16)
    return particles.take(np.argsort(y << 10 | z << 6 | x, kind="stable"))


def merge(particles: FitParticles, rig: FitRig, radius: np.ndarray) -> FitParticles:
    """Joins pairs whose spots lie within their (n,) `radius` in pixels, each particle at most once. The elder stays."""
    tree = KDTree((rig.metric @ particles.position).T, leafsize=24, balanced_tree=False, compact_nodes=False)
    pairs = tree.query_pairs(radius.max(initial=0), output_type="ndarray")
    pairs = pairs[np.linalg.norm(np.subtract(*tree.data[pairs.T]), axis=1) <= radius[pairs].mean(1)]
    first_pair = np.full(len(particles.brightness), len(pairs))
    np.minimum.at(first_pair, pairs.ravel(), np.arange(len(pairs)).repeat(2))
    pairs = pairs[(first_pair[pairs] == np.arange(len(pairs))[:, None]).all(1)]
    kept, gone = np.take_along_axis(pairs, particles.identity[pairs].argsort(1), 1).T
    merged = FitParticles(*(array.copy() for array in particles))
    merged.brightness[kept] += particles.brightness[gone]
    for array in (merged.position, merged.size, merged.flicker, merged.disparity):
        array[..., kept] += particles.brightness[gone] / merged.brightness[kept] * (array[..., gone] - array[..., kept])
    return merged.take(np.delete(np.arange(len(first_pair)), gone))
