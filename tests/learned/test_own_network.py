import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose

from aipr_jax import InputError, Model, load_model
from aipr_jax.learned.model import save_model
from aipr_jax.learned.own_network import call_network, describe_network, initial_variables, run_in_tiles, with_network


class UNet(nn.Module):
    width: int = 2

    @nn.compact
    def __call__(self, x, train):
        coarse = nn.Conv(self.width, (3, 3, 3), strides=2, bias_init=nn.initializers.ones)(x)
        coarse = nn.Dropout(0.5, deterministic=not train)(nn.BatchNorm(not train)(coarse))
        return nn.Conv(1, (3, 1, 5))(jnp.concatenate([x, coarse.repeat(2, 1).repeat(2, 2).repeat(2, 3)], -1))


class Scaling(nnx.Module):
    def __init__(self, rngs):
        self.layer = nnx.Linear(1, 1, rngs=rngs)

    def __call__(self, x):
        return self.layer(x)


@pytest.fixture(scope="module")
def network():
    return with_network(UNet(), initial_variables(UNet(), 0))


def test_tiles_of_a_u_net_equal_one_pass(network):
    volume = np.random.default_rng(0).random((21, 15, 30), np.float32)
    whole = jax.jit(network.apply)(network.variables, np.pad(volume, [(0, 1), (0, 1), (0, 0)])[None, ..., None])
    assert (network.stride, network.reach) == (2, (4, 2, 4))
    assert_allclose(run_in_tiles(network, volume, (8, 5, 8)), whole[0, :21, :15], atol=1e-5)


def test_a_training_step_drops_out_and_updates_the_statistics(network):
    step = jax.jit(lambda key: call_network(UNet(), network.variables, jnp.ones((2, 4, 4, 4, 1)), key))
    (first, statistics), (second, _) = step(jax.random.key(0)), step(jax.random.key(1))
    assert not np.allclose(first, second) and statistics["BatchNorm_0"]["mean"].all()


def test_an_nnx_module_works_through_the_bridge():
    assert describe_network(nnx.bridge.to_linen(Scaling))["shapes"]["params/layer/kernel"] == [1, 1]


@pytest.mark.parametrize(
    ("module", "cause"), [(nn.GroupNorm(1), "cannot run in tiles"), (nn.Dense(3), "one value a voxel")]
)
def test_unsuitable_modules_are_refused(module, cause):
    with pytest.raises(InputError, match=cause):
        with_network(module, initial_variables(module, 0))


def test_weights_need_their_module_again(network, tmp_path):
    saved = Model("aipr", (network,), {}, {"network": describe_network(UNet())})
    save_model(saved, tmp_path / "model.safetensors")
    bare = load_model(str(tmp_path))
    assert bare.checksum == saved.checksum and repr(bare) == "Model('aipr', 1 × UNet, 110 weights)"
    with pytest.raises(InputError, match="network=YourModule"):
        run_in_tiles(*bare.stages, np.ones((2, 2, 2)))
    for source, module in ((tmp_path, UNet(3)), ("aipr", UNet())):
        with pytest.raises(InputError, match="do not fit the layers"):
            load_model(source, network=module)


def test_a_model_is_given_by_name_path_or_itself():
    model = load_model("aipr")
    assert load_model("aipr", model) is model
    with pytest.raises(InputError, match="is for --method aipr, not aipr-loop"):
        load_model("aipr-loop", model)
    with pytest.raises(InputError, match="apir: there is no such model file"):
        load_model("apir")
