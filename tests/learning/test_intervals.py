"""The intervals of a paired comparison, against SciPy, scikit-learn and their own promise."""

from statistics import NormalDist

import numpy as np
import pytest

from peerfl.learning import intervals, paired
from peerfl.results.alone import Measure, verdict_of

TRIALS = 600  # so a coverage is known to ±0.9%


@pytest.mark.parametrize(("rows", "alpha"), [(10, 0.05), (20, 0.05 / 3), (200, 0.05)])
def test_a_mean_has_the_paired_t_interval(rows, alpha):
    stats = pytest.importorskip("scipy.stats")
    a, b = np.random.default_rng(0).exponential(size=(2, rows))
    expected = stats.ttest_rel(a, b).confidence_interval(1 - alpha)
    found = intervals.mean_difference(a - b, np.ones(rows), alpha)
    assert found == pytest.approx(expected, abs=2e-4)


def test_an_auc_with_ties_is_that_of_scikit_learn():
    metrics = pytest.importorskip("sklearn.metrics")
    rng = np.random.default_rng(0)
    positive = rng.random(80) < 0.3
    scores = (positive + rng.normal(size=(2, 80))).round()
    expected = [metrics.roc_auc_score(positive, each) for each in scores]
    assert intervals.auc_difference(*scores, positive, 0.05)[:2] == pytest.approx(expected)


def _sums(values, terms=1):
    return np.column_stack([values, np.broadcast_to(terms, len(values))]).astype(float)


def _accuracy(rng):
    change = rng.choice([1, -1, 0], 45, p=[0.06, 0.01, 0.93])
    return _sums(change >= 0), _sums(change <= 0), 0.05


def _auc(rng):
    labels = np.arange(80) < 25
    noise = (rng.normal(size=80) + rng.normal(size=(2, 80))) / 2**0.5
    a, b = (_sums(gap * labels + each, labels) for gap, each in zip((1.2, 0.7), noise, strict=True))
    return a, b, NormalDist().cdf(1.2 / 2**0.5) - NormalDist().cdf(0.7 / 2**0.5)


def _rmse(rng):
    shared, own = rng.normal(size=(2, 100))
    return _sums((3 * shared) ** 2), _sums((3 * shared + 4 * own) ** 2), 3 - 5


def _loss(rng):
    """Of texts of many lengths, whose tokens all gain or lose together."""
    tokens = rng.integers(5, 50, 60)
    return _sums(tokens * rng.normal(3, 0.5, 60), tokens), _sums(tokens * 3.2, tokens), -0.2


@pytest.mark.parametrize(
    ("name", "draw"), [("accuracy", _accuracy), ("auc", _auc), ("rmse", _rmse), ("loss", _loss)]
)
def test_an_interval_holds_the_truth_19_times_in_20(name, draw):
    rng, held = np.random.default_rng(0), 0
    for _ in range(TRIALS):
        joined, alone, truth = draw(rng)
        measure = paired.compare({name: joined}, {name: alone})[name]
        held += measure.low <= truth <= measure.high
    assert 0.925 <= held / TRIALS <= (0.995 if name == "accuracy" else 0.975)


def test_few_rows_and_infinite_losses_give_no_figure():
    few, rare = _sums(np.arange(9)), _sums(np.arange(40), np.arange(40) < 4)
    assert not paired.compare({"loss": few, "auc": rare}, {"loss": few, "auc": rare})
    assert not paired.compare({"loss": _sums(np.ones(20))}, {"loss": _sums(np.full(20, np.inf))})


def test_the_verdict_follows_each_measures_direction():
    up, down, flat = (
        Measure(joined=0.0, alone=0.0, low=low, high=low + 2) for low in (1.0, -3.0, -1.0)
    )
    assert verdict_of({"accuracy": up, "auc": flat, "loss": down}) == "helped"
    assert verdict_of({"rmse": up, "mae": flat}) == "harmed"
    assert verdict_of({"accuracy": up, "loss": up}) == "mixed"
    assert verdict_of({"loss": flat}) == verdict_of({}) == "unclear"


def _equally_good(rng, rows=150):
    """Two classifiers' scores on the same rows."""
    labels = np.arange(rows) < rows // 3
    for noise in (rng.normal(size=rows) + rng.normal(size=(2, rows))) / 2**0.5:
        logits = labels - 0.5 + noise
        margins = np.where(labels, logits, -logits)
        yield {
            "accuracy": _sums(margins > 0),
            "auc": _sums(logits, labels),
            "loss": _sums(np.logaddexp(0, -margins)),
        }


def test_equally_good_models_get_a_verdict_at_most_1_time_in_20():
    rng = np.random.default_rng(0)
    verdicts = [verdict_of(paired.compare(*_equally_good(rng))) for _ in range(TRIALS)]
    assert 0.01 < 1 - verdicts.count("unclear") / TRIALS <= 0.05
