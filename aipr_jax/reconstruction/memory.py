"""What a job needs of memory, and so how many frames a machine can take at once."""

import jax

from aipr_jax.cluster import available_memory
from aipr_jax.errors import InputError
from aipr_jax.geometry.grid import Grid, check_indices
from aipr_jax.parallel import cores
from aipr_jax.xla import on_cpu

# Peaks of whole runs, with one frame being written while the next is computed, as measured on a large volume. That of
# `aipr` adds the tiles of eight cores, MART holds what SF-MART does, and those of `fit` and correlation are rounded up.
_BYTES_PER_VOXEL = {"mlos": 12, "mart": 12, "sf-mart": 12, "aipr": 15, "aipr-loop": 14, "fit": 8, "correlation": 10}
_BYTES_PER_PIXEL = 250  # of all cameras, for `fit`; the others need less
_HOST_BYTES_PER_VOXEL = 8  # beside an accelerator: two float32 volumes, of which one is being written
_BYTES_PER_FRAME = 2**28  # whatever its size
_CORES_PER_FRAME = {"aipr": 8, "aipr-loop": 8}  # the others gain little from more than two


def device_memory() -> int | None:
    """The bytes that JAX may take on this process's smallest accelerator; None on a CPU."""
    limits = [(device.memory_stats() or {}).get("bytes_limit") for device in jax.local_devices()]
    return min(filter(None, limits), default=None)


def check_memory(grid: Grid, work: str, pixels: int = 0) -> None:
    """Refuses a job that is too large for the `work`: a method or a technique of velocimetry.

    `pixels` are those of all cameras, which is what `fit` holds on a GPU.
    """
    is_fit, on_device = work.startswith("fit"), device_memory()
    if is_fit and on_device and (needed := pixels * _BYTES_PER_PIXEL) > on_device:
        raise InputError(
            f"images of {pixels / 1e6:.3g} megapixels in all cannot fit in the GPU's memory: fit needs "
            f"{needed / 1e9:.3g} GB of {on_device / 1e9:.3g} GB available. Crop them, or set JAX_PLATFORMS=cpu"
        )
    if work not in _BYTES_PER_VOXEL:
        return
    check_indices(grid.voxels, grid)
    places = [("memory", _HOST_BYTES_PER_VOXEL if on_device else _BYTES_PER_VOXEL[work], available_memory())]
    if on_device and not is_fit:
        places.append(("the GPU's memory", _BYTES_PER_VOXEL[work], on_device))
    for place, per_voxel, available in places:
        if (needed := grid.voxels * per_voxel) > available:
            raise InputError(
                f"a volume of {' × '.join(map(str, grid.shape[::-1]))} voxels cannot fit in {place}: "
                f"{work} needs {needed / 1e9:.3g} GB of {available / 1e9:.3g} GB available. "
                "Use smaller bounds, a larger voxel_size, or --method fit --no-volume and tracking"
            )


def frames_at_once(grid: Grid, pixels: int, work: str, asked: int | None) -> int:
    """Per device. On a CPU, as many as the cores can serve and a quarter of the free memory can hold."""
    if asked is not None and asked < 1:
        raise InputError(f"--jobs must be at least 1, not {asked}")
    if asked or not on_cpu():
        return asked or 1
    needed = _BYTES_PER_FRAME + pixels * _BYTES_PER_PIXEL + grid.voxels * _BYTES_PER_VOXEL.get(work, 0)
    by_cores = cores() // _CORES_PER_FRAME.get(work, 2) // jax.local_device_count()
    return max(1, min(by_cores, available_memory() // 4 // needed))
