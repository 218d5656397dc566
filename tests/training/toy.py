"""Trains a one-layer network with batch normalisation: FOLDER DEVICES STOP_AFTER [PORT PROCESS]."""

import os
import sys
from pathlib import Path

import jax
import numpy as np
import optax

from aipr_jax import ParticleNet, dice_loss
from aipr_jax.training.loop import Task, train


def run(folder, stop_after=99, settings=None):
    network = ParticleNet(layers=1, channels=2)

    def loss(params, statistics, batch, key):
        noisy = batch + 0.1 * jax.random.normal(key, batch.shape)
        out, changed = network.apply({"params": params, "batch_stats": statistics}, noisy, train=True, mutable=True)
        return dice_loss(out, batch[..., 0]), changed["batch_stats"]

    def batch(step):
        return (
            np.random.default_rng(step).random((4, 4, 5, 6, 1), np.float32)
            * np.arange(1, 5, dtype="f").reshape(4, 1, 1, 1, 1)
            / 4
        )

    def die(step, _history):
        if step == stop_after:
            os._exit(9)

    start = jax.device_get(jax.jit(network.init)(jax.random.key(0), batch(0)))
    task = Task(loss, optax.adam(0.05), batch, lambda *_: {}, settings or {})
    return train(
        task, start["params"], start["batch_stats"], Path(folder), steps=6, checkpoint_every=2, on_progress=die
    )


def flatten(state, history):
    leaves = jax.tree.leaves((state.params, state.statistics, [row["loss"] for row in history]))
    return np.concatenate([np.ravel(leaf) for leaf in leaves])


if __name__ == "__main__":
    folder, devices, stop_after, *cluster = sys.argv[1:]
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", int(devices))
    if cluster:
        address = f"127.0.0.1:{cluster[0]}"
        jax.distributed.initialize(
            address, 2, int(cluster[1]), coordinator_bind_address=address, cluster_detection_method="deactivate"
        )
    state, history = run(folder, int(stop_after))
    if jax.process_index() == 0:
        np.save(f"{folder}.npy", flatten(state, history))
