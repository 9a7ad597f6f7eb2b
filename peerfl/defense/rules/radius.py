"""BALANCE and SketchGuard: accept what lies within γ·exp(−κt/T)·‖w‖ of our own model."""

import math
from statistics import median_low

import torch
from torch import Tensor

from peerfl.defense import travel
from peerfl.defense.base import NEAREST, Context, Rule, Verdict
from peerfl.defense.update import Dense, Sparse, Update
from peerfl.defense.vectors import distance as distance_between
from peerfl.defense.vectors import distances, norm

RESKETCH_TOLERANCE = 1e-3  # relative; above the rounding of float16 on the wire
USUAL_MULTIPLE = 2.0  # of the median distance, up to which no share is clipped


def within(distance: float, radius: float, what: str) -> Verdict:
    return Verdict(distance <= radius, f"{what} too far", distance, radius)


class WithinRadius(Rule):
    """Passes an update within the radius. A whole model goes by way of `verify`, a user's hook."""

    _caps: dict[int, float]

    def radius(self, rank: int) -> float:
        return min(self.context.radius, self._caps[rank])

    def receive(self, rank: int, update: Update) -> Verdict:
        if isinstance(update, Sparse):
            return self._test(rank, update)
        return super().receive(rank, update)

    def verify(self, rank: int, model: Tensor, distance: float) -> Verdict:
        update = Dense(self.context.w, model)
        update.distance = distance  # or it would be measured again
        return self._test(rank, update)

    def _test(self, rank: int, update: Update) -> Verdict:
        return within(update.distance, self.radius(rank), update.noun)


class Balance(WithinRadius):
    """Tests the full model of every neighbour."""

    honours = ("radius", "weigh")

    def begin(self, context: Context) -> None:
        super().begin(context)
        self._nearest: tuple[float, int, Tensor] | None = None

    def screen(self, neighbours: list[int], sketches: dict[int, Tensor]) -> dict[int, Verdict]:
        self._caps = travel.caps(self.context, neighbours, sketches)
        return super().screen(neighbours, sketches)

    def _test(self, rank: int, update: Update) -> Verdict:
        verdict, distance = super()._test(rank, update), update.distance
        may_fall_back = self.config.fallback == "nearest" and not (verdict.passed or self.added)
        if may_fall_back and (self._nearest is None or (distance, rank) < self._nearest[:2]):
            self._nearest = (distance, rank, update.copy_of_model())
        return verdict

    def mix(self) -> list[int]:
        if self._nearest and not self.added:
            self.add(*self._nearest[1:])
        return super().mix()

    def end_round(self) -> None:
        super().end_round()
        self._nearest = None


class SketchGuard(WithinRadius):
    """Tests sketches first, and suspends a neighbour whose model does not match its sketch."""

    uses_sketches = True
    honours = ("radius", "weigh", "anti_backdoor")

    def begin(self, context: Context) -> None:
        super().begin(context)
        self._offences = self.by_rank("offences", 0, torch.int64)
        self._suspended_until = self.by_rank("suspended_until", 0, torch.int64)

    def screen(self, neighbours: list[int], sketches: dict[int, Tensor]) -> dict[int, Verdict]:
        context, until = self.context, self._suspended_until.tolist()
        self.sketches, self._fallback = sketches, None
        self._claimed = claimed = distances(context.s, sketches)
        self._caps = caps = travel.caps(context, neighbours, sketches)
        eligible = [j for j in neighbours if context.round >= until[j]]
        verdicts = {
            j: within(claimed[j], min(context.sketch_radius, caps[j]), "sketch") for j in neighbours
        }
        for j in verdicts.keys() - eligible:
            verdicts[j] = verdicts[j]._replace(passed=False, reason="suspended")
        nobody = not any(verdict.passed for verdict in verdicts.values())
        if nobody and eligible and self.config.fallback == "nearest":
            self._fallback = nearest = min(eligible, key=claimed.__getitem__)
            verdicts[nearest] = verdicts[nearest]._replace(passed=True)
        return verdicts

    def share_sizes(self, ranks: set[int]) -> dict[int, float]:
        self._usual = median_low([self._claimed[j] for j in ranks] or [0.0])
        return super().share_sizes(ranks)

    def _test(self, rank: int, update: Update) -> Verdict:
        context, radius, distance = self.context, self.radius(rank), update.distance
        verdict, root = super()._test(rank, update), math.sqrt(update.fraction)
        if isinstance(update, Dense) and self.config.verify == "sketch":
            claimed = self.sketches[rank]
            error = distance_between(context.sketch(update.model), claimed)
            matches = error <= RESKETCH_TOLERANCE * norm(claimed)
            verdict = Verdict(matches, "model does not match its sketch", distance, radius)
        if isinstance(update, Sparse):
            # A share counts in full where a whole model counts p, which is 1/√p times the
            # leverage. Only a neighbour as near as most keeps that.
            update.clip(root * max(root * radius, USUAL_MULTIPLE * self._usual))
        if rank == self._fallback:
            excused = not verdict.passed and self.config.verify == "full"
            return verdict._replace(passed=True, reason=NEAREST) if excused else verdict
        # Between the radius and γ_eff, the sketch's own error may have let an honest model by.
        if not verdict.passed and distance * root > context.sketch.stretch() * radius:
            self.malformed(rank)
        return verdict

    def end_round(self) -> None:
        super().end_round()
        self.sketches = {}

    def malformed(self, rank: int) -> None:
        """Skips the neighbour for 1, 2, 4... rounds."""
        offences = int(self._offences[rank])
        self._suspended_until[rank] = self.context.round + 1 + 2**offences
        self._offences[rank] += 1
