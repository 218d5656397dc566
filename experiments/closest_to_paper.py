"""What brings the AI-PR network nearest to its published Q of 0.7 at 0.25 ppp. The paper gives none of these settings.

    python experiments/closest_to_paper.py [--quick] [--steps N]

With --steps, the network is trained anew for each case, on the paper's recipe; without, it has the shipped weights.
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

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--quick", action="store_true", help="score the middle 128² of 288² voxels, for all of 780²")
    parser.add_argument("--steps", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("results"))
    args, rows = parser.parse_args(), []
    side, middle = (288, slice(80, -80)) if args.quick else (780, slice(None))
    for number, (name, (depth, conditions)) in enumerate(CASES.items()):
        grid, model = aipr_jax.Grid.centred((depth, side, side)), args.out / f"closest_{number}" if args.steps else None
        if model:
            recipe = aipr_jax.paper_recipe(conditions, aipr_jax.Grid.centred((depth, 256, 256)))
            aipr_jax.train_model(recipe, model, replace(aipr_jax.SCHEDULES["aipr", "rig"], steps=args.steps))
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
