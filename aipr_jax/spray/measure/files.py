"""The table and the pictures of `aipr spray measure`."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from aipr_jax.errors import InputError
from aipr_jax.io.tables import write_table
from aipr_jax.parallel import Progress, quiet
from aipr_jax.spray.data.recordings import spread
from aipr_jax.spray.measure.run import Measurer, Panel, SprayMeasurements, plan
from aipr_jax.spray.measure.settings import FOUND, MeasureSettings
from aipr_jax.spray.outputs import Outputs, check_count

_COLUMNS = ("path", "frame", "time", "penetration", "cone_angle", "area", "note")


def measure_to_files(
    source: Path | str,
    out: Path | str,
    settings: MeasureSettings = FOUND,
    *,
    count: int = 12,
    on_progress: Progress = quiet,
) -> list[SprayMeasurements]:
    """Writes the CSV `out` and, beside it, a picture of each recording with the outlines on `count` of its frames.

    Separate images share one picture.
    """
    from aipr_jax.spray.measure.plots import draw_outlines

    check_count(count)
    outputs, jobs = Outputs(Path(out)), plan(Path(source), settings)
    lone = [i for i, (recording, _) in enumerate(jobs) if not recording.continuous]
    moving = [i for i, (recording, _) in enumerate(jobs) if recording.continuous]
    sources = [jobs[i][0].source for i in moving] + [Path(source)] * bool(lone)
    pictures = outputs.one_each("outlines", sources, Path(source))
    outputs.check(pictures)
    results, lone_panels, shown = [], list[Panel](), {lone[i] for i in spread(len(lone), count)}
    unit = "pixels" if settings.scale is None else "unit of --scale"
    with outputs.replacing(pictures):
        for i, (recording, background) in enumerate(jobs):
            measurer = Measurer(recording, background, settings)
            results.append(result := measurer.measure(on_progress))
            if i in shown:
                lone_panels += _panels(measurer, result, 1)
            elif recording.continuous and (panels := list(_panels(measurer, result, count))):
                draw_outlines(pictures[moving.index(i)], panels, result, unit)
        if lone_panels:
            draw_outlines(pictures[-1], lone_panels, None, unit)
        write_table(outputs.lead, _COLUMNS, (row for result in results for row in _rows(result)))
    return results


def _panels(measurer: Measurer, result: SprayMeasurements, count: int) -> Iterator[Panel]:
    """Spread over the frames with spray, or over all if none has any."""
    spraying = [i for i, note in enumerate(result.notes) if not note.startswith("no spray")] or range(len(result.notes))
    for i in spread(len(spraying), count):
        with contextlib.suppress(InputError):  # it is among the result's errors
            yield measurer.panel(spraying[i])


def _rows(result: SprayMeasurements) -> Iterator[list[object]]:
    recording = result.recording
    values = np.stack([result.penetration, result.cone_angle, result.area], 1)
    for page, frame, own, note in zip(recording.pages, recording.frames, values, result.notes, strict=True):
        numbers = ["" if np.isnan(value) else f"{value:.6g}" for value in own]
        yield [str(page.path), frame, recording.seconds(frame), *numbers, note]
