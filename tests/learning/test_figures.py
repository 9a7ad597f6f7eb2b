"""The figures of a table's model, against scikit-learn's."""

import numpy as np
import pytest
import torch
from sklearn import metrics
from sklearn.dummy import DummyClassifier, DummyRegressor

from peerfl.learning.outputs import Binary, Classes
from peerfl.learning.scoring import ClassScorer, RegressionScorer
from peerfl.results.evaluation import cautions, flaws


def made_up(count, rows=400, seed=0):
    """Logits with many ties, and labels of unequal shares."""
    rng = np.random.default_rng(seed)
    labels = rng.choice(count, rows, p=(shares := np.arange(count, 0, -1.0)) / shares.sum())
    logits = rng.normal(size=(40, count))[rng.integers(40, size=rows)]
    return torch.tensor(logits + np.eye(count)[labels]), labels


def scored(output_type, outputs, labels, **options):
    scorer = ClassScorer(output_type, len(labels), **options)
    for batch in zip(outputs.split(64), torch.tensor(labels).split(64), strict=True):
        scorer.add(*batch)
    return scorer


def reference(probabilities, labels):
    predicted, is_binary = probabilities.argmax(axis=1), probabilities.shape[1] == 2
    scores = probabilities[:, 1] if is_binary else probabilities
    return {
        "accuracy": metrics.accuracy_score(labels, predicted),
        "balanced_accuracy": metrics.balanced_accuracy_score(labels, predicted),
        "auc": metrics.roc_auc_score(labels, scores, multi_class="ovr"),
        "average_precision": metrics.average_precision_score(labels, scores),
        "brier": metrics.brier_score_loss(labels, scores),
    }


@pytest.mark.parametrize("count", [2, 5])
def test_a_classifiers_figures_and_baselines_are_scikit_learns(count):
    (logits, labels), training = made_up(count), count - 1 - made_up(count, seed=1)[1]
    found = scored(Classes(count), logits, labels).evaluation(0, training, "abcde"[:count])
    probabilities, predicted = logits.softmax(dim=1).numpy(), logits.argmax(dim=1)
    assert found.figures == pytest.approx(reference(probabilities, labels))
    trivial = DummyClassifier().fit(training, training).predict_proba(labels)
    assert found.baseline == pytest.approx(reference(trivial, labels))
    by_class = [(each.precision, each.recall, each.test_rows) for each in found.classes]
    expected = np.delete(metrics.precision_recall_fscore_support(labels, predicted), 2, axis=0)
    assert np.allclose(by_class, expected.T)
    matrix = metrics.confusion_matrix(labels, predicted)
    assert found.confusion == [(*cell, rows) for cell, rows in np.ndenumerate(matrix) if rows]
    assert found.positive == ("b" if count == 2 else None)


def test_one_logit_one_probability_and_a_softmax_give_the_figures_of_two_logits():
    logits, labels = made_up(2)
    logit = (logits[:, 1:] - logits[:, :1]).round(decimals=3)
    both = torch.cat([1 - logit.sigmoid(), logit.sigmoid()], dim=1)
    expected = reference(both.numpy(), labels)
    del expected["accuracy"]
    for kind, outputs in ((Binary(0.0), logit), (Binary(0.5), both[:, 1]), (Classes(2), both)):
        assert scored(kind, outputs, labels, own_loss=True).figures() == pytest.approx(expected)


