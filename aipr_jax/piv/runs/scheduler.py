"""Works through many frames: on every local device at once, with reading and writing beside the computation."""

import contextlib
import logging
import queue
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import jax

from aipr_jax.errors import FramesFailedError, InputError, OtherResultsError, ReconstructionError
from aipr_jax.io.ledger import Ledger
from aipr_jax.io.records import Record

log = logging.getLogger(__name__)

Item = TypeVar("Item")
Outcome = tuple[Record, Callable[[bool], None]]  # an item's entry in the record, and what writes its results
Progress = Callable[[int, int], None]

_HOPELESS = 5  # failures, with no success before them, after which a run stops


def own_share(items: Sequence[Item]) -> Sequence[Item]:
    """This process's stretch of the items, under `jax.distributed`; otherwise all of them."""
    rank, count = jax.process_index(), jax.process_count()
    return items[len(items) * rank // count : len(items) * (rank + 1) // count]


def run_campaign(
    ledger: Ledger,
    pending: Sequence[int],
    read: Callable[[int], Item],
    compute: Callable[[int, Item, Any], Outcome],
    on_progress: Progress,
    jobs: int = 1,
) -> None:
    """Calls `compute` with an index, what `read` gave for it, and a device, which takes `jobs` items at once.

    Bad items do not stop the rest.
    """
    devices, free, stop, writer = jax.local_devices(), queue.SimpleQueue[Any](), threading.Event(), threading.Lock()
    for device in devices * jobs:
        free.put(device)

    def work(index: int, turn: threading.Event, next_turn: threading.Event) -> None:
        try:
            item = read(index)
            with contextlib.ExitStack() as held:
                turn.wait()  # items start in order, whichever was read first
                held.callback(free.put, device := free.get())
                next_turn.set()
                if stop.is_set():
                    return
                if device != devices[0]:  # naming the default one would have everything traced again
                    held.enter_context(jax.default_device(device))
                outcome = compute(index, item, device)
                del item
                with writer:  # a slow disk holds the work up, so that results do not pile up in memory
                    if ledger.done:  # the first result's picture would slow the next one down
                        held.close()
                    ledger.commit(index, *outcome)
        except InputError as error:
            if isinstance(error, OtherResultsError):
                stop.set()
                raise
            ledger.fail(index, error)
            if len(pending) > 1:
                log.warning("%s %d failed, and the others go on: %s", ledger.kind.items[:-1], index, error)
            if isinstance(error, ReconstructionError) and not ledger.done and len(ledger.failed) >= _HOPELESS:
                stop.set()
        except BaseException:
            stop.set()
            raise
        finally:
            turn.wait()
            next_turn.set()

    threads, running = len(devices) * jobs + 2, deque[Future[None]]()  # one more reads, and one writes
    (turn := threading.Event()).set()
    with ThreadPoolExecutor(threads) as workers:
        try:
            for done, index in enumerate([*pending, *[None] * (threads - 1)], 2 - threads):
                if index is not None and not stop.is_set():
                    running.append(workers.submit(work, index, turn, turn := threading.Event()))
                if done > 0 and running:
                    running.popleft().result()
                    on_progress(done, len(pending))
        except KeyboardInterrupt:
            stop.set()
            log.info("finishing the %s in hand; press Ctrl-C again to stop at once", ledger.kind.items)
            raise
        finally:
            stop.set()


def raise_failures(ledger: Ledger, asked: Sequence[int]) -> None:
    noun, folder = ledger.kind.items, ledger.kind.path.parent
    if failed := [ledger.failed[index] for index in asked if index in ledger.failed]:
        more = f" (and {len(failed) - 1} more {noun}: see {ledger.kind.path})" if len(failed) > 1 else ""
        kept = f". {len(ledger.done)} finished {noun} are in {folder}" if ledger.done else ""
        raise FramesFailedError(f"{noun[:-1]} {failed[0]['index']}: {failed[0]['error']}{more}{kept}")
