"""What the scripts for the AI-PR paper's figures share: its scene, its methods, and how results are stored."""

import argparse
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import aipr_jax
from aipr_jax.io.figures import save_figure
from aipr_jax.io.tables import write_table

METHODS = {
    "mlos": {"method": "mlos"},
    "sf-mart-5": {"method": "sf-mart", "iterations": 5},
    "sf-mart-10": {"method": "sf-mart", "iterations": 10},
    "aipr": {"method": "aipr"},
    "aipr-loop": {"method": "aipr-loop"},
    "fit": {"method": "fit"},
}
_LONG = 60.0  # seconds of a first frame, of which compiling is then a small part


def parse(description: str | None, values: Sequence[float] = ()) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--quick", action="store_true", help="120×96×48 voxels, which is easier, for 780×780×140")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--out", type=Path, default=Path("results"))
    parser.add_argument("--seed", type=int, default=0)
    if values:
        parser.add_argument("--at", nargs="+", type=float, default=values, help="the points along the axis")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    return args


def paper_scene(args: argparse.Namespace, conditions: aipr_jax.Conditions) -> tuple[aipr_jax.Scene, np.ndarray]:
    """Four parallel views at 30°, and the true volume. The paper does not give its angles."""
    grid = aipr_jax.Grid.centred((48, 96, 120) if args.quick else (140, 780, 780))
    cameras, image_shape = aipr_jax.make_rig(grid)
    scene = aipr_jax.make_scene(cameras, grid, image_shape, conditions, args.seed)
    return scene, aipr_jax.render_volume(scene.particles, grid, conditions.sigma)


def reconstructions(
    scene: aipr_jax.Scene, methods: Sequence[str], *, warm: bool = False
) -> Iterator[tuple[str, aipr_jax.Reconstruction]]:
    """Leaves out a method that refuses the scene, and says so."""
    for name in methods:
        try:
            reconstruct = aipr_jax.prepare(scene.images, scene.cameras, scene.grid, **METHODS[name])  # type: ignore[arg-type]
            result = reconstruct(scene.images)
            yield name, reconstruct(scene.images) if warm and result.seconds < _LONG else result
        except aipr_jax.ReconstructionError as error:
            print(f"{name}: {error}")


def sweep(args: argparse.Namespace, name: str, label: str, cases: dict[float, aipr_jax.Conditions]) -> None:
    """Q of each method in each case, as a table and a plot."""
    rows = []
    for value, conditions in cases.items():
        scene, truth = paper_scene(args, conditions)
        for method, result in reconstructions(scene, args.methods):
            rows.append((value, method, round(float(aipr_jax.quality(result.volume, truth)), 4)))
            print(*rows[-1], flush=True)
    store(args.out, name, label, rows)


def store(out: Path, name: str, label: str, rows: Sequence[tuple[float, str, float]]) -> None:
    """Rows of a value, a method and its Q, with the one point that the paper gives in numbers."""
    write_table(out / f"{name}.csv", [label, "method", "Q"], rows)
    figure = Figure(figsize=(6, 4.5), layout="constrained")
    axes = figure.subplots()
    for method in dict.fromkeys(method for _, method, _ in rows):
        axes.plot(*np.reshape([(x, q) for x, m, q in rows if m == method], (-1, 2)).T, "o-", label=method)
    if name == "fig5":
        axes.plot(0.25, 0.7, "k*", markersize=11, label="AI-PR, published")
    axes.set(xlabel=label, ylabel="Q", ylim=(0.25, 1.02))
    axes.legend(loc="lower left", ncols=3, fontsize="small")
    save_figure(figure, out / f"{name}.png")