def test_the_curves_are_exact_at_their_points_and_no_step_shows_a_few_rows():
    logits, labels = made_up(2, rows=150)
    found = scored(Classes(2), logits, labels).evaluation(0, labels, "ab")
    scores = logits.softmax(dim=1)[:, 1].numpy()
    exact = np.transpose(metrics.roc_curve(labels, scores, drop_intermediate=False)[:2])
    assert len(found.roc) > 10 and found.roc[-1] == (1, 1)
    assert all(np.isclose(exact, point).all(axis=1).any() for point in found.roc)
    assert (np.diff(found.roc, axis=0) @ np.bincount(labels)).round().min() >= 5
    sizes = [each.rows for each in found.calibration]
    assert len(sizes) > 5 and min(sizes) >= 10 and sum(sizes) == len(labels)
    bins = np.split(scores.argsort(), np.cumsum(sizes)[:-1])
    for each, rows in zip(found.calibration, bins, strict=True):
        assert each.predicted == pytest.approx(scores[rows].mean(), abs=1e-3)
        assert each.observed == pytest.approx(labels[rows].mean())
    few = scored(Classes(2), logits[:9], labels[:9]).evaluation(0, labels, "ab")
    assert few.figures["auc"] is not None and not few.roc and not few.calibration


def test_what_the_test_rows_leave_undefined_is_null():
    logits, labels = made_up(3)
    kept = labels < 2
    found = scored(Classes(3), logits[kept], labels[kept]).evaluation(0, labels, "abc")
    scores = logits.softmax(dim=1)[kept]
    areas = [metrics.roc_auc_score(labels[kept] == c, scores[:, c]) for c in range(2)]
    assert found.figures["auc"] == pytest.approx(np.mean(areas))
    assert found.classes[2].recall is found.classes[2].auc is None

    healthy = scored(Binary(0.0), torch.full((30,), -4.0), np.zeros(30, int))
    found = healthy.evaluation(0, labels % 2, ["well", "ill"])
    for figures in (found.figures, found.baseline):
        assert {name for name in figures if figures[name] is not None} == {"accuracy", "brier"}
    assert found.only_prediction == found.only_test_class == "well"
    assert found.classes[1].precision is None and not found.roc

    logits[7, 0] = torch.nan
    assert set(scored(Classes(3), logits, labels).figures().values()) == {None}


def test_a_regressions_figures_and_baselines_are_scikit_learns_in_the_targets_unit():
    targets, noise, training = np.random.default_rng(0).normal(0.3, 1, (3, 50))
    scorer = RegressionScorer((100, 7))
    scorer.add(torch.tensor(targets + noise / 2)[:, None], torch.tensor(targets))
    found, actual = scorer.evaluation(0, training, ()), 100 + 7 * targets
    trivial = DummyRegressor().fit(training, 100 + 7 * training).predict(actual)
    for ours, predicted in ((found.figures, actual + 3.5 * noise), (found.baseline, trivial)):
        assert ours["r2"] == pytest.approx(metrics.r2_score(actual, predicted))
        assert ours["rmse"] == pytest.approx(metrics.root_mean_squared_error(actual, predicted))
        assert ours["mae"] == pytest.approx(metrics.mean_absolute_error(actual, predicted))
    constant = RegressionScorer((100, 7))
    constant.add(torch.zeros(3), torch.full((3,), 0.1))
    assert constant.figures()["r2"] is None


def test_a_rare_first_class_has_its_average_precision_told():
    rng = np.random.default_rng(0)
    healthy = (rng.random(400) > 0.1).astype(int)
    logit = torch.tensor(2 * healthy - 0.5 + rng.normal(size=400))
    found = scored(Binary(0.0), logit, healthy).evaluation(0, healthy, ["cancer", "healthy"])
    expected = metrics.average_precision_score(1 - healthy, -logit)
    (said,) = cautions({0: found}, str)
    assert f'that of "cancer" is {expected:.3f}, baseline {1 - healthy.mean():.3f}' in said
    turned = scored(Binary(0.0), -logit, 1 - healthy).evaluation(0, healthy, ["healthy", "cancer"])
    assert not cautions({0: turned}, str)


@pytest.mark.parametrize("ill", [1, 4, 5])
def test_figures_that_rest_on_few_rows_of_a_class_are_called_rough(ill):
    labels = (np.arange(30) < ill).astype(int)
    found = scored(Binary(0.0), torch.tensor(labels - 0.5), labels).evaluation(0, labels, "ab")
    assert ["rough" in each for each in flaws(found)] == [True] * (ill < 5)
