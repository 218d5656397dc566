"""Whether a recording's frames are those that a folder's results were made from, wherever it has been copied to."""

import contextlib
import hashlib
import logging
from collections.abc import Callable, Mapping

import numpy as np

from aipr_jax.errors import InputError
from aipr_jax.io.records import Record
from aipr_jax.piv.experiment.experiment import Experiment
from aipr_jax.reconstruction.cleaning import spread_over

log = logging.getLogger(__name__)

MOST_PIXELS = 2**28  # that are read to recognise a copy: some seconds' worth
_FEWEST_FRAMES = 8  # however large they are
_RING = np.array([(2, 0), (-2, 0), (0, 2), (0, -2)])  # pixels around a particle image
_ON_SPOTS = 0.7  # share of particles that outshine their ring; by chance, under half do


def digest(*parts: bytes | np.ndarray) -> str:
    """Sixteen hexadecimal digits of the parts' SHA-256."""
    hashed = hashlib.sha256()
    for part in parts:
        hashed.update(np.ascontiguousarray(part).data if isinstance(part, np.ndarray) else part)
    return hashed.hexdigest()[:16]


def frame_stamp(experiment: Experiment, *indices: int) -> str | None:
    """The names, sizes and times of some frames' files. While these stay, the files need not be read."""
    if max(indices) >= len(experiment.frames):
        return None
    files = [(page, page.path.stat()) for index in indices for page in experiment.frames[index]]
    return digest(
        *(
            f"{page.path.name} {page.index} {file.st_size} {file.st_mtime_ns}".encode(errors="replace")
            for page, file in files
        )
    )


def _show(images: np.ndarray, points: np.ndarray, experiment: Experiment) -> bool:
    """Whether every camera's image has spots where it sees the (n, 3) points."""
    for image, camera, valid in zip(images, experiment.cameras, experiment.valid, strict=True):
        pixels = np.rint(camera.project(points)).astype(int)[:, ::-1]
        pixels = pixels[((pixels >= 2) & (pixels < np.array(image.shape) - 2)).all(1)]
        pixels = pixels[valid[tuple(pixels.T)]]
        outshine = image[tuple(pixels.T)] > image[tuple((pixels[:, None] + _RING).T)].mean(0)
        if outshine.sum() <= _ON_SPOTS * len(pixels):
            return False
    return True


def changed_frames(
    experiment: Experiment, done: Mapping[int, Record], positions: Callable[[int], np.ndarray]
) -> list[int]:
    """The finished frames whose images are other ones now, or gone.

    Frames whose files have another stamp are known by their pixels; or, if the entry has no digest of those, by the
    `positions` of their particles. Of a long recording that was copied, a sample is read.
    """
    verdicts: dict[int, bool] = {}

    def differs(index: int) -> bool:
        if index not in verdicts:
            verdicts[index] = "content" not in done[index]
            with contextlib.suppress(InputError):  # a damaged image is no reason to give up its result
                images, content = experiment.read_frame(index), done[index].get("content")
                verdicts[index] = (
                    digest(images) != content if content else not _show(images, positions(index), experiment)
                )
        return verdicts[index]

    present = [index for index in sorted(done) if index < len(experiment.frames)]
    gone = sorted(done.keys() - present)
    suspects = [index for index in present if done[index]["stamp"] != frame_stamp(experiment, index)]
    untouched = [index for index in sorted({*present} - {*suspects}) if "content" in done[index]]
    if untouched and differs(untouched[0]):  # the same files are read in another way, or their times mean nothing
        suspects = present
    half = max(_FEWEST_FRAMES, MOST_PIXELS // experiment.valid.size) // 2
    if len(suspects) > 2 * half:
        # What was edited after the copy is the newest.
        by_age = sorted(suspects, key=lambda i: max(page.path.stat().st_mtime_ns for page in experiment.frames[i]))
        sample = sorted({*by_age[-half:], *(suspects[i] for i in spread_over(len(suspects), half))})
        if not (other := sum(map(differs, sample))):
            log.info(
                "the files' times have changed, but %d sampled frames of %d are the same", len(sample), len(suspects)
            )
            return gone
        if other == len(sample):
            return suspects + gone
    return [index for index in suspects if differs(index)] + gone
