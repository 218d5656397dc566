"""Keeps BLAS to one thread while ours solve small systems side by side. Its own would make that ten times slower."""

import contextlib
import functools
import threading
from collections.abc import Iterator

from threadpoolctl import ThreadpoolController

_controller = functools.cache(ThreadpoolController)
_mutex, _users, _limit = threading.Lock(), set[object](), contextlib.ExitStack()


@contextlib.contextmanager
def one_blas_thread() -> Iterator[None]:
    """The limit is the whole process's, so the first to enter sets it and the last to leave lifts it."""
    with _mutex:
        if not _users:
            _limit.enter_context(_controller().limit(limits=1, user_api="blas"))
        _users.add(user := object())
    try:
        yield
    finally:
        with _mutex:
            _users.remove(user)
            if not _users:
                _limit.close()
