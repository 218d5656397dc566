"""From smoothed tracks to the velocity halfway between two frames."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from aipr_jax.fields.samples import (
    REACH,
    as_measured,
    between,
    evenly_timed,
    halfway,
    links_of,
    time_between,
    with_other_frames,
)
from aipr_jax.geometry.grid import Grid
from aipr_jax.geometry.solids import Solid
from aipr_jax.geometry.tracks import Tracks, join_tracks
from aipr_jax.geometry.vectors import VectorField
from aipr_jax.velocimetry.kriging import check_enough, krige, regress
from aipr_jax.velocimetry.particle_field import Followed, follow, with_bends
from aipr_jax.velocimetry.samples import Samples
from aipr_jax.velocimetry.selection import Choice, choose
from aipr_jax.velocimetry.support import flag_nodes

NODES_APART = 0.5  # particle spacings at most; the smallest eddies that are resolved then span four nodes or more
_VOXELS = 14, 5, 0.04  # in a usual recording: between particles, in a step, and in the error of a smoothed position
_FINEST = 1e-3  # particle spacings, of a voxel that exact tracks are given
_UNSMOOTHED = 2.0  # times the tracks' usual sigma, that of a velocity without one


class TrackField(NamedTuple):
    """The field of one pair of frames, and how it was made."""

    field: VectorField  # velocities, with the gradient of the fitted field
    divergence_free: bool  # whether the flow was taken to be so
    other_frames: bool  # whether the particles of frames before and after were used too
    left_out_error: float  # the rms length by which it misses the velocities of tracks that are left out
    rms_speed: float  # of the tracks
    ends: np.ndarray  # (2, n, 3) where the particles behind it were measured, in the two frames; NaN if they were not


class Carried(NamedTuple):
    """The particles that the fluid carries from one frame to the next."""

    first: Tracks
    second: Tracks
    followed: Followed
    strangers: np.ndarray  # the numbers of the other tracks that span the pair: specks, and those that move alone


def nominal_voxel(tracks: Tracks, frame: int) -> float:
    """The length that stands for a voxel in tracks without images, by their spacing, steps and noise at a pair."""
    samples = halfway(tracks, frame)
    check_enough(len(samples))
    rows = tracks[tracks.frame == frame]
    step = np.sqrt((samples.values**2).sum(1).mean()) * time_between(tracks, frame)
    noise = np.inf if rows.position_sigma is None else np.nanmedian(rows.position_sigma)
    return float(max(np.nanmin(np.divide([samples.spacing, step, noise], _VOXELS)), _FINEST * samples.spacing))


def carried(
    tracks: Tracks,
    frame: int,
    voxel: float,
    solids: Sequence[Solid],
    untracked: Tracks | None = None,
    max_shift: float | None = None,
) -> Carried:
    """With the arguments of `field_from_tracks`."""
    rows = tracks[(tracks.frame == frame) | (tracks.frame == frame + 1)]
    if untracked is not None:
        numbers = tracks.track.min(initial=0) - 1 - np.arange(len(untracked))
        rows = join_tracks([rows, replace(untracked, track=numbers, measured=untracked.position)])
    first, second = (rows[rows.frame == frame + later] for later in (0, 1))
    links, unit = links_of(first, second), Grid.centred((1, 1, 1), voxel)
    followed = follow(first.position, second.position, unit, max_shift, solids, links, complete=untracked is not None)
    starts, ends = first[followed.matches.first], second[followed.matches.second]
    if not (is_track := starts.track == ends.track).all() and starts.velocity is not None:  # they were matched here
        starts = replace(starts, velocity=np.where(is_track[:, None], starts.velocity, np.nan))
    return Carried(starts, ends, followed, np.setdiff1d(first.track[links.first], starts.track))


def _with_known_sigma(samples: Samples) -> Samples:
    if samples.sigma is None or not (known := np.isfinite(samples.sigma).all(1)).any():
        return replace(samples, sigma=None)
    usual = _UNSMOOTHED * np.median(samples.sigma[known], 0)
    return replace(samples, sigma=np.where(known[:, None], samples.sigma, usual))


def _fit(
    tracks: Tracks,
    frame: int,
    voxel: float | None,
    divergence_free: bool | None,
    solids: Sequence[Solid],
    untracked: Tracks | None = None,
    max_shift: float | None = None,
) -> tuple[Choice, Carried]:
    pairs, is_smeared = evenly_timed(tracks, frame)
    voxel, tracks = voxel or nominal_voxel(tracks, frame), as_measured(tracks) if is_smeared else tracks
    moved = carried(tracks, frame, voxel, solids, untracked, max_shift)
    instant = _with_known_sigma(between(moved.first, moved.second))
    longer = with_other_frames(instant, tracks, frame, pairs, moved.strangers, voxel, solids)
    return choose([instant, *map(_with_known_sigma, longer)], divergence_free, solids), moved


def field_from_tracks(
    tracks: Tracks,
    frame: int,
    nodes: Grid,
    *,
    divergence_free: bool | None = None,
    solids: Sequence[Solid] = (),
    voxel: float | None = None,
    untracked: Tracks | None = None,
    max_shift: float | None = None,
) -> TrackField:
    """The velocity halfway from `frame` to the next, in the tracks' units.

    Args:
        tracks: smoothed ones. Up to 12 frames before and after are used, if tracks left out are then better predicted.
        frame: the first of the two.
        nodes: where vectors are wanted. Those in solids, in empty regions and in holes get none.
        divergence_free: whether the flow is; by default, as tracks left out are better predicted.
        solids: across which nothing is smoothed.
        voxel: the length of one, by which specks and outliers are told; by default from the tracks' noise and spacing.
        untracked: the two frames' other particles. If given, pairs are matched where tracks were lost.
        max_shift: voxels, the limit of that matching.
    """
    choice, moved = _fit(tracks, frame, voxel, divergence_free, solids, untracked, max_shift)
    others = (abs(tracks.frame - frame - 0.5) < REACH + 1) & ~np.isin(tracks.track, moved.strangers)
    others &= np.isfinite(tracks.position if tracks.acceleration is None else tracks.acceleration).all(1)
    passed = KDTree(tracks.position[others], balanced_tree=False)
    flag = flag_nodes(moved.followed.paths, moved.followed.strays, moved.followed.lost, nodes, solids, passed)
    field, acceleration = regress(choice, nodes, flag, solids), moved.first.acceleration
    if acceleration is None or np.isnan(acceleration).mean() > 0.5:
        dt = float(np.median(moved.second.t - moved.first.t))
        field = with_bends(field.per_second(1 / dt)).per_second(dt)
    ends = np.stack([own.position if own.measured is None else own.measured for own in moved[:2]])
    speed = float(np.sqrt((choice.samples.values**2).sum(1).mean()))
    return TrackField(field, choice.model.freedom == 0, choice.samples.age is not None, choice.error, speed, ends)


def predict(
    tracks: Tracks,
    frame: int,
    places: np.ndarray,
    *,
    divergence_free: bool | None = None,
    solids: Sequence[Solid] = (),
    voxel: float | None = None,
) -> np.ndarray:
    """(n, 3) the velocity that `field_from_tracks` would give at any (n, 3) places."""
    return krige(_fit(tracks, frame, voxel, divergence_free, solids)[0], places, solids)[0]
