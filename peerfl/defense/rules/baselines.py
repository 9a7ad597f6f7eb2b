"""No defence, no exchange, and perfect knowledge: what the other rules are measured against."""

import math

from torch import Tensor

from peerfl.defense.base import Rule, Verdict


class FedAvg(Rule):
    """The plain mean of all the models, ours among them."""

    honours = ("weigh",)

    def own_weight(self) -> float:
        # Under a budget, a block has only so many suppliers.
        suppliers = min(len(self.added), max(1, self.config.budget or math.inf))
        return 1 / (suppliers + 1)


class Local(Rule):
    honours = ("radius", "weigh")  # it mixes nothing, so it suits any grid

    def screen(self, neighbours: list[int], sketches: dict[int, Tensor]) -> dict[int, Verdict]:
        return dict.fromkeys(neighbours, Verdict(False, "training alone"))


class Oracle(Rule):
    honours = ("weigh",)

    def screen(self, neighbours: list[int], sketches: dict[int, Tensor]) -> dict[int, Verdict]:
        attackers = self.config.attackers
        return {j: Verdict(j not in attackers, "known attacker") for j in neighbours}
