"""Your own rule and attack, compared with a built-in rule in a simulation.

python examples/own_rule.py
peerfl simulate --rule examples/own_rule.py:NearestHalf --attack gaussian --byzantine 0.25
"""

from torch import Tensor

import peerfl


class NearestHalf(peerfl.Rule):
    """Pulls the half of the neighbours whose sketches are nearest to ours."""

    uses_sketches = True

    def screen(
        self, neighbours: list[int], sketches: dict[int, Tensor]
    ) -> dict[int, peerfl.Verdict]:
        gaps = {j: float((sketches[j] - self.context.s).norm()) for j in neighbours}
        nearest = sorted(gaps, key=gaps.__getitem__)[: len(gaps) // 2]
        return {j: peerfl.Verdict(j in nearest, "in the far half", gaps[j]) for j in neighbours}


class SignFlip(peerfl.Attack):
    """Shows its own model, negated."""

    default_scale = 3.0

    def craft(self, view: peerfl.View) -> Tensor:
        return -self.scale * view.own.w


if __name__ == "__main__":
    for rule in (f"{__file__}:NearestHalf", "fedavg"):
        result = peerfl.simulate(
            model="mlp", rounds=3, rule=rule, attack=f"{__file__}:SignFlip", byzantine=0.25
        )
        print(f"{rule.rpartition(':')[2]}: {result.summary['honest_accuracy']:.3f}")
