"""The median and the trimmed mean of each coordinate (Yin et al., 2018)."""

import torch
from torch import Tensor

from peerfl.defense.base import HoldingRule
from peerfl.defense.rules.conditions import enough_for_a_median, honest_majority


class TrimmedMean(HoldingRule):
    assumes_attackers = True

    def trim(self) -> int:
        return self.context.assumed_attackers()

    def combine(self, w: Tensor, models: dict[int, Tensor]) -> tuple[Tensor, list[int]]:
        rows = [w, *models.values()]
        # Odd-even transposition: for a handful of long rows, far faster than torch.sort.
        for sweep in range(len(rows)):
            for i in range(sweep % 2, len(rows) - 1, 2):
                rows[i : i + 2] = torch.minimum(*rows[i : i + 2]), torch.maximum(*rows[i : i + 2])
        cut = min(self.trim(), (len(rows) - 1) // 2)
        return torch.stack(rows[cut : len(rows) - cut]).mean(dim=0), list(models)

    def warning(self, degree: int) -> str | None:
        return honest_majority(self.config, degree)


class Median(TrimmedMean):
    assumes_attackers = False

    def trim(self) -> int:
        return self.context.degree

    def fewest_models(self, degree: int) -> int:
        return enough_for_a_median(self.config, degree)
