"""PeerGuard: weigh each neighbour by the good that its model does on our own data."""

import math

import torch
from torch import Tensor

from peerfl.config import Config
from peerfl.defense.base import Context, Verdict
from peerfl.defense.radius import SketchGuard
from peerfl.defense.vectors import distance as distance_between

REACH = 3.0  # the longest offset, in lengths of our own last step
PROBE = 0.25  # how far along an offset the loss is tried


class PeerGuard(SketchGuard):
    needs_judge = True

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.memory["trust"] = torch.zeros(config.nodes)

    def begin(self, context: Context) -> None:
        super().begin(context)
        self._reach = REACH * distance_between(context.w, context.start)
        self._loss = context.judge.balanced_loss(context.w)

    def verify(self, rank: int, model: Tensor, distance: float) -> Verdict:
        verdict = super().verify(rank, model, distance)
        if not verdict.passed:
            return verdict
        w, trust = self.context.w, self.memory["trust"]
        self._clip = self._reach / distance if distance > self._reach else 1.0
        loss = self.context.judge.balanced_loss(w.lerp(model, PROBE * self._clip))
        gain = (self._loss - loss) / (abs(self._loss) + abs(loss) or 1.0)
        trust[rank] = (trust[rank] + (gain if math.isfinite(gain) else -1.0)) / 2
        return verdict._replace(passed=bool(trust[rank] > 0), reason="does not help")

    def add(self, rank: int, model: Tensor) -> None:
        super().add(rank, self.context.w.lerp(model, self._clip))
