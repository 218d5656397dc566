"""How long and on what batches a reconstruction network is trained. Light to import."""

from dataclasses import dataclass
from typing import Literal

from aipr_jax.errors import InputError

Network = Literal["aipr", "aipr-loop"]


@dataclass(frozen=True)
class Schedule:
    """How long a network is trained, and on what batches. `SCHEDULES` holds the presets'."""

    method: Network
    steps: int  # per stage
    batch: int  # sub-fields per step, over all devices
    fields: int  # whole fields in memory
    checkpoint_every: int  # steps; `aipr` also draws new fields then
    stages: int = 1
    block: tuple[int, int, int] = (32, 32, 32)  # voxels of a sub-field: z, y, x
    learning_rate: float = 3e-3  # Adam's, at the top of a warm-up and cosine decay
    seed: int = 0
    repeats: int = 0  # further runs of `aipr-loop`'s last stage that a crowded frame may take

    def __post_init__(self) -> None:
        for name in ("steps", "batch", "fields", "checkpoint_every", "stages", "learning_rate"):
            if not getattr(self, name) > 0:
                raise InputError(f"{name} must be above 0, not {getattr(self, name)}")
        if self.seed < 0 or min(self.block) < 8:
            raise InputError(f"the seed must not be negative, nor a block under 8 voxels: {self.seed}, {self.block}")
        if self.repeats < 0:
            raise InputError(f"repeats must not be negative, not {self.repeats}")
        if self.method == "aipr" and self.stages != 1:
            raise InputError("--stages is for --method aipr-loop")


Preset = Literal["mixed", "paper", "rig"]

SCHEDULES: dict[tuple[Network, Preset], Schedule] = {
    ("aipr", "mixed"): Schedule("aipr", steps=8000, batch=2, fields=12, checkpoint_every=250),
    ("aipr", "rig"): Schedule("aipr", steps=2000, batch=2, fields=6, checkpoint_every=250),
    # 100 epochs of 500 fields of 64 sub-fields. The paper gives neither batch size nor rate.
    ("aipr", "paper"): Schedule(
        "aipr", 100_000, 32, fields=50, checkpoint_every=100, block=(32, 64, 64), learning_rate=1e-3
    ),
    ("aipr-loop", "mixed"): Schedule(
        "aipr-loop", steps=1500, batch=4, fields=28, checkpoint_every=750, stages=10, repeats=20
    ),
    ("aipr-loop", "rig"): Schedule("aipr-loop", steps=1200, batch=4, fields=8, checkpoint_every=600, stages=8),
    ("aipr-loop", "paper"): Schedule("aipr-loop", steps=1500, batch=4, fields=12, checkpoint_every=750, stages=10),
}
