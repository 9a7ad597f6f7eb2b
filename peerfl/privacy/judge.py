"""Judging and testing on held-out rows, of which only noisy, bounded sums come out.

A neighbour chooses the model that is scored and sees the verdict, so a judge's word is a release.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from peerfl.data.samples import Samples
from peerfl.data.units import Units
from peerfl.errors import InputError
from peerfl.learning.judge import Trial
from peerfl.learning.outputs import Classes
from peerfl.privacy import noise
from peerfl.privacy.learner import PrivateLearner

MOST_GAIN = 0.5  # in loss, that one example counts for in either direction
MOST_LOSS = 4.0  # that one test example counts for; more where there are many classes
SIGNIFICANT = 3.0  # deviations of the noise, which a count of test rows must exceed


class PrivateJudge:
    """Gives a model's loss only relative to the round's first, which is our own."""

    unit: float | None = 1.0
    units: Units

    def __init__(self, learner: PrivateLearner) -> None:
        self.learner, self.allowed = learner, 0  # trials that the ledger has for this round
        self.begin(0)

    def begin(self, round: int) -> None:
        self._first: Tensor | None = None

    def trial(self, parameters: Tensor) -> Trial:
        if self._first is None:
            self._rows = self.units.draw(noise.fresh_generator())
            self._first = self._losses(parameters)
            # Where a rule wants a secret, it takes it from these losses.
            self._level = 1 + 1e-3 * noise.fresh_generator().random()
            return self._relative(0.0, 0.0)
        if not self.allowed:
            return self._relative(0.0, math.inf)
        self.allowed -= 1
        ledger = self.learner.ledger
        gains = (self._first - self._losses(parameters)).nan_to_num(-MOST_GAIN)
        deviation = MOST_GAIN * ledger["judging"].noise_multiplier
        total = float(gains.clamp(-MOST_GAIN, MOST_GAIN).sum()) + noise.gaussian(1, deviation)[0]
        rows = ledger.spending.noisy_count * ledger.spending.judging_share
        return self._relative(total / rows, deviation / rows)

    def _relative(self, gain: float, error: float) -> Trial:
        loss = torch.tensor([self._level - gain], dtype=torch.float64, device="cpu")
        return Trial(loss, error=error)

    def _losses(self, parameters: Tensor) -> Tensor:
        with self.learner.replica.trying(parameters):
            return _measure(self.learner, self.learner.train_data, self._rows)[:, 0]

    def batch_loss(self, parameters: Tensor) -> float:
        """As for a `Peer` without a score, the checks that would use it do without."""
        raise InputError("under --epsilon, a rule may read the data only through `judge.trial`")

    balanced_loss = batch_loss


@torch.no_grad()
def _measure(learner: PrivateLearner, data: Samples, rows: np.ndarray) -> Tensor:
    """For each row, its loss, and the share of its targets that are right, or NaN."""
    found = [torch.empty(0, 2, dtype=torch.float64, device="cpu")]
    with learner.unseeded():
        for part in learner.parts_of(data, rows):
            inputs, targets = learner.batch(data, part)
            outputs, losses = learner.run(inputs, targets)
            shares = _right(learner, outputs, targets, len(part))
            found.append(torch.stack([losses.double().cpu(), shares], dim=1))
            del outputs  # a language model's are large
    return torch.cat(found)


def _right(learner: PrivateLearner, outputs: Any, targets: Any, count: int) -> Tensor:
    kind = learner.task.output_type
    if (right := kind.correct(outputs, targets)) is None:
        return torch.full((count,), math.nan, dtype=torch.float64, device="cpu")
    if count == 1:
        return right.double().mean().view(1).cpu()
    if isinstance(kind, Classes) and kind.one_per_example and len(right) == count:
        return right.double().cpu()
    pairs = zip(outputs.split(1), targets.split(1), strict=True)
    return torch.stack(
        [torch.as_tensor(kind.correct(*pair)).double().mean() for pair in pairs]
    ).cpu()


def evaluate(learner: PrivateLearner, units: Units, mechanism: str) -> dict[str, float | None]:
    """Noisy accuracy and loss on the test rows, if the ledger has them and they say anything."""
    if not learner.ledger.spend(mechanism, 1):
        return {}
    kind = learner.task.output_type
    most = MOST_LOSS + math.log(kind.count / 2 if isinstance(kind, Classes) else 1)
    learner.module.eval()
    losses, right = _measure(learner, learner.test_data, units.draw(noise.fresh_generator())).T
    # Each unit adds three numbers between 0 and 1.
    sums = [len(losses), (losses / most).nan_to_num(1).clamp(0, 1).sum(), right.nan_to_num().sum()]
    deviation = math.sqrt(3) * learner.ledger[mechanism].noise_multiplier
    count, loss, correct = np.array(sums, float) + noise.gaussian(3, deviation)
    if count < SIGNIFICANT * deviation:
        return {}
    accuracy = float(np.clip(correct / count, 0, 1)) if kind.has_accuracy else None
    return {"accuracy": accuracy, "loss": float(most * np.clip(loss / count, 0, 1))}
