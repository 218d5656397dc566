"""The subcommands that work on a result folder."""

from pathlib import Path


def report(folder: Path) -> None:
    """Write one HTML page that shows a run. The velocity command does so by itself.

    Args:
        folder: Of reconstruct or velocity.
    """
    from aipr_jax.piv.results.report import write_report

    print(f"Open {write_report(folder)}")


COMMANDS = (report,)
