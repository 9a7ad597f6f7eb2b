"""How far `peerguard` lets a neighbour's step go, measured against our own training."""

import math

import torch
from torch import Tensor

from peerfl.defense.base import Context
from peerfl.defense.trials import Finding, Trials
from peerfl.defense.update import Update

# The radius to which a neighbour's step is clipped.
CLIP = 1.2  # times the usual length of their steps
MOST_STEPS = 20.0  # of our own, so that a small site can follow large ones
LONG, HELPS = 1.5, 1.0  # a step of so many radii is not clipped if it gets this score
SHRINK = 0.6  # in each round of settling, which bounds what all those rounds together can do
LEAST_SHRUNK = 1e-6
# The harm that is a trifle: in the loss's natural unit, or else as a part of our progress so far.
TOLERANCE, TOLERANCE_OF_PROGRESS = 0.03, 0.1
BRISK_GAIN, LEAST_PACE = 0.1, 0.2  # a round's gain, of the first loss; the least part that counts
# A step counts in full between these parts of what ours would be at the radius's length.
LEAST_LENGTH, LEAST_EFFECT, MOST_EFFECT = 0.5, 0.3, 2.5
MOST_ADJUSTED_EFFECT = 1.25  # under --logit-adjustment, where no honest site shifts the outputs
EFFECT_POWER = 5


def shrunk(context: Context) -> float:
    """The part of the radius that settling has left."""
    return max(SHRINK ** max(context.round - context.config.rounds, 0), LEAST_SHRUNK)


class Limits:
    """One round's radius and tolerance. `memory` carries our last step into settling."""

    def __init__(
        self,
        context: Context,
        memory: dict[str, Tensor],
        trials: Trials,
        usual_length: float,
        longest: float,
    ) -> None:
        """`usual_length` and `longest` are of the neighbours' steps."""
        self._context, self._memory, self._trials = context, memory, trials
        self._note_our_training()
        if context.caught_up:
            self._keep("caught up", 1.0)
        # A newcomer's rows are new to the model, so beside its own step all others would be short.
        self._longest = CLIP * longest if self._kept("caught up") else math.inf
        usual, self._tolerance = CLIP * usual_length, self._trifling_harm()
        if context.settling:
            last = self._kept("radius", usual)
            self.radius = min(usual, last * shrunk(context))
            self._tolerance *= self.radius / last if last else 1.0
        else:
            step = self._kept("step", usual)
            self.radius = min(max(usual, step), MOST_STEPS * step)
            self._keep("radius", self.radius)

    def _note_our_training(self) -> None:
        trials = self._trials
        if trials.step_length:
            self._keep("step", trials.step_length)
            self._keep("effect", trials.own_effect / trials.step_length)
        self._keep("first loss", self._kept("first loss", trials.loss))
        progress = self._kept("first loss") - trials.loss + max(trials.own_gain, 0)
        self._keep("progress", max(self._kept("progress"), progress))
        self._keep("gain", max(self._kept("gain"), trials.own_gain))

    def _kept(self, name: str, default: float = 0.0) -> float:
        return float(self._memory.get(name, default))

    def _keep(self, name: str, value: float) -> None:
        if math.isfinite(value):
            self._memory[name] = torch.tensor(value, dtype=torch.float64, device="cpu")

    def _trifling_harm(self) -> float:
        if not (unit := self._context.judge.unit):
            # Near a loss of zero, a part of all our progress would excuse any harm.
            return TOLERANCE_OF_PROGRESS * min(self._kept("progress"), abs(self._trials.loss))
        # Where rounds gain little, as in fine-tuning, the usual trifle would undo a whole round.
        brisk = BRISK_GAIN * min(self._kept("first loss"), unit)
        pace = self._kept("gain") / brisk if brisk > 0 else 1.0
        return TOLERANCE * unit * min(max(pace, LEAST_PACE), 1.0)

    def examine(self, update: Update) -> tuple[Finding, float]:
        """The finding, and the radius at which it was made.

        A long step that clearly helps stays long, or one large site would leave the small behind.
        That needs the outputs, without which nothing would show that its length is padding.
        """
        trials, radius, settling = self._trials, self.radius, self._context.settling
        longest = min(update.distance, MOST_STEPS * self._kept("step"))
        if not settling and trials.before.outputs is not None and longest > LONG * radius:
            longest += trials.step_length  # since the distance is from the end of our own step
            finding = trials.examine(trials.step_of(update, longest), self._tolerance)
            if finding.score >= HELPS:
                return finding, longest
        step = trials.step_of(update, radius)
        return trials.examine(
            step, self._tolerance, 0.0 if settling else min(radius, self._longest)
        ), radius

    def plausibility(self, finding: Finding, radius: float) -> float:
        """Below 1 for a step that changes our outputs far more than ours does, or hardly at all.

        The loss forgives the first as a shift, and the second would be the most harmless of all.
        """
        usual = self._kept("effect") * radius
        effect = finding.effect / usual if usual else LEAST_EFFECT
        most = MOST_ADJUSTED_EFFECT if self._context.config.logit_adjustment else MOST_EFFECT
        plausibility = (most / max(effect * finding.stretch, most)) ** EFFECT_POWER
        if self._context.settling:
            return plausibility
        if not (full := min(radius, self._longest)):
            return plausibility
        length, effect = finding.length / full, effect * radius / full
        return plausibility * min(length / LEAST_LENGTH, 1) * min(effect / LEAST_EFFECT, 1) ** 2
