"""What a batch scheduler has given this process: its memory and its GPUs. Neither psutil nor JAX works that out."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

import psutil

# For the controllers that /proc/self/cgroup names in versions 2 and 1: the folder, the files of the limit and the
# usage, and the line of memory.stat for cached files, which count as used but are given up on demand.
_CGROUPS = {
    "": ("sys/fs/cgroup", "memory.max", "memory.current", "inactive_file"),
    "memory": ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def available_memory(root: Path = Path("/")) -> int:
    """Free bytes of the machine, or of the control group of a SLURM job or a container if those are fewer."""
    free, listing = psutil.virtual_memory().available, root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controller, name = line.split(":", 2)
        if controller not in _CGROUPS:
            continue
        (mount, limit_file, usage_file, cached), own = _CGROUPS[controller], Path(name.lstrip("/"))
        for folder in (root / mount / group for group in (own, *own.parents)):  # SLURM limits the job, not the task
            if (folder / limit_file).exists() and (limit := (folder / limit_file).read_text().strip()) != "max":
                counts = dict(row.split() for row in (folder / "memory.stat").read_text().splitlines())
                free = min(free, int(limit) - int((folder / usage_file).read_text()) + int(counts.get(cached, 0)))
    return max(free, 0)


def _place_on_node(environment: Mapping[str, str]) -> tuple[int, int] | None:
    """This process's number among those on its node, and their count. As in JAX, Open MPI goes before SLURM."""
    if "OMPI_COMM_WORLD_LOCAL_SIZE" in environment:
        return int(environment["OMPI_COMM_WORLD_LOCAL_RANK"]), int(environment["OMPI_COMM_WORLD_LOCAL_SIZE"])
    if "SLURM_STEP_TASKS_PER_NODE" not in environment:
        return None
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", environment["SLURM_STEP_TASKS_PER_NODE"])  # such as "2(x3),1"
    per_node = [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))]
    return int(environment["SLURM_LOCALID"]), per_node[int(environment["SLURM_NODEID"])]


def own_gpus(environment: Mapping[str, str] = os.environ, root: Path = Path("/")) -> list[int] | None:
    """This process's share of the GPUs that it can see, or None to leave the choice to JAX.

    JAX takes the one GPU whose number is the task's, which leaves the others of a one-task node idle, and finds none
    where SLURM shows each task only its own.
    """
    listed = environment.get("CUDA_VISIBLE_DEVICES")
    gpus = len(list(root.glob("dev/nvidia[0-9]*") if listed is None else filter(None, listed.split(","))))
    if not gpus or "JAX_LOCAL_DEVICE_IDS" in environment or not (place := _place_on_node(environment)):
        return None
    is_bound = "SLURM_GPUS_PER_TASK" in environment or "gpu" in environment.get("SLURM_TRES_PER_TASK", "")
    task, tasks = (0, 1) if is_bound and "OMPI_COMM_WORLD_LOCAL_SIZE" not in environment else place
    each = gpus // tasks  # the same for all, as a sharded batch needs
    return list(range(task * each, (task + 1) * each)) or [task % gpus]
