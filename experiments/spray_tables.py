"""The spray paper's Tables 2 to 5, on synthetic sprays or on your own labelled images.

    python experiments/spray_tables.py 2|3|4|5 [--quick] [--data FOLDER_OR_CSV] [--campaign FOLDER_OR_CSV]

2: ResNets, by five-fold cross-validation. 3: augmentations. 4: Mixup. 5: precision and recall over a campaign.
At full size each row takes hours on a CPU. A score on synthetic sprays says nothing about real ones.
"""

import argparse
import csv
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

import aipr_jax
from aipr_jax.io.tables import write_table
from aipr_jax.spray.data.dataset import Dataset
from aipr_jax.spray.training.recipe import SprayRecipe

NETWORKS = [f"timm/resnet{depth}.tv_in1k" for depth in (34, 50, 101, 152)]
MOVES = {"rotation": 20.0, "shift": 0.2, "flip": True}
Rows = Iterator[Sequence[object]]


def networks(args: argparse.Namespace, data: Dataset, plain: SprayRecipe) -> Rows:
    yield ["network", "accuracy"]
    for i, weights in enumerate(args.weights or NETWORKS):
        try:
            recipe = replace(plain, weights=weights, epochs=min(plain.epochs, 100))
            yield [weights, str(aipr_jax.cross_validate(data, args.out / f"table2_{i}", recipe, 5).accuracy)]
        except aipr_jax.InputError as error:
            yield [weights, str(error)]


def compare(args: argparse.Namespace, data: Dataset, recipes: dict[str, SprayRecipe]) -> Rows:
    """The gap is validation loss minus training loss; with Mixup the latter is on blended labels, and so higher."""
    yield ["setting", "test accuracy", "validation accuracy, last 50 epochs", "loss gap, last 50 epochs"]
    for i, (name, recipe) in enumerate(recipes.items()):
        _, scores = aipr_jax.train_classifier(data, folder := args.out / f"table{args.table}_{i}", recipe)
        with (folder / "metrics.csv").open() as file:
            last = list(csv.DictReader(file))[-min(50, max(1, recipe.epochs // 2)) :]
        accuracy, loss, own = (
            np.mean([float(row[key]) for row in last]) for key in ("validation_accuracy", "validation_loss", "loss")
        )
        yield [name, str(scores.accuracy), f"{accuracy:.1%}", round(float(loss - own), 3)]


def augmentations(args: argparse.Namespace, data: Dataset, plain: SprayRecipe) -> Rows:
    sets = [names for count in range(4) for names in itertools.combinations(MOVES, count)]
    recipes = {" + ".join(names) or "none": replace(plain, **{n: MOVES[n] for n in names}) for names in sets}  # type: ignore[arg-type]
    return compare(args, data, recipes)


def mixups(args: argparse.Namespace, data: Dataset, plain: SprayRecipe) -> Rows:
    recipes = {f"alpha {alpha}": replace(plain, mixup=alpha) for alpha in (0, 0.2, 0.4, 0.6)}
    return compare(args, data, recipes | {"alpha 0.2 + augmentation": replace(plain, mixup=0.2, **MOVES)})  # type: ignore[arg-type]


def campaign(args: argparse.Namespace, data: Dataset, plain: SprayRecipe) -> Rows:
    if args.data and not args.campaign:
        raise SystemExit("with --data, Table 5 needs --campaign: other labelled images")
    unseen = args.campaign or aipr_jax.write_sprays(
        args.out / "campaign", *(12, 20) if args.quick else (72, 100), seed=1
    )
    yield ["training", "class", "precision", "recall"]
    default = replace(aipr_jax.PRESETS["features"], size=plain.size, weights=plain.weights)
    for name, recipe in (("paper-mixup-only", replace(plain, mixup=0.2)), ("features", default)):
        scores = aipr_jax.evaluate(aipr_jax.train_classifier(data, args.out / f"table5_{name}", recipe)[0], unseen)
        yield from ([name, *map(str, row)] for row in zip(scores.classes, scores.precision, scores.recall, strict=True))
        yield [name, "all (accuracy)", "", str(scores.accuracy)]


if __name__ == "__main__":
    tables = {2: networks, 3: augmentations, 4: mixups, 5: campaign}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", type=int, choices=tables)
    parser.add_argument("--quick", action="store_true", help="96 pixels and 8 epochs, and 420 synthetic images for 880")
    parser.add_argument("--data", type=Path)
    parser.add_argument("--campaign", type=Path)
    parser.add_argument("--weights", nargs="+", help="Table 2's networks; the first is the other tables'")
    parser.add_argument("--out", type=Path, default=Path("results"))
    args = parser.parse_args()
    args.out = args.out / ("spray_quick" if args.quick else "spray")
    plain = replace(aipr_jax.PRESETS["paper-mixup-only"], mixup=0.0)
    plain = replace(plain, size=96, epochs=8, slow_after=2) if args.quick else plain
    plain = replace(plain, weights=args.weights[0]) if args.weights else plain
    source = args.data or aipr_jax.write_sprays(args.out / "images", *(30, 14) if args.quick else (44, 20))
    rows = []
    for row in tables[args.table](args, aipr_jax.load_dataset(source, size=plain.size), plain):
        rows.append(row)
        print(*row, sep=" | ", flush=True)
    write_table(args.out / f"table{args.table}.csv", list(map(str, rows[0])), rows[1:])
