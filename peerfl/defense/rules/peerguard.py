"""PeerGuard: weigh each neighbour by how much its model lowers the loss on our own data."""

import math

import torch
from torch import Tensor

from peerfl.defense.base import Context, Verdict
from peerfl.defense.rules.radius import SketchGuard
from peerfl.defense.trial import Trial, without_setback

STEP_SIZES = (1.5, 1.0, 0.5)  # of the line search, in units of 1 − α
PATIENCE = 5  # models in a row that neither gain nor are trusted, before we pull less often
RETRY = 4  # rounds between the pulls after that, until a model gains
WARY_ROUNDS = 3  # with a stricter bar for the untrusted; at most a quarter of the horizon
SUSPICION_COST = 6.0  # the fall in log-weight for each unit of a backdoor's suspicion
SUSPICION_KEPT = 0.9  # of its peak, at each meeting
RECENCY = 0.3  # the latest model's weight in the moving average of our own
LARGEST_AVERAGED = 10_000_000  # parameters; beyond it, one more copy of the model is too dear


class PeerGuard(SketchGuard):
    """After SketchGuard's tests, weighs each offset by its neighbour's trust and slope rank.

    Trust is a moving average of a neighbour's gains. Its slope rank is a moving average of where
    its directional derivative ranks among the other neighbours'.
    """

    needs_judge = True

    def begin(self, context: Context) -> None:
        super().begin(context)
        # A run that 0.1.0 began has trust but no version, and keeps its method to the end.
        version = torch.tensor(1 if "trust" in self.memory else 2)
        self._revised = int(self.memory.setdefault("version", version)) > 1
        self.trust = self.by_rank("trust", 0.0)
        self._slope_rank = self.by_rank("standing", 1.0)
        self._failures = self.by_rank("failures", 0, torch.int64)
        self._suspicion = self.by_rank("suspicion", 0.0)
        self.trial = trial = Trial(context.w, context.start, context.judge)
        if not context.settling:
            last = [trial.step_length, trial.progress]
            self.memory["last step"] = torch.tensor(last, dtype=torch.float64)
        elif "last step" in self.memory:
            trial.step_length, trial.progress = self.memory["last step"].tolist()
        self._past = None
        if self._revised and not context.settling and len(context.w) <= LARGEST_AVERAGED:
            past = self.memory.get("past", context.start)
            self._past = self.memory["past"] = past.lerp(context.start, RECENCY)
        self.mean = torch.zeros_like(context.w)
        self.slopes: list[float] = []
        self._step_size = 0.0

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
        return (round + rank + phase) % RETRY == 0 or not self._revised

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

    def bar_for(self, rank: int) -> float:
        """Early trust is harder to win than to keep: one bad mix then estranges honest nodes."""
        wary = self._revised and is_early(self.context) and self.trust[rank] <= 0
        return self.trial.strict_bar if wary else self.trial.bar()

    def _offset(self, rank: int, model: Tensor) -> Tensor:
        """Made anew for each use, which then overwrites it, to spare a copy of the model."""
        return self.trial.offset(model, self.context.pace(rank))

    def verify(self, rank: int, model: Tensor, distance: float) -> Verdict:
        verdict = super().verify(rank, model, distance)
        if not verdict.passed:
            return verdict
        bar = self.bar_for(rank)  # first, so that its temporary is gone before the offset is made
        gain = self.trial.probe(self._offset(rank, model), bar)
        gain = self.credited(rank, gain, self.trust_in(rank))
        self.trust[rank] = (self.trust[rank] + gain) / 2
        self._failures[rank] = 0 if gain > 0 or self.trust[rank] > 0 else self._failures[rank] + 1
        return verdict._replace(passed=self.weight(rank) > 0, reason="does not help on our data")

    def add(self, rank: int, model: Tensor) -> None:
        self.added.append(rank)
        offset = self._offset(rank, model)
        self.mean.lerp_(offset, self.weight(rank) / sum(map(self.weight, self.added)))
        if self._revised:
            self.trial.take_out_our_step(offset)
        self.slopes.append(self.trial.slope(offset, out=offset))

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
        if self._past is not None:
            without_setback(
                self.mean, self.context.w, self.context.start, self._past, step_sizes[0]
            )
        for step_size in step_sizes:
            if self.trial.gain(self.mean, step_size) > 0:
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
