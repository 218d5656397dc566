"""Jobs of several nodes, with the scheduler and the devices mocked."""

from types import SimpleNamespace

import jax
import psutil
import pytest

from aipr_jax import Grid, InputError, cluster
from aipr_jax.cli.terminal import join_job
from aipr_jax.reconstruction import memory
from aipr_jax.training.step import data_mesh


def slurm(per_node, node, task, gpus, **more):
    names = "SLURM_STEP_TASKS_PER_NODE", "SLURM_NODEID", "SLURM_LOCALID", "CUDA_VISIBLE_DEVICES"
    return dict(zip(names, map(str, (per_node, node, task, gpus)), strict=True)) | more


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        (slurm("1(x4)", 3, 0, "0,1,2,3"), [0, 1, 2, 3]),
        (slurm("4(x2)", 1, 2, "0,1,2,3"), [2]),
        (slurm("4(x2),2", 2, 1, "GPU-a,GPU-b,GPU-c,GPU-d"), [2, 3]),
        (slurm("4", 0, 3, "3"), [0]),
        (slurm("2", 0, 1, "2,3", SLURM_GPUS_PER_TASK="2"), [0, 1]),
        (slurm("2", 0, 1, "2,3", SLURM_TRES_PER_TASK="cpu=8,gres/gpu=2"), [0, 1]),
        (slurm("1", 0, 0, "0,1", JAX_LOCAL_DEVICE_IDS="1"), None),
        (slurm("2", 0, 1, ""), None),
        ({"OMPI_COMM_WORLD_LOCAL_RANK": "1", "OMPI_COMM_WORLD_LOCAL_SIZE": "2"}, [2, 3]),
        ({}, None),
    ],
)
def test_tasks_share_out_their_nodes_gpus(tmp_path, environment, expected):
    (tmp_path / "dev").mkdir()
    for name in ("0", "1", "2", "3", "ctl", "-uvm"):
        (tmp_path / "dev" / f"nvidia{name}").touch()
    assert cluster.own_gpus(environment, tmp_path) == expected


def test_a_job_is_joined_with_its_gpus_and_leaves_sigterm_alone(monkeypatch):
    seen = {}
    monkeypatch.setattr(cluster, "own_gpus", lambda: [2, 3])
    monkeypatch.setattr(jax.distributed, "initialize", lambda **options: seen.update(options, **jax.config.values))
    join_job()
    jax.config.update("jax_enable_preemption_service", True)
    assert seen["local_device_ids"] == [2, 3] and seen["jax_enable_preemption_service"] is False


def test_the_mesh_spans_nodes(monkeypatch):
    class Gpu:
        platform, device_kind = "gpu", "mock"

        def __init__(self, number):
            self.id, self.process_index, self.slice_index = number, number // 2, number // 2

    gpus = [Gpu(number) for number in range(4)]
    monkeypatch.setattr(jax, "devices", lambda: gpus)
    assert data_mesh().devices.tolist() == gpus


@pytest.mark.parametrize(
    ("line", "folder", "limit", "usage", "cached", "unlimited"),
    [
        ("0::/job/task", "", "memory.max", "memory.current", "inactive_file", "max"),
        (
            "5:cpu:/\n4:memory:/job/task",
            "memory",
            "memory.limit_in_bytes",
            "memory.usage_in_bytes",
            "total_inactive_file",
            2**63,
        ),
    ],
)
def test_memory_is_the_jobs_and_not_the_nodes(tmp_path, monkeypatch, line, folder, limit, usage, cached, unlimited):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=500))
    assert cluster.available_memory(tmp_path) == 500
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(line + "\n")
    for name, most in (("job", 100), ("job/task", unlimited)):
        (group := tmp_path / "sys/fs/cgroup" / folder / name).mkdir(parents=True)
        for file, content in {limit: most, usage: 70, "memory.stat": f"anon 9\n{cached} 25"}.items():
            (group / file).write_text(f"{content}\n")
    assert cluster.available_memory(tmp_path) == 55


def test_a_gpus_memory_and_the_hosts_are_both_checked(monkeypatch):
    gpus = [SimpleNamespace(memory_stats=lambda limit=limit: {"bytes_limit": limit}) for limit in (8e10, 4e9)]
    monkeypatch.setattr(jax, "local_devices", lambda: gpus)
    monkeypatch.setattr(memory, "available_memory", lambda: 1e10)
    large = Grid.centred((256, 2048, 2048))
    memory.check_memory(large, "fit", 4 * 10**6)
    with pytest.raises(InputError, match=r"GPU's memory: sf-mart needs 12\.9 GB of 4 GB"):
        memory.check_memory(large, "sf-mart")
    with pytest.raises(InputError, match="40 megapixels in all cannot fit in the GPU's memory"):
        memory.check_memory(large, "fit --no-volume", 4 * 10**7)
    monkeypatch.setattr(memory, "available_memory", lambda: 1e9)
    with pytest.raises(InputError, match=r"cannot fit in memory: fit needs 8\.59 GB of 1 GB"):
        memory.check_memory(large, "fit", 4 * 10**6)
