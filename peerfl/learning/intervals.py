"""Intervals for the difference between two models that were tested on the same rows.

`alpha` is the chance that an interval misses the truth.
"""

from statistics import NormalDist

import numpy as np

Interval = tuple[float, float]


def mean_difference(sums: np.ndarray, terms: np.ndarray, alpha: float) -> Interval:
    """The paired t interval, from independent groups of `terms` differences and their `sums`.

    A text's tokens are one group, since they are not independent of each other.
    """
    groups, mean = len(sums), sums.sum() / terms.sum()
    error = np.std(sums - mean * terms, ddof=1) / terms.mean() / np.sqrt(groups)
    half = _student(groups - 1, alpha) * error
    return float(mean - half), float(mean + half)


def share_difference(sums: np.ndarray, terms: np.ndarray, alpha: float) -> Interval:
    """For accuracy. As in Bonett and Price's interval, one win and one loss are added.

    Without them, two models that differ on few rows would get too narrow an interval.
    """
    low, high = mean_difference(np.append(sums, [1, -1]), np.append(terms, [1, 1]), alpha)
    return max(low, -1.0), min(high, 1.0)


def auc_difference(
    first: np.ndarray, second: np.ndarray, positive: np.ndarray, alpha: float
) -> tuple[float, float, Interval]:
    """The AUC of each model's scores, and DeLong's interval for the first less the second."""
    hits = [_share_below(each[positive], each[~positive]) for each in (first, second)]
    misses = [_share_below(each[~positive], each[positive]) for each in (first, second)]
    changes = hits[0] - hits[1], misses[0] - misses[1]
    error = np.sqrt(sum(each.var(ddof=1) / len(each) for each in changes))
    mean, half = changes[0].mean(), _student(min(map(len, changes)) - 1, alpha) * error
    interval = max(float(mean - half), -1.0), min(float(mean + half), 1.0)
    return float(hits[0].mean()), float(hits[1].mean()), interval


def _share_below(scores: np.ndarray, others: np.ndarray) -> np.ndarray:
    """For each score, the share of the others below it. A tie counts half."""
    others = np.sort(others)
    below = others.searchsorted(scores, "left") + others.searchsorted(scores, "right")
    return below / (2 * len(others))


def _student(freedom: int, alpha: float) -> float:
    """The 1 − alpha/2 quantile of Student's t, by its series in 1/ν. SciPy is no dependency."""
    z = NormalDist().inv_cdf(1 - alpha / 2)
    first = (z**3 + z) / 4
    second = (5 * z**5 + 16 * z**3 + 3 * z) / 96
    third = (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384
    return z + first / freedom + second / freedom**2 + third / freedom**3
