"""What each round of the fit does, and when the rounds end. The values were set by trial on synthetic scenes."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from aipr_jax.fit.descent import StepRule
from aipr_jax.fit.rig import FitRig

STRICTNESS = 0.35  # typical peaks: the least brightness, at a strict pruning, of a particle that lies under others
POLISH = StepRule(steps=10, rate=0.35, momentum=0.8)  # for particles that are nearly in place
TOUCH_UP = StepRule(steps=3, rate=0.5, momentum=0.6)  # and for those that are, but for a few


@dataclass(frozen=True)
class Limits:
    """Where the plan changes, and where the fit ends."""

    most_rounds: int = 80
    quick_rounds: int = 4  # in which clean images bear bolder steps, and are often done
    crowded: float = 0.17  # `FitRig.crowding`
    most_crowding: float = 0.45  # nothing is resolved beyond it, unless the particles are given
    busy: float = 0.11  # the crowding from which progress is slow enough to wait for
    noisy: float = 0.04  # noise over a typical particle's peak
    progress: float = 0.95  # the misfit beyond most of the noise must fall by this factor between strict prunings
    exact: float = 0.012  # rms residual over rms light, at which clean images are explained to the last detail
    # The same beyond noise, above which these spots do not describe the images; and if the particles are independent,
    # since what they leave may then be reflections.
    hopeless: tuple[float, float] = (0.62, 0.85)
    # By crowding, the independence at which optics are learned. Ghosts would teach narrow spots, but with room
    # for few, it is spots of the wrong shape that are split.
    independent: tuple[tuple[float, ...], tuple[float, ...]] = (0.05, 0.1, 0.169, 0.17), (0.5, 0.83, 0.83, 0.92)
    plain_tilt: tuple[float, float] = (0.045, 0.2)  # rms from which spots are drawn tilted: in clean images, in any


class Round(NamedTuple):
    """How many particles one round adds, how it descends, and how strictly it prunes."""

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


class _Plan(NamedTuple):
    """The rounds for one kind of images."""

    usual: Round  # with the largest share
    strict_every: int | None  # rounds
    share_per_misfit: float  # fewer particles are tried as less light is left to explain
    least_share: float


_MEND = StepRule(steps=5, rate=0.35, momentum=0.85)
_CROWDED = _Plan(
    Round(share=1.5, per_line=3, seed_level=0.35, rule=StepRule(24, 0.35, 0.9), strictness=0.1, mend=_MEND),
    strict_every=5,
    share_per_misfit=0,
    least_share=1.5,
)
_QUICK = _Plan(
    Round(share=1, per_line=2, seed_level=0.7, rule=StepRule(13, 0.5, 0.8), strictness=0.2, mend=StepRule(5, 0.5, 0.7)),
    strict_every=None,
    share_per_misfit=3,
    least_share=0.15,
)
_STEADY = _Plan(
    Round(share=1, per_line=2, seed_level=0.4, rule=StepRule(16, 0.35, 0.9), strictness=0.15, mend=_MEND),
    strict_every=3,
    share_per_misfit=14,
    least_share=0.2,
)
# The first round of a fit from nothing tries more particles, the more crowded the images are.
_FIRST_SHARE_PER_CROWDING, _FIRST_SHARES, _FIRST_PER_LINE, _FIRST_RULE = 15, (1.5, 3), 3, StepRule(12, 0.45, 0.8)


def plan_round(number: int, rig: FitRig, misfit_share: float, limits: Limits) -> Round:
    """Rounds count from 1; `misfit_share` is the rms residual over the rms light."""
    is_quick = number <= limits.quick_rounds and rig.noise.mean() < limits.noisy
    plan = _CROWDED if rig.crowding > limits.crowded else _QUICK if is_quick else _STEADY
    chosen = plan.usual._replace(
        share=np.clip(plan.share_per_misfit * misfit_share, plan.least_share, plan.usual.share),
        strictness=STRICTNESS if plan.strict_every and number % plan.strict_every == 0 else plan.usual.strictness,
    )
    if number > 1 or misfit_share < 1:
        return chosen
    share = np.clip(_FIRST_SHARE_PER_CROWDING * rig.crowding, *_FIRST_SHARES)
    return chosen._replace(share=share, per_line=_FIRST_PER_LINE, rule=_FIRST_RULE)
