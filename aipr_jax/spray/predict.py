"""Sorts images, folders and recordings of any length, reading them as it goes."""

import contextlib
import csv
import itertools
import logging
import re
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from aipr_jax.errors import InputError
from aipr_jax.io.folders import find_images
from aipr_jax.io.images import Page, frame_rate, list_pages
from aipr_jax.io.tables import write_table
from aipr_jax.parallel import Progress, quiet
from aipr_jax.spray.classifier import Classifier, class_activation, stream_predictions
from aipr_jax.spray.data.frames import bits_for, read_square, white
from aipr_jax.spray.outputs import Outputs
from aipr_jax.spray.timeline import Injection, classes_meaning, find_injections

log = logging.getLogger(__name__)

SURE = 0.7  # the confidence below which a frame is doubtful
_COLUMNS = ("path", "frame", "label", "confidence")
_SHORTEST_SEQUENCE = 8  # frames


class Timeline(NamedTuple):
    source: Path  # a multi-frame file, or a folder of numbered frames
    frames: slice  # its rows in the predictions
    rate: float | None  # frames per second
    injections: list[Injection]


@dataclass(frozen=True)
class Predictions:
    classes: tuple[str, ...]
    pages: list[Page]
    probabilities: np.ndarray  # (n, classes); NaN for an unreadable frame
    flags: list[str]  # per frame: "", "uncertain", "unfamiliar" or "unreadable"
    errors: list[str]  # why frames were unreadable


def list_frames(source: Path) -> list[Page]:
    """Every frame of a file, or of the image files in and below a folder."""
    if not source.is_dir():
        return list_pages(source)
    pages = []
    for path in find_images(source):
        try:
            pages += list_pages(path)
        except InputError:
            pages.append(Page(path, unreadable=True))  # fails again when its turn comes, so that the others get done
    if not pages:
        raise InputError(f"{source}: found no images")
    return pages


