"""Clipped gossip, with the CS+ radius of Gaucher et al."""

from torch import Tensor

from peerfl.defense.base import HoldingRule
from peerfl.defense.rules.conditions import beyond_twice_the_attackers
from peerfl.defense.vectors import distance


class ClippedGossip(HoldingRule):
    """w + Σ clip(w_j − w, τ) / n, where τ is the (2f+1)-th largest distance."""

    assumes_attackers = True

    def fewest_models(self, degree: int) -> int:
        return beyond_twice_the_attackers(self.config, degree)

    def combine(self, w: Tensor, models: dict[int, Tensor]) -> tuple[Tensor, list[int]]:
        f = self.context.assumed_attackers()
        if len(models) <= 2 * f:
            return w, []
        lengths = {j: distance(w, model) for j, model in models.items()}
        tau = sorted(lengths.values(), reverse=True)[2 * f]
        result = w.clone()
        for j, model in models.items():
            clip = tau / lengths[j] if lengths[j] > tau else 1.0
            result.add_(model - w, alpha=clip / (len(models) + 1))
        return result, list(models)

    def warning(self, degree: int) -> str | None:
        f = self.config.attackers_among(degree)
        if degree > 2 * f:
            return None
        return f"clipped gossip needs more than 2f neighbours, but at degree {degree} f = {f}"
