"""CSV files for spreadsheets."""

import csv
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from aipr_jax.io.atomic import replacing

_FORMULA = re.compile(r"[=@\t\r]|[-+](?![\d.]+$)")


def write_table(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Writes the rows as they come. Text that a spreadsheet would run as a formula gets an apostrophe in front."""

    def cells(row: Sequence[object]) -> list[object]:
        return [f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell for cell in row]

    with replacing(path) as partial, partial.open("w", newline="", encoding="utf-8", errors="replace") as file:
        writer = csv.writer(file)
        writer.writerow(cells(header))
        writer.writerows(map(cells, rows))
