"""What brings the AI-PR network nearest to its published Q of 0.7 at 0.25 ppp. The paper gives none of these settings.

    python experiments/closest_to_paper.py [--quick] [--steps N] [--batch N] [--cases NAME ...]

With --steps, one network is trained anew on the paper's recipe, with fields of all the cases named; without, it has the
shipped weights. A step takes a batch of the paper's sub-fields, of which its 100 epochs were 3.2 million.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import aipr_jax
from aipr_jax.io.tables import write_table

BASE = aipr_jax.Conditions(ppp=0.25)
CASES = {
    "as elsewhere": (140, BASE),
    "equal brightness": (140, replace(BASE, dimmest=1)),
    "sigma 0.5": (140, replace(BASE, sigma=0.5)),
    "depth 32": (32, BASE),
    "equal brightness, sigma 0.5": (140, replace(BASE, dimmest=1, sigma=0.5)),
    "all three": (32, replace(BASE, dimmest=1, sigma=0.5)),
}


def train(out: Path, steps: int, batch: int, cases: list[str]) -> None:
    recipes = [
        aipr_jax.paper_recipe(replace(conditions, ppp=0.2), aipr_jax.Grid.centred((min(depth, 128), 256, 256)))
        for depth, conditions in map(CASES.__getitem__, cases)
    ]
    mixed = replace(
        recipes[0],
        draw=lambda rng: recipes[rng.integers(len(recipes))].draw(rng),
        description=recipes[0].description | {"cases": cases},
    )
    period = min(steps, 250 * min(batch, 4))
    schedule = aipr_jax.Schedule("aipr", steps, batch, min(8 * batch, 16), period, block=(32, 64, 64))
    aipr_jax.train_model(mixed, out, schedule)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--quick", action="store_true", help="score the middle 128² of 288² voxels, for all of 780²")
    parser.add_argument("--steps", type=int, default=0)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--out", type=Path, default=Path("results"))
    args, rows = parser.parse_args(), []
    args.out.mkdir(parents=True, exist_ok=True)
    side, middle = (288, slice(80, -80)) if args.quick else (780, slice(None))
    if model := args.out / "closest" if args.steps else None:
        train(model, args.steps, args.batch, args.cases)
    for name in args.cases:
        depth, conditions = CASES[name]
        grid = aipr_jax.Grid.centred((depth, side, side))
        cameras, image_shape = aipr_jax.make_rig(grid)
        scene = aipr_jax.make_scene(cameras, grid, image_shape, conditions)
        truth, scores = aipr_jax.render_volume(scene.particles, grid, conditions.sigma), []
        for method, weights in (("aipr", model), ("sf-mart", None)):
            volume = aipr_jax.reconstruct_images(scene.images, cameras, grid, method=method, model=weights).volume
            assert volume is not None
            scores.append(round(float(aipr_jax.quality(volume[:, middle, middle], truth[:, middle, middle])), 3))
        rows.append((name, *scores))
        print(*rows[-1], flush=True)
    write_table(args.out / "closest.csv", ["case", "aipr", "sf-mart-10"], rows)
