"""What brings the AI-PR network nearest to its published Q of 0.7 at 0.25 ppp. The paper gives none of these settings.

    python experiments/closest_to_paper.py [--quick] [--steps N] [--cases NAME ...]

With --steps, the network is trained anew for each case, on the paper's recipe; without, it has the shipped weights.
Each step takes eight of the paper's sub-fields, so its 100 epochs would be 400,000 steps.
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


def train(out: Path, steps: int, depth: int, conditions: aipr_jax.Conditions) -> None:
    recipe = aipr_jax.paper_recipe(replace(conditions, ppp=0.2), aipr_jax.Grid.centred((depth, 256, 256)))
    changes = dict(steps=steps, batch=8, fields=32, checkpoint_every=-(-steps // 8))
    aipr_jax.train_model(recipe, out, replace(aipr_jax.SCHEDULES["aipr", "paper"], learning_rate=3e-3, **changes))  # type: ignore[arg-type]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--quick", action="store_true", help="score the middle 128² of 288² voxels, for all of 780²")
    parser.add_argument("--steps", type=int, default=0)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--out", type=Path, default=Path("results"))
    args, rows = parser.parse_args(), []
    args.out.mkdir(parents=True, exist_ok=True)
    side, middle = (288, slice(80, -80)) if args.quick else (780, slice(None))
    for name in args.cases:
        (depth, conditions), number = CASES[name], list(CASES).index(name)
        grid, model = aipr_jax.Grid.centred((depth, side, side)), args.out / f"closest_{number}" if args.steps else None
        if model:
            train(model, args.steps, min(depth, 128), conditions)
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
