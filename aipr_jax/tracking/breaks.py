"""Tells whether the particles' paths go on to a frame. They do not where one is dropped, repeated or out of order."""

from typing import NamedTuple

import numpy as np

from aipr_jax.tracking.linking import Histories

_FEWEST = 10  # particles that plainly move, from which there is a verdict
_PLAINLY = 3  # times the error of its prediction that such a particle moves
_FOUND_AGAIN = 0.15  # the least share of them; chance gives a few hundredths
_JERK = 0.35  # change of their steps, as a share, from which it is put down to time. A wrong step gives 0.5 or more
_MEMORY = 0.95  # share of its speed that a flow is still judged by a frame later, so that it may come to rest and turn


class Verdict(NamedTuple):
    goes_on: bool
    is_sure: bool  # on tracks of three frames or more; a pair may itself be the step that is wrong
    pace: float  # the flow's recent speed, for the next verdict


def judge_step(ahead: Histories, now: Histories, pace: float) -> Verdict:
    """From the predicted histories, before any common miss is taken out, and those that came of them.

    `pace` is from the last verdict, or 0.
    """
    speed = ((velocity := ahead.motion.velocity) ** 2).sum(1)
    moving = (ahead.age > 1) & (ahead.gap == 0) & (speed > _PLAINLY**2 * ahead.motion.variance().mean(1))
    if (expected := ahead.chance @ moving) < _FEWEST:
        return Verdict(True, False, _MEMORY * pace)
    is_sure = bool(ahead.chance @ (moving & (ahead.age > 2)) > expected / 2)
    rows = np.flatnonzero((now.parent >= 0) & (now.gap == 0) & moving[now.parent])
    parent, weight = now.parent[rows], now.chance[rows]
    miss = now.motion.position[rows] - ahead.motion.position[parent]
    usual = float(np.sqrt(np.median(speed[(ahead.age > 1) & (ahead.chance >= min(0.5, ahead.chance[moving].max()))])))
    pace = max(usual, _MEMORY * pace)
    slowed = pace / max(usual, 1e-6)
    scale = slowed**2 * speed[parent]
    if weight @ ((miss**2).sum(1) < scale / _PLAINLY**2) < _FOUND_AGAIN * expected:
        return Verdict(False, is_sure, 0.0)
    longer = np.quantile((miss * velocity[parent]).sum(1) * slowed / scale, 0.5, weights=weight, method="inverted_cdf")
    goes_on = bool(abs(longer) < _JERK)
    return Verdict(goes_on, is_sure, pace * goes_on)
