"""Jets, walls, bodies and specks, on which a plausible wrong field is easy to give."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose

import aipr_jax
from aipr_jax import Flag, Grid, InputError, Particles
from aipr_jax.geometry.solids import Solid
from aipr_jax.geometry.vectors import node_points, vector_grid
from aipr_jax.velocimetry.regression import covariance
from aipr_jax.velocimetry.steering import likelihood_slopes
from aipr_jax.velocimetry.voids import in_voids

flows = SimpleNamespace(**runpy.run_path(str(Path(__file__).with_name("flows.py"))))
GRID = flows.GRID
both = pytest.mark.parametrize("technique", ["tracking", "correlation"])


def measure(technique, frames, grid=GRID, **options):
    if technique == "tracking":
        field = aipr_jax.track_particles(*frames, grid, spacing=8, **options)[0]
    else:
        volumes = (aipr_jax.render_volume(Particles(own, np.ones(len(own))), grid) for own in frames)
        field = aipr_jax.correlate_volumes(*volumes, grid, **options)
    return field, node_points(field.grid), field.flag == Flag.MEASURED


def right_share(field, truth, where):
    error = np.linalg.norm(field.vectors - truth, axis=-1) / np.linalg.norm(truth, axis=-1).clip(1e-9)
    return ((field.flag == Flag.MEASURED) & (error < 0.1))[where].mean()


@pytest.mark.parametrize(
    ("technique", "radius", "speed", "max_shift"),
    [
        ("tracking", 8, 9.5, None),
        ("correlation", 8, 9.5, None),
        ("tracking", 15, 20, 30),
        ("correlation", 15, 20, None),
    ],
)
def test_a_jet_in_still_fluid(technique, radius, speed, max_shift):
    field, nodes, _ = measure(technique, flows.carried(flow := flows.jet(radius, speed)), max_shift=max_shift)
    truth = flow(nodes)
    assert right_share(field, truth, truth[..., 0] > 0.9 * speed) >= 0.8
    assert 0.95 <= np.nansum(field.vectors[..., 0]) / truth[..., 0].sum() <= 1.05
    assert np.nanmedian(abs(field.vectors[truth[..., 0] < 0.01])) < 0.05


def test_a_wide_jet_without_an_edge_to_follow_is_found_by_a_second_vote():
    def flow(p):
        return 17 * (np.hypot(p[..., 1], p[..., 2]) < 18)[..., None] * flows.ALONG

    field, nodes, _ = measure("tracking", flows.carried(flow))
    assert right_share(field, flow(nodes), np.hypot(nodes[..., 1], nodes[..., 2]) < 9) >= 0.8


@both
def test_a_shear_layer(technique):
    field, nodes, _ = measure(technique, flows.carried(flows.shear_layer))
    assert right_share(field, flows.shear_layer(nodes), (abs(nodes[..., 1] - 1) > 4) & (abs(nodes[..., 1]) < 21)) >= 0.8


@both
@pytest.mark.parametrize("name", ["wall", "vortex"])
def test_sigma_grows_with_what_is_not_resolved(technique, name):
    flow, beyond = getattr(flows, name), []
    for seed in range(2):
        field, nodes, measured = measure(technique, flows.carried(flow, seed, fluid=lambda p: p[:, 1] > -48))
        steep = nodes[..., 1] < -32 if name == "wall" else np.hypot(nodes[..., 0], nodes[..., 1]) < 16
        beyond += list((abs(field.vectors - flow(nodes)) > 3 * field.sigma).any(-1)[measured & steep])
        assert measured[steep].mean() > 0.7 and np.nanmedian(field.sigma[steep]) < 0.15 * 8
    assert np.mean(beyond) < 0.05


@both
def test_particles_without_partners_leave_rejected_nodes(technique):
    (first, second), rng = flows.carried(flows.uniform(3, 0, 0)), np.random.default_rng(0)
    stirred = (abs(second[:, :2]) < 18).all(1)
    second[stirred] = rng.uniform(-1, 1, (stirred.sum(), 3)) * [18, 18, 24]
    field, nodes, _ = measure(technique, (first, second))
    assert (field.flag[(abs(nodes[..., :2]) < 13).all(-1)] == Flag.REJECTED).mean() > 0.9
    assert not (field.flag[(abs(nodes[..., :2]) > 34).any(-1)] == Flag.REJECTED).any()
    assert np.nanmax(abs(field.vectors - [3, 0, 0])) < 1


@both
@pytest.mark.parametrize(("count", "on_wall"), [(60, True), (300, False)])
def test_specks_give_no_vectors(technique, count, on_wall):
    specks = flows.scattered(count, np.random.default_rng(1))
    specks[:, 2] = -22 if on_wall else specks[:, 2]
    field, _, measured = measure(technique, flows.carried(flows.uniform(3, 0, 0), specks=specks))
    assert measured.mean() > 0.75 and abs(field.vectors[measured] - [3, 0, 0]).max() < 1
    assert abs(np.nanmean(field.vectors[..., 0]) - 3) < 0.05


def test_specks_that_outnumber_the_particles_are_no_still_fluid_but_still_fluid_is():
    specks = flows.scattered(1500, np.random.default_rng(1))
    for speed in (3, 0):
        field, _, measured = measure("tracking", flows.carried(flows.uniform(speed, 0, 0), specks=specks))
        assert measured.mean() > 0.75 and abs(field.vectors[measured] - [speed, 0, 0]).max() < 0.3


def test_particles_that_leave_are_not_matched_to_those_that_enter():
    first = flows.scattered(700, np.random.default_rng(0))
    second = (first + flows.jet(20, 6)(first) + [60, 0, 0]) % [120, np.inf, np.inf] - [60, 0, 0]
    second[:, 1:] = first[:, 1:]
    _, matches = aipr_jax.track_particles(first, second, GRID)
    assert len(matches.first) > 670 and abs(second[matches.second] - first[matches.first]).max() < 6.01


@both
def test_an_empty_body_is_masked_without_being_named(technique):
    frames = flows.carried(flows.uniform(0, 0, 3), fluid=lambda p: np.hypot(p[:, 0], p[:, 1]) > 16)
    field, nodes, _ = measure(technique, frames)
    r = np.hypot(nodes[..., 0], nodes[..., 1])
    assert (field.flag[r < 16] == Flag.MASKED).all() and np.isfinite(field.vectors[r > 28]).mean() > 0.97


def test_even_seeding_has_hardly_any_voids():
    clouds = (flows.scattered(900, np.random.default_rng(seed)) for seed in range(10))
    assert np.mean([in_voids(cloud, cloud[:0], vector_grid(GRID, 6)) for cloud in clouds]) < 0.005


@both
def test_nothing_is_smoothed_across_a_plate(technique):
    def flow(p):
        return 3 * np.sign(p[..., 1:2] - 1) * flows.ALONG

    field, nodes, measured = measure(
        technique, flows.carried(flow), solids=[Solid.box((-99, 99), (0.9, 1.1), (-99, 99))]
    )
    assert abs(field.vectors - flow(nodes))[measured].max() < 0.5 and measured[:, 5].mean() > 0.5
    assert (field.flag[:, 6] == Flag.MASKED).all() and np.nanmax(abs(aipr_jax.vorticity(field))) < 0.1


def test_the_slopes_that_steer_are_those_of_the_likelihood():
    rng = np.random.default_rng(0)
    (places, values), real = rng.normal(size=(2, 1, 20, 3)), np.ones((1, 20), bool)

    def likelihood(change):
        moved = places @ (np.eye(3) + change[:9].reshape(3, 3)).T
        matrix = covariance(moved, moved)[0] + 0.1 * np.exp(2 * change[9]) * np.eye(20)
        return (
            -10 * np.log(np.trace(values[0].T @ np.linalg.solve(matrix, values[0]))) - np.linalg.slogdet(matrix)[1] / 2
        )

    differences = [(likelihood(step) - likelihood(-step)) / 2e-6 for step in 1e-6 * np.eye(10)]
    assert_allclose(likelihood_slopes(places, values, real, np.array([0.1]))[0], differences, atol=1e-5)


def test_a_volume_thinner_than_the_window():
    with pytest.raises(InputError, match="window"):
        aipr_jax.correlate(*np.zeros((2, *Grid.centred((12, 40, 40)).shape)))
