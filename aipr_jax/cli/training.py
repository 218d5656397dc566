"""The subcommand that trains reconstruction networks."""

import math
import shlex
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from aipr_jax.cli.terminal import join_job, keep_compilations, progress_bar
from aipr_jax.errors import InputError
from aipr_jax.learned.schedule import SCHEDULES, Network


def train(
    *,
    out: Path,
    method: Network = "aipr-loop",
    experiment: Path | None = None,
    preset: Literal["mixed", "paper"] | None = None,
    steps: int | None = None,
    stages: int | None = None,
    batch: int | None = None,
    fields: int | None = None,
    learning_rate: float | None = None,
    checkpoint_every: int | None = None,
    seed: int | None = None,
    distributed: bool = False,
) -> None:
    """Train a reconstruction network on scenes made on the fly. The same command resumes a stopped run.

    Args:
        out: Folder for the model, checkpoints, metrics and learning curve. Give it to `reconstruct --model`.
        method: Which network.
        experiment: Train for this experiment's own cameras, spots, seeding and noise.
        preset: Without an experiment: mixed (the default, and the shipped weights') or the paper's recipe.
        steps: Optimiser steps per stage. This and the next five default to the preset's.
        stages: Of aipr-loop.
        batch: Sub-fields per step, over all devices.
        fields: Whole fields held in memory, about 0.1 GB each.
        learning_rate: Adam's highest.
        checkpoint_every: Steps between checkpoints and validations.
        seed: Of the scenes, batches and first weights.
        distributed: Join the other processes of a SLURM or MPI job, through jax.distributed.
    """
    if experiment and preset:
        raise InputError("give --experiment or --preset, not both")
    given = dict(
        steps=steps,
        stages=stages,
        batch=batch,
        fields=fields,
        learning_rate=learning_rate,
        checkpoint_every=checkpoint_every,
        seed=seed,
    )
    changes: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    schedule = replace(SCHEDULES[method, "rig" if experiment else preset or "mixed"], **changes)
    keep_compilations()
    import jax

    if distributed:
        join_job()
    from aipr_jax.learned.recipes import preset_recipe
    from aipr_jax.learned.train import train_model
    from aipr_jax.piv.rig.rig_recipe import rig_recipe

    recipe = rig_recipe(experiment) if experiment else preset_recipe(preset or "mixed", method)
    if batch is None:
        schedule = replace(schedule, batch=math.lcm(schedule.batch, jax.device_count()))
    with progress_bar(method) as advance:
        train_model(recipe, out, schedule, advance)
    print(f"Use it with: aipr reconstruct EXPERIMENT --out DIR --method {method} --model {shlex.quote(str(out))}")


COMMANDS = (train,)
