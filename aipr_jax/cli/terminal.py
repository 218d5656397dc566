"""Messages, progress bars and the other settings that belong to a process and not to a library."""

import atexit
import contextlib
import gc
import logging
from collections.abc import Callable, Iterator

from platformdirs import user_cache_path
from rich.console import Console

from aipr_jax.errors import InputError

# Without markup, so that a file name with brackets prints as it is.
console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
_OBJECTS_PER_COLLECTION = 50_000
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


def collect_garbage_seldom() -> None:
    """Imports and tracing make a million objects that live to the end. Searching them takes a tenth of a short run."""
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    atexit.register(gc.freeze)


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
