"""The training loop: steps, validation and Orbax checkpoints, resumable on any number of devices."""

import json
import re
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
from orbax.checkpoint import checkpoint_managers as keep

from aipr_jax.errors import InputError, check_version
from aipr_jax.training.step import Loss, TrainState, Tree, data_mesh, make_step, replicate, shard_batch

FORMAT_VERSION = 1
History = list[dict[str, float]]


@dataclass(frozen=True)
class Plateau:
    """What to do when a validation score stops falling. Patience is counted in checkpoints."""

    score: str
    slow_after: int  # the rate is then divided by ten
    stop_after: int

    def best(self, history: History) -> int:
        return int(np.argmin([row[self.score] for row in history]))

    def slowing(self, history: History) -> float:
        """The factor on the learning rate. It follows from the history alone, so a resumed run has the same."""
        waits = [i - self.best(history[: i + 1]) for i in range(len(history))]
        return 0.1 ** sum(wait > 0 and wait % self.slow_after == 0 for wait in waits)

    def is_over(self, history: History) -> bool:
        return bool(history) and len(history) - 1 - self.best(history) >= self.stop_after


@dataclass(frozen=True)
class Task:
    """What to train."""

    loss: Loss
    optimiser: optax.GradientTransformation
    batch: Callable[[int], Tree]  # the whole batch of a step, the same whenever and wherever it is asked for
    validate: Callable[[Tree, Tree], Mapping[str, float]]  # params, statistics -> scores
    settings: Mapping[str, Any]  # JSON values that a checkpoint must share to be resumed
    frozen: tuple[Tree, ...] = ()  # further arguments of the loss, which are neither trained nor saved
    plateau: Plateau | None = None


def train(
    task: Task,
    params: Tree,
    statistics: Tree,
    folder: Path,
    *,
    steps: int,
    checkpoint_every: int,
    seed: int = 0,
    on_progress: Callable[[int, History], None] = lambda step, history: None,
) -> tuple[TrainState, History]:
    """Trains up to `steps`, from the newest checkpoint in `folder` if there is one.

    Returns the state, on the host, and one row of step, seconds, mean loss and scores per checkpoint.
    With a `task.plateau`, the state is that of the best checkpoint.
    """
    mesh = data_mesh()
    state = replicate(TrainState(jax.numpy.int32(0), params, statistics, task.optimiser.init(params)), mesh)
    record = json.loads(json.dumps({"format_version": FORMAT_VERSION, "settings": task.settings, "history": []}))
    advance = make_step(task.loss, task.optimiser, mesh, seed)
    frozen, plateau = replicate(task.frozen, mesh), task.plateau
    best = keep.BestN(get_metric_fn=lambda metrics: metrics["best_step"], n=1)
    policy = keep.AnyPreservationPolicy([keep.LatestN(2), best]) if plateau else keep.LatestN(2)
    options = ocp.CheckpointManagerOptions(
        preservation_policy=policy, best_fn=best.get_metric_fn if plateau else None, enable_async_checkpointing=False
    )
    with ocp.CheckpointManager(folder.resolve(), options=options) as manager:
        if manager.latest_step() is not None:
            state, record = _restore(manager, max(manager.all_steps()), state, record["settings"], folder)
        history, losses = record["history"], []
        started = time.perf_counter() - (history[-1]["seconds"] if history else 0)
        slowing = plateau.slowing(history) if plateau else 1.0
        for step in range(int(state.step) + 1, steps + 1):
            if plateau and plateau.is_over(history):
                break
            state, loss = advance(state, shard_batch(task.batch(step - 1), mesh), frozen, slowing)
            losses.append(loss)
            if step % checkpoint_every == 0 or step == steps:
                mean_loss, losses = float(np.mean(jax.device_get(losses))), []
                if not np.isfinite(mean_loss):
                    raise InputError(f"{folder}: training diverged before step {step}; lower the learning rate")
                scores = task.validate(*jax.device_get((state.params, state.statistics)))
                history.append({"step": step, "seconds": time.perf_counter() - started, "loss": mean_loss, **scores})
                slowing = plateau.slowing(history) if plateau else 1.0
                mark = {"best_step": step * (plateau.best(history) == len(history) - 1)} if plateau else None
                _save(manager, step, state, record, mark)
            on_progress(step, history)
        if plateau:
            state, _ = _restore(manager, history[plateau.best(history)]["step"], state, record["settings"], folder)
    return jax.device_get(state), history


def _save(
    manager: ocp.CheckpointManager, step: int, state: TrainState, record: dict[str, Any], metrics: dict[str, int] | None
) -> None:
    saving = ocp.args.Composite(state=ocp.args.StandardSave(state), record=ocp.args.JsonSave(record))
    failure = f"{manager.directory}: the checkpoint of step {step} was not saved"
    try:
        saved = manager.save(step, args=saving, metrics=metrics)
    except (ValueError, OSError) as error:  # TensorStore reports a full disk as a long ValueError
        cause = re.search(r": ([^:]+) \[os_error_code", str(error))
        raise OSError(f"{failure}: {cause[1] if cause else str(error)[:300]}") from error
    if not saved:
        raise OSError(failure)


def _restore(
    manager: ocp.CheckpointManager, step: int, fresh: TrainState, settings: Mapping[str, Any], folder: Path
) -> tuple[TrainState, dict[str, Any]]:
    def restore(**item: Any) -> Any:
        try:
            return manager.restore(step, args=ocp.args.Composite(**item))
        except Exception as error:  # Orbax and TensorStore raise many kinds, plain Exception among them
            raise InputError(
                f"{folder}: checkpoint {step} is damaged ({str(error)[:200]}); delete it to resume from the one before"
            ) from error

    record = restore(record=ocp.args.JsonRestore()).record
    check_version(record["format_version"], FORMAT_VERSION, folder)
    if changed := [name for name in settings if settings[name] != record["settings"].get(name)]:
        raise InputError(
            f"{folder} holds a run with another {', '.join(changed)}: repeat its settings or use a new folder"
        )
    target = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=a.sharding), fresh)
    return restore(state=ocp.args.StandardRestore(target)).state, record
