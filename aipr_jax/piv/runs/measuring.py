"""Measures pairs of frames into a result folder, whatever they come from, and gathers them."""

import contextlib
import logging
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from aipr_jax.errors import InputError, NoMatchError
from aipr_jax.geometry.vectors import Flag, VectorField
from aipr_jax.io.guard import refuse_to_replace
from aipr_jax.io.ledger import Ledger
from aipr_jax.io.records import Record
from aipr_jax.io.results import write_matches
from aipr_jax.io.vectors import FILE_SERIES_MARK
from aipr_jax.parallel import Progress
from aipr_jax.piv.results.findings import findings
from aipr_jax.piv.results.pair_record import matches_file
from aipr_jax.piv.results.report import REPORT_FILE, REPORT_MARK, write_report
from aipr_jax.piv.results.series import (
    PARAVIEW_FILE,
    SERIES_FILE,
    store_field,
    uneven_pairs,
    voxels_a_pair,
    write_series,
)
from aipr_jax.piv.runs.scheduler import Outcome, run_campaign

log = logging.getLogger(__name__)

Names = Callable[[int], list[str]]


class Measured(NamedTuple):
    field: VectorField  # per second, or per frame where there is no dt
    matches: np.ndarray | None  # as `write_matches` takes them
    entry: Record  # for velocity.json; at least the `tick` of the first frame


def spare_users_files(out: Path) -> None:
    refuse_to_replace([out / REPORT_FILE], REPORT_MARK)
    refuse_to_replace([out / PARAVIEW_FILE], FILE_SERIES_MARK)


class Measuring:
    """Measures pairs into a ledger. Each goes by the index of its first frame, for which `names` gives both frames'.

    `advice` is for a pair whose particles cannot be followed.
    """

    def __init__(self, ledger: Ledger, measure: Callable[[int], Measured], names: Names, advice: str) -> None:
        self._ledger, self._method, self._names, self._advice = ledger, measure, names, advice
        self._tried: dict[int, Measured] = {}

    def run(self, indices: Sequence[int], jobs: int, on_progress: Progress) -> None:
        on_progress(0, len(indices), "measuring")
        run_campaign(  # volumes are not read ahead
            self._ledger, indices, lambda _: None, self._compute, lambda i, n: on_progress(i, n, "measuring"), jobs
        )

    def trial(self, index: int) -> float | None:
        """The rms shift in voxels, if there is one: the median is 0 where most of the fluid is still."""
        with contextlib.suppress(InputError):  # it is named when its turn comes
            self._tried[index] = self._measure(index)
            return float(np.sqrt(np.mean(self._lengths(self._tried[index].field) ** 2)))
        return None

    def _measure(self, index: int) -> Measured:
        started = time.perf_counter()
        try:
            measured = self._method(index)
        except NoMatchError as error:
            raise NoMatchError(f"{' and '.join(self._names(index))}: {error}; {self._advice}") from error
        return measured._replace(entry=measured.entry | {"seconds": round(time.perf_counter() - started, 4)})

    def _lengths(self, field: VectorField) -> np.ndarray:
        """Of the measured displacements, in voxels; a single 0 if there are none."""
        lengths = np.linalg.norm(field.vectors[field.flag == Flag.MEASURED], axis=1)
        return lengths * voxels_a_pair(self._ledger.settings) if len(lengths) else np.zeros(1)

    def _compute(self, index: int, _read: None, _device: object) -> Outcome:
        field, matches, entry = self._tried.pop(index) if index in self._tried else self._measure(index)
        entry |= {
            "median_shift_voxels": round(float(np.median(self._lengths(field))), 3),
            "vectors": {flag.name.lower(): int((field.flag == flag).sum()) for flag in Flag},
            **({} if matches is None else {"matches": len(matches)}),
        }

        def write(_is_first: bool) -> None:
            out = self._ledger.kind.path.parent
            store_field(out, self._ledger.header, {"index": index, **entry}, field)
            if matches is not None:
                write_matches(matches_file(out, index), matches)

        return entry, write


def gather(ledger: Ledger, names: Names, is_noisy: Callable[[int], bool] | None) -> None:
    """If no other run is at work, writes what is of all pairs together, and says what it found in them.

    `is_noisy` is for `uneven_pairs`; without it, the time steps are not checked.
    """
    out = ledger.kind.path.parent
    with ledger.last_to_leave() as is_last:
        if ledger.done and not is_last:
            log.info("other runs are at work in %s; the last one writes %s and %s", out, SERIES_FILE, REPORT_FILE)
        if not is_last or not ledger.done or ledger.is_replacing:
            return
        uneven = uneven_pairs(out, ledger.record, is_noisy) if is_noisy else {}
        ledger.notes["holes"] = write_series(out, ledger.record, uneven)
        ledger.notes["uneven_pairs"] = [
            {"index": index, "time_steps": steps, "images": names(index)} for index, steps in sorted(uneven.items())
        ]
        ledger.notes["pairs_gathered"] = len(ledger.done)
        ledger.save()
        for finding in findings(ledger.record, "pairs"):
            log.warning("%s", finding)
        write_report(out, overwrite=True)
