import functools
import threading

import jax
import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_array_equal

from aipr_jax import Grid, parallel
from aipr_jax.reconstruction import memory as capacity
from aipr_jax.xla import wide_jit


def test_threads_work_at_once_keep_the_order_and_stay_close_to_the_reader():
    together, taken = threading.Barrier(3, timeout=30), []

    def square(i):
        together.wait() if i < 3 else None
        return i * i

    results = parallel.in_threads(square, (taken.append(i) or i for i in range(99)), 3)
    assert next(results) == 0 and len(taken) <= 7 and list(results) == [i * i for i in range(1, 99)]


@wide_jit()
def doubled(array, corner):
    return 2 * jax.lax.dynamic_slice(array, corner, (3, 4))


def test_tiles_make_the_whole_in_threads_and_under_transformations(monkeypatch):
    monkeypatch.setattr(parallel, "cores", lambda: 4)
    arrays = np.random.default_rng(0).random((2, 7, 9), np.float32)

    def whole(array):
        return parallel.from_tiles(functools.partial(doubled, array), (7, 9), (3, 4), jnp.float32)

    for found in (whole(arrays[0]), jax.jit(lambda: whole(arrays[0]))(), jax.vmap(whole)(arrays)[0]):
        assert_array_equal(found, 2 * arrays[0])


def test_frames_at_once_follow_cores_and_memory(monkeypatch):
    monkeypatch.setattr(capacity, "cores", lambda: 16)
    monkeypatch.setattr(capacity, "available_memory", lambda: 64e9)
    paper, large = (Grid.centred((140, 780, 780)), 3 * 10**6), (Grid.centred((256, 2048, 2048)), 2 * 10**7)
    cases = (*paper, "fit"), (*paper, "aipr"), (*large, "fit --no-volume"), (*large, "sf-mart")
    assert [capacity.frames_at_once(*case, None) for case in cases] == [8, 2, 3, 1]
