"""Trains, cross-validates and evaluates classifiers."""

import logging
from dataclasses import asdict, replace
from pathlib import Path

import jax
import numpy as np

from aipr_jax.errors import InputError
from aipr_jax.io.weights import MODEL_FILE
from aipr_jax.parallel import Progress, quiet
from aipr_jax.spray.classifier import Classifier, classify_squares, in_batches, judge_maps
from aipr_jax.spray.data.dataset import Dataset, load_dataset
from aipr_jax.spray.data.frames import read_correction
from aipr_jax.spray.data.splits import divide, find_units, look_alikes, thumbnails
from aipr_jax.spray.labels import same_name
from aipr_jax.spray.model_file import save_classifier
from aipr_jax.spray.pretrained import load_resnet
from aipr_jax.spray.scoring.report import check_scores_folder, write_scores
from aipr_jax.spray.scoring.scores import Scores, score
from aipr_jax.spray.training.features import cache_maps, fit_features
from aipr_jax.spray.training.fitting import FittedWeights, Job
from aipr_jax.spray.training.folder import open_folder
from aipr_jax.spray.training.last_block import PAPER_SHARES, fit_last_block
from aipr_jax.spray.training.recipe import PRESETS, SprayRecipe

log = logging.getLogger(__name__)

Data = Dataset | Path | str  # or a folder per class, or a CSV of path, label and group
_NEGLECTED = 0.25  # recall
_judge_maps = jax.jit(judge_maps)


def _prepare(data: Data, out: Path | str, recipe: SprayRecipe, on_progress: Progress) -> Job:
    source = "the data" if isinstance(data, Dataset) else data
    if not isinstance(data, Dataset):
        if Path(data).is_dir() and Path(out).resolve().is_relative_to(Path(data).resolve()):
            raise InputError(f"{out} would become a class of {data}: choose a folder outside it")
        data = load_dataset(data, size=recipe.size, bits=recipe.bits, crop=recipe.crop, on_progress=on_progress)
    elif recipe.crop and tuple(recipe.crop) != (data.crop or ())[:4]:
        raise InputError("the recipe's crop must also be given to load_dataset")
    correction = read_correction(recipe.mask, recipe.background, data.images.shape[1], data.crop, data.bits)
    counts = dict(zip(data.classes, np.bincount(data.labels, minlength=len(data.classes)), strict=True))
    listing = ", ".join(f"{name} {count}" for name, count in counts.items())
    if sum(count >= 2 for count in counts.values()) < 2:
        raise InputError(f"{source}: training needs two classes of two images or more, and found {listing}")
    log.info("%d images: %s", len(data), listing)
    for name in (name for name, count in counts.items() if not count):
        log.warning("the class %s has no images: it keeps its column, and is never predicted", name)
    network, pretrained = load_resnet(recipe.weights)
    check_scores_folder(Path(out))
    return Job(
        data,
        find_units(data),
        recipe,
        correction,
        network.clone(products="bfloat16"),
        pretrained,
        Path(out),
        on_progress,
    )


def _refuse_trainings_folder(out: Path) -> None:
    if (out / "checkpoints").exists():
        raise InputError(f"{out} holds a training's own scores: choose another folder")


def _classifier(job: Job, fitted: FittedWeights) -> Classifier:
    data = job.data
    training = {
        "recipe": asdict(job.recipe),
        "chosen": fitted.chosen,
        "groups": sorted(set(data.groups) - {""}),
        "depth": data.depth,
    }
    size, seen = data.images.shape[1], thumbnails(data.images)
    return Classifier(
        data.classes,
        job.network,
        fitted.variables,
        fitted.head,
        size,
        data.bits,
        seen,
        training,
        data.crop,
        job.correction,
    )


def train_classifier(
    data: Data,
    out: Path | str,
    recipe: SprayRecipe = PRESETS["features"],
    on_progress: Progress = quiet,
) -> tuple[Classifier, Scores]:
    """Trains, resuming from any checkpoints in `out`, and scores on held-out recordings.

    Leaves model.safetensors, the scores and the learning curve there.
    """
    job = _prepare(data, out, recipe, on_progress)
    open_folder(job)
    fitted = fit_features(job, cache_maps(job)) if recipe.method == "features" else fit_last_block(job)
    model, held_out, doubts = _classifier(job, fitted), job.data.take(fitted.held_out), list(job.units.doubts)
    if fitted.chosen.get("scored_on") == "validation":
        doubts.append("no recording was left for a test, so these are the images that chose the best epoch")
    scores = score(fitted.probabilities, held_out.labels, job.units.number[fitted.held_out], model.classes, doubts)
    missed = [name for name, own in zip(model.classes, scores.recall, strict=True) if own and own.value < _NEGLECTED]
    if missed and not recipe.balance:
        log.warning("%s: seldom predicted. To favour rare classes, repeat this with --balance", ", ".join(missed))
    if jax.process_index() == 0:
        save_classifier(model, job.out / MODEL_FILE)
        write_scores(job.out, scores, held_out, fitted.probabilities)
    return model, scores


