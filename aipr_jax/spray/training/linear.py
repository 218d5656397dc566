"""The default's linear head: logistic regression on the features of the images and of their changed views."""

import math

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.nn import softmax

from aipr_jax.spray.training.fitting import Job, Layer, calibration, cross_entropy, standardisation, validation_scores
from aipr_jax.spray.training.folds import FOLDS, Examples, draw, fold_weights, train_heads
from aipr_jax.training.loop import Task
from aipr_jax.training.step import Tree

_STEPS = 600
_PENALTIES = (0.01, 0.03, 0.1, 0.3, 1.0)  # on half the squared weights, against the loss summed over examples
_STEADINESS = 1.0  # on the symmetric Kullback-Leibler divergence of an example's probabilities with and without jitter
_RECORDING_OFFSET = 0.3  # how freely a recording's own lean towards a class is set aside, beside features of length 1


def fit_linear(job: Job, examples: Examples) -> tuple[Layer, np.ndarray, float]:
    """At several penalties, for examples that begin with the job's images.

    Returns the best penalty's layer, each image's logits from the head that left it out, and that penalty.
    """
    labels, count, (mean, scale) = job.data.labels, len(examples.features), standardisation(examples.features)
    scale = scale * math.sqrt(len(scale))
    examples = examples._replace(
        features=(examples.features - mean) / scale, unchanged=(examples.unchanged - mean) / scale
    )
    heads, images = (FOLDS + 1, len(_PENALTIES), len(job.data.classes)), examples.take(np.arange(len(labels)))
    learned_from = np.maximum((examples.left_out == 0).sum(0), 1).astype(np.float32)
    penalty = np.array(_PENALTIES, np.float32)[:, None] / learned_from[:, None, None]

    def loss(head: Tree, statistics: Tree, batch: Examples, _key: Array) -> tuple[Array, Tree]:
        offsets = _RECORDING_OFFSET * job.units.are_recordings * jnp.tensordot(batch.units, head["offsets"], 1)
        changed, unchanged = (
            jnp.tensordot(own, head["kernel"], 1) + head["bias"] + offsets for own in (batch.features, batch.unchanged)
        )
        errors = optax.softmax_cross_entropy(changed, batch.targets[:, None, None])
        errors += _STEADINESS * ((softmax(changed) - softmax(unchanged)) * (changed - unchanged)).sum(-1)
        fit = (errors * fold_weights(batch.left_out)[..., None]).sum()
        size = (penalty * ((head["kernel"] ** 2).sum(0) + (head["offsets"] ** 2).sum(0))).sum() / 2
        return (fit + size) / (heads[0] * heads[1]), statistics

    def best(head: Tree) -> tuple[int, np.ndarray]:
        logits = (np.tensordot(images.features, head["kernel"], 1) + head["bias"])[np.arange(len(labels)), images.fold]
        return min(
            enumerate(logits.swapaxes(0, 1)), key=lambda p: cross_entropy(calibration(p[1], labels) * p[1], labels)
        )

    shapes = {"kernel": (len(scale), *heads), "bias": heads, "offsets": (examples.units.shape[1], *heads)}
    task = Task(
        loss,
        optax.adam(optax.cosine_decay_schedule(job.recipe.learning_rate, _STEPS), eps=1e-12),
        lambda step: examples.take(draw(job, count, job.recipe.batch, step)),
        lambda head, _: validation_scores(best(head)[1], labels),
        job.settings,
    )
    start = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
    head = train_heads(job, task, start, {}, "linear", _STEPS, 3).params
    chosen, logits = best(head)
    kernel = head["kernel"][:, -1, chosen] / scale[:, None]
    return Layer(kernel, head["bias"][-1, chosen] - mean @ kernel), logits, _PENALTIES[chosen]
