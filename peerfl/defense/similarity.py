"""Counts how many neighbours send nearly the same model, as colluders must to pull together."""

import hashlib

import torch
from torch import Tensor

from peerfl.defense.sketch import CountSketch


class Similarity:
    """One round's offsets, kept as sketches that no neighbour can work out.

    The public sketch would not do, since two equal models can be given any two public sketches.
    """

    def __init__(self, w: Tensor, secret: Tensor) -> None:
        """`secret` depends on our own data, so a run stays repeatable."""
        digest = hashlib.sha256(secret.cpu().numpy().tobytes()).digest()
        self._sketch = CountSketch(len(w), seed=int.from_bytes(digest))
        self._own, self._offsets = self._sketch(w), dict[int, Tensor]()

    def add(self, rank: int, model: Tensor) -> None:
        self._offsets[rank] = self._sketch(model) - self._own

    def multiplicities(self) -> dict[int, float]:
        """For each, 1 plus its similarity to every other.

        Offsets from our model to unrelated ones have a cosine of a half, which counts as none.
        """
        if not (ranks := sorted(self._offsets)):
            return {}
        offsets = torch.stack([self._offsets[j] for j in ranks]).double()
        directions = torch.nn.functional.normalize(offsets, eps=1e-30)
        similarities = (2 * directions @ directions.T - 1).clamp(min=0).fill_diagonal_(1)
        return dict(zip(ranks, similarities.sum(dim=1).tolist(), strict=True))
