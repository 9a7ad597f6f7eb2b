"""Gathers a model's outputs on a file's test rows, and turns them into figures."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from peerfl.data.files.examples import TableSamples, TextSamples
from peerfl.data.images.folder import PictureSamples
from peerfl.data.samples import Samples, Subset
from peerfl.learning import figures
from peerfl.learning.figures import Ranking, ratio
from peerfl.learning.learner import Learner
from peerfl.learning.outputs import Binary, Classes
from peerfl.results.evaluation import ClassFigures, Evaluation, Figures
from peerfl.results.totals import mean
from peerfl.support import heartbeat, plugins

Labelled = TableSamples | TextSamples | PictureSamples


class Scorer(ABC):
    @abstractmethod
    def add(self, outputs: Tensor, targets: Tensor) -> None:
        """Takes the next batch."""

    @abstractmethod
    def figures(self) -> Figures:
        """The headline figures. All are None if an output was not finite."""

    @abstractmethod
    def evaluation(self, round: int, training: np.ndarray, names: Sequence[str]) -> Evaluation:
        """With the details, and the baseline that the `training` targets give."""


class RegressionScorer(Scorer):
    def __init__(self, scaling: tuple[float, float]) -> None:
        self._mean, self._deviation = scaling
        self._batches: list[Tensor] = []

    def add(self, outputs: Tensor, targets: Tensor) -> None:
        pair = [each.cpu().double().flatten() for each in (outputs, targets)]
        self._batches.append(torch.stack(pair))

    @cached_property
    def _pairs(self) -> np.ndarray:
        """The predictions and the targets, in the target's unit."""
        return torch.cat(self._batches, dim=1).numpy() * self._deviation + self._mean

    def figures(self) -> Figures:
        if not np.isfinite(self._pairs).all():
            return dict.fromkeys(("rmse", "mae", "r2"))
        return figures.regression_figures(*self._pairs)

    def evaluation(self, round: int, training: np.ndarray, names: Sequence[str]) -> Evaluation:
        guess = float(training.mean(dtype=float)) * self._deviation + self._mean
        baseline = figures.regression_figures(guess, actual := self._pairs[1])
        return Evaluation(
            round=round, test_rows=len(actual), figures=self.figures(), baseline=baseline
        )


