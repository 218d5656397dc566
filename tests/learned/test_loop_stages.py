"""How many stages `aipr-loop` runs, with the stages themselves replaced by a known sequence."""

import importlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

loop = importlib.import_module("aipr_jax.learned.aipr_loop")
START = np.array([[[1.0, 1, 0]]] * 9, np.float32)


@pytest.fixture(autouse=True)
def ghost_that_fades(monkeypatch):
    """A stage's "weights" are a factor on the second voxel. It also lights the third, which no camera asks for."""
    monkeypatch.setattr(loop, "softened_rays", lambda *_: None)
    monkeypatch.setattr(loop, "first_estimate", lambda images, _: images)
    monkeypatch.setattr(loop, "stage_inputs", lambda estimate, *_: estimate)
    monkeypatch.setattr(loop, "apply_stage", lambda by, x: (x * jnp.array([1, by, 1])).at[..., 2].set(1e-3 * x.max()))


@pytest.mark.parametrize("transform", [lambda function: function, jax.jit], ids=["plain", "jit"])
@pytest.mark.parametrize(
    ("factors", "repeats", "left"),
    [
        ((0.5, 1.0, 0.1, 0.5), None, 0.025),  # each runs once
        ((0.5, 1.0, 0.1, 0.5), 9, 0.25),  # the second changes nothing, so only the last follows
        ((0.5,), 1, 0.25),
        ((5.0, 0.5), 9, 1.25),  # here the repeat changes more than the stage before it
        ((0.15,), 9, 0.15**3),  # the second turns the volume by 0.13 radian, and the third by only 0.02
    ],
)
def test_stages_run_until_the_frame_settles(transform, factors, repeats, left):
    volume = transform(lambda images: loop.aipr_loop(images, None, factors, repeats=repeats))(START)
    assert_allclose(volume, np.broadcast_to([1, left, 0], START.shape), rtol=1e-5)


def test_an_empty_frame_is_settled():
    assert loop.change(0 * START, 0 * START) == 0
