"""PeerGuard on shares: trust sets a share's size, and the share's effect on the loss sets trust."""

import math

import torch

from peerfl.defense import trial
from peerfl.defense.base import Verdict
from peerfl.defense.rules.peerguard import PeerGuard
from peerfl.defense.sliced.columns import ROWS
from peerfl.defense.sliced.mixers import WithinRadius
from peerfl.defense.sliced.share import Share, add_mean

FLOOR = 0.25  # of the budget is split equally, so that a neighbour can earn trust back
LATEST = 0.1  # a share's weight in trust: its gain is far noisier than a whole model's


class Trusted(WithinRadius):
    """A share is tried as it is, and the change in loss is divided by its fraction of the model.

    To scale the share itself would try a point that lies far from any model.
    """

    rule: PeerGuard

    def sizes(self, ranks: set[int]) -> dict[int, float]:
        rule, context = self.rule, self.context
        self._untried = set(ranks)
        self._point = torch.lerp(context.start, context.w, trial.SLOPE_STEP)
        self._loss_near_start = context.judge.balanced_loss(self._point)
        weights = {rank: rule.weight(rank) for rank in sorted(ranks)}
        total = sum(weights.values()) or 1.0
        return {j: (1 - FLOOR) * weights[j] / total + FLOOR / len(ranks) for j in weights}

    def verify(self, rank: int, share: Share, distance: float) -> Verdict:
        verdict = super().verify(rank, share, distance)
        if not verdict.passed:
            return verdict
        rule, context, fraction = self.rule, self.context, share.fraction
        for (_, offset), (_, ours) in zip(share.pieces, share.of(context.w).pieces, strict=True):
            block = max(ROWS, trial.BLOCK * len(offset) // len(context.w))
            trial.without_rescaling(offset, ours, block)
        share.clip(trial.REACH * context.pace(rank) * rule.trial.step_length * math.sqrt(fraction))
        point = share.add_to(self._point.copy_(context.w), trial.PROBE)
        gain = rule.trial.gain_at(point, rule.bar_for(rank), fraction)
        gain = rule.credited(rank, gain, rule.trust_in(rank))
        rule.trust[rank] += LATEST * (gain - rule.trust[rank])
        self._untried.remove(rank)
        return verdict._replace(passed=rule.weight(rank) > 0, reason="does not help on our data")

    def add(self, rank: int, share: Share) -> None:
        super().add(rank, share)
        context = self.context
        point = torch.lerp(context.start, context.w, trial.SLOPE_STEP, out=self._point)
        # As `Trial.take_out_our_step` does, so that returning our own model wins no slope.
        step = share.of(context.w)
        for (_, ours), (_, start) in zip(step.pieces, share.of(context.start).pieces, strict=True):
            ours.sub_(start)
        kept = min(max(1 + share.dot(step) / (step.dot(step) or 1.0), 0.0), 1.0)
        step.add_to(point, -kept * trial.SLOPE_STEP)
        loss = context.judge.balanced_loss(share.add_to(point, trial.SLOPE_STEP))
        self.rule.slopes.append((loss - self._loss_near_start) / share.fraction)

    def mix(self) -> list[int]:
        rule = self.rule
        # Or a neighbour that stops supplying would keep its share of the budget for ever.
        # Distrust stays as it is, since halving it would reward the neighbour.
        rule.trust[[j for j in self._untried if rule.trust[j] > 0]] /= 2
        # A share counts in full only as far as this round's trust bears out its size.
        total = sum(map(rule.weight, self.kept))
        shares = [(each, rule.weight(j) / total / each.fraction) for j, each in self.kept.items()]
        add_mean(rule.mean, shares, 1.0, least_weight=1.0)
        return rule.mix()
