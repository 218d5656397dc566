"""What a GPU would run, held without one: by the program lowered for CUDA, and by running its forms on the CPU."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import aipr_jax
from aipr_jax.fit import state
from aipr_jax.fit.descent import Descent, Part, StepRule, descend
from aipr_jax.fit.model import CHUNK, FitParticles, Frame, Optics
from aipr_jax.fit.search import follow
from aipr_jax.geometry.camera import stack_cameras
from aipr_jax.learned import training_data
from aipr_jax.models import convolution, resnet
from aipr_jax.velocimetry import fourier

RNG = np.random.default_rng(0)


def for_cuda(function, *arguments):
    """How often the program calls each operation, and its text."""
    text = jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()
    return lambda name: len(re.findall(rf"stablehlo\.{name}\b", text)), text


@pytest.fixture(scope="module")
def frame(rig):
    canvas, one = np.zeros((4, 40, 50), "f"), np.float32(1)
    return Frame(
        canvas, canvas > 0, canvas > 0, canvas, stack_cameras(rig[0]), np.ones((3, 2), "f"), one, one, None, 6, False
    )


def test_the_fit_loops_only_over_steps_and_chunks_and_never_drops_to_tf32(frame):
    particles = FitParticles.plain(np.zeros((3, 8), "f"), np.ones(8, "f"), 4)
    chunks = jax.tree.map(lambda array: array[None], (particles.unknowns, particles.priors))
    optics = Optics(*(np.zeros(shape, "f") for shape in ((2, 4, 10), (4, 10), (4, 6), (4, 2), (), (), ())))
    count, text = for_cuda(descend, [Part(*chunks, 1)], frame, optics, StepRule(3, 0.3, 0.8), 0.1)
    assert count("while") in (5, 6)  # newer JAX writes the drawing loop once for both of its calls
    assert count("scatter") and "callback" not in text
    assert count("dot_general") == text.count("precision = [HIGHEST, HIGHEST]")

    seeds, finer = np.zeros((2, 8), "f"), np.zeros((2, 2, 4, 40, 50), "f")
    count, text = for_cuda(functools.partial(follow, segments=3), seeds, seeds[0], 0, finer, frame, 0.4)
    assert count("while") <= 1  # Newton's steps towards a line of sight
    assert count("dot_general") == text.count("precision = [HIGHEST, HIGHEST]")


def test_sf_mart_loops_only_over_iterations_and_cameras_and_never_drops_to_tf32(rig):
    count, text = for_cuda(aipr_jax.sf_mart, np.zeros((4, *rig[2]), "f"), aipr_jax.make_projector(*rig))
    assert count("while") == 4
    assert count("dot_general") == text.count("precision = [HIGHEST, HIGHEST]") > 0


def test_convolutions_and_transforms_are_plain():
    network, x = aipr_jax.ParticleNet(layers=1, normalise=False), np.zeros((1, 4, 5, 6, 1), "f")
    variables = jax.eval_shape(network.init, jax.random.key(0), x)
    count, text = for_cuda(functools.partial(network.apply, train=True), variables, x)
    assert count("convolution") == 2 and "3x3x3x1x16xbf16" in text
    count, _ = for_cuda(aipr_jax.predict, variables, x[0])
    assert (count("convolution"), count("dot_general"), count("while")) == (2, 0, 1)  # over the tiles
    count, _ = for_cuda(lambda a: fourier.cross_correlate(a, a, [np.arange(2)] * 3), x[0, ..., 0])
    assert count("fft") and not count("dot_general")


def test_the_plain_forms_equal_the_cpus():
    a, b = RNG.random((2, 5, 6, 8), "f")
    shifts = [np.arange(-reach, reach + 1) for reach in (1, 2, 3)]
    x, kernel = (jnp.asarray(RNG.normal(size=shape), jnp.bfloat16) for shape in ((1, 7, 6, 2), (3, 3, 2, 4)))
    volumes, weights = RNG.random((1, 5, 4, 6, 2), "f"), RNG.random((3, 3, 3, 2, 3), "f")

    @jax.jit
    def pairs():
        return (
            (fourier._by_fft(a, b, shifts), fourier._by_products(a, b, shifts)),
            (resnet._as_convolution(x, kernel, 2), resnet._as_product(x, kernel, 2)),
            (convolution.convolve_plainly(volumes, weights, "SAME"), convolution._convolve_planes(volumes, weights)),
        )

    with jax.default_matmul_precision("highest"):
        for plain, cpus in pairs():
            assert_allclose(plain, cpus, atol=1e-3)


def test_the_device_cuts_the_same_batches_as_the_host(monkeypatch):
    place = np.indices((3, 9, 12, 14), "f")
    examples = [training_data.Example(np.stack(place[:, i], -1), place[3, i]) for i in range(3)]
    batches = []
    for is_cpu in (True, False):
        monkeypatch.setattr(training_data, "on_cpu", lambda is_cpu=is_cpu: is_cpu)
        batches.append(training_data.batch_cutter(examples, (4, 20, 6), 40, step=2)([7]))
    jax.tree.map(assert_array_equal, *batches)
    inputs, truth = batches[1]
    assert isinstance(inputs, jax.Array) and inputs.shape == (40, 4, 12, 6, 4)
    assert_array_equal(inputs[..., 3], truth)
    assert [set(own.tolist()) for own in inputs[:, 0, 0, 0].T] == [{0, 1, 2}, {0, 2, 4}, {0}, {0, 2, 4, 6, 8}]


@pytest.mark.parametrize(("count", "chunks"), [(0, 0), (16 * CHUNK + 5, 2)])
def test_an_accelerator_takes_long_chunks_and_returns_the_particles_in_order(monkeypatch, frame, count, chunks):
    def stand_still(parts, *_):
        ((unknowns, _priors, used),) = parts
        assert unknowns.position.shape == (4, 3, 16 * CHUNK) and used == chunks
        return [Descent(unknowns, None, None, None, frame.signal, frame.signal)]

    monkeypatch.setattr(state, "on_cpu", lambda: False)
    monkeypatch.setattr(state, "_descend_on_device", stand_still)
    particles = FitParticles.plain(RNG.random((3, count), "f"), RNG.random(count, "f"), 4)
    settled = state.settle(particles, frame, None, frame.usable, rule=None, misfit=1, capacity=64)
    jax.tree.map(assert_array_equal, settled.particles, particles)
