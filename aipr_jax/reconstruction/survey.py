"""What some frames tell about a recording: its light, its spots, whether the cameras agree, and where particles are."""

import collections
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

import jax.numpy as jnp
import numpy as np

from aipr_jax.calibration.agreement import REACH, PairAgreement, clear_spots, lit_depth_beyond, measure_agreement
from aipr_jax.errors import InputError, ReconstructionError
from aipr_jax.geometry.camera import Camera
from aipr_jax.geometry.grid import Grid
from aipr_jax.geometry.rays import depth_axes, seen_by
from aipr_jax.geometry.shadows import Shadows, cast_shadows
from aipr_jax.geometry.sightlines import block_lines, cross_box
from aipr_jax.geometry.solids import Solid
from aipr_jax.imaging.filters import block_reduce
from aipr_jax.imaging.levels import Levels, clean_signal
from aipr_jax.imaging.seeding import Seeding, measure_seeding
from aipr_jax.imaging.spot_statistics import SpotStatistics
from aipr_jax.parallel import cores, in_threads
from aipr_jax.reconstruction.cleaning import PROBES, Cleaner, make_cleaner, spread_over, without_fixed_light

log = logging.getLogger(__name__)

_GLIMPSE = 0.1  # of what a camera has in view: with less left, a solid is more likely a window than a body
_BLOCK = 4  # pixels per line of sight that is traced
_TOLERATED_OFFSET = 1.0  # pixels
_AROUND = 0.3  # of the volume's longest side: how far outside it a particle at rest is still spared


@dataclass(frozen=True)
class Survey:
    """What is measured once for a recording, and shared by all its frames."""

    coverage: dict[str, float]  # the shares of the volume that two, and all, cameras see
    cleaner: Cleaner
    typical: tuple[int, ...]  # places among the surveyed frames of some that show particles; the first was measured
    seeding: Seeding
    agreement: list[PairAgreement]
    lit_depth: np.ndarray  # (3, 2) voxels of particles beyond the faces that cameras look through
    lit_sides: np.ndarray  # (3, 2) whether particles go on beyond the other faces
    side_reach: np.ndarray  # (3,) voxels by which a line of sight can move sideways within the lit depth
    crowding: float  # chance that a line of sight meets light in all other cameras by accident
    shadows: Shadows | None

    @property
    def valid(self) -> np.ndarray:
        """(cameras, rows, columns)"""
        return self.cleaner.valid

    @property
    def levels(self) -> Levels:
        return self.cleaner.levels

    @property
    def spots(self) -> SpotStatistics:
        return self.seeding.spots

    def margins(self, share_of_reach: float) -> np.ndarray:
        """(3, 2) voxels to add to the grid, so that outside light has somewhere to go."""
        return self.lit_depth + self.lit_sides * np.ceil(share_of_reach * self.side_reach[:, None]).astype(int)


def check_coverage(
    cameras: Sequence[Camera], grid: Grid, valid: np.ndarray, shadows: Shadows | None = None
) -> dict[str, float]:
    """The shares of the volume that two, and all, cameras see. Refuses a volume that one of them misses."""
    seen = seen_by(cameras, valid, None, points := grid.lattice(24))
    unhidden = seen if shadows is None else seen_by(cameras, valid, shadows, points)
    advice = f"check the bounds {np.round(grid.bounds, 6).tolist()} and their unit against the calibration"
    if not seen.any():
        raise InputError(f"no camera sees the volume: {advice}")
    if not seen.any(1).all():
        raise InputError(f"camera {seen.any(1).argmin() + 1} does not see the volume: {advice}, and its crop and mask")
    if seen.sum(0).max() < 2:
        raise InputError(f"no two cameras see the same part of the volume: {advice}")
    centre = grid.bounds.mean(1)
    directions = np.stack([camera.direction(centre) for camera in cameras])
    if abs(directions @ directions.T).min() > np.cos(np.radians(2)):
        raise InputError(
            "all cameras look along one line, so they cannot tell depth: check that their calibrations differ"
        )
    if (blind := unhidden.sum(1) < _GLIMPSE * seen.sum(1)).any():
        raise InputError(
            f"solids hide the volume from camera {blind.argmax() + 1}: "
            "give `transparent = true` to a wall that the cameras look through"
        )
    return {"two_cameras": float((unhidden.sum(0) > 1).mean()), "all_cameras": float(unhidden.all(0).mean())}


