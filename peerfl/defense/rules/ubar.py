"""UBAR (Guo et al., 2021): of the nearest neighbours, mix those that do no worse on our data."""

import math

import torch
from torch import Tensor

from peerfl.config import share_of
from peerfl.defense.base import HoldingRule, Verdict
from peerfl.defense.rules.sketch_check import agrees_with_sketch
from peerfl.defense.vectors import distance as distance_between
from peerfl.defense.vectors import distances


class Ubar(HoldingRule):
    needs_judge = True
    assumes_attackers = True

    def _left_out(self, degree: int) -> int:
        """How many of the farthest are left out, however many answer."""
        kept = max(1, share_of(1 - self.config.assumed_share, degree))
        return max(degree - kept, self.config.attackers_among(degree))

    def fewest_models(self, degree: int) -> int:
        return self._left_out(degree) + 1

    def nearest(self, lengths: dict[int, float]) -> list[int]:
        places = max(0, len(lengths) - self._left_out(self.context.degree))
        return sorted(sorted(lengths, key=lengths.__getitem__)[:places])

    def combine(self, w: Tensor, models: dict[int, Tensor]) -> tuple[Tensor, list[int]]:
        loss = self.context.judge.batch_loss
        nearest = self.nearest({j: distance_between(w, model) for j, model in models.items()})
        own, losses = loss(w), {j: loss(models[j]) for j in nearest}
        losses = {j: math.inf if math.isnan(value) else value for j, value in losses.items()}
        chosen = [j for j in losses if losses[j] <= own] or [min(losses, key=losses.__getitem__)]
        mean = torch.stack([models[j] for j in chosen]).mean(dim=0)
        return mean.lerp_(w, self.config.alpha), chosen


class SketchUbar(Ubar):
    """Finds the nearest on sketches, so that only they are pulled."""

    uses_sketches = chooses_on_sketches = True
    honours = ()  # it never holds all the models

    def screen(self, neighbours: list[int], sketches: dict[int, Tensor]) -> dict[int, Verdict]:
        self._claimed = distances(self.context.s, sketches)
        nearest = super().nearest(self._claimed)
        return {
            j: Verdict(j in nearest, "not among the nearest", self._claimed[j]) for j in sketches
        }

    def nearest(self, lengths: dict[int, float]) -> list[int]:
        return sorted(lengths)  # `screen` has left the farthest out

    def verify(self, rank: int, model: Tensor, distance: float) -> Verdict:
        return agrees_with_sketch(self.context, self._claimed[rank], distance)
