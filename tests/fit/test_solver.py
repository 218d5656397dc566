import functools
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.special import erf

from aipr_jax import Conditions, make_scene, match_particles
from aipr_jax.fit.descent import StepRule
from aipr_jax.fit.model import CHUNK, SIZE_DIMMING, FitParticles
from aipr_jax.fit.rig import take_frame
from aipr_jax.fit.schedule import Limits
from aipr_jax.fit.solver import Status, finished, result, solve, start, step
from aipr_jax.fit.state import settle
from aipr_jax.geometry.camera import Camera
from aipr_jax.imaging.filters import gaussian_blur
from aipr_jax.reconstruction.finders import joint_rig
from aipr_jax.reconstruction.survey import survey_rig


def taken(scene):
    images = np.float32(scene.images)
    survey = survey_rig([images], scene.cameras, scene.grid, np.ones(images.shape, bool))
    frame = survey.cleaner(images)
    return take_frame(frame.above, frame.saturated, joint_rig(scene.cameras, scene.grid, survey))


def near_truth(scene, rig, error):
    true = rig.space.to_voxels(scene.particles.positions).T
    moved = np.float32(true + np.random.default_rng(0).normal(0, error, true.shape))
    return true, FitParticles.plain(moved, np.ones(len(scene.particles), np.float32), 4, first_identity=1000)


@pytest.fixture(scope="module")
def dense(rig):
    return make_scene(*rig, Conditions(ppp=0.15), 3)


def test_the_round_limit_is_told(dense):
    fit = step(start(*taken(dense), limits=Limits(most_rounds=2)))
    assert not finished(fit)
    assert finished(fit := step(fit)) and result(fit).status == Status.ROUND_LIMIT


def test_a_warm_start_is_quick_and_particles_keep_their_identities(dense):
    rig, *frame = taken(dense)
    cold = solve(start(rig, *frame))
    true, particles = near_truth(dense, rig, 0.15)
    warm = solve(start(rig, *frame, particles=particles, optics=cold.optics))
    given = warm.fitted.take(warm.fitted.identity < 1000 + true.shape[1])
    assert warm.rounds < cold.rounds and len(set(warm.fitted.identity)) == len(warm.particles)
    assert len(given.identity) > 0.97 * true.shape[1]
    assert np.quantile(np.linalg.norm(given.position - true[:, given.identity - 1000], axis=0), 0.97) < 0.1


def test_a_prior_draws_a_particle_to_where_it_is_expected(scenes):
    rig, *frame = taken(scenes[0])
    true, particles = near_truth(scenes[0], rig, 0)
    hold = np.float32(np.arange(true.shape[1]) % 2 * 1e5)
    held = start(
        rig, *frame, particles=particles._replace(anchor=np.float32(true + np.c_[[0.3, 0, 0]]), hold=hold)
    ).particles
    moved = held.position[0] - true[0]
    assert np.median(moved[1::2]) == pytest.approx(0.3, abs=0.07) and abs(np.median(moved[::2])) < 0.03


def test_a_particle_may_leave_the_box(scenes):
    rig, frame, lit = taken(scenes[0])
    true, particles = near_truth(scenes[0], rig, 0.1)
    found = start(rig, replace(frame, box=frame.box * 0.7), lit, particles=particles).particles.position
    assert np.quantile(abs(found - true), 0.95) < 0.1