def _looks_through(lines: np.ndarray, grid: Grid, margins: np.ndarray) -> np.ndarray:
    """Whether each of (2, 3, ...) lines of sight passes through the grid, widened by (3, 2) margins."""
    box = grid.voxel_bounds + margins * [-1, 1]
    return np.asarray(cross_box(*lines.reshape(2, 3, -1), box).hits).reshape(lines.shape[2:])


def _block_lines(cameras: Sequence[Camera], grid: Grid, image_shape: Sequence[int]) -> np.ndarray:
    """(2, 3, cameras, rows, columns) lines of sight, one per block of pixels."""
    return np.stack([block_lines(camera, grid, image_shape, _BLOCK) for camera in cameras], 2)


def _on_volume(lines: np.ndarray, grid: Grid, shape: Sequence[int]) -> np.ndarray:
    through = _looks_through(lines, grid, np.zeros((3, 2), int))
    return through.repeat(_BLOCK, 1).repeat(_BLOCK, 2)[:, : shape[1], : shape[2]]


def looks_at_volume(cameras: Sequence[Camera], grid: Grid, shape: Sequence[int]) -> np.ndarray:
    """A (cameras, rows, columns) mask of the pixels whose lines of sight pass through the grid."""
    return _on_volume(_block_lines(cameras, grid, shape[1:]), grid, shape)


def surroundings(grid: Grid) -> Grid:
    """A grid that is wide enough for the particles whose images mingle with those of this one's."""
    return grid.widened(np.full((3, 2), _AROUND * grid.counts.max()))


def worst_offset(pairs: Sequence[PairAgreement]) -> float:
    """Pixels between the two cameras that agree least."""
    return max(REACH * (pair.missing > 0) if pair.offset is None else pair.apart for pair in pairs)


