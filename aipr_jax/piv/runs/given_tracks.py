"""What anyone's tracks need before they give fields: pairs of frames, smoothing, and a grid."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from aipr_jax.errors import InputError
from aipr_jax.fields.from_tracks import NODES_APART, nominal_voxel
from aipr_jax.geometry.grid import Grid
from aipr_jax.geometry.tracks import Tracks
from aipr_jax.geometry.vectors import check_vector_count
from aipr_jax.tracking.smoothing import Smoothing, choose_smoothing, smooth_tracks
from aipr_jax.velocimetry.neighbours import NEIGHBOURS, particle_spacing

log = logging.getLogger(__name__)

_PART_ROWS, _MARGIN = 2**19, 24  # that are smoothed at once, with so many further frames on either side
_SAMPLE_ROWS = 200_000  # from which the bounds are found
_STRAYS = 1e-3  # share of the rows that may lie far outside them, on each side
_MOST_NODES = 64  # for each particle, where the particles fill little of their bounds
_JUMP = 0.75, 4  # of the volume's side, and usual steps: a step that exceeds both is no motion
_FLAT = 0.25  # particle spacings of thickness, below which tracks lie in a plane


def _two_digits(value: float) -> float:
    return float(f"{value:.2g}")


def _cut_at_jumps(tracks: Tracks) -> Tracks:
    """A track goes on under a new number where it jumps across the volume, as at a simulation's periodic faces."""
    order = np.argsort(tracks.track, kind="stable")
    goes_on, jumps = np.diff(tracks.track[order]) == 0, np.zeros(max(len(tracks) - 1, 0), bool)
    if tracks.velocity is not None or not goes_on.any():
        return tracks
    for along in tracks.position.T:
        steps = abs(np.diff(along[order]))
        jumps |= goes_on & (steps > max(_JUMP[0] * np.ptp(along), _JUMP[1] * np.median(steps[goes_on])))
    if not jumps.any():
        return tracks
    log.warning("tracks jump across the volume %d times, as at periodic faces. They are cut there", jumps.sum())
    cuts, track = np.r_[0, jumps.cumsum()], tracks.track.copy()
    is_later = cuts > np.maximum.accumulate(np.where(np.r_[True, ~goes_on], cuts, 0))
    track[order[is_later]] = track.max() + cuts[is_later]
    return replace(tracks, track=track)


class GivenTracks:
    """Tracks in order of frame. Frame numbers are `step` apart, and `pairs` lists those that tracks go on from."""

    def __init__(self, tracks: Tracks) -> None:
        if len(tracks) and (first := tracks.frame[0]) < 0:
            log.warning("the frames start at %d, and are numbered from 0 here; their times stay", first)
            tracks = replace(tracks, frame=tracks.frame - first)
        tracks = _cut_at_jumps(tracks)
        self.tracks, self.step = tracks, int(np.gcd.reduce(np.diff(np.unique(tracks.frame)))) or 1
        order = np.argsort(tracks.track, kind="stable")
        linked = (np.diff(tracks.track[order]) == 0) & (np.diff(tracks.frame[order]) == self.step)
        self._starts = np.sort(order[:-1][linked])  # the rows that a link starts from
        firsts, links = np.unique(tracks.frame[self._starts], return_counts=True)
        if links.max(initial=0) <= NEIGHBOURS:
            raise InputError(
                f"at most {links.max(initial=0)} tracks go from one frame to the next, and a field needs "
                f"{NEIGHBOURS + 1}. `aipr statistics` gives the mean flow of such sparse tracks"
            )
        self.pairs: list[int] = firsts.tolist()
        self.is_double = len(firsts) > 1 and not np.isin(firsts + self.step, firsts).any()
        by_size = np.argsort(links, kind="stable")
        self._usual = int(firsts[by_size[np.searchsorted(links[by_size].cumsum(), links.sum() / 2)]])

    @cached_property
    def _smoothing(self) -> Smoothing:
        return choose_smoothing(self.tracks)

    def _smoothed(self, start: int, stop: int) -> Tracks:
        """The rows of the frames from `start` up to `stop`. Our own tracks are smoothed already."""
        margin = _MARGIN * self.step
        own = self.tracks[slice(*np.searchsorted(self.tracks.frame, [start - margin, stop + margin]))]
        own = smooth_tracks(own, self._smoothing) if own.velocity is None else own
        return own[(own.frame >= start) & (own.frame < stop)]

    def smoothed_parts(self) -> Iterator[Tracks]:
        frames, counts = np.unique(self.tracks.frame, return_counts=True)
        starts = frames[:: max(_MARGIN, _PART_ROWS // counts.max())].tolist()
        return map(self._smoothed, starts, [*starts[1:], frames[-1] + 1])

    def voxel(self) -> float:
        """`nominal_voxel` of a usual pair."""
        pair = self._smoothed(self._usual, self._usual + 2 * self.step)
        return _two_digits(nominal_voxel(replace(pair, frame=pair.frame // self.step), self._usual // self.step))

    def nodes(self, bounds: Sequence[float] | None, spacing: float | None) -> Grid:
        """Within (6,) `bounds`, by default around the tracks, and by default as fine as a usual frame resolves."""
        usual = self.tracks.position[self._starts[self.tracks.frame[self._starts] == self._usual]]
        points = self.tracks.position[self._starts[:: 1 + len(self._starts) // _SAMPLE_ROWS]]
        apart, (low, high) = particle_spacing(usual), np.quantile(points, [_STRAYS, 1 - _STRAYS], 0)
        if not np.sqrt(abs(np.linalg.eigvalsh(np.cov(usual.T))[0]) * 12) > _FLAT * apart > 0:
            raise InputError("the tracks lie in one plane, or on one another, and a field needs them to fill a volume")
        points = points[((points > low - apart) & (points < high + apart)).all(1)]
        box = np.c_[points.min(0), points.max(0)] if bounds is None else np.reshape(bounds, (3, 2))
        if not ((points > box[:, 0]) & (points < box[:, 1])).all(1).any():
            spans = ", ".join(f"{axis} = {a:.4g} to {b:.4g}" for axis, a, b in zip("xyz", low, high, strict=True))
            raise InputError(f"no track lies within --bounds, which are X0 X1 Y0 Y1 Z0 Z1; they span {spans}")
        extent = np.ptp(box, axis=1)
        finest = max(NODES_APART * apart, np.cbrt(extent.prod() / (_MOST_NODES * len(usual))))
        nodes = Grid.from_bounds(box[0], box[1], box[2], spacing or _two_digits(min(finest, extent.min() / 2)))
        check_vector_count(nodes.voxels, f"{nodes.voxel_size:g}")
        return nodes
