"""Distances between all the models that a node holds, and nearest-neighbour mixing."""

import torch
from torch import Tensor

from peerfl.defense.update import Dense
from peerfl.defense.vectors import mean_of
from peerfl.defense.wrapper import HoldingWrapper


def squared_distances(vectors: list[Tensor]) -> Tensor:
    """The matrix of all pairs."""
    squared = vectors[0].new_zeros(len(vectors), len(vectors))
    rows, columns = torch.triu_indices(len(vectors), len(vectors), 1)
    squared[rows, columns] = squared[columns, rows] = torch.pdist(torch.stack(vectors)).square()
    return squared


def mix_nearest(
    models: dict[int, Tensor], attackers: int
) -> tuple[dict[int, Tensor], dict[int, list[int]]]:
    """NNM (Allouah et al., 2023): each model becomes the mean of its n − f nearest, itself too.

    Returns the new models, and the ranks that went into each.
    """
    ranks, vectors = list(models), list(models.values())
    order = squared_distances(vectors).fill_diagonal_(-1).argsort(stable=True)
    nearest = order[:, : len(ranks) - attackers].tolist()
    groups = {j: sorted(ranks[i] for i in row) for j, row in zip(ranks, nearest, strict=True)}
    return {j: mean_of([models[i] for i in group]) for j, group in groups.items()}, groups


class NearestMixing(HoldingWrapper):
    """`--nnm`: the rule gets the models, ours too, as `mix_nearest` leaves them."""

    def finish(self) -> list[int]:
        context, own = self.rule.context, self.rule.context.rank
        if not (models := dict(sorted(self.release().items()))):
            return []
        models, groups = mix_nearest({own: context.w} | models, context.assumed_attackers())
        context.w.copy_(models.pop(own))
        for rank in list(models):
            self.inner.add_update(rank, Dense(context.w, models.pop(rank)))
        ranks = list(super().finish())
        used = ranks if ranks and not self.rule.own_weight() else [own, *ranks]
        return sorted({j for rank in used for j in groups[rank]} - {own})