def survey_rig(
    frames: Sequence[np.ndarray], cameras: Sequence[Camera], grid: Grid, valid: np.ndarray, solids: Sequence[Solid] = ()
) -> Survey:
    """From one or more frames of (cameras, rows, columns) float32 counts, and a mask that is true on usable pixels."""
    shadows = cast_shadows(solids, cameras, grid, valid.shape[1:])
    coverage = check_coverage(cameras, grid, valid, shadows)
    lit_depth, lines = np.zeros((3, 2), int), _block_lines(cameras, grid, valid.shape[1:])
    cleaner = make_cleaner(frames, valid, _on_volume(lines, grid, valid.shape))
    cleaner = without_fixed_light(cleaner, frames, cameras, surroundings(grid))
    valid, on_volume = cleaner.valid, cleaner.region
    probes = spread_over(len(frames), PROBES)
    counts = dict(zip(probes, in_threads(lambda i: cleaner(frames[i]).spots.min(), probes, cores()), strict=True))
    typical = [i for i, count in counts.items() if count >= 0.7 * np.median([c for c in counts.values() if c] or 0)]
    # Cameras may have moved part-way, or one may be out of step: the calibration is judged where it fits best.
    tried = []
    for index in dict.fromkeys([typical[0], typical[-1], typical[len(typical) // 2]]):
        frame = cleaner(frames[index])
        cleaned = clean_signal(frame.above, frame.levels)
        details, spots = clear_spots(cleaned, frame.levels, on_volume)
        agreement = measure_agreement(details, spots, cameras, grid)
        tried.append((worst_offset(agreement), index, frame, cleaned, details, spots, agreement))
        if tried[-1][0] < _TOLERATED_OFFSET / 2:
            break
    _, index, frame, cleaned, details, spots, agreement = min(tried, key=lambda attempt: attempt[0])
    seeding = measure_seeding(frame.above, valid, on_volume, frame.levels)

    centre = grid.bounds.mean(1)
    axes = np.array(depth_axes(list(cameras), centre))
    for axis in set(axes.tolist()):
        lit_depth[axis] = lit_depth_beyond(details, spots, cameras, grid, axis, np.flatnonzero(axes == axis).tolist())
    directions = abs(np.stack([camera.direction(centre) for camera in cameras]))
    travel = directions * ((grid.counts + lit_depth.sum(1))[axes] / directions[np.arange(len(axes)), axes])[:, None]

    light = np.asarray(block_reduce(cleaned, _BLOCK, jnp.add, 0))
    whole = np.asarray(block_reduce(jnp.asarray(valid), _BLOCK, jnp.logical_and, False))
    inside, near = (_looks_through(lines, grid, lit_depth + room) for room in (0, 4))
    faces = np.eye(6, dtype=int).reshape(6, 3, 2)
    past = [light[_looks_through(lines, grid, lit_depth + 4 + 20 * face) & whole & ~near] for face in faces]
    # A side counts as lit unless some camera looks past it and sees darkness.
    lit_sides = np.reshape([len(seen) < 20 or seen.mean() > 0.1 * light[inside].mean() for seen in past], (3, 2))
    lit_sides[axes] = False
    filled = np.sort([(image[mask] > 0).mean() for image, mask in zip(np.asarray(cleaned), on_volume, strict=True)])
    crowding = float(min(1, filled[1:].prod() * grid.counts[axes].max()))
    if lit_depth.sum() > grid.counts[axes].min() / 2:
        agreement = measure_agreement(details, spots, cameras, grid.widened(lit_depth))
    cleaner, order = replace(cleaner, levels=frame.levels), (index, *(i for i in typical if i != index))
    return Survey(coverage, cleaner, order, seeding, agreement, lit_depth, lit_sides, travel.max(0), crowding, shadows)


def check_agreement(pairs: Sequence[PairAgreement]) -> None:
    """Refuses cameras that plainly do not see the same particles in the same places."""
    lost = [pair for pair in pairs if pair.missing]
    if np.linalg.norm([pair.missing for pair in lost]) > 9:
        raise ReconstructionError(
            f"the cameras disagree: {_name(lost, pairs)} show no particles in common within {REACH} pixels. "
            "Check that each camera has its own images and calibration, from the same instant, and that the volume "
            "holds the particles; then try `aipr selfcal`"
        )
    worst = max((abs(pair.offset or 0) for pair in pairs if pair.apart), default=0)
    if apart := [pair for pair in pairs if pair.apart > _TOLERATED_OFFSET]:
        raise ReconstructionError(
            f"the cameras disagree: {_name(apart, pairs)} see the same particles up to {worst:.1f} pixels apart, "
            "where a reconstruction needs a few tenths. Correct the calibration on these images with `aipr selfcal`"
        )
    if max(pair.apart for pair in pairs) > _TOLERATED_OFFSET / 2:
        log.warning("the cameras are up to %.1f pixels apart: after `aipr selfcal`, fewer particles are lost", worst)


def _name(pairs: Sequence[PairAgreement], among: Sequence[PairAgreement]) -> str:
    names = ", ".join(f"{pair.cameras[0] + 1} and {pair.cameras[1] + 1}" for pair in pairs)
    (camera, count), *_ = collections.Counter(j for pair in pairs for j in pair.cameras).most_common()
    rest = [pair.offset for pair in among if camera not in pair.cameras]
    alone = count == len(pairs) > 1 and all(own is not None and abs(own) < _TOLERATED_OFFSET / 2 for own in rest)
    return f"cameras {names}" + f" (so suspect camera {camera + 1})" * alone
