"""What each round of the fit does, and when the rounds end. The values were set by trial on synthetic scenes."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from aipr_jax.fit.descent import StepRule
from aipr_jax.fit.rig import FitRig

STRICTNESS = 0.35  # typical peaks: what a strict pruning asks of a particle that lies under others
POLISH = StepRule(10, 0.35, 0.8)
_STEADY, _MEND = StepRule(16, 0.35, 0.9), StepRule(5, 0.35, 0.85)


@dataclass(frozen=True)
class Limits:
    """Where the plan changes, and where the fit ends."""

    most_rounds: int = 80
    quick_rounds: int = 4  # in which clean images bear bolder steps, and are often done
    crowded: float = 0.17  # `FitRig.crowding`
    most_crowding: float = 0.45  # nothing is resolved beyond it, unless the particles are given
    busy: float = 0.11  # the load from which progress is slow enough to wait for
    noisy: float = 0.04  # noise over a typical particle's peak
    progress: float = 0.95  # the misfit beyond most of the noise must fall by this factor between strict prunings
    exact: float = 0.012  # rms residual over rms light, at which clean images are explained to the last detail
    # The same beyond noise, above which these spots do not describe the images; and if the particles are independent,
    # since what they leave may then be reflections.
    hopeless: tuple[float, float] = (0.62, 0.85)
    # By load, the independence at which optics are learned. Ghosts would teach narrow spots, but where there is room
    # for few, it is spots of the wrong shape that are split.
    independent: tuple[tuple[float, ...], tuple[float, ...]] = (0.05, 0.1, 0.169, 0.17), (0.5, 0.83, 0.83, 0.92)
    plain_tilt: tuple[float, float] = (0.045, 0.2)  # rms from which spots are drawn tilted: in clean images, in any


class Round(NamedTuple):
    share: float  # new particles tried, over the number expected
    per_line: int  # and on each line of sight
    seed_level: float  # of the residual's rms: lower peaks are not followed
    rule: StepRule  # after new particles are added
    strictness: float  # typical peaks
    mend: StepRule  # after the pruning

    @property
    def is_strict(self) -> bool:
        """Such a pruning leaves only what might be reported. It also shakes the fit out of poor minima."""
        return self.strictness == STRICTNESS


def plan_round(number: int, rig: FitRig, misfit_share: float, limits: Limits) -> Round:
    """Rounds count from 1; `misfit_share` is the rms residual over the rms light."""
    if rig.crowding > limits.crowded:
        plan = Round(1.5, 3, 0.35, _STEADY._replace(steps=24), 0.1 if number % 5 else STRICTNESS, _MEND)
    elif number <= limits.quick_rounds and rig.noise.mean() < limits.noisy:
        plan = Round(np.clip(3 * misfit_share, 0.15, 1), 2, 0.7, StepRule(13, 0.5, 0.8), 0.2, StepRule(5, 0.5, 0.7))
    else:
        plan = Round(np.clip(14 * misfit_share, 0.2, 1), 2, 0.4, _STEADY, 0.15 if number % 3 else STRICTNESS, _MEND)
    if number > 1 or misfit_share < 1:
        return plan
    return plan._replace(share=np.clip(15 * rig.crowding, 1.5, 3), per_line=3, rule=StepRule(12, 0.45, 0.8))