class ClassScorer(Scorer):
    """Of two classes the second is the positive one, as for a model with one logit."""

    def __init__(self, output_type: Binary | Classes, rows: int, own_loss: bool = False) -> None:
        self._type, self._own_loss = output_type, own_loss
        self._count = output_type.count if isinstance(output_type, Classes) else 2
        # Logarithms, since confident probabilities would tie at 1 in float32.
        self._scores = np.empty((self._count, rows), np.float32)
        self._labels, self._predicted = np.empty((2, rows), np.int64)
        self._rows, self._squared_errors = 0, 0.0

    def add(self, outputs: Tensor, targets: Tensor) -> None:
        logits, labels = self._logits(outputs, targets)
        scores, rows = logits.log_softmax(dim=1), slice(self._rows, self._rows + len(labels))
        self._scores[:, rows] = scores.numpy().T
        self._labels[rows], self._predicted[rows] = labels.numpy(), logits.numpy().argmax(axis=1)
        errors = scores.exp().numpy()
        errors[np.arange(len(labels)), labels.numpy()] -= 1
        self._rows, self._squared_errors = rows.stop, self._squared_errors + np.square(errors).sum()

    def _logits(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """A logit for each class and a label, for each row that the loss counts."""
        if isinstance(self._type, Binary):
            kept = self._type.kept(outputs, targets)
            yes, labels = outputs.reshape(targets.shape)[kept].cpu().double(), targets[kept].cpu()
            if self._type.threshold:  # it is a probability
                return torch.stack([1 - yes, yes], dim=1).clamp(0, 1).log(), labels.long()
            return torch.stack([torch.zeros_like(yes), yes], dim=1), labels.long()
        scores, labels = self._type.rows(outputs, targets)
        scores = scores.cpu().double()
        if self._own_loss and (scores >= 0).all() and ((scores.sum(dim=1) - 1).abs() < 1e-4).all():
            scores = scores.log()  # the model ends in a softmax
        return scores, labels.cpu()

    @cached_property
    def _tallies(self) -> np.ndarray:
        """For each class: its test rows, the rows that were given it, and those rightly so."""
        labels, predicted = self._labels[: self._rows], self._predicted[: self._rows]
        parts = labels, predicted, labels[labels == predicted]
        return np.stack([np.bincount(each, minlength=self._count) for each in parts])

    def _ranking(self, label: int) -> Ranking:
        heartbeat.beat()
        return Ranking(self._scores[label, : self._rows], self._labels[: self._rows] == label)

    @cached_property
    def _ranked(self) -> dict[int, tuple[float, float]]:
        """The AUC and the average precision of the classes that have them."""
        held = np.flatnonzero(self._tallies[0]).tolist()
        rankings = ((label, self._ranking(label)) for label in held if held[1:])
        return {label: (each.auc(), each.average_precision()) for label, each in rankings}

    @property
    def _averaged(self) -> list[int]:
        """The classes whose mean is a headline figure."""
        return [label for label in self._ranked if self._count > 2 or label == 1]

    def figures(self) -> Figures:
        if not self._rows or np.isnan(self._squared_errors):
            return dict.fromkeys(("auc", "average_precision", "balanced_accuracy", "brier"))
        actual, _, right = self._tallies
        return {
            "auc": mean(self._ranked[label][0] for label in self._averaged),
            "average_precision": mean(self._ranked[label][1] for label in self._averaged),
            "balanced_accuracy": mean(right[label] / actual[label] for label in self._ranked),
            "brier": float(self._squared_errors / self._rows / (2 if self._count == 2 else 1)),
        }

    def evaluation(self, round: int, training: np.ndarray, names: Sequence[str]) -> Evaluation:
        count, rows = self._count, self._rows
        names = [*names, *(f"output {label}" for label in range(len(names), count))]
        labels, predicted = self._labels[:rows], self._predicted[:rows]
        trained = np.bincount(training, minlength=count)[:count]
        cells, sizes = np.unique(labels * count + predicted, return_counts=True)
        # Beyond two classes, it is the probability of the predicted class that is calibrated.
        stated = np.ones_like(labels) if count == 2 else predicted
        probabilities = np.exp(self._scores[stated, np.arange(rows)], dtype=float)
        return Evaluation(
            round=round,
            test_rows=rows,
            figures={"accuracy": float((labels == predicted).mean())} | self.figures(),
            baseline=figures.constant_figures(trained, self._tallies[0]),
            baseline_class=names[int(trained.argmax())],
            positive=names[1] if count == 2 else None,
            classes=[self._of_class(label, names[label]) for label in range(count)],
            confusion=np.stack([*np.divmod(cells, count), sizes], axis=1).tolist(),
            roc=figures.mean_roc([self._ranking(label).roc() for label in self._averaged]),
            calibration=figures.calibration(probabilities, labels == stated),
        )

    def _of_class(self, label: int, name: str) -> ClassFigures:
        actual, predicted, right = self._tallies[:, label].tolist()
        auc, average_precision = self._ranked.get(label, (None, None))
        return ClassFigures(
            name=name,
            test_rows=actual,
            predicted=predicted,
            recall=ratio(right, actual),
            precision=ratio(right, predicted),
            auc=auc,
            average_precision=average_precision,
        )


def make_scorer(learner: Learner) -> Scorer | None:
    """None unless the data is a labelled file or folder, and the outputs are understood."""
    data, output_type = learner.test_data, learner.task.output_type
    if not isinstance(data, Labelled) or data.targets is None:
        return None
    if data.target_scaling:
        return RegressionScorer(data.target_scaling)
    if isinstance(output_type, Binary | Classes):
        return ClassScorer(output_type, len(data), plugins.is_reference(learner.config.loss))
    return None


def targets_of(data: Samples) -> np.ndarray:
    """Those of a file's rows, without building their inputs."""
    if isinstance(data, Subset):
        return targets_of(data.samples)[data.indices]
    assert isinstance(data, Labelled) and data.targets is not None
    return data.targets[data.rows] if isinstance(data, TableSamples) else data.targets
