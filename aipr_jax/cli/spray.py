"""The `aipr spray` subcommands."""

import collections
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from cyclopts import App, Parameter

from aipr_jax.cli.terminal import join_job, keep_compilations, progress_bar
from aipr_jax.errors import InputError
from aipr_jax.spray.measure.settings import FOUND, MeasureSettings
from aipr_jax.spray.training.recipe import PRESETS, Preset, SprayRecipe

app = App(name="spray", help="Sort spray images into your own classes, and measure them.")


@dataclass(frozen=True)
class RecipeOptions:
    """How to train.

    Args:
        preset: features trains small heads with Mixup and jitter, and takes minutes. paper fine-tunes
            the last block with Mixup and augmentation, and takes hours on a CPU. The other options change a preset.
        weights: An ImageNet ResNet: its name on the Hugging Face hub, or a safetensors file.
        size: Pixels along each side after resizing; a multiple of 32.
        mixup: Alpha of Mixup; 0 for none.
        rotation: Degrees either way; beyond the default's own jitter.
        shift: Share of a side either way; likewise.
        flip: Mirror left to right.
        epochs: At most, for the paper's presets.
        batch: Images per step, over all devices.
        learning_rate: Adam's first.
        bits: The camera's depth, for 16-bit files; found from the brightest count if not given.
        seed: Of the splits, batches and augmentation.
        balance: Favour rare classes: the best balanced accuracy, at some cost in accuracy.
        crop: Left, top, width and height of the part of each frame to use, in pixels.
        mask: An image that is black where frames are not to be used.
        background: An image or a recording without spray, whose pattern is taken out of each frame.
    """

    preset: Preset = "features"
    weights: str | None = None
    size: int | None = None
    mixup: float | None = None
    rotation: float | None = None
    shift: float | None = None
    flip: bool | None = None
    epochs: int | None = None
    batch: int | None = None
    learning_rate: float | None = None
    bits: int | None = None
    seed: int | None = None
    balance: bool | None = None
    crop: tuple[int, int, int, int] | None = None
    mask: str | None = None
    background: str | None = None

    def recipe(self) -> SprayRecipe:
        import jax

        given: dict[str, Any] = {k: v for k, v in vars(self).items() if v is not None and k != "preset"}
        preset = PRESETS[self.preset]
        return replace(replace(preset, batch=math.lcm(preset.batch, jax.device_count())), **given)


Options = Annotated[RecipeOptions, Parameter(name="*")]
_DEFAULTS = RecipeOptions()
_MOST_LINES = 50


@app.command
def train(data: Path, *, out: Path, options: Options = _DEFAULTS, distributed: bool = False) -> None:
    """Train a classifier, and score it on recordings that it was not trained on. The same command resumes.

    Args:
        data: A folder per class, with a sub-folder per recording; or a CSV of path,label[,group].
        out: Folder for the model, its scores and checkpoints.
        distributed: Join the other processes of a SLURM or MPI job, through jax.distributed.
    """
    keep_compilations()
    if distributed:
        join_job()
    from aipr_jax.spray.training.train import train_classifier

    with progress_bar("train") as advance:
        _, scores = train_classifier(data, out, options.recipe(), advance)
    print(f"On held-out images:\n{scores}\nUse it with: aipr spray predict {out} INPUT --out predictions.csv")


@app.command
def crossval(data: Path, *, out: Path | None = None, folds: int | None = None, options: Options = _DEFAULTS) -> None:
    """Score every image by a training that never saw its recording.

    Args:
        data: As for train. A CSV's fold column is followed.
        out: Folder for the scores, the confusion matrix and checkpoints; a new crossval-N if not given.
        folds: How many sets of whole recordings to make, in place of a fold column; 5 without one.
    """
    keep_compilations()
    from aipr_jax.spray.training.train import cross_validate

    out = out or _new_folder("crossval")
    with progress_bar("crossval") as advance:
        scores = cross_validate(data, out, options.recipe(), folds, advance)
    print(f"{scores}\nPicture: {out / 'confusion.png'}")


@app.command
def evaluate(model: Path, data: Path, *, out: Path | None = None, bits: int | None = None) -> None:
    """Score a model on other labelled images.

    Args:
        model: The folder from train.
        data: As for train.
        out: Folder for the scores and the confusion matrix; a new evaluation-N if not given.
        bits: The camera's depth, for 16-bit files; the training images' if not given.
    """
    keep_compilations()
    from aipr_jax.spray.model_file import load_classifier
    from aipr_jax.spray.training import train

    out = out or _new_folder("evaluation")
    with progress_bar("evaluate") as advance:
        scores = train.evaluate(load_classifier(model), data, out, bits=bits, on_progress=advance)
    print(f"{scores}\nPicture: {out / 'confusion.png'}")


