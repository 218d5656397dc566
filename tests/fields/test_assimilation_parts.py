"""The assimilation's parts, against closed forms."""

import jax
import numpy as np
import pytest

from aipr_jax.fields.assimilation.basis import axis_of, polynomials
from aipr_jax.fields.assimilation.coverage import beside_thin_solids
from aipr_jax.fields.assimilation.objective import _along
from aipr_jax.fields.assimilation.pressure import integrate, largest_piece
from aipr_jax.fields.assimilation.spectrum import choose_drift
from aipr_jax.fields.assimilation.tiles import lay_tiles
from aipr_jax.geometry.grid import Grid
from aipr_jax.geometry.solids import Solid
from aipr_jax.geometry.tracks import Tracks

from . import flows


def test_the_modes_assume_nothing_at_the_faces():
    axis, x = axis_of(30), np.arange(30)
    wave = np.sin(0.5 * x + 1) + 1e-3 * x**3
    np.testing.assert_allclose(axis.modes @ (axis.modes.T @ wave), wave, atol=1e-3)
    np.testing.assert_allclose(axis.derivative @ wave, 0.5 * np.cos(0.5 * x + 1) + 3e-3 * x**2, atol=5e-3)


def test_the_polynomials_give_a_rate_between_frames():
    frames, between = np.arange(12.0), np.array([0.5, 5.5])
    series = polynomials(12, frames).T @ np.sin(0.4 * frames)
    np.testing.assert_allclose(polynomials(12, between, 1) @ series, 0.4 * np.cos(0.4 * between), atol=1e-3)


@pytest.mark.parametrize("shape, axis", [((5, 3), 0), ((2, 4), 1), ((7, 6), 3), ((3, 3, 5, 6), 0)])
def test_the_hand_written_transpose_is_one(shape, axis):
    rng = np.random.default_rng(0)
    matrix, values = rng.normal(size=shape), rng.normal(size=(3, 4, 5, 6))
    image, transpose = jax.vjp(lambda own: _along(matrix, own, axis), values)
    other = rng.normal(size=image.shape).astype(np.float32)
    assert np.vdot(image, other) == pytest.approx(np.vdot(values, transpose(other)[0]), rel=1e-3)


def test_pressure_is_integrated_around_a_body():
    flow, points = flows.sphere(), flows.node_points()
    fluid = np.linalg.norm(points, axis=-1) > 2.5
    force = np.einsum("...ij,...j->...i", flow.gradient(points), flow.velocity(points))
    pressure, true = integrate(np.where(fluid[..., None], force, np.nan), 1.0 * fluid, 0.5)[0], flow.pressure(points)
    assert (pressure - true)[fluid].std() < 0.01 * true[fluid].std()


def test_a_force_that_circulates_is_left_over():
    x, y, _ = np.moveaxis(flows.node_points(), -1, 0)
    force = np.exp(-(x**2 + y**2) / 4)[..., None] * np.stack([-y, x, 0 * x], -1)
    pressure, left = integrate(force, np.ones(x.shape), 0.5)
    assert abs(pressure).max() < 0.01 and abs(left - force).max() < 0.05 * force.max()


def test_only_connected_fluid_shares_a_pressure():
    mask = np.array([[[1, 1, 0, 1, 1, 1, 0]]], bool)
    assert largest_piece(mask).ravel().tolist() == [0, 0, 0, 1, 1, 1, 0]


def test_tiles_are_alike_span_their_particles_and_weigh_one_together():
    bounds, rng = np.array([[0, 130.0], [-20, 55], [3, 20]]), np.random.default_rng(0)
    tiles, points = lay_tiles(bounds, np.array([0.7, -0.3, 0]), 12), rng.uniform(*bounds.T, (2000, 3))
    assert len(tiles) == 6 and len({tile.box.shape for tile in tiles}) == 1
    np.testing.assert_allclose(sum(tile.weight_at(points) for tile in tiles), 1, atol=1e-5)
    for tile in tiles:
        assert tile.holds(points[tile.weight_at(points) > 0]).all()
        for frame in (0, 11):
            at = tile.in_box(points[tile.holds(points)], frame)
            assert (at >= 1).all() and (at <= tile.box.counts - 2).all()


@pytest.mark.parametrize("share", [0, 1])
def test_the_drift_is_that_of_the_pattern_and_not_of_the_particles(share):
    stream, frame = np.array([0.6, -0.3, 0]), np.repeat(np.arange(12), 1500)
    position = np.tile(np.random.default_rng(0).uniform(0, 28, (1500, 3)), (12, 1)) + np.outer(frame, stream)
    velocity = stream + 0.2 * np.sin(0.45 * np.roll(position - share * np.outer(frame, stream), 1, 1))
    rows = Tracks(np.tile(np.arange(1500), 12), frame, frame, position, velocity=velocity)
    np.testing.assert_allclose(choose_drift(rows), share * stream, atol=0.03)


def test_a_plate_is_thin_and_a_block_is_not():
    grid, points = Grid.centred((20, 20, 20)), np.array([[0, 0, -1.0], [0, 0, -6]])
    thin, thick = ([Solid.box((-9, 9), (-9, 9), (0, top))] for top in (0.2, 8))
    assert beside_thin_solids(points, thin, np.ones(grid.shape), grid).tolist() == [True, False]
    assert not beside_thin_solids(points, thick, np.ones(grid.shape), grid).any()
