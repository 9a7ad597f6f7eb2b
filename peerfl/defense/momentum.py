"""`--outer-momentum`: Nesterov momentum on a round's whole move, training and mix together."""

import math

import torch

from peerfl.defense.wrapper import Wrapper


class OuterMomentum(Wrapper):
    """It decays to zero over the horizon by a cosine, so that the nodes end near each other."""

    def end_round(self) -> None:
        super().end_round()
        context, config, memory = self.rule.context, self.rule.config, self.rule.memory
        if context.settling or context.round >= config.decay_rounds:
            memory.pop("velocity", None)
            return
        decay = (1 + math.cos(math.pi * context.round / config.decay_rounds)) / 2
        momentum = config.outer_momentum * decay
        if "velocity" not in memory:
            memory["velocity"] = torch.zeros_like(context.w)
        velocity = memory["velocity"].mul_(momentum).add_(context.w).sub_(context.start)
        context.w.add_(velocity, alpha=momentum)
