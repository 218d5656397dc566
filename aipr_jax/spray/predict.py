"""Sorts images, folders and recordings of any length, reading them as it goes."""

import contextlib
import logging
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from aipr_jax.errors import InputError
from aipr_jax.io.images import Page, read_picture
from aipr_jax.parallel import Progress, quiet
from aipr_jax.spray.classifier import Classifier, class_activation, stream_predictions
from aipr_jax.spray.data.frames import bits_for, read_square, white
from aipr_jax.spray.data.recordings import Recording, find_recordings, spread
from aipr_jax.spray.outputs import Outputs, check_count

log = logging.getLogger(__name__)

SURE = 0.7  # the confidence below which a frame is doubtful
_MANY_FRAMES = 8  # of which some should be bright


@dataclass(frozen=True)
class Predictions:
    """The result of `predict_frames`, with a row for each frame."""

    classes: tuple[str, ...]
    pages: list[Page]
    probabilities: np.ndarray  # (n, classes); NaN for an unreadable frame
    flags: list[str]  # per frame: "", "uncertain", "unfamiliar" or "unreadable"
    errors: list[str]  # why frames were unreadable
    novelty: np.ndarray  # (n,) how unlike the training images each is; above 1 is unfamiliar
    recordings: list[Recording]  # whose pages these are, in order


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
    if bits != model.bits or (len(pages) >= _MANY_FRAMES and max(brightest) < white(bits) / 15):
        message = "%s: counts reach %.0f, and white is taken as %d; state --bits if the camera's depth is not %d"
        log.warning(message, source, max(brightest), white(bits), bits)
    return bits


def _read(model: Classifier, page: Page, bits: int) -> np.ndarray:
    picture, brightest = read_square(page, model.size, model.crop)
    if not picture.bits and brightest > white(bits):
        raise InputError(f"{page}: counts reach {brightest:.0f}, past the white of {bits} bits; state --bits")
    return picture.counts / np.float32(white(picture.bits or bits))


def predict_frames(
    model: Classifier, source: Path | str, *, bits: int | None = None, on_progress: Progress = quiet
) -> Predictions:
    """Calibrated probabilities for every frame of an image, a recording or a folder."""
    return predict_recordings(model, Path(source), find_recordings(Path(source)), bits, on_progress)


def predict_recordings(
    model: Classifier, source: Path, recordings: list[Recording], bits: int | None, on_progress: Progress
) -> Predictions:
    """For the pages of some recordings that were found in `source`."""
    pages, errors, waiting = [page for one in recordings for page in one.pages], [], deque[int]()
    depth = _choose_bits(model, pages, source) if bits is None else bits

    def images() -> Iterator[np.ndarray]:
        for i, page in enumerate(pages):
            try:
                image = _read(model, page, depth)
            except InputError as error:
                errors.append(str(error))
            else:
                waiting.append(i)
                yield image

    probabilities, novelty = np.full((len(pages), len(model.classes)), np.nan), np.full(len(pages), np.nan)
    flags = ["unreadable"] * len(pages)
    for own in stream_predictions(model, images()):
        i = waiting.popleft()
        probabilities[i], novelty[i] = own.probabilities, own.novelty
        flags[i] = "unfamiliar" if own.unfamiliar else "uncertain" if own.probabilities.max() < SURE else ""
        on_progress(i + 1, len(pages), "")
    return Predictions(model.classes, pages, probabilities, flags, errors, novelty, recordings)


def explain(
    model: Classifier, source: Path | str, out: Path | str, *, count: int = 12, bits: int | None = None
) -> None:
    """Draws `count` evenly spaced frames with the parts that led to their labels."""
    from aipr_jax.io.figures import check_picture  # a prediction alone needs no matplotlib
    from aipr_jax.spray.plots import draw_activations

    check_count(count)
    check_picture(Path(out))
    Outputs(Path(out)).check()
    frames = [(one, i) for one in find_recordings(Path(source)) for i in range(len(one.pages))]
    bits = _choose_bits(model, [one.pages[i] for one, i in frames], Path(source)) if bits is None else bits
    frames = [frames[i] for i in spread(len(frames), count)]
    images = [_read(model, one.pages[i], bits) for one, i in frames]
    probabilities, evidence = class_activation(model, images)
    titles = [
        f"{one.title(i)}\n{model.classes[own.argmax()]} {own.max():.0%}"
        for (one, i), own in zip(frames, probabilities, strict=True)
    ]
    shapes = [
        (model.crop.height, model.crop.width) if model.crop else read_picture(one.pages[i], upright=True).counts.shape
        for one, i in frames
    ]
    with Outputs(Path(out)).replacing():
        draw_activations(Path(out), images, shapes, evidence, titles)