def objective(unknowns, priors, frame, optics, variance):
    """As the docstring of fit/model.py states it, for upright spots and a gain of 1."""
    position, brightness, size, flicker, disparity = unknowns
    pixel = jax.vmap(Camera.column_row, (0, None, None, None), 1)(frame.cameras, *position) + disparity + frame.window
    sigma = jnp.exp(optics.sigma[..., :1] + size)[..., None]
    along, down = (
        jnp.diff(erf((np.arange(side + 1) - 0.5 - at[..., None]) / jnp.sqrt(2 * width**2 - 1 / 6))) * width
        for side, at, width in zip(frame.signal.shape[:0:-1], pixel, sigma, strict=True)
    )
    peak = brightness * jnp.exp(flicker - SIZE_DIMMING * size)
    residual = frame.usable * (frame.signal - jnp.einsum("cn,cny,cnx->cyx", np.pi / 2 * peak, down, along))
    misfit = residual * (residual - frame.sharpening * gaussian_blur(residual, frame.blur, frame.window // 2 - 1))
    spreads = size / optics.size_spread, flicker / optics.flicker_spread, disparity / optics.disparity_spread
    held = priors.hold * (position - priors.anchor) ** 2
    return misfit.sum() + variance * (sum((own**2).sum() for own in spreads) + held.sum())


def test_a_step_is_the_stated_objectives_gradient_over_the_stiffness(scenes):
    rig, frame, lit = taken(scenes[0])
    (true, start_at), rng, variance = near_truth(scenes[0], rig, 0.08), np.random.default_rng(1), 1e-3
    noise = {
        name: np.float32(rng.normal(0, 0.03, getattr(start_at, name).shape))
        for name in ("size", "flicker", "disparity")
    }
    brightness = np.float32(scenes[0].particles.intensity * rng.uniform(1.1, 1.5, true.shape[1]))
    particles = start_at._replace(
        brightness=brightness, anchor=np.float32(true + 0.1), hold=300 + start_at.hold, **noise
    )
    optics = rig.first_optics()
    before, after = (
        settle(particles, frame, optics, lit, rule=StepRule(steps, 1.0, 0.0), misfit=variance, capacity=4)
        for steps in (0, 1)
    )
    gradient = jax.jit(jax.grad(objective))(particles.unknowns, particles.priors, frame, optics, variance)
    energy, stiff = before.peak**2, before.stiffness
    inverses = (
        before.descent.projections.compliance / (brightness * (brightness + 0.05)),  # dim particles move more gently
        0.8 * brightness**2 / (energy * stiff.level).sum(0),
        1 / ((energy * stiff.size).sum(0) + variance / optics.size_spread**2),
        1 / (energy * stiff.level + variance / optics.flicker_spread**2),
        1 / (energy * stiff.shift / before.sigma**2 + variance / optics.disparity_spread**2),
    )
    for name, slope, inverse in zip(gradient._fields, gradient, inverses, strict=True):
        expected = (-inverse * np.asarray(slope) / 2).sum(1 if name == "position" else ())
        expected = expected.clip(-0.2, 0.2) if name == "disparity" else expected  # the longest step
        miss = getattr(after.particles, name) - getattr(particles, name) - expected
        assert np.linalg.norm(miss) < 0.05 * np.linalg.norm(expected), name


def test_the_crowded_plan_resolves_crowded_images(rig):
    scene = make_scene(*rig, Conditions(ppp=0.22, sigma=0.85, overfill=60), 4)
    fit_rig, *frame = taken(scene)
    assert fit_rig.crowding > Limits().crowded
    solved = solve(start(fit_rig, *frame))
    found, true = (own.positions[scene.grid.contains(own.positions)] for own in (solved.particles, scene.particles))
    score = match_particles(found, true, scene.grid.voxel_size)
    assert solved.status != Status.ROUND_LIMIT and score.found > 0.985 and score.ghosts < 0.005


@pytest.mark.parametrize("copies", [1, 14])
def test_particles_that_are_parted_among_cores_move_as_those_that_are_not(scenes, copies):
    rig, frame, lit = taken(scenes[0])
    _, once = near_truth(scenes[0], rig, 0.2)
    particles = once._replace(brightness=once.brightness / copies).take(np.tile(np.arange(len(once.size)), copies))
    assert (len(particles.size) > CHUNK) == (copies > 1)  # whether the second part has any
    whole, parted = (
        settle(particles, frame, rig.first_optics(), lit, rule=StepRule(3, 0.03, 0.5), misfit=1e-3, capacity=capacity)
        for capacity in (4, 8)
    )
    assert np.abs(whole.particles.position - particles.position).mean() > 0.005
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=2e-3, rtol=1e-3), parted.descent, whole.descent)
