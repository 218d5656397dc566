import numpy as np
import pytest

from aipr_jax import (
    Conditions,
    Grid,
    make_scene,
    quality,
    reconstruct_images,
    render_volume,
    run_demo,
)


@pytest.mark.long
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
