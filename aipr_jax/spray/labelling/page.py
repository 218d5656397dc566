"""Writes the page: thumbnails of the frames, and what its script needs to save the labels CSV."""

import base64
import io
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import jinja2
import numpy as np
from PIL import Image

from aipr_jax.errors import InputError
from aipr_jax.io.atomic import replacing
from aipr_jax.io.images import Page, read_picture
from aipr_jax.parallel import Progress, quiet
from aipr_jax.spray.data.ranges import labelled_pages
from aipr_jax.spray.data.recordings import Recording, find_recordings, spread
from aipr_jax.spray.labelling.suggest import worth_labelling
from aipr_jax.spray.labels import Entry, read_labels, same_name
from aipr_jax.spray.outputs import Outputs, check_count
from aipr_jax.synthetic.sprays import REGIMES

if TYPE_CHECKING:
    from aipr_jax.spray.classifier import Classifier

log = logging.getLogger(__name__)

_THUMBNAIL = 320  # pixels along the longer side
_MOST_SHOWN, _SUGGESTED = 5000, 12


class _Block(NamedTuple):
    """Frames among which a range can be marked: a recording, or the separate images of one folder."""

    source: Path
    frames: list[tuple[Recording, int]]


def _blocks(recordings: Sequence[Recording]) -> list[_Block]:
    frames: dict[tuple[Path, bool], list[tuple[Recording, int]]] = {}
    for one in recordings:
        key = one.source if one.continuous else one.pages[0].path.parent, one.continuous
        frames.setdefault(key, []).extend((one, i) for i in range(len(one.pages)))
    return [_Block(source, own) for (source, _), own in frames.items()]


def _thumbnails(pages: Sequence[Page]) -> Iterator[str | None]:
    """As data URLs, on one scale of brightness so that an empty frame looks empty. None if unreadable."""

    def small(page: Page) -> np.ndarray:
        image = Image.fromarray(read_picture(page, upright=True).counts)
        image.thumbnail((_THUMBNAIL, _THUMBNAIL), Image.Resampling.BILINEAR)
        return np.asarray(image)

    images: list[np.ndarray | None] = []
    for page in pages:
        try:
            images.append(small(page))
        except InputError as error:
            log.warning("%s", error)
            images.append(None)
    ranges = np.array(
        [np.quantile(image[::2, ::2], (0.001, 0.999)) for image in images if image is not None] or [np.arange(2)]
    )
    black, white = ranges[:, 0].min(), np.quantile(ranges[:, 1], 0.95)
    for image in images:
        if image is None:
            yield None
            continue
        grey, file = np.clip((image - black) / max(white - black, 1e-9), 0, 1), io.BytesIO()
        Image.fromarray(np.rint(255 * grey).astype(np.uint8)).save(file, "JPEG", quality=80)
        yield f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"


def _earlier(labels: Path | str | None) -> tuple[dict[tuple[Path, int | None], Entry], list[str]]:
    """The labels given before, by file and page, and their classes."""
    if labels is None:
        return {}, []
    entries, classes = read_labels(Path(labels))
    pages, problems = labelled_pages(entries)
    if problems:
        raise InputError(f"{labels}: {problems[0]}")
    return {(page.path.resolve(), page.index): entry for page, entry in pages.items()}, classes


def _frame(recording: Recording, i: int, group: str, earlier: Entry | None) -> list[Any]:
    """Its path, group, frame number and label, as the script saves them. A separate image has no number."""
    path = recording.source if recording.continuous else recording.pages[i].path
    group = (earlier and earlier.group) or (group if recording.continuous else "")
    return [
        str(path.absolute()),
        group,
        recording.frames[i] if recording.continuous else None,
        earlier and earlier.label,
    ]


def _advise(
    model: "Classifier", source: Path, tiles: list[dict[str, Any]], bits: int | None, on_progress: Progress
) -> list[int]:
    """Notes the model's verdict in each tile, and returns those most worth labelling."""
    from aipr_jax.spray.predict import predict_recordings

    shown = Recording(source, [tile["page"] for tile in tiles], list(range(len(tiles))))
    result = predict_recordings(model, source, [shown], bits, on_progress)
    for tile, own, flag in zip(tiles, result.probabilities, result.flags, strict=True):
        tile["guess"] = flag if flag == "unreadable" else f"{model.classes[own.argmax()]} {own.max():.0%} {flag}"
    return worth_labelling(
        result.probabilities, result.novelty, np.array([tile["labelled"] for tile in tiles]), _SUGGESTED
    )


def write_labelling_page(
    source: Path | str,
    out: Path | str,
    *,
    classes: Sequence[str] = (),
    labels: Path | str | None = None,
    model: "Classifier | None" = None,
    count: int = 1000,
    bits: int | None = None,
    on_progress: Progress = quiet,
) -> None:
    """One HTML file with about `count` frames of `source`, on which ranges are marked and saved as a labels CSV.

    It starts from the `labels` of an earlier CSV, and keeps those of other recordings. A `model` adds its verdicts,
    and offers the frames most worth labelling next.
    """
    check_count(count, _MOST_SHOWN)
    outputs, source = Outputs(Path(out)), Path(source)
    if outputs.lead.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"{out}: the page must be a .html file")
    outputs.check()
    (earlier, known), blocks = _earlier(labels), _blocks(find_recordings(source))
    names = {same_name(name): name for name in (*classes, *(model.classes if model else ()), *known)} or {
        name: name for name in REGIMES
    }
    total, sections, frames = sum(len(block.frames) for block in blocks), list[dict[str, Any]](), []
    for block in blocks:
        name = block.source.absolute().relative_to(source.absolute().parent).as_posix()
        pages = [one.pages[i] for one, i in block.frames]
        before = [earlier.pop((page.path.resolve(), page.index), None) for page in pages]
        shown = spread(len(pages), max(2, round(count * len(pages) / total))).tolist()
        tiles = []
        for place, picture in zip(shown, _thumbnails([pages[i] for i in shown]), strict=True):
            one, i = block.frames[place]
            title = f"frame {one.frames[i]}" if one.continuous else one.title(i)
            tiles.append(
                {
                    "place": place,
                    "page": pages[place],
                    "title": title,
                    "picture": picture,
                    "labelled": bool(before[place]),
                }
            )
        sections.append({"name": name, "tiles": tiles, "count": len(pages)})
        frames.append([_frame(*frame, name, entry) for frame, entry in zip(block.frames, before, strict=True)])
        on_progress(len(sections), len(blocks), name)
    tiles = [tile for section in sections for tile in section["tiles"]]
    if not any(tile["picture"] for tile in tiles):
        raise InputError(f"{source}: none of its frames can be read")
    suggested = _advise(model, source, tiles, bits, on_progress) if model else []
    others = [[str(path), entry.group, index, entry.label] for (path, index), entry in earlier.items()]
    state = {"classes": list(names.values()), "blocks": frames, "others": others, "suggested": suggested}
    pages_from = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
    with outputs.replacing(), replacing(outputs.lead) as partial:
        page = pages_from.get_template("page.html").render(title=source.absolute().name, sections=sections, state=state)
        partial.write_text(page, encoding="utf-8", errors="replace")
