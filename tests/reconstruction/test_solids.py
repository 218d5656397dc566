from dataclasses import replace

import numpy as np
import pytest
import trimesh
from numpy.testing import assert_allclose

import aipr_jax
from aipr_jax import InputError
from aipr_jax.geometry.rays import seen_by
from aipr_jax.geometry.shadows import cast_shadows
from aipr_jax.geometry.solids import Solid, parted
from aipr_jax.synthetic.scenes import photograph

RADIUS = 0.6
ROD = Solid.cylinder((0, -9, 0), (0, 9, 0), RADIUS)


def position_of(camera):
    """Where the lines of sight of a pinhole meet."""
    points = np.array([[1.0, 0, 0], [-1, 0, 0], [0, 1, 0]])
    across = np.eye(3) - (along := camera.direction(points))[:, :, None] * along[:, None]
    return np.linalg.solve(across.sum(0), np.einsum("nij,nj->i", across, points))


def behind_rod(camera, points):
    way = (position_of(camera) - points)[:, ::2]
    closest = np.clip(-(points[:, ::2] * way).sum(1) / (way**2).sum(1), 0, 1)
    return np.linalg.norm(points[:, ::2] + closest[:, None] * way, axis=1) < RADIUS


def test_shadows_fall_behind_a_solid_also_in_a_mirror(rig):
    cameras, grid, shape = rig
    mirrored = cameras[1]._replace(numerator=cameras[1].numerator * [-1, 1]).shifted([shape[1] - 1, 0])
    cameras, points = [cameras[0], mirrored], np.random.default_rng(0).uniform(*grid.bounds.T, (4000, 3))
    seen = seen_by(cameras, np.ones((2, *shape), bool), cast_shadows([ROD], cameras, grid, shape), points)
    assert (seen == [~behind_rod(camera, points) for camera in cameras]).mean() > 0.99
    assert cast_shadows([replace(ROD, transparent=True)], cameras, grid, shape) is None


@pytest.mark.parametrize(("method", "least"), [("fit", 0.9), ("sf-mart", 0.75)])
def test_particles_that_a_body_hides_from_one_camera_are_found(scenes, method, least):
    scene, conditions = scenes[0], aipr_jax.Conditions(ppp=0.04)
    particles = scene.particles[~ROD.contains(scene.particles.positions)]
    hidden = np.array([behind_rod(camera, particles.positions) for camera in scene.cameras])
    images = [
        photograph(particles[~own], scene.cameras, scene.images.shape[1:], conditions, np.random.default_rng(0))[j]
        for j, own in enumerate(hidden)
    ]
    found = aipr_jax.reconstruct_images(np.array(images), scene.cameras, scene.grid, solids=[ROD], method=method)
    apart = np.linalg.norm(particles.positions[:, None] - found.particles.positions, axis=-1) / scene.grid.voxel_size
    assert (once := hidden.sum(0) == 1).sum() > 20 and (apart.min(1)[once] < 1).mean() >= least
    assert (apart.min(0) > 1.5).mean() < (0.02 if method == "fit" else 0.15)
    assert not ROD.contains(found.particles.positions * 1.1).any()


def solids_of(experiment, text):
    (path := experiment.with_name("solid.toml")).write_text(f"{experiment.read_text()}\n[[solid]]\n{text}")
    return aipr_jax.load_experiment(path).solids


@pytest.mark.parametrize("kind", ["stl", "stl_ascii"])
def test_three_ways_to_name_one_box(experiment, kind):
    trimesh.creation.box([2e-3, 1e-3, 0.5e-3]).export(experiment.with_name("Körper.STL"), kind)
    texts = (
        'shape = "box"\nx = [0.5, 1.5]\ny = [-1, 1]\nz = [-0.25, 0.25]',
        'shape = "STL"\nfile = "Körper.STL"\nunit = "Metres"\nrotation = [0, 0, 90]\nposition = [1, 0, 0]',
    )
    points = np.random.default_rng(0).uniform(-2, 2, (2000, 3))
    for text in texts:
        (solid,) = solids_of(experiment, text)
        assert_allclose(solid.bounds, [[0.5, 1.5], [-1, 1], [-0.25, 0.25]], atol=1e-6)
        assert (solid.contains(points) == (abs(points - [1, 0, 0]) < [0.5, 1, 0.25]).all(1)).all()
        assert parted([solid], np.zeros(3), np.array([[2.0, 0, 0], [0.4, 0, 0], [2, 0, 2]])).tolist() == [1, 0, 0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('shape = "stl"\nfile = "body.stl"', "solid 1: it is smaller than two voxels.*`unit`"),
        ('shape = "stl"\nfile = "body.stl"\nunit = "km"', "fills the volume"),
        ('shape = "stl"\nfile = "cut.stl"', "cut.stl: not readable as an STL file"),
        ('shape = "cylinder"\nstart = [0, 0, 0]\nradius = 1', "takes the keys start, end, radius"),
        ('shape = "cylinder"\nstart = [0, 0, 0]\nend = [0, 0, 0]\nradius = 1', "two different ends"),
        ('shape = "box"\nx = [500, 600]\ny = [0, 1]\nz = [0, 1]', "far from the volume"),
    ],
)
def test_solids_that_cannot_be_meant(experiment, text, message):
    content = trimesh.creation.box([2e-3] * 3).export(experiment.with_name("body.stl"))
    experiment.with_name("cut.stl").write_bytes(content[:300])
    with pytest.raises(InputError, match=message):
        solids_of(experiment, text)


def test_a_window_that_is_not_called_transparent(scenes):
    scene = scenes[0]
    walls = [Solid.box((-9, 9), (-9, 9), (z - 0.1, z + 0.1)) for z in (-1.5, 1.5)]
    with pytest.raises(InputError, match="transparent = true"):
        aipr_jax.prepare(scene.images, scene.cameras, scene.grid, solids=walls)
