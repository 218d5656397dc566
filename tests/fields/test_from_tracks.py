"""The default field, from tracks whose flow is known."""

import functools
from dataclasses import replace

import numpy as np
import pytest
from scipy.interpolate import RBFInterpolator

from aipr_jax import Flag, Grid, vorticity
from aipr_jax.fields.from_tracks import field_from_tracks, predict
from aipr_jax.fields.samples import halfway
from aipr_jax.geometry.solids import Solid, within
from aipr_jax.geometry.tracks import Tracks
from aipr_jax.geometry.vectors import node_points, vector_grid
from aipr_jax.tracking.smoothing import choose_smoothing, smooth_tracks

from ..velocimetry import flows as hard
from . import flows

NODES = Grid.from_bounds(*flows.BOUNDS, 0.8)
POINTS = node_points(NODES)
INNER = (abs(POINTS) < flows.BOUNDS[:, 1] - 1).all(-1)
VOXELS = vector_grid(hard.GRID, 8)
FLOWS = {
    "burgers": flows.burgers,
    "poiseuille": flows.poiseuille,
    "sphere": flows.sphere,
    # Fluid that swells and shrinks as it goes.
    "compressible": lambda: flows.Flow(lambda p: 12 * np.sin(0.6 * p + [0, 1, 2]) + [10, 0, 0], None, 0),
}


def rms(vectors):
    return np.sqrt(np.nanmean((vectors**2).sum(-1)))


@pytest.mark.parametrize("name", FLOWS)
def test_closed_forms_come_out_better_than_by_scipy(name):
    flow = FLOWS[name]()
    tracks = smooth_tracks(flows.tracks_through(flow, frames=8))
    made = field_from_tracks(tracks, 3, NODES, solids=flow.solids)
    field, samples, solid = made.field, halfway(tracks, 3), within(flow.solids, POINTS.reshape(-1, 3))
    fluid = INNER & ~solid.reshape(INNER.shape)
    truth, slopes = flow.velocity(POINTS[fluid]), flow.gradient(POINTS[fluid])
    error = rms(field.vectors[fluid] - truth)
    assert np.isfinite(field.vectors[fluid]).mean() > 0.95 and (field.flag.ravel()[solid] == Flag.MASKED).all()
    for kernel in ("thin_plate_spline", "cubic"):
        peer = replace(flow, velocity=RBFInterpolator(samples.places, samples.values, kernel=kernel))
        assert error < rms(peer.velocity(POINTS[fluid]) - truth)
        assert rms(field.gradient[fluid] - slopes) < rms(peer.gradient(POINTS[fluid]) - slopes)
    assert error < 0.02 * rms(truth) and 0.5 < error / rms(field.sigma[fluid]) < 1.6
    # The sphere's radius is only 2.5 particle spacings, so the slopes on its surface are not resolved.
    assert name == "sphere" or rms(field.gradient[fluid] - slopes) < 0.15 * rms(slopes)
    assert not (made.divergence_free and name == "compressible")
    if name == "burgers":
        assert made.divergence_free and abs(np.trace(field.gradient, axis1=3, axis2=4)[fluid]).max() < 1e-6


@functools.cache
def smoothing():
    return choose_smoothing(through(hard.vortex))


def through(flow, times=range(8), fluid=lambda p: np.ones(len(p), bool), specks=(), count=700):
    """As `hard.carried`, but tracks, in frames that are taken at whole `times`."""
    rng, bounds = np.random.default_rng(0), hard.GRID.bounds + np.array([[-90, 15], [-15, 15], [-15, 15]])
    points = rng.uniform(*bounds.T, (int(count * np.ptp(bounds, axis=1).prod() / hard.GRID.voxels), 3))
    points, paths = points[fluid(points)], []
    for _ in range(max(times) + 1):
        paths.append(np.r_[points, np.reshape(specks, (-1, 3))])
        for _ in range(8):
            points = points + flow(points + flow(points) / 16) / 8
    paths = np.array(paths)[list(times)]
    frame, track = np.nonzero(hard.GRID.contains(paths))
    return Tracks(track, frame, 1.0 * frame, paths[frame, track] + rng.normal(0, [0.04, 0.04, 0.08], (len(frame), 3)))


def measure(tracks, frame=3, **options):
    field = field_from_tracks(smooth_tracks(tracks, smoothing()), frame, VOXELS, voxel=1, **options).field
    return field, node_points(VOXELS), field.flag == Flag.MEASURED