@app.command
def predict(
    model: Path,
    input: Path,
    *,
    out: Path,
    bits: int | None = None,
    fps: float | None = None,
    idle: str | None = None,
    collapse: str | None = None,
    background: Path | None = None,
) -> None:
    """Label every frame. A recording also gets a timeline picture and tables of its events, beside the CSV.

    Args:
        model: The folder from train.
        input: An image, a recording (multi-page TIFF, .cine, .mraw, .im7, .avi) or a folder of them.
        out: The CSV file.
        bits: The camera's depth, for 16-bit files; the training images' if not given.
        fps: Frames per second, where the file does not say.
        idle: The class without spray, unless it has a name such as pre_post or empty.
        collapse: The class of collapsed spray, unless it is named collapse.
        background: This day's empty frame, for a model that was trained with one.
    """
    keep_compilations()
    from aipr_jax.spray.events import predict_to_files
    from aipr_jax.spray.model_file import load_classifier

    loaded = load_classifier(model).with_background(background, bits) if background else load_classifier(model)
    with progress_bar("predict") as advance:
        result, timelines = predict_to_files(
            loaded, input, out, bits=bits, rate=fps, idle=idle, collapse=collapse, on_progress=advance
        )
    flags = collections.Counter(filter(None, result.flags))
    print(f"{out}: {len(result.pages):,} frames" + "".join(f", {count:,} {flag}" for flag, count in flags.items()))
    for timeline in timelines[:_MOST_LINES]:
        print(timeline)
    _fail_on(result.errors, "label")


@app.command
def explain(model: Path, input: Path, *, out: Path, count: int = 12, bits: int | None = None) -> None:
    """Draw class-activation pictures: the parts of some frames that led to their labels.

    Args:
        model: The folder from train.
        input: As for predict.
        out: The picture.
        count: How many evenly spaced frames.
        bits: As for predict.
    """
    keep_compilations()
    from aipr_jax.spray import predict
    from aipr_jax.spray.model_file import load_classifier

    predict.explain(load_classifier(model), input, out, count=count, bits=bits)
    print(f"Picture: {out}")


@app.command
def measure(
    input: Path, *, out: Path, settings: Annotated[MeasureSettings, Parameter(name="*")] = FOUND, count: int = 12
) -> None:
    """Measure penetration, cone angle and area in every frame, and draw the outlines beside the CSV.

    Args:
        input: An image, a recording or a folder of them: Mie, shadowgraph or schlieren.
        out: The CSV file.
        count: How many frames of each recording to draw.
    """
    from aipr_jax.spray.measure.files import measure_to_files

    with progress_bar("measure") as advance:
        results = measure_to_files(input, out, settings, count=count, on_progress=advance)
    print(*results[:_MOST_LINES], f"Table: {out}. Look at the outlines: {out.stem}_outlines*.png", sep="\n")
    _fail_on([error for result in results for error in result.errors], "measurement")
    if not any(result.kind for result in results):
        raise InputError(f"{input}: found no spray; give a frame without any as --background, and state --kind")


@app.command
def label(
    input: Path,
    *,
    out: Path,
    classes: Annotated[tuple[str, ...], Parameter(consume_multiple=True, negative=())] = (),
    labels: Path | None = None,
    model: Path | None = None,
    count: int = 1000,
    bits: int | None = None,
) -> None:
    """Write an offline page on which ranges of frames are marked with a few clicks, and saved as the labels CSV.

    Args:
        input: An image, a recording or a folder of them.
        out: The HTML file.
        classes: Their names; the four regimes of a multi-hole spray if not given. More can be added on the page.
        labels: A CSV from before, to go on from.
        model: The folder from train. It offers the frames most worth labelling next.
        count: About how many frames to show. A range also takes in those between them.
        bits: As for predict.
    """
    from aipr_jax.spray.labelling.page import write_labelling_page

    loaded = None
    if model:
        keep_compilations()
        from aipr_jax.spray.model_file import load_classifier

        loaded = load_classifier(model)
    names = [name.strip() for given in classes for name in given.split(",") if name.strip()]
    with progress_bar("label") as advance:
        write_labelling_page(
            input, out, classes=names, labels=labels, model=loaded, count=count, bits=bits, on_progress=advance
        )
    print(f"Open {out} in a browser. Train on the file that it saves: aipr spray train labels.csv --out MODEL")


@app.command
def demo(data: Path | None = None, *, out: Path = Path("spray-demo"), options: Options = _DEFAULTS) -> None:
    """Train on synthetic sprays, then label a new recording and draw its timeline.

    Args:
        data: Your own labelled images, in place of the synthetic ones.
        out: Folder for the images, the model and the pictures.
    """
    keep_compilations()
    from aipr_jax.spray.demo import run_spray_demo

    with progress_bar("demo") as advance:
        scores, timelines = run_spray_demo(out, data, options.recipe(), advance)
    print(scores, *["These sprays are drawings: the score says nothing about real ones."] * (data is None), sep="\n")
    for timeline in timelines[:_MOST_LINES]:
        print(timeline)
    print(f"Pictures: {', '.join(str(path) for path in sorted(out.glob('*.png')))}")


def _fail_on(errors: list[str], lacking: str) -> None:
    if errors:
        raise InputError(f"{len(errors)} frames have no {lacking}:\n" + "\n".join(errors[:_MOST_LINES]))


def _new_folder(name: str) -> Path:
    return next(path for n in range(1, 10**6) if not (path := Path(f"{name}-{n}")).exists())
