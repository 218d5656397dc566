"""The paper's training: the last residual block and a new head learn from blended and moved images."""

import functools
from typing import Any

import jax
import numpy as np
import optax
from jax import Array
from scipy.special import softmax

from aipr_jax.errors import InputError
from aipr_jax.models.resnet import ResNet, Variables
from aipr_jax.spray.classifier import for_inference, in_batches, pool, stream_maps
from aipr_jax.spray.data.splits import divide
from aipr_jax.spray.training.fitting import (
    FittedWeights,
    Job,
    Layer,
    calibration,
    class_bias,
    make_head,
    mixed_and_moved,
    step_maps,
    validation_scores,
)
from aipr_jax.spray.training.folds import fold_members
from aipr_jax.spray.training.recipe import SprayRecipe
from aipr_jax.training.loop import Plateau, Task, train
from aipr_jax.training.step import Tree

PAPER_SHARES = (0.75, 0.15, 0.10)  # training, validation, test


@jax.jit(static_argnums=0)
def _features(network: ResNet, variables: Variables, maps: Array) -> Array:
    last = network.layers[-1]
    outputs: Any = network.apply(variables, maps, [last], method="maps")
    return pool(outputs[last], None)


def batch_loss(
    network: ResNet, recipe: SprayRecipe, params: Tree, statistics: Tree, batch: Tree, key: Array, frozen: Variables
) -> tuple[Array, Tree]:
    """The loss of (images, one-hot labels)."""
    images, targets = mixed_and_moved(key, recipe, *batch)
    maps = step_maps(network, frozen, images)
    variables, layers = {"params": params, "batch_stats": statistics}, [network.layers[-1], "head"]
    outputs: Any = network.clone(products="float32").apply(
        variables, maps, layers, train=True, method="maps", mutable="batch_stats"
    )
    return optax.softmax_cross_entropy(outputs[0]["head"], targets).mean(), outputs[1]["batch_stats"]


def fit_last_block(job: Job, shares: tuple[float, ...] = PAPER_SHARES) -> FittedWeights:
    """Keeps the epoch with the lowest validation loss, and scores the test part, or without one the validation part."""
    recipe, data, last = job.recipe, job.data, job.network.layers[-1]
    network = job.network.clone(classes=len(data.classes))
    part = divide(job.units.number, data.labels, shares, recipe.seed)
    training, validation, test = (np.flatnonzero(part == i) for i in range(3))
    if not len(validation):
        raise InputError("there are too few recordings to set one aside for validation")
    frozen = {kind: {name: own[name] for name in network.layers[:-1]} for kind, own in job.pretrained.items()}
    per_epoch, one_hot = -(-len(training) // recipe.batch), np.eye(len(data.classes), dtype=np.float32)

    def frozen_maps(chosen: np.ndarray) -> list[np.ndarray]:
        return list(stream_maps(network, frozen, (job.correction.apply(data.images[i]) for i in chosen)))

    def score(params: Tree, statistics: Tree, maps: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        variables = for_inference(network, {"params": params, "batch_stats": statistics})
        features = np.stack(list(in_batches(functools.partial(_features, network, variables), maps)))
        return features, features @ params["head"]["kernel"] + params["head"]["bias"]

    def batch(step: int) -> Tree:
        order = np.random.default_rng([recipe.seed, step // per_epoch]).permutation(training)
        chosen = order.take(step % per_epoch * recipe.batch + np.arange(recipe.batch), mode="wrap")
        return job.correction.apply(data.images[chosen]), one_hot[data.labels[chosen]]

    validation_maps, truth = frozen_maps(validation), data.labels[validation]
    task = Task(
        functools.partial(batch_loss, network, recipe),
        optax.adam(recipe.learning_rate),
        batch,
        lambda params, statistics: validation_scores(score(params, statistics, validation_maps)[1], truth),
        job.settings,
        (for_inference(network, frozen),),
        plateau := Plateau("validation_loss", recipe.slow_after, recipe.stop_after),
    )
    shape = (len(job.pretrained["params"]["head"]["kernel"]), len(data.classes))
    new_head = {"kernel": np.zeros(shape, np.float32), "bias": np.zeros(shape[1], np.float32)}
    state, history = train(
        task,
        {last: job.pretrained["params"][last], "head": new_head},
        {last: job.pretrained["batch_stats"][last]},
        job.out / "checkpoints",
        steps=recipe.epochs * per_epoch,
        checkpoint_every=per_epoch,
        seed=recipe.seed,
        on_progress=job.reporter(recipe.epochs * per_epoch),
    )
    params, statistics = state.params, state.statistics
    features, _ = score(params, statistics, frozen_maps(training))
    _, logits = score(params, statistics, validation_maps)
    factor, bias = calibration(logits, truth), class_bias(job, data.labels[training])
    folds = fold_members(job)[training]
    head = make_head(features, folds, None, Layer(**params["head"]), factor, bias)
    variables = {"params": frozen["params"] | {last: params[last]}, "batch_stats": frozen["batch_stats"] | statistics}
    chosen: dict[str, Any] = {"epoch": plateau.best(history) + 1, "epochs": len(history), "temperature": 1 / factor}
    scored, chosen["scored_on"] = (test, "test") if len(test) else (validation, "validation")
    logits = score(params, statistics, frozen_maps(test))[1] if len(test) else logits
    return FittedWeights(variables, head, scored, softmax(factor * logits + bias, 1), chosen)
