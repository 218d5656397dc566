import numpy as np
import pytest
import tifffile

from aipr_jax import train_classifier
from aipr_jax.spray.training.recipe import SprayRecipe


@pytest.fixture(scope="session")
def draw():
    def picture(name, rng):
        """12-bit counts: nothing, a wide bar or a narrow one."""
        image = rng.normal(200, 30, (70, 90))
        half, middle = {"empty": 0, "wide": 28, "collapse": 6}[name], rng.integers(38, 52)
        image[: rng.integers(40, 65), middle - half : middle + half] += rng.uniform(2200, 3400)
        return image.astype(np.uint16)

    return picture


@pytest.fixture(scope="session")
def labelled(tmp_path_factory, draw):
    folder, rng = tmp_path_factory.mktemp("Bilder é"), np.random.default_rng(0)
    for name in ("empty", "wide", "collapse"):
        for i in range(24):
            (folder / name / f"run{i // 4}").mkdir(parents=True, exist_ok=True)
            tifffile.imwrite(folder / name / f"run{i // 4}" / f"{i}.tif", draw(name, rng))
    (folder / "=unused").mkdir()
    for junk in (".DS_Store", "wide/Thumbs.db", "wide/._1.tif", "wide/notes.txt"):
        (folder / junk).write_text("x")
    return folder


@pytest.fixture(scope="session")
def trained(tmp_path_factory, labelled, tiny_weights):
    out = tmp_path_factory.mktemp("model")
    return out, *train_classifier(labelled, out, SprayRecipe(weights=tiny_weights, size=64))
