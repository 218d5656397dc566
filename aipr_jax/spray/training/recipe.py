"""How a classifier is trained. Light to import."""

from dataclasses import dataclass, replace
from typing import Literal

from aipr_jax.errors import InputError

Preset = Literal["features", "paper", "paper-mixup-only"]


@dataclass(frozen=True)
class SprayRecipe:
    """How a spray classifier is trained. `PRESETS` holds the usual ones."""

    # "features": small heads on the frozen network, with jitter. "last-block": the paper's fine-tuning.
    method: Literal["features", "last-block"] = "features"
    weights: str = "timm/resnet50.a1_in1k"  # a name on the Hugging Face hub, or a safetensors file
    size: int = 224  # pixels along each side, after resizing
    mixup: float = 0.2  # alpha of the Beta distribution; 0 for none
    rotation: float = 0.0  # degrees either way
    shift: float = 0.0  # share of a side, either way
    flip: bool = False  # left to right
    epochs: int = 200  # at most; this and the next two are for "last-block"
    slow_after: int = 5  # epochs without a better validation loss
    stop_after: int = 50
    batch: int = 256
    learning_rate: float = 0.03
    bits: int | None = None  # of images whose files leave it open; found from the brightest count if not given
    seed: int = 0
    balance: bool = False  # treats all classes as equally likely, however rare they were in training
    crop: tuple[int, int, int, int] | None = None  # left, top, width and height, in pixels
    mask: str | None = None  # an image that is black where frames are not used
    background: str | None = None  # an image or a recording without spray

    def __post_init__(self) -> None:
        for name in ("epochs", "slow_after", "stop_after", "batch", "learning_rate"):
            if not getattr(self, name) > 0:
                raise InputError(f"{name} must be above 0, not {getattr(self, name)}")
        for name in ("mixup", "rotation", "shift", "seed"):
            if not getattr(self, name) >= 0:
                raise InputError(f"{name} must not be negative, and is {getattr(self, name)}")
        if self.size % 32 or not 32 <= self.size <= 1024:
            raise InputError(f"size must be a multiple of 32 up to 1024, not {self.size}")
        if self.method == "features" and self.epochs != SprayRecipe.epochs:
            raise InputError("--epochs is for --preset paper")
        if self.crop and (min(self.crop[:2]) < 0 or min(self.crop[2:]) < 1):
            raise InputError(f"--crop takes the left, top, width and height in pixels, not {self.crop}")


_PAPER = SprayRecipe(
    "last-block", "timm/resnet50.tv_in1k", rotation=20.0, shift=0.2, flip=True, batch=32, learning_rate=1e-3
)
PRESETS: dict[Preset, SprayRecipe] = {
    "features": SprayRecipe(),
    "paper": _PAPER,
    "paper-mixup-only": replace(_PAPER, rotation=0.0, shift=0.0, flip=False),  # the best row of its Table 4
}