def test_a_jets_core_is_kept_even_where_its_tracks_were_lost():
    tracks = through(flow := hard.jet(12, 9.5))
    lost = flow(tracks.position)[:, 0] > 2
    untracked = tracks[lost & np.isin(tracks.frame, [3, 4])]
    for field, nodes, measured in (measure(tracks), measure(tracks[~lost], untracked=untracked)):
        truth = flow(nodes)
        right = measured & (np.linalg.norm(field.vectors - truth, axis=-1) < 0.1 * truth[..., 0])
        assert right[truth[..., 0] > 0.9 * 9.5].mean() >= 0.8
        assert 0.95 <= np.nansum(field.vectors[..., 0]) / truth[..., 0].sum() <= 1.05
        assert np.nanmedian(abs(field.vectors[truth[..., 0] < 0.01])) < 0.05


def test_particles_that_no_track_follows_leave_a_hole():
    tracks = through(hard.uniform(3, 0, 0))
    stirred = (abs(tracks.position[:, :2]) < 18).all(1)
    field, nodes, _ = measure(replace(tracks, track=np.where(stirred, -1 - np.arange(len(tracks)), tracks.track)))
    assert (field.flag[(abs(nodes[..., :2]) < 13).all(-1)] == Flag.REJECTED).mean() > 0.9
    assert not (field.flag[(abs(nodes[..., :2]) > 34).any(-1)] == Flag.REJECTED).any()


@pytest.mark.parametrize("name", ["wall", "vortex"])
def test_sigma_grows_with_what_is_not_resolved(name):
    flow = getattr(hard, name)
    field, nodes, measured = measure(through(flow, fluid=lambda p: p[:, 1] > -48))
    steep = nodes[..., 1] < -32 if name == "wall" else np.hypot(nodes[..., 0], nodes[..., 1]) < 16
    assert measured[steep].mean() > 0.7 and np.nanmedian(field.sigma[steep]) < 0.15 * 8
    assert (abs(field.vectors - flow(nodes)) > 3 * field.sigma).any(-1)[measured & steep].mean() < 0.05


def test_specks_and_wrong_tracks_give_no_vectors_and_an_empty_body_is_masked():
    specks = hard.scattered(200, rng := np.random.default_rng(1))
    specks = specks[np.hypot(*specks[:, 1:].T) > 16]
    tracks = through(hard.uniform(3, 0, 0), fluid=lambda p: np.hypot(*p[:, 1:].T) > 16, specks=specks)
    astray = rng.normal(0, 1, (tracks.track.max() + 1, 3)) * (rng.random((tracks.track.max() + 1, 1)) < 0.02)
    moved = tracks.position + astray[tracks.track] * (tracks.t[:, None] - 3.5) * 2
    field, nodes, measured = measure(replace(tracks, position=moved))
    assert (field.flag[np.hypot(nodes[..., 1], nodes[..., 2]) < 14] == Flag.MASKED).all()
    assert measured.mean() > 0.6 and abs(field.vectors[measured] - [3, 0, 0]).max() < 0.5


def test_thinly_seeded_fluid_is_no_body_where_other_frames_tracks_pass():
    def is_seeded(p):
        return (np.hypot(*p[:, 1:].T) > 18) | (np.arange(len(p)) % 4 == 0)

    field, nodes, _ = measure(through(hard.uniform(8, 0, 0), fluid=is_seeded))
    assert np.isfinite(field.vectors[np.hypot(nodes[..., 1], nodes[..., 2]) < 14]).mean() > 0.7


def test_nothing_is_smoothed_across_a_plate():
    def flow(p):
        return 3 * np.sign(p[..., 1:2] - 1) * hard.ALONG

    field, nodes, measured = measure(through(flow), solids=[Solid.box((-99, 99), (0.9, 1.1), (-99, 99))])
    assert abs(field.vectors - flow(nodes))[measured].max() < 0.2 and measured[:, 5].mean() > 0.5
    assert (field.flag[:, 6] == Flag.MASKED).all() and np.nanmax(abs(vorticity(field))) < 0.1


@pytest.mark.parametrize(("times", "steps"), [((0, 1, 2, 3, 5, 6, 7, 8), 2), ((0, 1, 2, 3, 3, 4, 5, 6), 0)])
def test_a_dropped_or_repeated_frame_is_not_smoothed_into_its_neighbours(times, steps):
    tracks = smooth_tracks(through(hard.uniform(1, 0, 0), times, count=150), smoothing())
    found = [predict(tracks, frame, np.zeros((1, 3)), divergence_free=False, voxel=1)[0, 0] for frame in (2, 3, 4)]
    np.testing.assert_allclose(found, [1, steps, 1], atol=0.04)
