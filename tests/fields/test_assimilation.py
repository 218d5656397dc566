"""The assimilation as a whole, on closed forms. Most tests share one small cloud, and so one compilation."""

import functools
from dataclasses import replace

import numpy as np
import pytest
from scipy.interpolate import RBFInterpolator

from aipr_jax.errors import InputError
from aipr_jax.fields.assimilation import tiles
from aipr_jax.fields.assimilation.windows import assimilate, obstacle, window_frames
from aipr_jax.fields.samples import halfway
from aipr_jax.geometry.grid import Grid
from aipr_jax.geometry.solids import Solid, within
from aipr_jax.tracking.smoothing import smooth_tracks

from . import flows

SMALL = Grid.from_bounds((-3.5, 3.5), (-3, 3), (-2.5, 2.5), 0.5)
WATER = 1000 * 1e-6  # kg/m³ × (m/mm)², which gives pascals


def scipy_field(tracks, frame, places):
    samples = halfway(tracks, frame)
    return RBFInterpolator(samples.places, samples.values, kernel="cubic", smoothing=1e-3)(places)


def tracks_in(flow, nodes=SMALL, frames=6, **options):
    tracks = flows.tracks_through(flow, frames, **options)
    return smooth_tracks(tracks[nodes.contains(tracks.position)])


def middle(tracks, viscosity, nodes=SMALL, plain=scipy_field, **options):
    return next(assimilate(tracks, nodes, [tracks.t.max() / 2], viscosity=viscosity, plain=plain, **options))


def rms(values):
    return np.sqrt(np.nanmean(values**2))


def pressure_error(result, flow, nodes=SMALL, density=1.0):
    true = density * flow.pressure(flows.node_points(nodes))
    return np.nanstd(result.pressure - true) / true[np.isfinite(result.pressure)].std()


def layers(points):
    """Two cells of unlike size, which only a force could keep as they are."""
    x, y, _ = np.moveaxis(points, -1, 0)
    return 15 * np.stack([np.sin(0.4 * y), np.sin(0.9 * x), 0 * x], -1)


@functools.cache
def vortex_tracks():
    return tracks_in(flows.burgers())


@functools.cache
def vortex():
    """With one track in thirty false."""
    tracks, rng = vortex_tracks(), np.random.default_rng(0)
    false = rng.normal(size=(tracks.track.max() + 1, 3)) * 10 * (rng.random((tracks.track.max() + 1, 1)) < 1 / 30)
    tracks = replace(tracks, velocity=tracks.velocity + false[tracks.track])
    return middle(tracks, flows.burgers().viscosity, density=WATER)


def test_a_vortex_has_its_low_pressure_in_pascals_despite_false_tracks():
    assert vortex().verdict.doubt == ""
    assert np.isfinite(vortex().pressure).mean() > 0.95
    assert pressure_error(vortex(), flows.burgers(), density=WATER) < 0.05
    assert abs(np.nanmean(vortex().pressure)) < 1e-6


def test_its_velocity_and_gradient_are_as_good_as_their_sigmas_say():
    flow, points, result = flows.burgers(), flows.node_points(SMALL), vortex()
    miss, turn = result.velocity - flow.velocity(points), result.gradient - flow.gradient(points)
    assert rms(miss) < 0.01 * rms(flow.velocity(points))
    assert rms(turn) < 0.05 * rms(flow.gradient(points))
    assert 0.4 < rms(miss) / rms(result.velocity_sigma) < 2
    assert 0.4 < rms((turn - turn.mT)[..., [2, 0, 1], [1, 2, 0]]) / rms(result.vorticity_sigma) < 2
    assert 0.3 < np.nanstd(result.pressure - WATER * flow.pressure(points)) / rms(result.pressure_sigma) < 2
    assert result.verdict.error < result.verdict.plain_error


def test_another_force_withholds_the_pressure_and_spares_the_velocity():
    flow = replace(flows.burgers(), velocity=layers)
    result = middle(tracks_in(flow), 0.1)
    assert result.verdict.doubt.startswith("no pressure") and "buoyancy" in result.verdict.doubt
    assert np.isnan(result.pressure).all()
    assert np.isnan(result.velocity).all() or result.verdict.error <= result.verdict.plain_error


@pytest.mark.long
@pytest.mark.parametrize("viscosity, clock", [(5, 1), (1, 3)], ids=["viscosity", "dt"])
def test_a_wrong_viscosity_or_time_step_is_named(viscosity, clock):
    flow = flows.burgers(strain=6)
    tracks = flows.tracks_through(flow)
    result = middle(smooth_tracks(replace(tracks, t=clock * tracks.t)), viscosity * flow.viscosity, flows.NODES)
    assert "viscosity" in result.verdict.doubt and "time step" in result.verdict.doubt
    assert result.verdict.viscosity == pytest.approx(flow.viscosity / clock, rel=0.2)
    assert np.isnan(result.pressure).all() and np.isfinite(result.velocity).mean() > 0.95


