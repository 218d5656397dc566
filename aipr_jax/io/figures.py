"""Pictures on disk. Figures are made without pyplot, so they neither need a screen nor change global state."""

from pathlib import Path

from matplotlib.figure import Figure

from aipr_jax.errors import InputError
from aipr_jax.io.atomic import check_writable, replacing


def check_picture(path: Path) -> None:
    """Refuses a name that a user chose for a picture, if it will not do."""
    if path.suffix.lower() not in (".png", ".pdf", ".svg"):
        raise InputError(f"{path}: the picture must be a .png, .pdf or .svg file")
    check_writable(path)


def save_figure(figure: Figure, path: Path) -> None:
    """In the format of the path's suffix, and in place only once it is whole."""
    with replacing(path) as partial:
        figure.savefig(partial, dpi=100)


def literal(text: object) -> str:
    """Users' text, safe from being read as a formula between dollar signs."""
    return str(text).replace("$", r"\$")
