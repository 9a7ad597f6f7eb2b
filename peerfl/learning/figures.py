"""The usual figures of a classifier or a regression, as scikit-learn defines them.

What is undefined is None. Run folders go to other sites, so a curve has no thresholds, and each
of its steps rests on several rows.
"""

from itertools import pairwise

import numpy as np

from peerfl.results.evaluation import CalibrationBin, Figures
from peerfl.results.totals import mean

FEWEST_ROWS = 5  # behind a step of a ROC curve
CALIBRATION_ROWS, CALIBRATION_BINS = 10, 10  # the fewest in a bin; the most bins
ROC_QUANTILES = 15
ROC_GRID = np.linspace(0, 1, 21) ** 2  # denser at the low rates, where the curves bend
Curve = list[tuple[float, float]]


def regression_figures(predicted: np.ndarray | float, actual: np.ndarray) -> Figures:
    errors = predicted - actual
    squared = float(np.square(errors).mean())
    return {
        "rmse": squared**0.5,
        "mae": float(np.abs(errors).mean()),
        "r2": 1 - squared / float(actual.var()) if np.ptp(actual) else None,
    }


def ratio(part: float, whole: float) -> float | None:
    return float(part / whole) if whole else None


class Ranking:
    """One class against the rest, by its scores. There must be rows of both."""

    def __init__(self, scores: np.ndarray, is_positive: np.ndarray) -> None:
        self.scores, self.positives = np.sort(scores), np.sort(scores[is_positive])
        self.negatives = len(self.scores) - len(self.positives)

    def auc(self) -> float:
        """The Mann-Whitney statistic, in which a tie counts half."""
        count = len(self.positives)
        below, up_to = (self.scores.searchsorted(self.positives, s) for s in ("left", "right"))
        return float(((below + up_to).sum() - count**2) / (2 * count * self.negatives))

    def average_precision(self) -> float:
        found, flagged = (_at_least(each, self.positives) for each in (self.positives, self.scores))
        return float((found / flagged).mean())

    def roc(self) -> Curve:
        """Some points of the exact curve. There are none if the rows are too few for a step."""
        if len(self.scores) < 2 * FEWEST_ROWS:
            return []
        both = [
            each[_quantiles(len(each), ROC_QUANTILES)] for each in (self.scores, self.positives)
        ]
        cuts = _cuts(self.scores, np.concatenate(both), FEWEST_ROWS)
        thresholds = self.scores[cuts[-2::-1]]
        found, flagged = (_at_least(each, thresholds) for each in (self.positives, self.scores))
        rates = (flagged - found) / self.negatives, found / len(self.positives)
        return [(0.0, 0.0), *zip(*(each.tolist() for each in rates), strict=True)]


def mean_roc(curves: list[Curve]) -> Curve:
    """The classes' mean true positive rate, at fixed false positive rates."""
    if len(curves) < 2 or not all(curves):
        return curves[0] if curves else []
    rates = np.mean([np.interp(ROC_GRID, *np.transpose(each)) for each in curves], axis=0)
    return [(0.0, 0.0), *zip(ROC_GRID.tolist(), rates.clip(0, 1).tolist(), strict=True)]


def calibration(probabilities: np.ndarray, happened: np.ndarray) -> list[CalibrationBin]:
    """Bins of about equally many rows, in the order of their probabilities."""
    if not (count := min(CALIBRATION_BINS, len(happened) // CALIBRATION_ROWS)):
        return []
    order = probabilities.argsort()
    ranked = probabilities[order]
    cuts = _cuts(ranked, ranked[_quantiles(len(ranked), count)], CALIBRATION_ROWS)
    return [
        CalibrationBin(
            rows=b - a,
            predicted=round(float(ranked[a:b].mean()), 3),
            observed=float(happened[order[a:b]].mean()),
        )
        for a, b in pairwise(cuts)
    ]


def constant_figures(training: np.ndarray, test: np.ndarray) -> Figures:
    """Those of a model that gives every row the training rows' class shares, from class counts."""
    shares, rates = training / training.sum(), test / test.sum()
    held, guess = np.flatnonzero(test), int(training.argmax())
    brier = float(np.square(shares).sum() - 2 * shares @ rates + 1)
    ranked = {
        "balanced_accuracy": bool(test[guess]) / len(held),
        "auc": 0.5,
        "average_precision": mean(rates[1:] if len(test) == 2 else rates[held]),
    }
    return {
        "accuracy": float(rates[guess]),
        **(ranked if len(held) > 1 else dict.fromkeys(ranked)),
        "brier": brier / 2 if len(test) == 2 else brier,
    }


def _at_least(ranked: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    return len(ranked) - ranked.searchsorted(thresholds)


def _quantiles(length: int, count: int) -> np.ndarray:
    return np.arange(count) * length // count


def _cuts(ranked: np.ndarray, thresholds: np.ndarray, fewest: int) -> list[int]:
    """The bounds of bins that start at some of the thresholds, and so never part equal scores."""
    cuts = [0]
    for cut in np.unique(ranked.searchsorted(thresholds)).tolist():
        if cuts[-1] + fewest <= cut <= len(ranked) - fewest:
            cuts.append(cut)
    return [*cuts, len(ranked)]