@pytest.mark.long
@pytest.mark.parametrize("gap", [4.5, np.inf], ids=["Poiseuille", "uniform"])
def test_a_better_plain_field_stands_and_exact_tracks_keep_their_pressure(gap):
    flow = flows.poiseuille()
    flow = replace(flow, velocity=lambda p: 30 * (1 - (p[..., 2:] / gap) ** 2) * np.array([1.0, 0, 0]))
    result = middle(tracks_in(flow, noise=0), flow.viscosity, plain=lambda _, __, places: flow.velocity(places))
    assert not result.verdict.doubt.startswith("no pressure")
    assert result.verdict.error < 1e-6 or np.isnan(result.velocity).all()
    true = flow.pressure(flows.node_points(SMALL))
    assert np.nanstd(result.pressure - true * (gap < np.inf)) < 0.05 * true.std()


@pytest.mark.long
@pytest.mark.parametrize(
    "make, is_named", [(flows.burgers, True), (flows.poiseuille, True), (flows.poiseuille, False), (flows.sphere, True)]
)
def test_closed_forms(make, is_named):
    flow = make()
    result = middle(tracks_in(flow, flows.NODES, 12), flow.viscosity, flows.NODES, solids=flow.solids * is_named)
    solid = within(flow.solids, flows.node_points().reshape(-1, 3)).reshape(flows.NODES.shape)
    assert result.verdict.doubt == ""
    assert np.isfinite(result.pressure[~solid]).mean() > 0.95
    assert not is_named or np.isnan(result.pressure[solid]).all()
    assert pressure_error(replace(result, pressure=np.where(solid, np.nan, result.pressure)), flow, flows.NODES) < 0.05


@pytest.mark.long
def test_tiles_leave_no_seam_and_a_void_gets_no_field(monkeypatch):
    monkeypatch.setattr(tiles, "_LONGEST", 26)
    flow, nodes = flows.burgers(), Grid.from_bounds((-6, 6), (-5.5, 5.5), (-3, 3), 0.5)
    tracks, points = tracks_in(flow, nodes), flows.node_points(nodes)
    result = middle(tracks[~(tracks.position[:, :2] > 2).all(1)], flow.viscosity, nodes)
    assert np.isnan(result.pressure[(points[..., :2] > 3.5).all(-1)]).all()
    assert pressure_error(result, flow, nodes) < 0.05
    for axis in range(3):
        jumps = np.diff(result.pressure - flow.pressure(points), axis=axis)
        assert np.nanquantile(abs(jumps), 0.99) < 0.05 * flow.pressure(points).std()


@pytest.mark.long
def test_nothing_is_given_beside_a_thin_plate():
    plate = Solid.box((-9, 9), (-9, 9), (0.49, 0.51))
    flow = replace(
        flows.burgers(), velocity=lambda p: np.sign(p[..., 2:] - 0.5) * flows.burgers(strain=1e-9).velocity(p)
    )
    result, z = middle(tracks_in(flow, flows.NODES), 0, flows.NODES, solids=[plate]), flows.NODES.coordinates(2)
    assert np.isnan(result.velocity[abs(z - 0.5) < 1]).all()
    assert np.isnan(result.pressure[z > -0.5]).all()
    assert not np.nanmax(abs(result.velocity - flow.velocity(flows.node_points())), initial=0) > 3


def test_nodes_away_from_the_tracks_get_nothing():
    result = middle(vortex_tracks(), 1.0, replace(SMALL, origin=(40.0, 0.0, 0.0)))
    assert "too few" in result.verdict.doubt and np.isnan(result.velocity).all()


@pytest.mark.parametrize(
    "spoil, words",
    [
        (lambda tracks: smooth_tracks(tracks[tracks.frame < 2]), "double frames"),
        (lambda tracks: tracks[tracks.frame < 3], "4 frames or more"),
        (lambda tracks: tracks[tracks.track % 50 == 0], "at least 30"),
        (lambda tracks: replace(tracks, t=tracks.t + 0.002 * (tracks.frame > 2)), "evenly spaced"),
        (lambda tracks: replace(tracks, position=tracks.position * [1, 1, 0.02]), "thick"),
    ],
)
def test_tracks_that_support_no_pressure_are_refused_with_the_reason(spoil, words):
    tracks = spoil(vortex_tracks())
    assert words in obstacle(tracks)
    with pytest.raises(InputError, match=words):
        assimilate(tracks, SMALL, [0.005], viscosity=1, plain=scipy_field)


@pytest.mark.parametrize("times, viscosity, words", [([0.2], 1, "outside"), ([0.005], -1, "viscosity")])
def test_bad_arguments_are_refused_before_any_fit(times, viscosity, words):
    with pytest.raises(InputError, match=words):
        assimilate(vortex_tracks(), SMALL, times, viscosity=viscosity, plain=scipy_field)


@pytest.mark.parametrize("recorded", [range(3, 9), range(12), range(5, 18), range(100, 173)])
def test_each_pair_lies_well_inside_its_window(recorded):
    windows = [window_frames(frame, recorded) for frame in recorded[:-1]]
    for frame, window in zip(recorded, windows, strict=False):
        assert len(window) == min(12, len(recorded)) and set(window) <= set(recorded)
        assert max(frame - 2, recorded[0]) in window and min(frame + 3, recorded[-1]) in window
    assert len(set(windows)) <= len(recorded) / 7 + 1
