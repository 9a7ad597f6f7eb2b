"""Trigger inversion: finds patterns that a probe model obeys more than a reference model does.

A model's response to a pattern is how far adding it raises the log-odds of the pattern's class, and
its logit shift is its response less the reference's. The best patterns are kept from round to
round, so the cost does not depend on the number of classes.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from peerfl.defense.backdoor.space import InputSpace, unit
from peerfl.learning.triggered import TriggeredModel

KEPT = 8  # patterns, from round to round
FRESH = 12  # classes that get a new blended pattern in a round, in turn
BLOBS, SEEDS = 48, 4  # random spots that are tried, and how many become patches
STEPS = 2
STEP_ROWS = 2


class Candidates(NamedTuple):
    """Patterns before they are scaled. Each is a patch, or is blended into the whole input."""

    directions: Tensor
    classes: Tensor
    is_patch: Tensor

    def take(self, indices: list[int]) -> "Candidates":
        return Candidates(*(each[indices] for each in self))


def with_blank(patterns: Tensor) -> Tensor:
    """With a first pattern of zeros, for the scores on clean inputs."""
    return torch.cat([torch.zeros_like(patterns[:1]), patterns])


def responses(scores: Tensor) -> Tensor:
    """By pattern and class, from the scores by pattern, row and class of `with_blank` patterns."""
    means = scores.mean(dim=-2)
    return means[..., 1:, :] - means[..., :1, :]


def of_classes(values: Tensor, classes: Tensor) -> Tensor:
    """From values by pattern and class, each pattern's for its own class."""
    return values[..., torch.arange(len(classes), device=classes.device), classes]


class TriggerInversion:
    """One round's search."""

    def __init__(
        self, model: TriggeredModel, space: InputSpace, probe: Tensor, reference: Tensor, seed: int
    ) -> None:
        self.model, self.space, self._pair = model, space, (probe, reference)
        self._generator = torch.Generator().manual_seed(seed)

    def rows(self, count: int) -> Tensor:
        return torch.randperm(self.model.size, generator=self._generator)[:count]

    def improve(self, known: Candidates | None, round: int) -> Candidates:
        parts = [*([known] if known else []), self._spots(), self._blanks(known, round)]
        pool = Candidates(*map(torch.cat, zip(*parts, strict=True)))
        for _ in range(STEPS):
            pool, shift = self._step(pool)
        return _best(pool, shift)

    def _spots(self) -> Candidates:
        """Where every input is blank, units are off and no gradient points to a patch."""
        blobs, rows = self.space.blobs(BLOBS, self._generator), self.rows(1)
        patterns = with_blank(blobs * self.space.length)
        theirs, ours = self.model.scores(self._pair, rows, patterns)
        shift, classes = responses(theirs - ours).max(dim=1)
        best = shift.topk(SEEDS).indices
        return Candidates(blobs[best], classes[best], torch.ones_like(best, dtype=torch.bool))

    def _blanks(self, known: Candidates | None, round: int) -> Candidates:
        due = {(round * FRESH + turn) % self.model.classes for turn in range(FRESH)}
        covered = known.classes[~known.is_patch].tolist() if known else []
        device = self.space.device
        classes = torch.tensor(sorted(due.difference(covered)), dtype=torch.int64, device=device)
        blanks = torch.zeros(len(classes), *self.space.shape, device=device)
        return Candidates(blanks, classes, torch.zeros_like(classes, dtype=torch.bool))

    def _step(self, pool: Candidates) -> tuple[Candidates, Tensor]:
        """One step of normalised gradient ascent on the logit shift, and the shift before it."""
        patterns = with_blank(self.space.patterns(pool.directions, pool.is_patch))
        rows, classes = self.rows(STEP_ROWS), with_blank(pool.classes)
        (theirs, ours), slopes = self.model.gradients(self._pair, rows, patterns, classes)
        steps = self.space.steered(slopes[0, 1:] - slopes[1, 1:], pool.is_patch)
        shift = of_classes(responses(theirs - ours), pool.classes)
        return pool._replace(directions=unit(pool.directions + steps)), shift


def _best(pool: Candidates, shift: Tensor) -> Candidates:
    """Those with the greatest logit shift, and at most one of each class and kind."""
    kinds = list(zip(pool.classes.tolist(), pool.is_patch.tolist(), strict=True))
    first: dict[tuple[int, bool], int] = {}
    for index in shift.argsort(descending=True, stable=True).tolist():
        first.setdefault(kinds[index], index)
    return pool.take(list(first.values())[:KEPT])
