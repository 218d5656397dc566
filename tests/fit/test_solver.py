from dataclasses import replace

import numpy as np
import pytest

from aipr_jax import Conditions, make_scene
from aipr_jax.fit.model import FitParticles
from aipr_jax.fit.rig import take_frame
from aipr_jax.fit.schedule import Limits
from aipr_jax.fit.solver import Status, finished, result, solve, start, step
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
