"""What one frame tells about a rig: levels, whether the cameras agree, and where else there are particles."""

import collections
import logging
from collections.abc import Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np

from aipr_jax.calibration.agreement import REACH, PairAgreement, detail, lit_depth_beyond, measure_agreement
from aipr_jax.errors import InputError, NoParticlesError, ReconstructionError
from aipr_jax.geometry.camera import Camera
from aipr_jax.geometry.grid import Grid
from aipr_jax.geometry.rays import depth_axes, sees
from aipr_jax.geometry.sightlines import cross_box, lines_in_grid
from aipr_jax.imaging.filters import block_reduce
from aipr_jax.imaging.levels import Levels, clean_images, measure_levels, spot_mask
from aipr_jax.imaging.spot_statistics import SpotStatistics, measure_spots

log = logging.getLogger(__name__)

_BLOCK = 4  # pixels per line of sight that is traced
_TOLERATED_OFFSET = 1.0  # pixels


@dataclass(frozen=True)
class Survey:
    valid: np.ndarray  # (cameras, rows, columns)
    on_volume: np.ndarray  # the valid pixels that look through the grid
    levels: Levels
    spots: SpotStatistics
    agreement: list[PairAgreement]
    lit_depth: np.ndarray  # (3, 2) voxels of particles beyond the faces that cameras look through
    lit_sides: np.ndarray  # (3, 2) whether particles go on beyond the other faces
    side_reach: np.ndarray  # (3,) voxels by which a line of sight can move sideways within the lit depth
    crowding: float  # chance that a line of sight meets light in all other cameras by accident

    def margins(self, share_of_reach: float) -> np.ndarray:
        """(3, 2) voxels to add to the grid, so that outside light has somewhere to go."""
        return self.lit_depth + self.lit_sides * np.ceil(share_of_reach * self.side_reach[:, None]).astype(int)


def check_coverage(cameras: Sequence[Camera], grid: Grid, valid: np.ndarray) -> dict[str, float]:
    """The shares of the volume that two, and all, cameras see. Refuses a volume that one of them misses."""
    seen = np.stack([sees(camera, mask, grid.lattice(24)) for camera, mask in zip(cameras, valid, strict=True)])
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
    return {"two_cameras": float((seen.sum(0) > 1).mean()), "all_cameras": float(seen.all(0).mean())}


def without_dividers(images: np.ndarray, valid: np.ndarray) -> np.ndarray:
    """`valid` without the solid white rows and columns that are drawn between the views of an image splitter."""
    top = np.where(valid, images, -np.inf).max((1, 2), keepdims=True)
    white = ~valid | (images == top)
    return valid & ~white.all(1, keepdims=True) & ~white.all(2, keepdims=True)


def _looks_through(lines: np.ndarray, grid: Grid, margins: np.ndarray) -> np.ndarray:
    """Whether each of (2, 3, ...) lines of sight passes through the grid, widened by (3, 2) margins."""
    box = grid.voxel_bounds + margins * [-1, 1]
    return np.asarray(cross_box(*lines.reshape(2, 3, -1), box).hits).reshape(lines.shape[2:])


def _block_lines(cameras: Sequence[Camera], grid: Grid, image_shape: Sequence[int]) -> np.ndarray:
    """(2, 3, cameras, rows, columns) lines of sight, one per block of pixels."""
    blocks = [-(-side // _BLOCK) for side in image_shape]
    pixels = _BLOCK * np.indices(blocks).reshape(2, -1)[::-1].T + (_BLOCK - 1) / 2
    return np.stack([lines_in_grid(c, pixels, grid)[..., : len(pixels)].reshape(2, 3, *blocks) for c in cameras], 2)


def survey_rig(images: np.ndarray, cameras: Sequence[Camera], grid: Grid, valid: np.ndarray) -> Survey:
    """From one frame of (cameras, rows, columns) counts, and a mask of that shape, true on usable pixels."""
    valid = without_dividers(images, valid)
    rows, columns = valid.shape[1:]
    lit_depth = np.zeros((3, 2), int)
    lines = _block_lines(cameras, grid, (rows, columns))
    on_volume = _looks_through(lines, grid, lit_depth).repeat(_BLOCK, 1).repeat(_BLOCK, 2)[:, :rows, :columns] & valid
    levels = measure_levels(images, valid, on_volume)
    if not levels.peak.all():
        raise NoParticlesError(
            f"the image of camera {levels.peak.argmin() + 1} is blank: it shows no particles in the volume"
        )
    statistics = measure_spots(images, valid, on_volume, levels)
    cleaned = clean_images(images, valid, levels)
    bright = np.asarray(spot_mask(cleaned, levels.noise / levels.peak)) & on_volume & (np.asarray(cleaned) > 0.4)
    spots, details = [np.argwhere(mask)[:, ::-1] for mask in bright], np.asarray(detail(cleaned))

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
    agreement = measure_agreement(details, spots, cameras, grid.widened(lit_depth))
    return Survey(valid, on_volume, levels, statistics, agreement, lit_depth, lit_sides, travel.max(0), crowding)


def check_agreement(pairs: Sequence[PairAgreement]) -> None:
    """Refuses cameras that plainly do not see the same particles in the same places."""
    lost = [pair for pair in pairs if pair.missing]
    if np.linalg.norm([pair.missing for pair in lost]) > 9:
        raise ReconstructionError(
            f"the cameras disagree: {_name(lost)} show no particles in common within {REACH} pixels. Check that each "
            "camera has its own images and calibration, from the same instant, and that the volume holds the "
            "particles; then try `aipr selfcal`"
        )
    offsets = {pair: abs(pair.offset) for pair in pairs if pair.offset is not None}
    worst = max(offsets.values(), default=0)
    if apart := [pair for pair, offset in offsets.items() if offset > _TOLERATED_OFFSET]:
        raise ReconstructionError(
            f"the cameras disagree: {_name(apart)} see the same particles up to {worst:.1f} pixels apart, where a "
            "reconstruction needs a few tenths. Correct the calibration on these images with `aipr selfcal`"
        )
    if worst > _TOLERATED_OFFSET / 2:
        log.warning("the cameras are up to %.1f pixels apart: after `aipr selfcal`, fewer particles are lost", worst)


def _name(pairs: Sequence[PairAgreement]) -> str:
    names = ", ".join(f"{pair.cameras[0] + 1} and {pair.cameras[1] + 1}" for pair in pairs)
    (camera, count), *_ = collections.Counter(j for pair in pairs for j in pair.cameras).most_common()
    return f"cameras {names}" + (f" (so suspect camera {camera + 1})" if count == len(pairs) > 1 else "")
