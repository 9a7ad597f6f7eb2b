"""Krum (Blanchard et al., 2017): take the one model that is closest to its nearest neighbours."""

import torch
from torch import Tensor

from peerfl.config import Config
from peerfl.defense.base import HoldingRule, Rule, Verdict
from peerfl.defense.nearest import squared_distances
from peerfl.defense.rules.conditions import beyond_twice_the_attackers
from peerfl.defense.rules.sketch_check import agrees_with_sketch
from peerfl.defense.vectors import distances, mean_of


def _scores(vectors: list[Tensor], attackers: int) -> Tensor:
    """Each vector's sum of squared distances to its n − f − 2 nearest."""
    squared = squared_distances(vectors).fill_diagonal_(torch.inf)
    return squared.topk(max(1, len(vectors) - attackers - 2), largest=False).values.sum(dim=1)


def krum(vectors: list[Tensor], attackers: int) -> int:
    """The index of the winner; the first, on a tie."""
    return int(_scores(vectors, attackers).argmin()) if len(vectors) > 1 else 0


def _warning(config: Config, degree: int) -> str | None:
    f = config.attackers_among(degree)
    if degree + 1 >= 2 * f + 3:
        return None
    return f"Krum needs n ≥ 2f + 3 models, but at degree {degree} n = {degree + 1} and f = {f}"


class Krum(HoldingRule):
    assumes_attackers = True

    def fewest_models(self, degree: int) -> int:
        """With fewer, the attackers' scores need not count any honest model."""
        return beyond_twice_the_attackers(self.config, degree)

    def combine(self, w: Tensor, models: dict[int, Tensor]) -> tuple[Tensor, list[int]]:
        winner = krum([w, *models.values()], self.context.assumed_attackers())
        if winner == 0:
            return w, []
        rank = list(models)[winner - 1]
        return models[rank], [rank]

    def own_weight(self) -> float:
        return 0.0  # the winner's statistics go with its weights

    def warning(self, degree: int) -> str | None:
        return _warning(self.config, degree)


class MultiKrum(Krum):
    """The mean of the n − f models with the lowest scores."""

    _own_weight = 0.0

    def combine(self, w: Tensor, models: dict[int, Tensor]) -> tuple[Tensor, list[int]]:
        vectors, f = [w, *models.values()], self.context.assumed_attackers()
        best = sorted(_scores(vectors, f).argsort(stable=True)[: len(vectors) - f].tolist())
        self._own_weight = (0 in best) / len(best)
        ranks = [j for index, j in enumerate(models, 1) if index in best]
        return mean_of([vectors[index] for index in best]), ranks

    def own_weight(self) -> float:
        return self._own_weight


class SketchKrum(Rule):
    """Krum on the sketches, so that only the winner is pulled."""

    uses_sketches = chooses_on_sketches = True
    assumes_attackers = True

    def fewest_models(self, degree: int) -> int:
        return beyond_twice_the_attackers(self.config, degree)

    def screen(self, neighbours: list[int], sketches: dict[int, Tensor]) -> dict[int, Verdict]:
        context = self.context
        self._claimed = distances(context.s, sketches)
        winner = krum([context.s, *sketches.values()], context.assumed_attackers())
        return {
            j: Verdict(index == winner, "not chosen", self._claimed[j])
            for index, j in enumerate(sketches, 1)
        }

    def verify(self, rank: int, model: Tensor, distance: float) -> Verdict:
        return agrees_with_sketch(self.context, self._claimed[rank], distance)

    def own_weight(self) -> float:
        return 0.0

    def warning(self, degree: int) -> str | None:
        return _warning(self.config, degree)
