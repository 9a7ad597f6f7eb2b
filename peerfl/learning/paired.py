"""Sets two models side by side on the same held-out rows."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from peerfl.learning import intervals
from peerfl.learning.learner import Learner
from peerfl.learning.outputs import Binary, Classes, NextToken, OutputType, Regression
from peerfl.learning.seeding import seeded
from peerfl.results.alone import Measure, Name
from peerfl.support.randomness import generator

# A user's loss gives only a batch's mean, so each row is a batch of its own. Beyond this many,
# random groups of rows give as good an interval, and sooner.
GROUPS = 250
FEWEST_ROWS = 10  # below which an interval means little, and would tell of single rows
FEWEST_OF_A_CLASS = 5  # for an AUC
ALPHA = 0.05  # the chance that a site with two equally good models gets a verdict
ORDER: tuple[Name, ...] = ("accuracy", "auc", "rmse", "mae", "loss")
# By measure, a row for each group: its sum and its number of terms. For the AUC, a row for each
# example: its score and its label.
Scores = dict[Name, np.ndarray]


@torch.no_grad()
def score(learner: Learner) -> Scores:
    config, count = learner.config, len(learner.test_data)
    order = generator(config.seed, "paired", learner.rank).permutation(count)
    groups = max(min(count, GROUPS), math.ceil(count / config.eval_batch))
    scale = (getattr(learner.test_data, "target_scaling", None) or (0.0, 1.0))[1]
    kind, parts = learner.task.output_type, defaultdict(list)
    learner.module.eval()
    with seeded(config, "paired", learner.rank):
        for rows in np.array_split(order, groups):
            inputs, targets = learner.batch(learner.test_data, rows)
            outputs, loss = learner.task.run(inputs, targets)
            terms = kind.terms(outputs, targets)
            if terms := len(rows) if terms is None else terms:
                parts["loss"].append([float(loss) * terms, terms])
                for name, values in _terms(kind, outputs, targets, scale):
                    parts[name].append([float(values.sum()), values.numel()])
                parts["auc"] += _ranked(kind, outputs, targets, len(rows))
    return {name: np.array(parts[name]) for name in ORDER if parts[name]}


def _terms(
    kind: OutputType, outputs: Any, targets: Any, scale: float
) -> Iterator[tuple[Name, Tensor]]:
    if (right := kind.correct(outputs, targets)) is not None:
        yield "accuracy", right
    elif isinstance(kind, Regression) and _one_each(outputs, targets):
        errors = scale * (outputs.double().flatten() - targets.double().flatten())
        yield "rmse", errors.square()
        yield "mae", errors.abs()


def _one_each(outputs: Any, targets: Any) -> bool:
    are_tensors = isinstance(outputs, Tensor) and isinstance(targets, Tensor)
    return are_tensors and outputs.numel() == targets.numel()


def _ranked(kind: OutputType, outputs: Any, targets: Any, rows: int) -> list[list[float]]:
    """Each row's score and label, if a row is of one of two classes."""
    if isinstance(kind, NextToken) or not isinstance(targets, Tensor) or targets.numel() != rows:
        return []
    if isinstance(kind, Classes) and kind.count == 2:
        logits, labels = kind.rows(outputs, targets)
        scores = logits[:, 1].double() - logits[:, 0].double()
    elif isinstance(kind, Binary):
        kept = kind.kept(outputs, targets)
        scores, labels = outputs.reshape(targets.shape)[kept], targets[kept] > 0.5
    else:
        return []
    return torch.stack([scores.double(), labels.double()], dim=1).tolist()


def compare(joined: Scores, alone: Scores) -> dict[Name, Measure]:
    """The measures for which there are enough rows, and which are finite.

    Any one interval can give a verdict, so they share the chance of a false one (Bonferroni).
    """
    names = [name for name in joined if name in alone and _is_usable(name, joined, alone)]
    return {name: _measure(name, joined[name], alone[name], ALPHA / len(names)) for name in names}


def _is_usable(name: Name, joined: Scores, alone: Scores) -> bool:
    ours, theirs = joined[name], alone[name]
    if len(ours) < FEWEST_ROWS or not (np.isfinite(ours).all() and np.isfinite(theirs).all()):
        return False
    return name != "auc" or FEWEST_OF_A_CLASS <= ours[:, 1].sum() <= len(ours) - FEWEST_OF_A_CLASS


def _measure(name: Name, ours: np.ndarray, theirs: np.ndarray, alpha: float) -> Measure:
    if name != "auc":
        return _means(name, ours[:, 0], theirs[:, 0], ours[:, 1], alpha)
    a, b, (low, high) = intervals.auc_difference(ours[:, 0], theirs[:, 0], ours[:, 1] > 0, alpha)
    return Measure(joined=a, alone=b, low=low, high=high)


def _means(
    name: Name, joined: np.ndarray, alone: np.ndarray, terms: np.ndarray, alpha: float
) -> Measure:
    interval = intervals.share_difference if name == "accuracy" else intervals.mean_difference
    low, high = interval(joined - alone, terms, alpha)
    a, b = float(joined.sum() / terms.sum()), float(alone.sum() / terms.sum())
    if name == "rmse" and a + b:
        # The delta method: a change of the mean square moves its root by half, over the root.
        a, b = math.sqrt(a), math.sqrt(b)
        slopes = [1 / (2 * root) if root else 0.0 for root in (a, b)]
        changes = slopes[0] * joined - slopes[1] * alone + (a - b) / 2 * terms
        low, high = interval(changes, terms, alpha)
    return Measure(joined=a, alone=b, low=low, high=high)
