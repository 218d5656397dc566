"""The frames that a model would learn most from."""

import numpy as np

_NOVEL = 0.8  # the novelty from which a frame is worth a label for that alone


def worth_labelling(probabilities: np.ndarray, novelty: np.ndarray, labelled: np.ndarray, count: int) -> list[int]:
    """Up to `count` of n successive frames, best first: the undecided and the novel, and not each other's neighbours.

    `probabilities` is (n, classes), with NaN for a lost frame, and `labelled` is true where there is a label already.
    """
    second, first = np.sort(probabilities, 1)[:, -2:].T
    worth = np.nan_to_num(1 - (first - second) + np.clip(novelty - _NOVEL, 0, 1) + 1e-6) * ~labelled
    places, reach, chosen = np.arange(len(worth)), max(1, len(worth) / (4 * count)), list[int]()
    while len(chosen) < count and worth.max() > 0:
        chosen.append(int(worth.argmax()))
        worth *= 1 - np.exp(-(((places - chosen[-1]) / reach) ** 2) / 2)
    return chosen