def _choose_bits(model: Classifier, pages: Sequence[Page], source: Path) -> int:
    """For files that leave their depth open: the training files', unless these frames do not fit in it."""
    brightest = []
    for page in pages[:: 1 + len(pages) // 64]:
        with contextlib.suppress(InputError):
            picture, top = read_square(page, model.size)
            brightest += [] if picture.bits else [top]
    least = model.bits or 12  # a dark recording must stay dark
    if not brightest:
        return least
    bits = bits_for(brightest, least)
    if bits != model.bits or (len(pages) >= _SHORTEST_SEQUENCE and max(brightest) < white(bits) / 15):
        message = "%s: counts reach %.0f, and white is taken as %d; state --bits if the camera's depth is not %d"
        log.warning(message, source, max(brightest), white(bits), bits)
    return bits


def _read(model: Classifier, page: Page, bits: int) -> np.ndarray:
    picture, brightest = read_square(page, model.size)
    if not picture.bits and brightest > white(bits):
        raise InputError(f"{page}: counts reach {brightest:.0f}, past the white of {bits} bits; state --bits")
    return picture.counts / np.float32(white(picture.bits or bits))


def predict_frames(
    model: Classifier, source: Path | str, *, bits: int | None = None, on_progress: Progress = quiet
) -> Predictions:
    """Calibrated probabilities for every frame of an image, a recording or a folder."""
    pages, errors, waiting = list_frames(Path(source)), [], deque[int]()
    depth = _choose_bits(model, pages, Path(source)) if bits is None else bits

    def images() -> Iterator[np.ndarray]:
        for i, page in enumerate(pages):
            try:
                image = _read(model, page, depth)
            except InputError as error:
                errors.append(str(error))
            else:
                waiting.append(i)
                yield image

    probabilities, flags = np.full((len(pages), len(model.classes)), np.nan), ["unreadable"] * len(pages)
    for own, unfamiliar in stream_predictions(model, images()):
        i = waiting.popleft()
        probabilities[i], flags[i] = own, "unfamiliar" if unfamiliar else "uncertain" if own.max() < SURE else ""
        on_progress(i + 1, len(pages), "")
    return Predictions(model.classes, pages, probabilities, flags, errors)


def _timelines(result: Predictions, rate: float | None, idle: list[int], collapse: list[int]) -> Iterator[Timeline]:
    def origin(page: Page) -> tuple[Path, str]:
        return (page.path.parent, re.sub(r"\d+(?=\D*$)", "", page.path.name)) if page.index is None else (page.path, "")

    start = 0
    for (source, _), group in itertools.groupby(result.pages, origin):
        pages = list(group)
        rows, start = slice(start, start + len(pages)), start + len(pages)
        if pages[0].index is None:  # files count as a recording only if their numbers rise evenly
            numbers = [int(re.findall(r"\d+", "0 " + page.path.name)[-1]) for page in pages]
            if len(pages) < _SHORTEST_SEQUENCE or len(set(np.diff(numbers))) > 1:
                continue
        if len(pages) > 1 and np.isfinite(result.probabilities[rows]).any():
            injections = find_injections(result.probabilities[rows], idle, collapse) if idle else []
            yield Timeline(source, rows, rate or frame_rate(pages[0].path), injections)


def predict_to_files(
    model: Classifier,
    source: Path | str,
    out: Path | str,
    *,
    bits: int | None = None,
    rate: float | None = None,
    idle: str | None = None,
    collapse: str | None = None,
    on_progress: Progress = quiet,
) -> tuple[Predictions, list[Timeline]]:
    """Writes the CSV `out` and, beside it, the recordings' events and a timeline picture of each.

    `idle` and `collapse` name the classes without spray and of collapsed spray, where their names are unusual.
    `rate` is in frames per second.
    """
    out, roles = (
        Path(out),
        (classes_meaning("idle", model.classes, idle), classes_meaning("collapse", model.classes, collapse)),
    )
    if rate is not None and not rate > 0:
        raise InputError(f"--fps must be above 0, not {rate}")
    outputs = Outputs(out, _released_files)
    outputs.check([outputs.beside("events.csv")])
    result = predict_frames(model, source, bits=bits, on_progress=on_progress)
    columns = [f"p_{name}" if name in (*_COLUMNS, "doubtful") else name for name in model.classes]
    timelines = list(_timelines(result, rate, *roles))
    pictures = [outputs.beside(f"timeline{f'_{i + 1}' * (len(timelines) > 1)}.png") for i in range(len(timelines))]
    with outputs.replacing([outputs.beside("events.csv"), *pictures]):
        write_table(out, [*_COLUMNS, *columns, "doubtful"], _rows(result))
        if timelines:
            _write_timelines(out, pictures, result, timelines)
    if timelines and not roles[0]:
        log.info("no class is named as the one without spray, so no events are marked; name it with --idle")
    return result, timelines


def _released_files(out: Path) -> list[Path]:
    """What release 0.1 wrote for this CSV, unless it is another table or a label in it was corrected."""
    with out.open(encoding="utf-8", errors="replace", newline="") as file:
        if not re.fullmatch(rf"{','.join(_COLUMNS)},.*,doubtful\r\n", file.readline()):
            return []
        file.seek(0)
        if any(row["confidence"] != row.get(row["label"], "") for row in csv.DictReader(file)):
            return []
    companion = re.compile(rf"{re.escape(out.stem)}_(events\.csv|timeline(_\d+)?\.png)")
    return [out, *(path for path in out.parent.iterdir() if companion.fullmatch(path.name))]


def _rows(result: Predictions) -> Iterator[list[object]]:
    for page, own, flag in zip(result.pages, result.probabilities, result.flags, strict=True):
        verdict = [result.classes[own.argmax()], *(f"{value:.5f}" for value in (own.max(), *own))]
        yield [str(page.path), page.index or 0, *([""] * len(verdict) if flag == "unreadable" else verdict), flag]


def _write_timelines(out: Path, pictures: list[Path], result: Predictions, timelines: Sequence[Timeline]) -> None:
    from aipr_jax.spray.plots import draw_timeline

    rows = []
    for picture, (source, frames, rate, injections) in zip(pictures, timelines, strict=True):
        doubtful = np.array(result.flags[frames]) != ""
        draw_timeline(picture, str(source), result.classes, result.probabilities[frames], doubtful, injections, rate)
        for events in injections:
            times = [None if frame is None or not rate else f"{frame / rate:.9g}" for frame in events]
            rows.append([str(source), *events, *times])
    header = ["path", *(f"{event}_{unit}" for unit in ("frame", "seconds") for event in Injection._fields)]
    write_table(out.with_name(f"{out.stem}_events.csv"), header, rows)


def explain(
    model: Classifier, source: Path | str, out: Path | str, *, count: int = 12, bits: int | None = None
) -> None:
    """Draws `count` evenly spaced frames with the parts that led to their labels."""
    from aipr_jax.io.figures import check_picture  # a prediction alone needs no matplotlib
    from aipr_jax.spray.plots import draw_activations

    if not 1 <= count <= 100:
        raise InputError(f"--count must be from 1 to 100, not {count}")
    check_picture(Path(out))
    Outputs(Path(out)).check()
    pages = list_frames(Path(source))
    bits = _choose_bits(model, pages, Path(source)) if bits is None else bits
    pages = [pages[i] for i in np.unique(np.linspace(0, len(pages) - 1, count).round().astype(int))]
    images = [_read(model, page, bits) for page in pages]
    probabilities, evidence = class_activation(model, images)
    titles = [
        f"{Page(Path(page.path.name), page.index)}\n{model.classes[own.argmax()]} {own.max():.0%}"
        for page, own in zip(pages, probabilities, strict=True)
    ]
    with Outputs(Path(out)).replacing():
        draw_activations(Path(out), images, evidence, titles)