def cross_validate(
    data: Data,
    out: Path | str,
    recipe: SprayRecipe = PRESETS["features"],
    folds: int | None = None,
    on_progress: Progress = quiet,
) -> Scores:
    """Scores every image by a whole training that never saw its fold.

    The folds are those of the CSV's fold column, or else `folds` (5) sets of whole recordings.
    """
    if folds is not None and folds < 2:
        raise InputError(f"--folds must be at least 2, not {folds}")
    job = _prepare(data, out, recipe, on_progress)
    data, units, doubts = job.data, job.units, list(job.units.doubts)
    _refuse_trainings_folder(job.out)
    if folds is None and (data.folds != "").all():
        fold = np.unique(data.folds, return_inverse=True)[1]
        if not fold.any():
            raise InputError("the fold column names only one fold")
        if units.are_recordings and len(set(zip(units.number, fold, strict=True))) > units.number.max() + 1:
            doubts.append("the fold column puts frames of one recording in different folds")
    else:
        fold = divide(units.number, data.labels, [1] * (folds or 5), recipe.seed)
    maps = cache_maps(job) if recipe.method == "features" else []
    probabilities = np.zeros((len(data), len(data.classes)))
    for k in np.unique(fold):
        kept, tested = np.flatnonzero(fold != k), np.flatnonzero(fold == k)
        own = replace(
            job, data=data.take(kept), units=units._replace(number=units.number[kept]), out=job.out / f"fold_{k}"
        )
        open_folder(own)
        if maps:
            head = jax.device_put(fit_features(own, [maps[i] for i in kept]).head)
            verdicts = in_batches(lambda batch, head=head: _judge_maps(head, batch), (maps[i] for i in tested))  # type: ignore[misc]
            probabilities[tested] = [verdict.probabilities for verdict in verdicts]
        else:
            model = _classifier(own, fit_last_block(own, PAPER_SHARES[:2]))
            probabilities[tested] = classify_squares(model, data.images[tested]).probabilities
    scores = score(probabilities, data.labels, units.number, data.classes, doubts)
    write_scores(job.out, scores, data, probabilities)
    return scores


def evaluate(
    model: Classifier,
    data: Data,
    out: Path | str | None = None,
    *,
    bits: int | None = None,
    on_progress: Progress = quiet,
) -> Scores:
    """Scores a model on labelled images, matching classes by name, and checks that it was not trained on them."""
    source = "the data" if isinstance(data, Dataset) else data
    if out is not None:
        _refuse_trainings_folder(Path(out))
        check_scores_folder(Path(out))
    if not isinstance(data, Dataset):
        data = load_dataset(
            data, size=model.size, bits=bits, least_bits=model.bits or 12, crop=model.crop, on_progress=on_progress
        )
    index = {same_name(name): i for i, name in enumerate(model.classes)}
    if unknown := sorted({data.classes[c] for c in data.labels if same_name(data.classes[c]) not in index}):
        raise InputError(f"{source}: the model has no class {unknown[0]!r}; its classes are {', '.join(model.classes)}")
    labels = np.array([index[same_name(data.classes[c])] for c in data.labels])
    data, doubts = replace(data, labels=labels, classes=model.classes), []
    if shared := sorted(set(data.groups) & set(model.training["groups"])):
        doubts.append(f"{len(shared)} of these recordings, such as {shared[0]}, have the name of one it was trained on")
    by_name = bool(model.training["groups"]) and bool((data.groups != "").all())
    alike = np.unique(look_alikes(thumbnails(data.images), model.seen, copies=by_name)[:, 0])
    if len(alike) > 0.02 * len(data):
        doubts.append(
            f"{len(alike)} images, such as {data.names[alike[0]]}, are near-duplicates of its training images"
        )
    probabilities = classify_squares(model, data.images).probabilities
    scores = score(probabilities, labels, find_units(data).number, model.classes, doubts)
    if out is not None:
        write_scores(Path(out), scores, data, probabilities)
    return scores
