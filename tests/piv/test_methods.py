import numpy as np
import pytest

from aipr_jax import (
    Conditions,
    Grid,
    Schedule,
    load_model,
    make_scene,
    quality,
    reconstruct_images,
    render_volume,
    rig_recipe,
    run_demo,
    train_model,
)


def test_demo_ranks_the_methods(tmp_path):
    q = {score.method: score.quality for score in run_demo(tmp_path)}
    assert q["mlos"] + 0.08 < q["aipr"] and q["mlos"] + 0.3 < q["sf-mart"] < q["aipr-loop"] and q["fit"] > 0.99
    assert (tmp_path / "demo.png").stat().st_size > 10_000


@pytest.mark.parametrize(("shape", "overfill"), [((48, 60, 70), 60), ((16, 96, 120), 0)], ids=["sides", "depth"])
def test_light_from_outside_does_not_pile_up(rig, shape, overfill):
    scene = make_scene(*rig, Conditions(ppp=0.05, overfill=overfill))
    inner = Grid.centred(shape, 0.05)
    volume = reconstruct_images(scene.images, scene.cameras, inner, method="sf-mart").volume
    truth = render_volume(scene.particles, inner)
    assert quality(volume, truth) > 0.88
    rim = np.ones(shape, bool)
    rim[3:-3, 8:-8, 8:-8] = False
    assert volume[rim].sum() / volume.sum() == pytest.approx(truth[rim].sum() / truth.sum(), rel=0.1)


@pytest.mark.parametrize("method", ["aipr", "aipr-loop"])
def test_training_for_a_rig_learns_and_leaves_a_usable_model(stored, tmp_path, method):
    recipe = rig_recipe(stored)
    assert recipe.description["sigma"][0] == pytest.approx(0.75, abs=0.04)
    assert recipe.description["ppp"][0] < 0.04 < recipe.description["ppp"][1]
    stages = 2 if method == "aipr-loop" else 1
    schedule = Schedule(method, steps=40, batch=2, fields=1, checkpoint_every=20, stages=stages, block=(8, 16, 16))
    train_model(recipe, tmp_path, schedule)
    metrics = np.genfromtxt(tmp_path / "metrics.csv", delimiter=",", names=True)
    assert len(metrics) == 2 * stages and metrics["validation_q"][-1] > metrics["validation_q"][0]
    model = load_model(method, tmp_path)
    assert len(model.stages) == stages and model.trained_for["cameras"] == [4, 4]
