"""PeerGuard: average with the neighbours, less those whose steps do harm on our own data."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from peerfl.defense.base import Context, Verdict, checked
from peerfl.defense.limits import MOST_STEPS, Limits, shrunk
from peerfl.defense.rules.radius import SketchGuard
from peerfl.defense.similarity import Similarity
from peerfl.defense.trials import Trials
from peerfl.defense.trust import Trust
from peerfl.defense.update import Dense, FullOffset, Sparse, Update, add_mean
from peerfl.defense.vectors import distances, weighted_median

PATIENCE, RETRY = 5, 4  # after so many refusals in a row, we pull once in so many rounds
EQUAL_PART = 0.25  # of a budget is split equally, so that a neighbour can earn trust back


class PeerGuard(SketchGuard):
    """After SketchGuard's tests, tries each step on our data, and takes a weighted mean."""

    needs_judge = holds_out_data = True
    reads_effort = False

    def begin(self, context: Context) -> None:
        super().begin(context)
        if context.caught_up:  # our step was made on another model, and would mislead the trials
            context.start.copy_(context.w)
        self.memory.pop("past", None)  # a copy of the model, in checkpoints of an earlier method
        self.trust = Trust(self, shrunk(context))
        self._failures = self.by_rank("failures", 0, torch.int64)
        self._trials = trials = Trials(context.w, context.start, context.judge)
        compares = not (context.settling or self.config.budget)  # shares hardly overlap
        secret = trials.before.losses
        self._similarity = Similarity(context.w, context.start, secret) if compares else None
        self._radii: dict[int, float] = {}
        self._mean, self._share = torch.zeros_like(context.w), 0.0

    def end_round(self) -> None:
        super().end_round()
        if self._similarity:
            relations = self._similarity.relations(self.trust.scores, self.added)
            for rank, relation in relations.items():
                self.trust.add_relation(rank, relation)
        del self._mean, self._trials, self._limits, self._similarity

    def screen(self, neighbours: list[int], sketches: dict[int, Tensor]) -> dict[int, Verdict]:
        verdicts = super().screen(neighbours, sketches)
        for j, verdict in verdicts.items():
            if not verdict.passed:
                self.trust.forfeit(j)
            elif self._failures[j] >= PATIENCE and not self._is_due(j):
                verdicts[j] = verdict._replace(passed=False, reason="long distrusted")
        passed = {j: sketches[j] for j in verdicts if verdicts[j].passed}
        lengths = distances(self.context.sketch(self.context.start), passed)
        usual = weighted_median([(lengths[j], self.trust.weight(j)) for j in lengths])
        longest = max(lengths.values(), default=0.0)
        self._limits = Limits(self.context, self.memory, self._trials, usual, longest)
        return verdicts

    def _is_due(self, rank: int) -> bool:
        """Whether to retry a distrusted neighbour, which is done once in `RETRY` rounds."""
        round = self.context.round
        phase = self.context.phase("retry", rank, round // RETRY)
        return (round + rank + phase) % RETRY == 0

    def share_sizes(self, ranks: set[int]) -> dict[int, float]:
        super().share_sizes(ranks)
        weights = {j: self._weight(j) for j in sorted(ranks)}
        total = sum(weights.values()) or 1.0
        return {j: (1 - EQUAL_PART) * weights[j] / total + EQUAL_PART / len(ranks) for j in weights}

    def _test(self, rank: int, update: Update) -> Verdict:
        verdict, is_share = super()._test(rank, update), isinstance(update, Sparse)
        if not verdict.passed:
            self.trust.forfeit(rank)
            return verdict
        if self._similarity and isinstance(update, Dense):
            self._similarity.add(rank, update.model)
        finding, self._radii[rank] = self._limits.examine(update)
        # For --anti-backdoor, which examines a model before it is clipped.
        length, radius = max(self._radii[rank], update.distance), self._limits.radius
        self.context.step_ratios[rank] = min(length / radius, MOST_STEPS) if radius else 1.0
        plausibility = self._limits.plausibility(finding, self._radii[rank])
        score = finding.score if finding.is_tried else self.trust_in(rank)
        passed = self.trust.add_score(rank, score, plausibility, is_share)
        if not (is_share or passed):  # distrust makes a share smaller, not rarer
            self._failures[rank] += 1
        elif passed and rank not in self.context.incomplete:
            self._failures[rank] = 0
        return verdict._replace(passed=passed, reason="does not help on our data")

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
        step = self._trials.step_of(update, self._radii.get(rank, self._limits.radius))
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
