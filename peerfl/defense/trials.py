"""Measures what a neighbour's step would do to the loss on our own data.

A step is a model minus ours at the start of the round. It is tried from that start, where no node
has yet had the advantage of training on the data that judges.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple, cast

import torch
from torch import Tensor

from peerfl.defense.base import Judge
from peerfl.defense.update import Offset, Update
from peerfl.defense.vectors import CHUNK, distance
from peerfl.learning.judge import Trial

LARGEST_SCORE = 6.0  # in either direction, so that no one round outweighs all others
FEWEST_LOSSES = 4  # from which their standard error means something
BALANCED_PART = 0.4  # of a classifier's score
MOST_STRETCH = 4.0
MOST_UNTRIED = 2.0  # of our own steps; going farther that way can overshoot


class Finding(NamedTuple):
    """Of a neighbour's step without ours, scaled up to a whole model if it is a share."""

    score: float  # the gain in loss, over its uncertainty
    length: float
    effect: float  # the root mean square change in the outputs, or 0 if the judge shows none
    stretch: float  # the factor by which the step was lengthened for the score
    is_tried: bool = True  # or else a privacy budget had nothing left for it


class Trials:
    """One round's trials, at a node whose training has gone from `start` to `w`."""

    def __init__(self, w: Tensor, start: Tensor, judge: Judge) -> None:
        self.w, self.start, self.judge = w, start, judge
        self.step_length, self.before = distance(w, start), judge.trial(start)
        self.loss = float(self.before.losses.mean())
        after = judge.trial(w) if self.step_length else self.before
        self.own_gain, self.own_effect = self.loss - float(after.losses.mean()), self._effect(after)

    def step_of(self, update: Update, radius: float) -> Offset:
        """A new copy of the neighbour's step, clipped. A share gets its part of the radius."""
        step = update.offset()
        self.add_our_step(step, 1.0)
        step.clip(radius * math.sqrt(step.fraction))
        return step

    def examine(self, step: Offset, tolerance: float, least_length: float = 0.0) -> Finding:
        """Overwrites `step`. A change in loss of about `tolerance` counts as uncertain.

        A step is tried at `least_length`, or harm could be done in parts too small to show.
        """
        # Ours was fitted to the data that judges, so a neighbour could hide any harm under it.
        self.add_our_step(step, -min(max(self._part_along_ours(step), 0.0), MOST_UNTRIED))
        before, fraction, root = self.before, step.fraction, math.sqrt(step.fraction)
        length = step.norm() / root
        stretch = min(max(least_length / length, 1.0), MOST_STRETCH) if length else 1.0
        after = self.judge.trial(step.applied_to(self.start, stretch))
        tolerance = math.hypot(tolerance, after.error / fraction)
        score = _score(_gains(before.losses, after.losses) / fraction, tolerance)
        if before.balanced is not None and after.balanced is not None:
            balanced = _score(_gains(before.balanced, after.balanced) / fraction, tolerance)
            score += BALANCED_PART * (balanced - score)
        return Finding(
            score, length, self._effect(after) / root / stretch, stretch, after.error < math.inf
        )

    def _effect(self, after: Trial) -> float:
        if after.outputs is None or self.before.outputs is None:
            return 0.0
        effect = float((after.outputs - self.before.outputs).square().mean().sqrt())
        return math.inf if math.isnan(effect) else effect

    def add_our_step(self, offset: Offset, times: float) -> None:
        for part, own in self._beside_our_step(offset) if times and self.step_length else ():
            part.add_(own, alpha=times)

    def _part_along_ours(self, step: Offset) -> float:
        sums = self.w.new_zeros(2, dtype=torch.float64)  # read once, as a read waits for a GPU
        for part, own in self._beside_our_step(step) if self.step_length else ():
            sums += torch.stack([part @ own, own @ own])
        along, squared = cast(list[float], sums.tolist())
        return along / squared if squared else 0.0

    def _beside_our_step(self, offset: Offset) -> Iterator[tuple[Tensor, Tensor]]:
        """The offset and our step in chunks, so that no temporary is as large as the model."""
        ends = offset.restrict(self.w), offset.restrict(self.start)
        for vectors in zip(offset.parts, *ends, strict=True):
            for part, w, start in zip(*(each.split(CHUNK) for each in vectors), strict=True):
                yield part, w - start


def _gains(before: Tensor, after: Tensor) -> Tensor:
    """For each example; or of the means, where a user's score changed its number of examples."""
    return before - after if len(before) == len(after) else (before.mean() - after.mean())[None]


def _score(gains: Tensor, tolerance: float) -> float:
    """A z-score, whose standard error is widened so that a trifling harm is never significant."""
    error = float(gains.std()) / math.sqrt(len(gains)) if len(gains) >= FEWEST_LOSSES else 0.0
    score = float(gains.mean()) / (math.hypot(error, tolerance) or math.ulp(0))
    return -LARGEST_SCORE if math.isnan(score) else min(max(score, -LARGEST_SCORE), LARGEST_SCORE)
