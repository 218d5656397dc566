"""Pictures on disk. Figures are made without pyplot, so they neither need a screen nor change global state."""

from pathlib import Path

from matplotlib.figure import Figure

from aipr_jax.io.atomic import replacing


def save_figure(figure: Figure, path: Path) -> None:
    with replacing(path) as partial:
        figure.savefig(partial, dpi=100)


def literal(text: object) -> str:
    """Users' text, safe from being read as a formula between dollar signs."""
    return str(text).replace("$", r"\$")
