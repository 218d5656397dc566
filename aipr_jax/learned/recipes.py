"""The scenes that reconstruction networks are trained on. A recipe turns a random generator into a set-up."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from aipr_jax.geometry.camera import Camera
from aipr_jax.geometry.grid import Grid
from aipr_jax.synthetic.rigs import CROSS, ViewAngles, make_rig
from aipr_jax.synthetic.scenes import LAB, Conditions

FIELD = Grid.centred((128, 256, 256))  # the paper's training volume


class Setup(NamedTuple):
    """The arguments of `make_scene`, but for its seed."""

    cameras: Sequence[Camera]
    grid: Grid
    image_shape: tuple[int, int]
    conditions: Conditions


@dataclass(frozen=True)
class Recipe:
    """A kind of scene to train a reconstruction network on."""

    draw: Callable[[np.random.Generator], Setup]
    # Stored with the model. "cameras", "ppp" and "sigma" (voxels) are the [lowest, highest] that it has met.
    description: dict[str, Any]


def paper_recipe(conditions: Conditions = Conditions(ppp=0.2), grid: Grid = FIELD) -> Recipe:  # noqa: B008
    """Four parallel views at 0.2 ppp; a fifth of the fields get noise of 0 to 0.2 standard deviations."""
    cameras, image_shape = make_rig(grid)

    def draw(rng: np.random.Generator) -> Setup:
        noise = 0.05 * rng.integers(5) * (rng.random() < 0.2)
        return Setup(cameras, grid, image_shape, replace(conditions, noise=noise))

    ranges = {"cameras": [4, 4], "ppp": [conditions.ppp] * 2, "sigma": [conditions.sigma] * 2}
    return Recipe(draw, {"name": "paper", **ranges, "dimmest": conditions.dimmest, "shape": grid.shape})


def _random_views(count: int, rng: np.random.Generator) -> list[ViewAngles]:
    if count == 4 and rng.random() < 0.12:
        return [(tilt + rng.uniform(-3, 3), azimuth) for tilt, azimuth in ((31, 0), (11, 0), (11, 180), (31, 180))]
    turn = rng.choice([0, 0, 45, rng.uniform(0, 90)])
    tilt = rng.choice([CROSS[0][0], rng.uniform(20, 32)])
    return [(tilt + rng.uniform(-2, 2), turn + 360 * j / count + rng.uniform(-4, 4)) for j in range(count)]


def mixed_recipe(grid: Grid = FIELD, overfill: int = 0, crowded: float = 0.0) -> Recipe:
    """Three to six cameras, around the axis or in line, with a wide range of seeding, spots, noise and saturation.

    In the laboratory-like fields, particles go on for `overfill` voxels past the sides. A further share of the
    fields, `crowded`, are clean ones of four cameras at 0.18 to 0.3 ppp, where a network has most to learn.
    """
    side = int(np.ceil((max(grid.shape[1:]) * 1.1 + 0.6 * grid.shape[0] + 12) / 32) * 32)  # one size, one compilation

    def draw(rng: np.random.Generator) -> Setup:
        is_crowded = crowded and rng.random() < crowded
        count = 4 if is_crowded else int(rng.choice([3, 4, 5, 6], p=[0.1, 0.76, 0.04, 0.1]))
        views = _random_views(count, rng)
        cameras, _ = make_rig(grid, views, distance=rng.uniform(50, 80) * grid.shape[0])
        cameras = [camera.shifted((side - 1) / 2 - camera.project(np.zeros(3))) for camera in cameras]
        sigma = rng.choice([rng.uniform(0.7, 0.8), rng.uniform(0.55, 1.2)], p=[0.7, 0.3])
        in_line = all(azimuth % 180 == 0 for _, azimuth in views)
        if is_crowded and not in_line:
            conditions = Conditions(ppp=rng.uniform(0.18, 0.3), sigma=rng.uniform(0.7, 0.8))
            return Setup(cameras, grid, (side, side), conditions)
        densest = (0.12 if count == 3 or in_line else 0.32) * min(1, (0.8 / sigma) ** 2)
        kind = rng.choice(["clean", "noisy", "lab", "saturated"], p=[0.45, 0.17, 0.3, 0.08])
        conditions = {
            "clean": Conditions(ppp=densest * rng.uniform(0.01, 1) ** 0.6, dimmest=rng.uniform(0.4, 0.6)),
            "noisy": Conditions(ppp=densest * rng.uniform(0.05, 0.7), noise=rng.uniform(0.05, 0.35)),
            "lab": replace(LAB, ppp=densest * rng.uniform(0.03, 0.55), noise=rng.uniform(0.03, 0.15)),
            "saturated": replace(
                LAB,
                ppp=densest * rng.uniform(0.03, 0.25),
                dimmest=0.15,
                size_spread=0.25,
                ceiling=rng.uniform(400, 800),
            ),
        }[kind]
        return Setup(
            cameras,
            grid,
            (side, side),
            replace(conditions, sigma=sigma, overfill=overfill * (conditions.background > 0)),
        )

    return Recipe(
        draw,
        {
            "name": "mixed",
            "cameras": [3, 6],
            "ppp": [0.003, 0.32],
            "sigma": [0.55, 1.2],
            "shape": grid.shape,
            "overfill": overfill,
            **({"crowded": crowded} if crowded else {}),
        },
    )


def preset_recipe(preset: str, method: str) -> Recipe:
    """The recipe "paper" or "mixed". Only `aipr-loop` places light, so only it must meet light from outside."""
    if preset == "paper":
        return paper_recipe()
    return mixed_recipe(Grid.centred((128, 288, 288)), 80, crowded=0.25) if method == "aipr-loop" else mixed_recipe()
