"""A neighbour's parameters minus ours: of its whole model, or of a share under `--pull-budget`."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from peerfl.defense import vectors
from peerfl.defense.blocks import ROWS, Layout


class Offset(ABC):
    """An update's numbers written out, in `parts` that may be changed in place."""

    @property
    @abstractmethod
    def fraction(self) -> float:
        """How much of the model it covers."""

    @property
    @abstractmethod
    def parts(self) -> list[Tensor]: ...

    @abstractmethod
    def norm(self) -> float: ...

    @abstractmethod
    def restrict(self, vector: Tensor) -> Iterable[Tensor]:
        """Another vector's numbers in the places of each part."""

    @abstractmethod
    def applied_to(self, vector: Tensor, alpha: float = 1.0) -> Tensor:
        """vector + alpha·offset. It leaves `vector` as it is, and may overwrite the offset."""

    def clip(self, longest: float) -> None:
        if (length := self.norm()) > longest:
            for part in self.parts:
                part.mul_(longest / length)


@dataclass
class FullOffset(Offset):
    values: Tensor
    fraction = 1.0

    @property
    def parts(self) -> list[Tensor]:
        return [self.values]

    def norm(self) -> float:
        return vectors.norm(self.values)

    def restrict(self, vector: Tensor) -> Iterable[Tensor]:
        return [vector]

    def applied_to(self, vector: Tensor, alpha: float = 1.0) -> Tensor:
        return torch.add(vector, self.values, alpha=alpha, out=self.values)


@dataclass
class Dense:
    """A whole model's update. It is not written out, which would take a copy of the model."""

    own: Tensor
    model: Tensor  # lent for the call
    fraction = 1.0
    noun = "model"

    @cached_property
    def distance(self) -> float:
        return vectors.distance(self.own, self.model)

    def offset(self) -> FullOffset:
        """A new copy of its numbers."""
        return FullOffset(self.model - self.own)

    def copy_of_model(self) -> Tensor:
        return self.model.clone()


@dataclass
class Sparse(Offset):
    """An update on some of the layout's blocks."""

    own: Tensor
    layout: Layout
    pieces: list[tuple[Tensor, Tensor]]  # blocks, and the offset on them
    noun = "share"

    @property
    def fraction(self) -> float:
        return sum(len(blocks) for blocks, _ in self.pieces) / self.layout.blocks

    @cached_property
    def distance(self) -> float:
        """The whole model's, estimated: a fraction p of an offset has about √p of its norm."""
        return self.norm() / math.sqrt(self.fraction)

    def offset(self) -> "Sparse":
        """A new copy of its numbers."""
        return Sparse(self.own, self.layout, [(at, part.clone()) for at, part in self.pieces])

    def copy_of_model(self) -> Tensor:
        """With our numbers where the neighbour supplied none."""
        return self.applied_to(self.own)

    @property
    def parts(self) -> list[Tensor]:
        return [part for _, part in self.pieces]

    def norm(self) -> float:
        return math.sqrt(sum(torch.dot(part, part) for part in self.parts))

    def restrict(self, vector: Tensor) -> Iterable[Tensor]:
        return self.layout.take(vector, [blocks for blocks, _ in self.pieces])

    def applied_to(self, vector: Tensor, alpha: float = 1.0) -> Tensor:
        self.layout.add(result := vector.clone(), self.pieces, alpha)
        return result


Update = Dense | Sparse


def add_mean(
    vector: Tensor, shares: list[tuple[Sparse, float]], factor: float, least_weight: float = 0.0
) -> None:
    """Adds `factor` times each block's weighted mean over its suppliers. Overwrites the shares.

    Where a block's weights sum to less than `least_weight`, an offset of zero makes up the rest.
    """
    if not shares:
        return
    layout = shares[0][0].layout
    totals = vector.new_zeros(layout.blocks, dtype=torch.float64)
    for share, weight in shares:
        for blocks, _ in share.pieces:
            totals[blocks] += weight
    totals.clamp_(min=least_weight)
    for share, weight in shares:
        for blocks, offset in share.pieces:
            factors = (factor * weight / totals[blocks]).to(offset)
            offset.view(ROWS, -1).mul_(factors.repeat_interleave(layout.width))
        layout.add(vector, share.pieces)
