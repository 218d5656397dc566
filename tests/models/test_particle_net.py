import functools

import flax.linen as nn
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from aipr_jax import InputError, Model, ParticleNet, dice_loss, load_model, predict
from aipr_jax.learned.aipr_loop import from_cells, to_cells
from aipr_jax.learned.model import save_model
from aipr_jax.models import inference
from aipr_jax.models.convolution import convolve_volumes

RNG = np.random.default_rng(0)


@pytest.mark.parametrize("depth", [1, 4, 7])
def test_convolution_equals_flax(depth):
    x, kernel = RNG.normal(size=(2, depth, 5, 6, 3)).astype("f"), RNG.normal(size=(3, 3, 3, 3, 4)).astype("f")
    expected = nn.Conv(4, (3, 3, 3), use_bias=False, precision="highest").apply({"params": {"kernel": kernel}}, x)
    assert_allclose(jax.jit(convolve_volumes)(x, kernel), expected, atol=1e-4)


def test_tiled_inference_equals_the_module_on_the_shipped_weights():
    (variables,) = load_model("aipr").stages
    assert [variables["params"][f"kernel{i}"].shape[-1] for i in range(12)] == [16] * 12
    volume = RNG.random((9, 45, 58), np.float32) ** 3
    expected = jax.jit(ParticleNet().apply)(variables, volume[None, ..., None])[0]
    assert np.ptp(expected) > 0.02
    assert_allclose(predict(variables, volume, tile=30), expected, atol=2e-5)


@pytest.mark.parametrize("strip_values", [14, 1500])
def test_the_accelerators_layers_equal_the_cpus(monkeypatch, strip_values):
    monkeypatch.setattr(inference, "_STRIP_VALUES", strip_values)
    layers = [
        (RNG.normal(size=(3, 3, 3, i, o)).astype("f"), RNG.normal(size=o).astype("f"))
        for i, o in ((2, 3), (3, 3), (3, 1))
    ]
    block, first, shape = RNG.normal(size=(13, 12, 2, 14)).astype("f"), np.array([-3, 2, -3]), (7, 11, 20)
    block *= inference._inside(first, (13, 12, 14), shape)
    ways = (inference._layers_in_strips, inference._layers_at_once)
    assert_allclose(
        *(jax.jit(functools.partial(way, shape=shape))(layers, block, first) for way in ways), atol=0.02, rtol=1e-4
    )


def test_dice_loss_in_closed_form():
    truth = RNG.random((2, 9, 9, 9), np.float32)
    assert dice_loss(truth, truth) == pytest.approx(0, abs=1e-5)
    assert dice_loss(truth / 2, truth) == pytest.approx(0.2, abs=1e-5)


def test_cells_hold_neighbouring_voxels():
    volume = RNG.random((5, 6, 7), np.float32)
    assert_allclose(to_cells(volume)[1, 2, :, 0], volume[2:4, 4:6, :2].ravel())
    assert_allclose(from_cells(to_cells(volume))[:5, :, :7], volume)


def test_a_model_keeps_its_description_and_damage_is_an_error(tmp_path):
    path = tmp_path / "model.safetensors"
    save_model(Model("aipr", ({"params": {"head": np.arange(6.0)}},), {"ppp": [0.1, 0.2]}, {"steps": 3}), path)
    model = load_model("aipr", tmp_path)
    assert model.trained_for == {"ppp": [0.1, 0.2]}
    assert_allclose(model.stages[0]["params"]["head"], np.arange(6))
    with pytest.raises(InputError, match="is for --method aipr,"):
        load_model("aipr-loop", path)
    whole = path.read_bytes()
    for damaged in (whole[:-1] + b"\x01", whole[:-5]):
        path.write_bytes(damaged)
        with pytest.raises(InputError, match="damaged"):
            load_model("aipr", path)
    with pytest.raises(InputError, match="no such model"):
        load_model("aipr", tmp_path / "absent")
