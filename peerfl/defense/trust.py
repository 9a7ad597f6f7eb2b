"""What `peerguard` remembers of each neighbour, and the weight that follows from it."""

import math

import torch

from peerfl.defense.base import Rule
from peerfl.defense.similarity import Relation

RATE, SHARE_RATE = 0.25, 0.1  # the latest score's least weight in trust; a share's is noisier
CREDIT = 1.0  # the most by which trust excuses this round's score
SHARPNESS = 2.0  # the fall in log-weight for each unit of distrust
# Weights are relative to the best neighbour's merit, so that a site unlike all others still mixes.
FULL, LEAST_BEST, FIRST_BEST = 0.5, 0.005, 0.5  # the part of it that counts in full; its limits
# Settling is for agreeing, so it excuses more, and more still as the radius shrinks.
FULL_IN_SETTLING, LEAST_BEST_IN_SETTLING = 0.15, 0.001
REFUSED = 0.02  # of the full weight; below it, a neighbour is left out
FADE = 0.9  # of a merit in each round, until the neighbour is met again
FORFEIT = 0.4  # what is left of it besides, after a round in which the neighbour lay too far
SUSPICION_COST = 6.0  # the fall in log-weight for each unit of a backdoor's suspicion
OPPOSITION_COST = 8.0  # the same, for each unit of opposition
PEAK_KEPT = 0.9  # of either, at each meeting


class Trust:
    """One round's view of the rule's memory.

    A model that came only in part can lower a neighbour's standing, but never raise it.
    """

    def __init__(self, rule: Rule, shrunk: float) -> None:
        """`shrunk` is the part of the radius that settling has left."""
        settling = rule.context.settling
        self._least_best = LEAST_BEST_IN_SETTLING if settling else LEAST_BEST
        self._incomplete = rule.context.incomplete
        self.scores, self._met = rule.by_rank("trust", 0.0), rule.by_rank("met", 0, torch.int64)
        self._merit, self._suspicion = rule.by_rank("merit", 0.0), rule.by_rank("suspicion", 0.0)
        self.multiplicity = rule.by_rank("multiplicity", 0.0)
        self._opposition = rule.by_rank("opposition", 0.0)
        # From the last round, since models are summed as they arrive.
        best = self._best() if self._met.any() else FIRST_BEST
        self._full = best * (FULL_IN_SETTLING * shrunk if settling else FULL)
        self._merit *= FADE

    def add_score(self, rank: int, score: float, plausibility: float, is_share: bool) -> bool:
        """Returns whether the neighbour is to be mixed in."""
        is_whole, trust = rank not in self._incomplete, float(self.scores[rank])
        rate = max(SHARE_RATE if is_share else RATE, 1 / (int(self._met[rank]) + 1))
        self._met[rank] += is_whole or score < trust  # or later harm would count for less
        self.scores[rank] = trust = trust + rate * min(score - trust, math.inf if is_whole else 0)
        merit = plausibility * math.exp(SHARPNESS * min(trust, score + CREDIT, 0.0))
        merit *= math.exp(-OPPOSITION_COST * self._opposition[rank])
        self._opposition[rank] *= PEAK_KEPT if is_whole else 1.0
        self._merit[rank] = merit if is_whole else min(merit, float(self._merit[rank]))
        return bool(self._merit[rank] >= REFUSED * self._full)

    def forfeit(self, rank: int) -> None:
        """For lying too far. Its old merit would go on setting the bar for the others."""
        self._merit[rank] *= FORFEIT

    def add_suspicion(self, rank: int, suspicion: float) -> None:
        """A backdoored model does no harm on our data, so one that slips by must weigh little."""
        kept = 1.0 if rank in self._incomplete else PEAK_KEPT
        self._suspicion[rank] = max(suspicion, kept * float(self._suspicion[rank]))

    def add_relation(self, rank: int, relation: Relation) -> None:
        is_whole, count = rank not in self._incomplete, relation.multiplicity
        earlier = float(self.multiplicity[rank]) or count
        self.multiplicity[rank] = max((count + earlier) / 2, 0.0 if is_whole else earlier)
        self._opposition[rank] = max(relation.opposition, float(self._opposition[rank]))

    def weight(self, rank: int) -> float:
        return min(float(self._merit[rank]), self._full)

    def discount(self, rank: int) -> float:
        """For suspicion, and for sending what others send. It moves weight to the others."""
        multiplicity = max(1.0, float(self.multiplicity[rank]))
        return math.exp(-SUSPICION_COST * self._suspicion[rank]) / multiplicity

    def own_weight(self) -> float:
        """As much as the best neighbour's."""
        return min(self._best(), self._full)

    def _best(self) -> float:
        return max(self._least_best, float(self._merit.max()))
