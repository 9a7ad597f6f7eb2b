"""PeerGuard: weigh each neighbour by how much its model lowers the loss on our own data."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from peerfl.defense.base import Context, Verdict, checked
from peerfl.defense.line_search import LineSearch, limit_backtracking
from peerfl.defense.rules.radius import SketchGuard
from peerfl.defense.update import Dense, FullOffset, Offset, Sparse, Update, add_mean

STEP_SIZES = (1.5, 1.0, 0.5)  # of the line search, in units of 1 − α
PATIENCE = 5  # models in a row that neither gain nor are trusted, before we pull less often
RETRY = 4  # rounds between the pulls after that, until a model gains
WARY_ROUNDS = 3  # with a stricter baseline for the untrusted; at most a quarter of the horizon
SUSPICION_COST = 6.0  # the fall in log-weight for each unit of a backdoor's suspicion
SUSPICION_KEPT = 0.9  # of its peak, at each meeting
RECENCY = 0.3  # the latest model's weight in the moving average of our own
LARGEST_AVERAGED = 10_000_000  # parameters; beyond it, one more copy of the model is too dear
TRUST_RATE = 0.5  # the latest gain's weight in trust
SHARE_TRUST_RATE = 0.1  # the same for a share, whose gain is far noisier
EQUAL_PART = 0.25  # of the budget is split equally, so that a neighbour can earn trust back


class PeerGuard(SketchGuard):
    """After SketchGuard's tests, weighs each offset by its neighbour's trust and slope rank.

    Trust is a moving average of a neighbour's gains. Its slope rank is a moving average of where
    its directional derivative ranks among the other neighbours'. Under a budget, trust also sets
    the size of its share.
    """

    needs_judge = True

    def begin(self, context: Context) -> None:
        super().begin(context)
        self.trust = self.by_rank("trust", 0.0)
        self._slope_rank = self.by_rank("standing", 1.0)
        self._failures = self.by_rank("failures", 0, torch.int64)
        self._suspicion = self.by_rank("suspicion", 0.0)
        self.search = search = LineSearch(context.w, context.start, context.judge)
        if not context.settling:
            last = [search.step_length, search.progress]
            self.memory["last step"] = torch.tensor(last, dtype=torch.float64)
        elif "last step" in self.memory:
            search.step_length, search.progress = self.memory["last step"].tolist()
        self._ema = None
        if not context.settling and len(context.w) <= LARGEST_AVERAGED:
            ema = self.memory.get("past", context.start)
            self._ema = self.memory["past"] = ema.lerp(context.start, RECENCY)
        self.mean = torch.zeros_like(context.w)
        self.slopes: list[float] = []
        self._step_size = self._slope_origin = 0.0
        self._untried: set[int] = set()

    def end_round(self) -> None:
        super().end_round()
        del self.mean, self._ema

    def screen(self, neighbours: list[int], sketches: dict[int, Tensor]) -> dict[int, Verdict]:
        verdicts = super().screen(neighbours, sketches)
        for j, verdict in verdicts.items():
            if verdict.passed and self._failures[j] >= PATIENCE and not self._is_due(j):
                verdicts[j] = verdict._replace(passed=False, reason="long distrusted")
        return verdicts

    def _is_due(self, rank: int) -> bool:
        """Whether to retry a distrusted neighbour, which is done once in `RETRY` rounds."""
        round = self.context.round
        phase = self.context.phase("retry", rank, round // RETRY)
        return (round + rank + phase) % RETRY == 0

    def share_sizes(self, ranks: set[int]) -> dict[int, float]:
        super().share_sizes(ranks)
        self._untried = set(ranks)
        # Slopes are only ranked, so this shift matters only where shares differ in size.
        self._slope_origin = self.search.loss_towards(self.context.w.clone())
        weights = {rank: self.weight(rank) for rank in sorted(ranks)}
        total = sum(weights.values()) or 1.0
        return {j: (1 - EQUAL_PART) * weights[j] / total + EQUAL_PART / len(ranks) for j in weights}

    def trust_in(self, rank: int) -> float:
        return float(self.trust[rank])

    def weight(self, rank: int) -> float:
        # Squared, so that a model that only just passes gets next to none, whatever harm it hides.
        merit = float(self.trust[rank].clamp(min=0) * self._slope_rank[rank]) ** 2
        return merit * math.exp(-SUSPICION_COST * self._suspicion[rank]) * self.context.weight(rank)

    def examined(self, rank: int, suspicion: float) -> None:
        """A backdoored model can be the most trusted, so one that slips by must weigh little."""
        kept = 1.0 if rank in self.context.incomplete else SUSPICION_KEPT
        self._suspicion[rank] = max(suspicion, kept * float(self._suspicion[rank]))

    def credited(self, rank: int, score: float, so_far: float) -> float:
        """The score that counts. A model that came in part can lower a mean, but never raise it."""
        return min(score, so_far) if rank in self.context.incomplete else score

    def baseline_for(self, rank: int) -> float:
        """The loss that a neighbour must beat.

        It is stricter for the untrusted in the first rounds, when a bad mix does lasting harm.
        """
        wary = is_early(self.context) and self.trust[rank] <= 0
        return self.search.strict_baseline if wary else self.search.baseline()

    def _offset(self, rank: int, update: Update) -> Offset:
        """Made anew for each use, which then overwrites it, to spare a copy of the model."""
        return self.search.offset(update, self.context.step_ratio(rank))

    def _test(self, rank: int, update: Update) -> Verdict:
        verdict = super()._test(rank, update)
        if not verdict.passed:
            return verdict
        baseline = self.baseline_for(rank)  # first, so that its temporary is gone in time
        gain = self.search.probe(self._offset(rank, update), baseline)
        gain = self.credited(rank, gain, self.trust_in(rank))
        rate = SHARE_TRUST_RATE if isinstance(update, Sparse) else TRUST_RATE
        self.trust[rank] = (1 - rate) * self.trust[rank] + rate * gain
        if isinstance(update, Sparse):  # distrust makes its share smaller, not rarer
            self._untried.remove(rank)
        else:
            helps = gain > 0 or self.trust[rank] > 0
            self._failures[rank] = 0 if helps else self._failures[rank] + 1
        return verdict._replace(passed=self.weight(rank) > 0, reason="does not help on our data")

    def add_update(self, rank: int, update: Update) -> None:
        if isinstance(update, Sparse):
            self._add_offset(rank, update)
        else:
            self.add(rank, update.model)

    def add(self, rank: int, model: Tensor) -> None:
        self._add_offset(rank, Dense(self.context.w, model))

    def _add_offset(self, rank: int, update: Update) -> None:
        self.added.append(rank)
        offset = self._offset(rank, update)
        if isinstance(offset, FullOffset):
            self.mean.lerp_(offset.values, self.weight(rank) / sum(map(self.weight, self.added)))
        elif isinstance(offset, Sparse):
            self._shares[rank] = offset.offset()
        self.search.take_out_our_step(offset)
        loss = self.search.loss_towards(offset.applied_to(self.context.w))
        self.slopes.append((loss - self._slope_origin) / offset.fraction)

    def finish(self) -> Iterable[int]:
        # Or a neighbour that stops supplying would keep its share of the budget for ever.
        # Distrust stays as it is, since halving it would reward the neighbour.
        self.trust[[j for j in self._untried if self.trust[j] > 0]] /= 2
        # A share counts in full only as far as this round's trust bears out its size.
        total, kept = sum(map(self.weight, self._shares)), self._shares.items()
        shares = [(share, self.weight(j) / total / share.fraction) for j, share in kept]
        add_mean(self.mean, shares, 1.0, least_weight=1.0)
        return checked(self, "mix", self.mix(), Iterable)

    def own_share(self) -> float:
        return 1 - self._step_size

    def mix(self) -> list[int]:
        """Line search along the weighted mean offset. If no step size gains, nothing changes."""
        added = self.added
        for j, place in zip(added, _ranks(self.slopes).tolist(), strict=True):
            earlier = float(self._slope_rank[j])
            self._slope_rank[j] = (earlier + self.credited(j, place, earlier)) / 2
        share = 1 - self.weighed(self.config.alpha)
        if not (added and share):
            return []
        step_sizes = [min(1.0, factor * share) for factor in STEP_SIZES]
        if self._ema is not None:
            limit_backtracking(
                self.mean, self.context.w, self.context.start, self._ema, step_sizes[0]
            )
        for step_size in step_sizes:
            if self.search.gain(self.mean, step_size) > 0:
                self._step_size = step_size
                self.context.w.add_(self.mean, alpha=step_size)
                return added
        return []


def is_early(context: Context) -> bool:
    return context.round < min(WARY_ROUNDS, context.config.decay_rounds / 4)


def _ranks(losses: list[float]) -> Tensor:
    """Mid-ranks, scaled from nearly 0 for the highest loss to nearly 2 for the lowest."""
    column = torch.tensor(losses, dtype=torch.float64).nan_to_num(nan=math.inf)[:, None]
    return 1 + (column.T - column).sign().mean(dim=1)
