"""Volume self-calibration: corrects cameras until they agree about the particles.

Two cameras are first brought to agree, and each further one is joined to them, so that errors of several pixels
never have to be searched for in all cameras at once. Then all are adjusted together, by as little as possible.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from aipr_jax.calibration.disparity import CUBIC_DEGREES, cubic_terms, fit_offsets
from aipr_jax.errors import ReconstructionError
from aipr_jax.geometry.camera import Camera
from aipr_jax.geometry.epipolar import Spots, epipolar_pairs, match_spots, triangulate, within
from aipr_jax.geometry.grid import Grid

_PAIR_REACH, _JOIN_REACHES = 16.0, (20.0, 45.0)  # pixels: errors of 5 in each camera add up
_MOST_CANDIDATES = 1_500_000
_TOLERANCE = 0.8  # pixels
_SHIFT = 9.0  # pixels by which views are moved, to count the matches that chance makes
_REMATCHES, _SETTLED = 5, 0.04  # at most, and until the disparities change by fewer pixels rms

# From cameras that nearly agree to (n, 3) particles, their (n, cameras, 2) spots or NaN, and their (n,) weights.
Rematch = Callable[[Sequence[Camera]], tuple[np.ndarray, np.ndarray, np.ndarray] | None]


@dataclass(frozen=True)
class SelfCalibration:
    """Corrected cameras, and the disparities before and after."""

    cameras: list[Camera]
    degree: int  # of the correction
    # All the rest is from frames that took no part in the fit.
    points: np.ndarray  # (n, 3) particles that all corrected cameras agree on
    before: np.ndarray  # (n, cameras, 2) their spots minus their projections, in pixels
    after: np.ndarray
    matches_before: int
    matches_by_chance: int


def _scaled(points: np.ndarray, grid: Grid) -> np.ndarray:
    return (points - grid.bounds.mean(1)) / (np.ptp(grid.bounds, axis=1) / 2)


def _corrected(camera: Camera, grid: Grid, field: np.ndarray) -> Camera:
    """With a cubic's (20, 2) coefficients added to its pixels, which the camera model holds exactly."""
    points = grid.lattice(10)
    change = np.linalg.lstsq(camera.design(points), cubic_terms(_scaled(points, grid)) @ field, rcond=None)[0]
    return camera._replace(numerator=camera.numerator + change)


def _gather(frames: Sequence[Spots], find: Callable[[Spots], Sequence[np.ndarray]], lead: int) -> list[np.ndarray]:
    """Candidates of all frames, with the `lead` camera's spots thinned so that their number stays bounded."""

    def thinned(spots: Spots, step: int) -> Spots:
        return [own[::step] if j == lead else own for j, own in enumerate(spots)]

    step = 1 + 20 * len(find(thinned(frames[0], 20))[0]) * len(frames) // _MOST_CANDIDATES
    return [np.concatenate(parts) for parts in zip(*(find(thinned(spots, step)) for spots in frames), strict=True)]


