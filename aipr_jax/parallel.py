"""Gives each CPU core work of its own. XLA splits only single operations, which gains nothing on small ones."""

import functools
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from aipr_jax.xla import is_traced, on_cpu

Item = TypeVar("Item")
Result = TypeVar("Result")
Progress = Callable[[int, int, str], None]  # items done, their total, and a note on what is being done


def quiet(*_progress: object) -> None:
    """Shows no progress."""


def cores() -> int:
    """Those that this process may use, which under SLURM are fewer than the machine's."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def in_threads(function: Callable[[Item], Result], items: Iterable[Item], threads: int) -> Iterator[Result]:
    """`map`, in order, and never far ahead of its reader."""
    running = deque[Future[Result]]()
    workers = ThreadPoolExecutor(threads)
    try:
        for item in items:
            running.append(workers.submit(function, item))
            if len(running) > 2 * threads:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        workers.shutdown(cancel_futures=True)


def over_cores(function: Callable[[Item], Result], items: Iterable[Item], most: int = 32) -> Iterator[Result]:
    """`map` for a jitted function: on up to `most` cores of a CPU at once, and in turn on an accelerator."""
    if not on_cpu():
        return map(function, items)
    return in_threads(lambda item: jax.block_until_ready(function(item)), items, min(cores(), most))


def tile_corners(shape: Sequence[int], tile: Sequence[int]) -> np.ndarray:
    """(n, axes) first indices of tiles that cover a shape. The last along an axis may overlap the one before."""
    starts = [np.minimum(np.arange(0, side, step), side - step) for side, step in zip(shape, tile, strict=True)]
    return np.stack(np.meshgrid(*starts, indexing="ij"), -1).reshape(-1, len(shape)).astype(np.int32)


def _place(whole: Array, corner: Array, part: Array) -> Array:
    return lax.dynamic_update_slice(whole, part, list(corner))


_place_in_place = jax.jit(_place, donate_argnums=0)


def from_tiles(
    function: functools.partial[Array], shape: Sequence[int], tile: Sequence[int], dtype: DTypeLike, most: int = 32
) -> Array:
    """An array whose tiles come from a jitted function of their corner. Under a `jit` or `vmap` it is a plain loop."""
    corners: Any = tile_corners(shape, tile)
    whole: Any = jnp.zeros(shape, dtype)
    if is_traced((function.args, function.keywords)):
        return lax.scan(lambda whole, corner: (_place(whole, corner, function(corner)), None), whole, corners)[0]
    for corner, part in zip(corners, over_cores(function, corners, most), strict=True):
        whole = _place_in_place(whole, corner, part)
    return whole
