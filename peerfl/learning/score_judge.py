"""The judge of a `Peer`, which has no data, only the user's `score=`."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from peerfl.errors import InputError
from peerfl.learning.judge import Trial
from peerfl.learning.replica import Replica

Score = Callable[[nn.Module], float | Tensor]  # one loss, or one for each example


class ScoreJudge:
    unit: float | None = None

    def __init__(self, replica: Replica, score: Score | None) -> None:
        self._replica, self._score = replica, score

    def begin(self, round: int) -> None:
        """The script chooses the samples."""

    @torch.no_grad()
    def trial(self, parameters: Tensor) -> Trial:
        if self._score is None:
            raise InputError("trying a model needs Peer(score=...), its loss on local data")
        with self._replica.trying(parameters):
            losses = self._replica.score(self._score)
        return Trial(torch.as_tensor(losses, dtype=torch.float64, device="cpu").flatten())

    def batch_loss(self, parameters: Tensor) -> float:
        return float(self.trial(parameters).losses.mean())

    balanced_loss = batch_loss

    def gradient(self, parameters: Tensor) -> NoReturn:
        raise InputError("this attack needs the training data, which a Peer never sees")

    def flipped(self, targets: Any) -> NoReturn:
        self.gradient(targets)

    @property
    def classes(self) -> int:
        return self.gradient(self._replica.parameters)
