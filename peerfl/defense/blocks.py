"""A vector as a matrix of 256 rows, whose columns are divided among the neighbours.

A column takes one number from each 256th of the model, so any set of columns is a fair sample of
its layers. In a large model, adjacent columns stay together in a block, so that memory is read in
whole cache lines.
"""

import math
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from peerfl.support.randomness import portable

ROWS = 256
MOST_BLOCKS = 4096
CHUNK = 1 << 17  # numbers handled at once; a few copies of them fit in the processor's cache


class BlockRange(NamedTuple):
    """Consecutive places on the ring of shuffled blocks."""

    first: int
    length: int


class Layout:
    """The layout of a vector of `size` numbers, with one round's shuffle of its blocks."""

    def __init__(self, size: int, seed: int = 0, round: int = 0) -> None:
        self.size = size
        self.width = 1 << (math.ceil(size / ROWS / MOST_BLOCKS) - 1).bit_length()
        self.block_size = ROWS * self.width
        self.blocks = math.ceil(size / self.block_size)
        self.chunk_size = min(max(CHUNK, self.block_size), self.blocks * self.block_size)
        keys = portable(f"strips/{seed}/{round}", self.blocks, "<u8")
        self._ring = np.tile(keys.argsort(kind="stable"), 2)

    def chunks(self, span: BlockRange, device: torch.device | str = "cpu") -> tuple[Tensor, ...]:
        """The range's blocks in the order of memory, a chunk at a time."""
        blocks = np.sort(self._ring[span.first : span.first + span.length])
        return torch.from_numpy(blocks).to(device).split(self.chunk_size // self.block_size)

    def take(self, vector: Tensor, chunks: Iterable[Tensor]) -> Iterator[Tensor]:
        """A flat copy of each chunk of blocks, with zeros past the vector's end."""
        body, rest = self._split(vector)
        last = pad(rest, (0, self.blocks * self.width - len(rest))).view(1, self.blocks, -1)
        for blocks in chunks:
            taken = vector.new_empty(ROWS, len(blocks), self.width)
            torch.index_select(body, 1, blocks, out=taken[: len(body)])
            taken[len(body) :] = 0
            if len(rest):
                torch.index_select(last, 1, blocks, out=taken[len(body) : len(body) + 1])
            yield taken.view(-1)

    def add(
        self, vector: Tensor, pieces: Iterable[tuple[Tensor, Tensor]], factor: float = 1.0
    ) -> None:
        """Adds to each chunk its values, laid out as `take` gives them."""
        body, rest = self._split(vector)
        last = vector.new_zeros(self.blocks, self.width)
        for blocks, values in pieces:
            rows = values.view(ROWS, len(blocks), self.width)
            body.index_add_(1, blocks, rows[: len(body)], alpha=factor)
            if len(rest):
                last[blocks] = rows[len(body)]
        rest.add_(last.view(-1)[: len(rest)], alpha=factor)

    def mask(self, span: BlockRange) -> Tensor:
        """Which of the vector's numbers lie in the range."""
        chosen = torch.zeros(self.blocks, dtype=torch.bool)
        chosen[torch.cat(self.chunks(span))] = True
        return chosen.repeat_interleave(self.width).repeat(ROWS)[: self.size]

    def _split(self, vector: Tensor) -> tuple[Tensor, Tensor]:
        """The full rows, and the start of the next."""
        row = self.blocks * self.width
        full = self.size // row
        return vector[: full * row].view(full, self.blocks, self.width), vector[full * row :]


@lru_cache(maxsize=1)
def shared_layout(size: int, seed: int, round: int) -> Layout:
    """One shuffle for all the nodes of a simulation."""
    return Layout(size, seed, round)


def assign_blocks(
    weights: dict[int, float], budget: float, blocks: int, rng: np.random.Generator
) -> dict[int, BlockRange]:
    """Splits `budget` models' worth of blocks in proportion to positive weights.

    The ranges lie end to end around the ring, so all blocks have equally many suppliers, to within
    one. Where blocks are few, a range may be empty.
    """
    ranks = rng.permutation(sorted(weights)).tolist()
    fractions = _capped({rank: weights[rank] for rank in ranks}, budget)
    # A random phase rounds each length without bias. Whole numbers keep the sums exact.
    fine = 1 << 32
    position, ranges = int(rng.integers(blocks * fine)), {}
    for rank in ranks:
        first = position // fine
        position += round(fractions[rank] * blocks * fine)
        ranges[rank] = BlockRange(first % blocks, position // fine - first)
    return dict(sorted(ranges.items()))


def _capped(weights: dict[int, float], budget: float) -> dict[int, float]:
    """Fractions of a model. What one neighbour cannot supply goes to the others."""
    fractions, remaining = {}, math.fsum(weights.values())
    for rank in sorted(weights, key=weights.__getitem__, reverse=True):
        fractions[rank] = min(1.0, budget * weights[rank] / max(remaining, weights[rank]))
        budget, remaining = budget - fractions[rank], remaining - weights[rank]
    return fractions
