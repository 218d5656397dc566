"""Messages, progress bars and the other settings that belong to a process and not to a library."""

import atexit
import contextlib
import ctypes
import gc
import logging
import platform
from collections.abc import Callable, Iterator

from platformdirs import user_cache_path
from rich.console import Console

from aipr_jax.errors import InputError

# Without markup, so that a file name with brackets prints as it is.
console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
_OBJECTS_PER_COLLECTION = 50_000
_MALLOC = {-8: 1, -3: 600_000_000, -1: 1_000_000_000}  # M_ARENA_MAX; M_MMAP_THRESHOLD and M_TRIM_THRESHOLD in bytes
_LONGEST_WAIT = 30 * 86_400  # seconds, as one process of a job may finish long before another


class _Printer(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        console.print(("warning: " if record.levelno >= logging.WARNING else "") + record.getMessage())


def start_logging() -> None:
    """Prints the package's messages, and silences those of libraries that would repeat its errors."""
    logger = logging.getLogger("aipr_jax")
    logger.handlers, logger.propagate = [_Printer()], False
    logger.setLevel(logging.INFO)
    for library in ("tifffile", "absl"):  # a damaged image or a failed checkpoint gets our one error
        logging.getLogger(library).setLevel(logging.CRITICAL)


def keep_compilations() -> None:
    """Caches compiled code on disk, so that a second run starts at once. JAX's own setting takes precedence."""
    import jax

    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(user_cache_path("aipr_jax") / "xla"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.config.update("jax_traceback_in_locations_limit", 0)  # only XLA's own messages would show them


def manage_memory() -> None:
    """Spares a run a tenth of its time in Python's collector, and as much in getting fresh pages from the system."""
    gc.set_threshold(_OBJECTS_PER_COLLECTION)  # imports and tracing make a million that live to the end
    atexit.register(gc.freeze)
    if platform.libc_ver()[0] == "glibc":  # it gives XLA's scratch memory back after every call
        for option, value in _MALLOC.items():
            ctypes.CDLL(None).mallopt(option, value)


def join_job() -> None:
    """Joins the other processes of a SLURM or MPI job, with this one's share of its node's GPUs."""
    import jax

    from aipr_jax.cluster import own_gpus

    jax.config.update("jax_enable_preemption_service", False)  # it would swallow the scheduler's SIGTERM
    try:
        jax.distributed.initialize(local_device_ids=own_gpus(), shutdown_timeout_seconds=_LONGEST_WAIT)
    except (ValueError, RuntimeError) as error:
        raise InputError(f"--distributed found no job to join ({error}); start it with srun or mpirun") from error


@contextlib.contextmanager
def progress_bar(label: str) -> Iterator[Callable[..., None]]:
    """Yields a function of (done, total, note="")."""
    from rich.progress import MofNCompleteColumn, Progress, TextColumn

    columns = *Progress.get_default_columns(), MofNCompleteColumn(), TextColumn("{task.fields[note]}")
    with Progress(*columns, console=console) as progress:
        task = progress.add_task(label, visible=False, note="")
        yield lambda done, total, note="": progress.update(task, completed=done, total=total, note=note, visible=True)


def counted(count: int, noun: str) -> str:
    """Such as "1 frame" or "2 frames"."""
    return f"{count} {noun}{'s' * (count != 1)}"
