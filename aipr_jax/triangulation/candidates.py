"""Every set of blobs, one a camera at most, whose lines of sight nearly meet. Lengths are in units of about a pixel."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from scipy.spatial import KDTree

from aipr_jax.geometry.camera import Camera, stack_cameras
from aipr_jax.geometry.epipolar import epipolar_pairs
from aipr_jax.geometry.grid import Grid
from aipr_jax.geometry.shadows import Shadows
from aipr_jax.geometry.sightlines import LINES_PER_CALL
from aipr_jax.imaging.blobs import ImageBlobs

_GATE = 3.5  # standard deviations within which blobs are tried together
_LEAST_SINE = 0.1  # of the angle between two cameras that can place a particle in depth
_GLIMMER = 0.15  # of a particle's height: with this much light at its place, it may be dim there, or hidden


@dataclass(frozen=True)
class Rig:
    cameras: Sequence[Camera]  # taking the indices of `box`
    box: Grid  # where particles may lie
    valid: np.ndarray  # (cameras, rows, columns)
    shadows: Shadows | None = None

    @property
    def pairs(self) -> list[tuple[int, int]]:
        """The cameras that look from well apart."""
        sight = [camera.direction(self.box.bounds.mean(1)) for camera in self.cameras]
        sines = {
            (i, j): float(np.linalg.norm(np.cross(sight[i], sight[j])))
            for i, j in itertools.combinations(range(len(sight)), 2)
        }
        return [pair for pair, sine in sines.items() if sine >= min(_LEAST_SINE, max(sines.values()))]


class Candidates(NamedTuple):
    """Arrays are (n, cameras, ...) unless noted."""

    blob: np.ndarray  # its place among all cameras' blobs, one camera after another; −1 for none
    point: np.ndarray  # (n, 3) near which the lines meet
    pixel: np.ndarray  # (..., 2) of that point
    slope: np.ndarray  # (..., 2, 3) pixels per unit
    in_view: np.ndarray
    light: np.ndarray  # the smoothed image at the pixel
    noise: np.ndarray

    def take(self, which: np.ndarray) -> "Candidates":
        return Candidates(*(array[which] for array in self))


@jax.jit
def _linearise(cameras: Camera, points: Array) -> tuple[Array, Array]:
    pixel, slope = jax.vmap(Camera.linearise, (0, None))(cameras, points.T)
    return pixel.transpose(2, 0, 1), slope.transpose(3, 0, 1, 2)


@jax.jit
def _project(cameras: Camera, points: Array) -> Array:
    return jax.vmap(lambda camera: camera.column_row(*points.T))(cameras).transpose(2, 0, 1)


def _chunks(points: np.ndarray) -> np.ndarray:
    spare = -len(points) % LINES_PER_CALL if len(points) else LINES_PER_CALL
    return np.pad(points.astype(np.float32), ((0, spare), (0, 0))).reshape(-1, LINES_PER_CALL, 3)


def _read(views: Sequence[ImageBlobs], valid: np.ndarray, pixel: np.ndarray) -> list[np.ndarray]:
    """`in_view`, `light` and `noise` at (n, cameras, 2) pixels."""
    column, row = np.moveaxis(np.rint(np.nan_to_num(pixel).clip(-1, 1e6)).astype(np.intp), -1, 0)
    inside = (column >= 0) & (row >= 0) & (column < valid.shape[2]) & (row < valid.shape[1])
    flat = np.where(inside, row * valid.shape[2] + column, 0)
    seen, light, noise = (
        np.stack([image.ravel()[at] for image, at in zip(images, flat.T, strict=True)], 1)
        for images in (valid, [view.smooth for view in views], [view.noise for view in views])
    )
    return [inside & seen, light, noise]


def find_candidates(views: Sequence[ImageBlobs], errors: np.ndarray, rig: Rig) -> Candidates:
    """`errors` are the (blobs, 2, 2) covariances of all blobs' centres, one camera after another.

    Each pair of blobs on one another's epipolar lines is joined by the nearest blob of each further camera. Any of
    those may be there by chance, so the sets that lack one are candidates as well.
    """
    centres = [view.blobs.centre for view in views]
    first = np.cumsum([0, *map(len, centres)])
    height = np.concatenate([view.blobs.height for view in views])
    variance = np.trace(errors, axis1=1, axis2=2) / 2
    reach = _GATE * np.sqrt(2 * np.quantile(variance, 0.85))
    found, chosen = [], []
    for i, j in rig.pairs:
        points, pair, miss, normal = epipolar_pairs(
            [rig.cameras[i], rig.cameras[j]], [centres[i], centres[j]], rig.box, reach
        )
        pair = pair + first[[i, j]]
        across = np.einsum("na,nab,nb->n", normal, errors[pair[:, 1]], normal) + variance[pair[:, 0]]
        close = miss**2 < _GATE**2 * across
        found.append(points[close])
        chosen.append(np.full((close.sum(), len(views)), -1))
        chosen[-1][:, [i, j]] = pair[close]
    points, blob, stacked = np.concatenate(found), np.concatenate(chosen), stack_cameras(rig.cameras)
    pixel = np.concatenate([_project(stacked, chunk) for chunk in _chunks(points)])[: len(points)]
    in_view, light, noise = _read(views, rig.valid, pixel)
    if rig.shadows is not None:
        behind = rig.shadows.hide(np.arange(len(views)), points.T[..., None], pixel[..., 0], pixel[..., 1])
        possible, arrays = ~(behind & (blob >= 0)).any(1), (points, blob, pixel, in_view & ~behind, light, noise)
        points, blob, pixel, in_view, light, noise = (array[possible] for array in arrays)
    paired, dimmer = blob >= 0, np.where(blob >= 0, height[blob], np.inf).min(1, keepdims=True)
    pair_variance = (variance[blob] * paired).sum(1)
    hidden = paired | ~in_view | (light > _GLIMMER * dimmer)
    # Two lines of sight that no third camera checks count only if they seldom meet by chance.
    checked = (in_view.sum(1) > 2) | (len(points) < 2 * first[-1]) | (len(views) == 2)
    alone = np.flatnonzero(hidden.all(1) & checked)
    sets, source = [blob[alone]], [alone]
    for j, own in enumerate(centres):
        asked = np.flatnonzero(in_view[:, j] & ~paired[:, j])
        distance, nearest = KDTree(own).query(pixel[asked, j], distance_upper_bound=1.5 * reach)
        asked, distance, nearest = (a[np.isfinite(distance)] for a in (asked, distance, nearest + first[j]))
        close = distance**2 < _GATE**2 * (variance[nearest] + pair_variance[asked])
        blob[asked[close], j] = nearest[close]
    count = (blob >= 0).sum(1)
    source.append(np.flatnonzero(count > 2))
    sets.append(blob[source[-1]])
    for j in range(len(views)):
        source.append(np.flatnonzero((count > 3) & (blob[:, j] >= 0) & ~paired[:, j]))
        sets.append(np.where(np.arange(len(views)) == j, -1, blob[source[-1]]))
    blob = np.concatenate(sets)
    _, once = np.unique(blob @ np.random.default_rng(0).integers(2**62, size=len(views)), return_index=True)
    rows = np.concatenate(source)[once]
    slope = np.concatenate([_linearise(stacked, chunk)[1] for chunk in _chunks(points[rows])])[: len(rows)]
    return Candidates(blob[once], points[rows], pixel[rows], slope, in_view[rows], light[rows], noise[rows])
