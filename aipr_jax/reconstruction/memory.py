"""What a job needs of memory, and so how many frames a machine can take at once."""

import jax
import psutil

from aipr_jax.errors import InputError
from aipr_jax.geometry.grid import Grid, check_indices
from aipr_jax.parallel import cores

# Peaks of whole runs, with one frame being written while the next is computed. Those of MLOS and SF-MART were
# measured so on a large volume; the rest are estimates.
_BYTES_PER_VOXEL = {"mlos": 12, "mart": 12, "sf-mart": 12, "aipr": 15, "aipr-loop": 30, "fit": 8, "correlation": 10}
_BYTES_PER_PIXEL = 250  # of all cameras, for `fit`; the others need less
_CORES_PER_FRAME = {"aipr": 8, "aipr-loop": 8}  # the others gain little from more than two


def check_memory(grid: Grid, work: str) -> None:
    """Refuses a grid that is too large for the `work`: a method or a technique of velocimetry."""
    if work not in _BYTES_PER_VOXEL:
        return
    check_indices(grid.voxels, grid)
    needed = grid.voxels * _BYTES_PER_VOXEL[work]
    on_device = None if work == "fit" else (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    if needed > (available := on_device or psutil.virtual_memory().available):
        raise InputError(
            f"a volume of {' × '.join(map(str, grid.shape[::-1]))} voxels cannot fit in memory: "
            f"{work} needs {needed / 1e9:.3g} GB of {available / 1e9:.3g} GB available. "
            "Use smaller bounds, a larger voxel_size, or --method fit --no-volume and tracking"
        )


def frames_at_once(grid: Grid, pixels: int, work: str, asked: int | None) -> int:
    """Per device. On a CPU, as many as the cores can serve and a quarter of the free memory can hold."""
    if asked is not None and asked < 1:
        raise InputError(f"--jobs must be at least 1, not {asked}")
    if asked or jax.default_backend() != "cpu":
        return asked or 1
    needed = 2**28 + pixels * _BYTES_PER_PIXEL + grid.voxels * _BYTES_PER_VOXEL.get(work, 0)
    by_cores = cores() // _CORES_PER_FRAME.get(work, 2) // jax.local_device_count()
    return max(1, min(by_cores, psutil.virtual_memory().available // 4 // needed))