def _align_pair(cameras: Sequence[Camera], frames: Sequence[Spots], grid: Grid) -> tuple[int, int, Camera]:
    """Two cameras that look from well apart, and the second one corrected to agree with the first."""
    sight = [camera.direction(grid.bounds.mean(1)) for camera in cameras]
    sines = {
        (i, j): np.linalg.norm(np.cross(sight[i], sight[j])) for i, j in itertools.combinations(range(len(cameras)), 2)
    }
    for i, j in sorted(
        (pair for pair in sines if sines[pair] > 0.1), key=lambda pair: -min(sines[pair], 1.5 - sines[pair])
    )[:4]:

        def find(spots: Spots, i: int = i, j: int = j) -> Sequence[np.ndarray]:
            return epipolar_pairs([cameras[i], cameras[j]], [spots[i], spots[j]], grid, _PAIR_REACH + 1)

        points, _, miss, normal = _gather(frames, find, i)
        scaled = _scaled(points, grid)
        if len(points) and (field := fit_offsets(scaled, miss[:, None], _PAIR_REACH)) is not None:
            sample = slice(None, None, 1 + len(points) // 5000)
            terms = cubic_terms(scaled[sample])
            return (
                i,
                j,
                _corrected(cameras[j], grid, np.linalg.lstsq(terms, terms @ field * normal[sample], rcond=1e-4)[0]),
            )
    raise ReconstructionError(
        "no two cameras show the same particles within about 10 pixels of where their calibrations put them. "
        "Check that each has its own images and calibration, from the same instant, and that the volume holds the "
        "particles; if they are very dense, record a few frames with less seeding"
    )


def _join(
    cameras: dict[int, Camera], j: int, camera: Camera, frames: Sequence[Spots], grid: Grid, reach: float
) -> Camera | None:
    """Camera `j` corrected to agree with those that already do."""

    def find(spots: Spots) -> Sequence[np.ndarray]:
        points, _ = match_spots(list(cameras.values()), [spots[i] for i in cameras], grid, _TOLERANCE)
        pixels = camera.project(points)
        point, spot = within(pixels, spots[j], reach + 1)
        return points[point], spots[j][spot] - pixels[point]

    points, offsets = _gather(frames, find, next(iter(cameras)))
    field = fit_offsets(_scaled(points, grid), offsets, reach) if len(points) else None
    return None if field is None else _corrected(camera, grid, field)


def _adjust(
    cameras: Sequence[Camera], grid: Grid, points: np.ndarray, pixels: np.ndarray, weight: np.ndarray, worth: float
) -> tuple[np.ndarray, int]:
    """The (cameras, 20, 2) least change that lets matched spots meet in some point, and its degree.

    The (n, cameras, 2) pixels are NaN where a camera has no spot. A higher degree is taken if it removes
    the share `worth` of the misfit.
    """
    left = (pixels - np.stack([camera.project(points) for camera in cameras], 1)).reshape(len(points), -1)
    known, left = np.isfinite(left)[..., None], np.nan_to_num(left)
    slopes = known * np.concatenate([camera.jacobian(points) for camera in cameras], 1)
    blind = known * np.eye(left.shape[1]) - slopes @ np.linalg.pinv(slopes)  # removes what a particle's move explains
    left, terms = (blind @ left[..., None])[..., 0], cubic_terms(_scaled(points, grid))
    everywhere, axes = cubic_terms(_scaled(grid.lattice(7), grid)), range(left.shape[1])
    normal = np.block([[(terms.T * (weight * blind[:, a, b])) @ terms for b in axes] for a in axes])
    # Changes that only move the world are all but free in the images, and this price keeps them at zero.
    price = 1e-3 * (terms.T * weight) @ terms + (1e-5 * weight.sum() + 0.01) * everywhere.T @ everywhere / len(
        everywhere
    )
    pull = ((left.T * weight) @ terms).ravel()

    def solve(degree: int, price: np.ndarray) -> tuple[float, np.ndarray, int]:
        free, change = np.tile(degree >= CUBIC_DEGREES, len(axes)), np.zeros(len(pull))
        change[free] = np.linalg.solve((normal + np.kron(np.eye(len(axes)), price))[free][:, free], pull[free])
        remaining = left - (blind @ (terms @ change.reshape(len(axes), -1).T)[..., None])[..., 0]
        misfit = weight @ (remaining**2).sum(1) * (1 + 4 * (degree >= CUBIC_DEGREES).sum() / weight.sum())
        return misfit, change, degree

    # If plain shifts of the images explain everything, perspective tells where the world was. It tells it faintly,
    # so the spots' noise is weighed against the size of the shifts, or the world would wander.
    misfit, shifts, _ = solve(0, price)
    noise, size = misfit / weight.sum() / (len(axes) - 3), (shifts**2).sum() / (len(axes) - 3)
    best = solve(0, 1e-3 * price + 4 * noise / (size + 1e-12) * np.eye(len(price)))
    for degree in (1, 2, 3):
        if (found := solve(degree, price))[0] < (1 - worth) * best[0]:
            best = found
    return best[1].reshape(len(cameras), 2, -1).mT, best[2]


def self_calibrate(
    cameras: Sequence[Camera],
    grid: Grid,
    frames: Sequence[Spots],
    held_out: Sequence[Spots],
    rematch: Rematch | None = None,
) -> SelfCalibration:
    """Fits on `frames` and judges on `held_out`; each frame holds every camera's (n, 2) spots.

    A `rematch` refines the result. It need not find a spot in every camera, and so reaches where one is still far off.
    """
    first, second, aligned = _align_pair(cameras, frames, grid)
    joined = {first: cameras[first], second: aligned}
    for reach, j in itertools.product(_JOIN_REACHES, range(len(cameras))):
        if j not in joined and (camera := _join(joined, j, cameras[j], frames, grid, reach)) is not None:
            joined[j] = camera
    if lost := [j + 1 for j in range(len(cameras)) if j not in joined]:
        raise ReconstructionError(
            f"camera {' and '.join(map(str, lost))} shows none of the particles that cameras {first + 1} and "
            f"{second + 1} agree on: check its images and calibration, or use more frames"
        )
    order = list(joined)

    def match(cameras: Sequence[Camera], frames: Sequence[Spots], tolerance: float = _TOLERANCE) -> list[np.ndarray]:
        found = [
            match_spots([cameras[j] for j in order], [spots[j] for j in order], grid, tolerance) for spots in frames
        ]
        points, pixels = map(np.concatenate, zip(*found, strict=True))
        return [points, pixels[:, np.argsort(order)]]

    corrected = [joined[j] for j in range(len(cameras))]
    for tolerance in _TOLERANCE * np.array([1.5, 1.2, 1, 1, 1]):
        points, pixels = match(corrected, frames, tolerance)
        if len(points) < 10:
            raise ReconstructionError(f"only {len(points)} particles are seen by all cameras: use more frames")
        points, left = triangulate(corrected, pixels, points)
        squares = (left**2).sum((1, 2))
        fields, degree = _adjust(
            cameras, grid, points, pixels, 1 / (1 + squares / (2 * np.median(squares) + 1e-12)) ** 2, 0.03
        )
        corrected = [_corrected(camera, grid, field) for camera, field in zip(cameras, fields, strict=True)]
    for _ in range(_REMATCHES):
        if rematch is None or (found := rematch(corrected)) is None:
            break
        fields, degree = _adjust(cameras, grid, *found, 0.003)
        earlier, corrected = corrected, [_corrected(c, grid, field) for c, field in zip(cameras, fields, strict=True)]
        change = np.stack([new.project(found[0]) for new in corrected], 1)
        if np.sqrt((triangulate(earlier, change, found[0])[1] ** 2).mean()) < _SETTLED:
            break
    points, pixels = match(corrected, held_out)
    turns = np.random.default_rng(0).uniform(0, 2 * np.pi, len(cameras))
    shifts = _SHIFT * np.arange(len(cameras))[:, None] * np.c_[np.cos(turns), np.sin(turns)]
    chance = len(match([camera.shifted(s) for camera, s in zip(corrected, shifts, strict=True)], held_out)[0])
    if len(points) <= chance + max(4 * np.sqrt(chance), 0.3 * chance, 3):
        raise ReconstructionError(
            f"the correction fails on the frames that it was not fitted to: {len(points)} matches, where chance gives "
            f"{chance}. The cameras may have moved during the recording, or the seeding is too dense"
        )
    (_, before), (points, after) = (triangulate(own, pixels, points) for own in (cameras, corrected))
    return SelfCalibration(corrected, degree, points, before, after, len(match(cameras, held_out)[0]), chance)
