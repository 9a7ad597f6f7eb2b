"""PeerGuard: average with the neighbours, less those whose steps do harm on our own data."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from peerfl.defense.base import Context, Verdict, checked
from peerfl.defense.rules.radius import SketchGuard
from peerfl.defense.similarity import Similarity
from peerfl.defense.trials import Finding, Trials
from peerfl.defense.trust import Trust
from peerfl.defense.update import Dense, FullOffset, Sparse, Update, add_mean
from peerfl.defense.vectors import distances, weighted_median

# The radius to which a neighbour's step is clipped.
CLIP = 1.2  # times the weighted median of their lengths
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
PATIENCE, RETRY = 5, 4  # after so many refusals in a row, we pull once in so many rounds
EQUAL_PART = 0.25  # of a budget is split equally, so that a neighbour can earn trust back


class PeerGuard(SketchGuard):
    """After SketchGuard's tests, tries each step on our data, and takes a weighted mean."""

    needs_judge = holds_out_data = True
    reads_effort = False

    def begin(self, context: Context) -> None:
        super().begin(context)
        self.memory.pop("past", None)  # a copy of the model, in checkpoints of an earlier method
        self._shrunk = max(SHRINK ** max(context.round - self.config.rounds, 0), LEAST_SHRUNK)
        self.trust = Trust(self, self._shrunk)
        self._failures = self.by_rank("failures", 0, torch.int64)
        self._trials = trials = Trials(context.w, context.start, context.judge)
        if trials.step_length:
            self._keep("step", trials.step_length)
            self._keep("effect", trials.own_effect / trials.step_length)
        self._keep("first loss", self._kept("first loss", trials.loss))
        progress = self._kept("first loss") - trials.loss + max(trials.own_gain, 0)
        self._keep("progress", max(self._kept("progress"), progress))
        self._keep("gain", max(self._kept("gain"), trials.own_gain))
        compares = not (context.settling or self.config.budget)  # shares hardly overlap
        self._similarity = Similarity(context.w, trials.before.losses) if compares else None
        self._radii: dict[int, float] = {}
        self._mean, self._share = torch.zeros_like(context.w), 0.0

    def _kept(self, name: str, default: float = 0.0) -> float:
        return float(self.memory.get(name, default))

    def _keep(self, name: str, value: float) -> None:
        if math.isfinite(value):
            self.memory[name] = torch.tensor(value, dtype=torch.float64, device="cpu")

    def end_round(self) -> None:
        super().end_round()
        if self._similarity:
            self.trust.add_multiplicities(self._similarity.multiplicities())
        del self._mean, self._trials, self._similarity

    def screen(self, neighbours: list[int], sketches: dict[int, Tensor]) -> dict[int, Verdict]:
        verdicts = super().screen(neighbours, sketches)
        for j, verdict in verdicts.items():
            if verdict.passed and self._failures[j] >= PATIENCE and not self._is_due(j):
                verdicts[j] = verdict._replace(passed=False, reason="long distrusted")
        self._set_limits({j: sketches[j] for j in verdicts if verdicts[j].passed})
        return verdicts

    def _is_due(self, rank: int) -> bool:
        """Whether to retry a distrusted neighbour, which is done once in `RETRY` rounds."""
        round = self.context.round
        phase = self.context.phase("retry", rank, round // RETRY)
        return (round + rank + phase) % RETRY == 0

    def _set_limits(self, sketches: dict[int, Tensor]) -> None:
        context = self.context
        lengths = distances(context.sketch(context.start), sketches)
        usual = CLIP * weighted_median([(lengths[j], self.trust.weight(j)) for j in lengths])
        self._tolerance = self._trifling_harm()
        if context.settling:
            last = self._kept("radius", usual)
            self._radius = min(usual, last * self._shrunk)
            self._tolerance *= self._radius / last if last else 1.0
        else:
            step = self._kept("step", usual)
            self._radius = min(max(usual, step), MOST_STEPS * step)
            self._keep("radius", self._radius)

    def _trifling_harm(self) -> float:
        if not (unit := self.context.judge.unit):
            # Near a loss of zero, a part of all our progress would excuse any harm.
            return TOLERANCE_OF_PROGRESS * min(self._kept("progress"), abs(self._trials.loss))
        # Where rounds gain little, as in fine-tuning, the usual trifle would undo a whole round.
        brisk = BRISK_GAIN * min(self._kept("first loss"), unit)
        pace = self._kept("gain") / brisk if brisk > 0 else 1.0
        return TOLERANCE * unit * min(max(pace, LEAST_PACE), 1.0)

    def share_sizes(self, ranks: set[int]) -> dict[int, float]:
        super().share_sizes(ranks)
        weights = {j: self._weight(j) for j in sorted(ranks)}
        total = sum(weights.values()) or 1.0
        return {j: (1 - EQUAL_PART) * weights[j] / total + EQUAL_PART / len(ranks) for j in weights}

    def _test(self, rank: int, update: Update) -> Verdict:
        verdict, is_share = super()._test(rank, update), isinstance(update, Sparse)
        if not verdict.passed:
            return verdict
        if self._similarity and isinstance(update, Dense):
            self._similarity.add(rank, update.model)
        finding, self._radii[rank] = self._examine(update)
        self.context.step_ratios[rank] = self._radii[rank] / (self._radius or 1.0) or 1.0
        plausibility = self._plausibility(finding, self._radii[rank])
        passed = self.trust.add_score(rank, finding.score, plausibility, is_share)
        if not (is_share or passed):  # distrust makes a share smaller, not rarer
            self._failures[rank] += 1
        elif passed and rank not in self.context.incomplete:
            self._failures[rank] = 0
        return verdict._replace(passed=passed, reason="does not help on our data")

    def _examine(self, update: Update) -> tuple[Finding, float]:
        """The finding, and the radius at which it was made.

        A long step that clearly helps stays long, or one large site would leave the small behind.
        """
        trials, radius, settling = self._trials, self._radius, self.context.settling
        longest = min(update.distance, MOST_STEPS * self._kept("step"))
        if not settling and longest > LONG * radius:
            longest += trials.step_length  # since the distance is from the end of our own step
            finding = trials.examine(trials.step_of(update, longest), self._tolerance)
            if finding.score >= HELPS:
                return finding, longest
        step = trials.step_of(update, radius)
        return trials.examine(step, self._tolerance, 0.0 if settling else radius), radius

    def _plausibility(self, finding: Finding, radius: float) -> float:
        """Below 1 for a step that changes our outputs far more than ours does, or hardly at all.

        The loss forgives the first as a shift, and the second would be the most harmless of all.
        """
        length = finding.length / radius if radius else 1.0
        usual = self._kept("effect") * radius
        effect = finding.effect / usual if usual else LEAST_EFFECT
        most = MOST_ADJUSTED_EFFECT if self.config.logit_adjustment else MOST_EFFECT
        plausibility = (most / max(effect * finding.stretch, most)) ** EFFECT_POWER
        if self.context.settling:
            return plausibility
        return plausibility * min(length / LEAST_LENGTH, 1) * min(effect / LEAST_EFFECT, 1) ** 2

    def trust_in(self, rank: int) -> float:
        return float(self.trust.scores[rank])

    def examined(self, rank: int, suspicion: float) -> None:
        self.trust.add_suspicion(rank, suspicion)

    def _weight(self, rank: int) -> float:
        return self.trust.weight(rank) * self.context.weight(rank)

    def weight_in_mean(self, rank: int) -> float:
        return self._weight(rank) * self.trust.discount(rank)

    def add_update(self, rank: int, update: Update) -> None:
        if isinstance(update, Sparse):
            self._add_step(rank, update)
        else:
            self.add(rank, update.model)

    def add(self, rank: int, model: Tensor) -> None:
        self._add_step(rank, Dense(self.context.w, model))

    def _add_step(self, rank: int, update: Update) -> None:
        self.added.append(rank)
        step = self._trials.step_of(update, self._radii.get(rank, self._radius))  # made anew
        if isinstance(step, FullOffset):
            total = sum(map(self.weight_in_mean, self.added)) or 1.0  # a weight can underflow
            self._mean.lerp_(step.values, self.weight_in_mean(rank) / total)
        elif isinstance(step, Sparse):
            self._trials.add_our_step(step, -1.0)
            self._shares[rank] = step

    def finish(self) -> Iterable[int]:
        return checked(self, "mix", self.mix(), Iterable)

    def own_share(self) -> float:
        return 1 - self._share

    def mix(self) -> list[int]:
        context, total = self.context, sum(map(self._weight, self.added))
        # Under a budget, a block has only so many suppliers.
        others = min(total / self.trust.own_weight(), self.config.budget or math.inf)
        self._share = others / (others + 1)
        if self._shares:
            # A share counts in full only as far as this round's weight bears out its size.
            kept = self._shares.items()
            shares = [(share, self._weight(j) / total / share.fraction) for j, share in kept]
            add_mean(context.w, shares, self._share, least_weight=1.0)
        elif self.added:
            context.w.lerp_(self._mean.add_(context.start), self._share)
        return self.added

    def warning(self, degree: int) -> str | None:
        given = self.config.alpha != type(self.config).model_fields["alpha"].default
        return f"--alpha {self.config.alpha} has no effect on --rule peerguard" if given else None
