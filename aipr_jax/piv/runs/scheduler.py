"""Works through many frames: on every local device at once, with reading and writing beside the computation."""

import contextlib
import functools
import itertools
import logging
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, TypeVar

import jax

from aipr_jax.errors import FramesFailedError, InputError, OtherResultsError, ReconstructionError
from aipr_jax.io.ledger import Ledger
from aipr_jax.io.records import Record

log = logging.getLogger(__name__)

Item = TypeVar("Item")
Outcome = tuple[Record, Callable[[bool], None]]  # an item's entry in the record, and what writes its results
Progress = Callable[[int, int], None]

HOPELESS = 5  # failures, with no success before them, after which a run stops
_IN_TRANSIT = 2  # items beside those being computed: one is read, and one written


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

    It is a pipeline of three thread pools, which read, compute and write, each in the items' order. Bad items do not
    stop the rest.
    """
    devices, free = jax.local_devices() * jobs, queue.SimpleQueue[Any]()
    for device in devices:
        free.put(device)
    stop, disk = threading.Event(), threading.Semaphore()
    attempt = functools.partial(_noting_failure, ledger, stop, len(pending) > 1)

    def write(index: int, outcome: Outcome) -> None:
        with attempt(index):
            ledger.commit(index, *outcome)

    def work(index: int, reading: Future[Item]) -> Future[None] | None:
        if stop.is_set():
            return None
        with attempt(index):
            with _borrowed(free) as device:
                outcome = compute(index, reading.result(), device)
            disk.acquire()  # a slow disk holds the work up, so that results do not pile up in memory
            is_first, writing = not ledger.done, writer.submit(write, index, outcome)
            writing.add_done_callback(lambda _: disk.release())
            if is_first:  # its picture would slow the next item down
                wait([writing])
            return writing
        return None

    with (
        ThreadPoolExecutor(1) as writer,
        ThreadPoolExecutor(len(devices)) as readers,
        ThreadPoolExecutor(len(devices)) as workers,
    ):
        wanted = itertools.takewhile(lambda _: not stop.is_set(), pending)
        submitted = (workers.submit(work, index, readers.submit(read, index)) for index in wanted)
        try:
            for done, working in enumerate(_ahead(submitted, len(devices) + _IN_TRANSIT), 1):
                if writing := working.result():
                    writing.result()
                on_progress(done, len(pending))
        except KeyboardInterrupt:
            stop.set()
            log.info("finishing the %s in hand; press Ctrl-C again to stop at once", ledger.kind.items)
            raise
        finally:
            stop.set()


def _ahead(items: Iterator[Item], count: int) -> Iterator[Item]:
    """The items, with `count` of them drawn at any time: the one that was given out last, and the next ones."""
    drawn = deque(itertools.islice(items, count))
    while drawn:
        yield drawn.popleft()
        drawn.extend(itertools.islice(items, 1))


@contextlib.contextmanager
def _borrowed(free: queue.SimpleQueue[Any]) -> Iterator[Any]:
    """A device, as this thread's default. Naming the first one would have everything traced again."""
    device = free.get()
    try:
        with contextlib.nullcontext() if device == jax.local_devices()[0] else jax.default_device(device):
            yield device
    finally:
        free.put(device)


@contextlib.contextmanager
def _noting_failure(ledger: Ledger, stop: threading.Event, has_others: bool, index: int) -> Iterator[None]:
    """Bad input fails one item. Any other error, or refusals of all the first items, stops the run."""
    try:
        yield
    except BaseException as error:
        if not isinstance(error, InputError) or isinstance(error, OtherResultsError):
            stop.set()
            raise
        ledger.fail(index, error)
        if has_others:
            log.warning("%s %d failed, and the others go on: %s", ledger.kind.items[:-1], index, error)
        if isinstance(error, ReconstructionError) and not ledger.done and len(ledger.failed) >= HOPELESS:
            stop.set()


def raise_failures(ledger: Ledger, asked: Sequence[int]) -> None:
    """One error for all of the `asked` items that failed, if any did."""
    noun, folder = ledger.kind.items, ledger.kind.path.parent
    if failed := [ledger.failed[index] for index in asked if index in ledger.failed]:
        more = f" (and {len(failed) - 1} more {noun}: see {ledger.kind.path})" if len(failed) > 1 else ""
        kept = f". {len(ledger.done)} finished {noun} are in {folder}" if ledger.done else ""
        raise FramesFailedError(f"{noun[:-1]} {failed[0]['index']}: {failed[0]['error']}{more}{kept}")
