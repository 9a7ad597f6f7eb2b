"""Rules that drop f neighbours, and average the rest."""

from torch import Tensor

from peerfl.defense.base import HoldingRule
from peerfl.defense.rules.conditions import honest_majority
from peerfl.defense.vectors import distance, mean_of


class Ios(HoldingRule):
    """The iterative outlier scissor (Wu, Chen and Ling, 2023).

    f times, it drops the neighbour farthest from the mean of the models that remain.
    """

    assumes_attackers = True

    def combine(self, w: Tensor, models: dict[int, Tensor]) -> tuple[Tensor, list[int]]:
        kept = dict(models)
        for _ in range(self.context.assumed_attackers()):
            mean = mean_of([w, *kept.values()])
            del kept[max(kept, key=lambda j: distance(mean, kept[j]))]
        return mean_of([w, *kept.values()]), list(kept)

    def warning(self, degree: int) -> str | None:
        return honest_majority(self.config, degree)


class Gts(HoldingRule):
    """The geometrically trimmed sum (Gaucher et al., 2025): w + Σ (w_j − w) / n, but for f.

    The f longest offsets are left out, and still count in n.
    """

    assumes_attackers = True

    def combine(self, w: Tensor, models: dict[int, Tensor]) -> tuple[Tensor, list[int]]:
        count = len(models) - self.context.assumed_attackers()
        kept = sorted(sorted(models, key=lambda j: distance(w, models[j]))[:count])
        return w.lerp(mean_of([models[j] for j in kept]), count / (len(models) + 1)), kept

    def warning(self, degree: int) -> str | None:
        return honest_majority(self.config, degree)
