"""Compares the neighbours' models with each other, to show what our own data cannot."""

import hashlib
from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor

from peerfl.defense.sketch import CountSketch

BEHIND = 0.4  # the cosine by which an honest offset usually points back along our step, at least
CHANCE = 0.2  # the cosine by which honest offsets can happen to oppose each other
CLEAR_LEAD = 2.0  # in trust. To oppose a neighbour that is so much worse is no fault


class Relation(NamedTuple):
    """Of one neighbour's offset from our model to the others' offsets."""

    multiplicity: float  # 1 plus its similarity to every other, as colluders must send alike
    opposition: float  # a cosine: how far it leads both beyond our own step and away from the rest


class Similarity:
    """One round's offsets, kept as sketches that no neighbour can work out.

    The public sketch would not do, since two equal models can be given any two public sketches.
    """

    def __init__(self, w: Tensor, start: Tensor, secret: Tensor) -> None:
        """`secret` depends on our own data, so a run stays repeatable."""
        digest = hashlib.sha256(secret.cpu().numpy().tobytes()).digest()
        self._sketch = CountSketch(len(w), seed=int.from_bytes(digest))
        self._own, self._offsets = self._sketch(w), dict[int, Tensor]()
        self._step = self._own - self._sketch(start)

    def add(self, rank: int, model: Tensor) -> None:
        self._offsets[rank] = self._sketch(model) - self._own

    def relations(self, trust: Tensor, mixed: Collection[int]) -> dict[int, Relation]:
        """Offsets from our model to unrelated ones have a cosine of a half, which counts as none.

        A site that has not seen our rows lies behind our step, and a larger one lies ahead of it
        but not against the others. Who does both pushes us along our bias, which our rows reward.
        """
        ranks = sorted(self._offsets)
        offsets = torch.stack([self._step, *(self._offsets[j] for j in ranks)]).double()
        directions = torch.nn.functional.normalize(offsets, eps=1e-30)
        cosines = directions[1:] @ directions.T
        ahead, cosines = cosines[:, 0], cosines[:, 1:]
        similarities = (2 * cosines - 1).clamp(min=0).fill_diagonal_(1)
        multiplicities = similarities.sum(dim=1)
        leads = (trust[ranks, None] - trust[ranks]).to(cosines.device)
        # Or a liar could discredit a larger site just by opposing it.
        are_witnesses = (leads < CLEAR_LEAD) * leads.new_tensor([j in mixed for j in ranks])
        others = (1 - similarities) * are_witnesses * self._step.any() / multiplicities
        against = -(others * cosines).sum(dim=1) / others.sum(dim=1).clamp(min=0.5)
        both = torch.stack(
            [multiplicities, (ahead + BEHIND).minimum(against - CHANCE).clamp(min=0)], dim=1
        )
        return dict(zip(ranks, map(Relation._make, both.tolist()), strict=True))
