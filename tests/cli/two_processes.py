"""One of two processes: EXPERIMENT OUT PORT PROCESS."""

import sys

import jax

import aipr_jax
from aipr_jax.piv.results import report

if __name__ == "__main__":
    experiment, out, port, process = sys.argv[1:]
    jax.config.update("jax_platforms", "cpu")
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, 2, int(process), coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    report._fields = lambda *_: ()  # drawing them takes longer than the rest
    aipr_jax.velocity(experiment, out, aipr_jax.VelocitySettings(pairing="time-resolved"), method="mlos")
