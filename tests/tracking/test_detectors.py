import numpy as np

import aipr_jax
from aipr_jax.reconstruction.finders import JointFitter, joint_rig
from aipr_jax.tracking.detectors import JointDetector
from aipr_jax.tracking.linking import Expected


def test_a_frame_is_solved_afresh_if_no_expected_particle_is_likely(scenes):
    scene = scenes[0]
    method = aipr_jax.prepare(scene.images, scene.cameras, scene.grid)
    fitter = JointFitter(joint_rig(scene.cameras, scene.grid, method.survey), method.survey)
    detector = JointDetector(method, lambda _: scene.images, fitter)
    detector.plan([0, 1])
    first, _ = detector.detect(0, [], None)
    at = first.position
    unlikely = Expected(at, np.ones_like(at), 0 * at, np.full(len(at), 1e-4), first.looks, 10.0)
    found = detector.space.to_world(detector.detect(1, [unlikely], None)[0].position)
    assert aipr_jax.match_particles(found, scene.particles.positions, scene.grid.voxel_size).found > 0.98
