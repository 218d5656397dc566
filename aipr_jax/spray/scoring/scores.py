"""Accuracy, precision and recall, with intervals that allow for frames of one recording erring together."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.stats import binomtest

_RESAMPLES = 1000


class Share(NamedTuple):
    """A proportion with its 95 % interval."""

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.value:.1%} ({self.low:.0%} to {self.high:.0%})"


@dataclass(frozen=True)
class Scores:
    """A classifier's scores on labelled images."""

    classes: tuple[str, ...]
    confusion: np.ndarray  # (true, predicted) counts
    accuracy: Share
    balanced_accuracy: float  # mean recall of the classes that occur
    confidence: float  # mean probability of the chosen class; near the accuracy when calibrated
    precision: tuple[Share | None, ...]  # None for a class that was never predicted
    recall: tuple[Share | None, ...]  # None for one that never occurs
    doubts: tuple[str, ...]  # reasons why these figures may be too good

    def __str__(self) -> str:
        width = max(map(len, (*self.classes, "class"))) + 2
        rows = zip(self.classes, self.confusion.sum(1), self.precision, self.recall, strict=True)
        table = [
            ("class", "images", "precision", "recall"),
            *((*row[:2], row[2] or "-", row[3] or "-") for row in rows),
        ]
        mark = "NOT TO BE TRUSTED: " if self.doubts else ""
        lines = [f"{name:<{width}}{count:>6}  {first!s:<24}{second}" for name, count, first, second in table]
        summary = (
            f"accuracy {self.accuracy}, balanced {self.balanced_accuracy:.1%}, mean confidence {self.confidence:.2f}"
        )
        return "\n".join([*lines, mark + summary, *(f"  - {doubt}" for doubt in self.doubts)])


def score(
    probabilities: np.ndarray, labels: np.ndarray, units: np.ndarray, classes: Sequence[str], doubts: Sequence[str] = ()
) -> Scores:
    """For (n, classes) probabilities. An interval is the wider of Wilson's and a bootstrap over whole `units`."""
    predicted, units = probabilities.argmax(1), np.unique(units, return_inverse=True)[1]
    count = units.max() + 1
    draws = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), _RESAMPLES)

    def share(among: np.ndarray) -> Share | None:
        hits, total = (np.bincount(units[mask], minlength=count) for mask in (among & (predicted == labels), among))
        if not total.any():
            return None
        wilson, drawn = binomtest(hits.sum(), total.sum()).proportion_ci(method="wilson"), draws @ total
        low, high = np.quantile((draws @ hits)[drawn > 0] / drawn[drawn > 0], [0.025, 0.975])
        return Share(float(hits.sum() / total.sum()), float(min(low, wilson.low)), float(max(high, wilson.high)))

    confusion = np.zeros((len(classes),) * 2, int)
    np.add.at(confusion, (labels, predicted), 1)
    precision, recall = (tuple(share(side == c) for c in range(len(classes))) for side in (predicted, labels))
    accuracy, balanced = share(np.ones(len(labels), bool)), float(np.mean([r.value for r in recall if r]))
    assert accuracy is not None
    confidence = float(probabilities.max(1).mean())
    return Scores(tuple(classes), confusion, accuracy, balanced, confidence, precision, recall, tuple(doubts))
