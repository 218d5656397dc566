"""Shares the blobs out among candidates, since a blob belongs to one particle at most.

Belief propagation, as for data association in tracking (Williams and Lau 2014), gives each candidate its probability.
`blob` is (n, cameras) throughout, with −1 where a candidate has none.
"""

import numpy as np
from scipy.special import expit

_ROUNDS = 16


def _sites(blob: np.ndarray, log_odds: np.ndarray, blobs: int) -> np.ndarray:
    """(n,) the rank of the best candidate that has two blobs in common with each: they are variants of one particle."""
    rank = np.argsort(np.argsort(-log_odds, kind="stable"))
    first, second = (blob[:, own] for own in np.triu_indices(blob.shape[1], 1))
    both = (first >= 0) & (second >= 0)
    pairs, pair = np.unique((first * blobs + second)[both], return_inverse=True)
    best, site, owner = np.full(len(pairs), len(blob)), rank.copy(), np.nonzero(both)[0]
    np.minimum.at(best, pair, rank[owner])
    np.minimum.at(site, owner, best[pair])
    return site


def share_out(blob: np.ndarray, log_odds: np.ndarray, blobs: int) -> tuple[np.ndarray, np.ndarray]:
    """From (n,) odds against being clutter: (n,) probabilities, and the (blobs,) chance that each blob is left over.

    Messages pass between blobs and sites. Between a site's own variants they would run in short loops, and go astray.
    """
    site, owner, count = _sites(blob, log_odds, blobs), np.nonzero(blob >= 0)[0], len(blob)
    edges, edge = np.unique(site[owner] * blobs + blob[blob >= 0], return_inverse=True)
    edge_site, at = np.divmod(edges, blobs)
    free = np.zeros(len(edges))  # the log chance that other sites leave a blob to this one
    for _ in range(_ROUNDS):
        odds = np.exp(log_odds + np.bincount(owner, free[edge], count))
        whole, using = np.bincount(site, odds, count), np.bincount(edge, odds[owner], len(edges))
        claim = using * np.exp(-free) / (1 + np.maximum(whole[edge_site] - using, 0))
        claims = np.bincount(at, claim, blobs)
        leads = claim > 0.75 * claims[at]  # taking such a claim from the sum would leave only rounding errors
        rivals = np.where(leads, np.bincount(at, claim * ~leads, blobs)[at], claims[at] - claim)
        free = 0.3 * free - 0.7 * np.log1p(rivals)
    return odds / (1 + whole[site]), 1 / (1 + claims)


def against_leftovers(blob: np.ndarray, log_odds: np.ndarray, left_over: np.ndarray) -> np.ndarray:
    """(n,) the probabilities that further candidates would have, if they joined those that left these blobs over."""
    return expit(log_odds + np.r_[np.log(left_over), 0][blob].sum(1))


def winners(blob: np.ndarray, chance: np.ndarray, least: float) -> np.ndarray:
    """Indices of candidates above the `least` chance that share no blob, the likeliest first."""
    left, won = np.flatnonzero(chance > least), [np.zeros(0, int)]
    left = left[np.argsort(-chance[left], kind="stable")]
    while len(left):
        own, rank = blob[left], np.arange(len(left))[:, None]
        best = np.full(own.max() + 2, len(left))
        np.minimum.at(best, own, rank)
        wins = ((best[own] == rank) | (own < 0)).all(1)
        won.append(left[wins])
        left = left[~(np.isin(own, own[wins]) & (own >= 0)).any(1)]
    order = np.concatenate(won)
    return order[np.argsort(-chance[order], kind="stable")]
