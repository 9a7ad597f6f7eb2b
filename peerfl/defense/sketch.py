"""A Count Sketch that runs near memory speed, in two stages.

1. The vector is read as rows of 64 and cut into blocks of m rows. Each row gets a random sign,
   each block a random rotation, and the blocks are summed into m bags. Two rows share a bag with
   probability at most 1/m, and memory is read in a few sequential streams.
2. An ordinary Count Sketch takes those 64·m numbers to k.

Each coordinate lands in one bucket with one sign, so the sketch is linear, and its squared norm
is unbiased with relative variance at most 2/k + 2/m.
"""

import hashlib
import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

WIDTH = 64
MIN_BAGS = 4096
STREAMS = 13  # blocks summed at once: the processor prefetches only so many streams
FALSE_ALARM_RATE = 1e-6


class _Pass(NamedTuple):
    """Some blocks' rows in the order of their bags."""

    rows: Tensor
    offsets: Tensor
    signs: Tensor


class _Tables(NamedTuple):
    passes: list[_Pass]
    slots: Tensor  # bucket, plus `size` where the sign is negative


class CountSketch:
    """`CountSketch(dim, size, seed)(vector)` maps `dim` numbers to `size`, on any device."""

    def __init__(self, dim: int, size: int = 1000, seed: int = 42) -> None:
        if dim < 1 or size < 1:
            raise ValueError(f"dim and size must be at least 1, not {dim} and {size}")
        self.dim, self.size, self.seed = dim, size, seed
        self.bags = max(MIN_BAGS, 4 * size)
        self._rows = dim // WIDTH if dim > WIDTH * self.bags else 0
        self._tables: dict[torch.device, _Tables] = {}

    def __call__(self, vector: Tensor) -> Tensor:
        if vector.shape != (self.dim,):
            raise ValueError(f"expected a vector of {self.dim}, not shape {tuple(vector.shape)}")
        vector = vector.detach().to(torch.promote_types(vector.dtype, torch.float32)).contiguous()
        passes, slots = self._tables_on(vector.device)
        matrix = vector[: self._rows * WIDTH].view(-1, WIDTH)
        bags = None
        for rows, offsets, signs in passes:
            weights = signs.to(vector.dtype)
            part = embedding_bag(rows, matrix, offsets, mode="sum", per_sample_weights=weights)
            bags = part if bags is None else bags.add_(part)
        rest = vector[self._rows * WIDTH :]
        sums = vector.new_zeros(2 * self.size).scatter_add_(0, slots[: len(rest)], rest)
        if bags is not None:
            sums.scatter_add_(0, slots[len(rest) :], bags.view(-1))
        return sums[: self.size] - sums[self.size :]

    @property
    def variance(self) -> float:
        """Bound on the relative variance of a sketch's squared norm."""
        if self.dim <= self.size:
            return 0.0
        return 2 / self.size + (2 / self.bags if self._rows else 0)

    def epsilon(self, rate: float = FALSE_ALARM_RATE) -> float:
        """The relative error that either of two squared norms exceeds at most at this rate.

        This is the chi-squared tail bound of Laurent and Massart. It describes vectors whose mass
        is spread over many coordinates, as models and their differences are.
        """
        spread = math.log(2 / rate) * self.variance / 2
        return 2 * math.sqrt(spread) + 2 * spread

    def stretch(self, rate: float = FALSE_ALARM_RATE) -> float:
        """γ_eff / γ: how far beyond the radius a model may lie although its true sketch passed."""
        epsilon = self.epsilon(rate)
        return math.sqrt((1 + epsilon) / (1 - epsilon)) if epsilon < 1 else math.inf

    @property
    def table_bytes(self) -> int:
        passes, slots = self._tables_on(torch.device("cpu"))
        return slots.nbytes + sum(table.nbytes for each in passes for table in each)

    def hashes(self) -> tuple[Tensor, Tensor]:
        """Every coordinate's bucket and sign: the same map, spelt out in full."""
        bags, row_signs = self._draw_rows()
        slots, rest = self._draw_slots(), self.dim - self._rows * WIDTH
        bagged = slots[rest:].reshape(-1, WIDTH)[bags].ravel()
        slots = np.concatenate([bagged, slots[:rest]])
        signs = np.where(slots < self.size, np.float32(1), np.float32(-1))
        signs[: len(bagged)] *= row_signs.repeat(WIDTH)
        return torch.from_numpy(slots % self.size), torch.from_numpy(signs)

    def _tables_on(self, device: torch.device) -> _Tables:
        if device not in self._tables:
            passes = self._passes_on(device) if self._rows else []
            self._tables[device] = _Tables(passes, torch.from_numpy(self._draw_slots()).to(device))
        return self._tables[device]

    def _passes_on(self, device: torch.device) -> list[_Pass]:
        """Each table moves whole and is split there, since every copy waits for a GPU."""
        (bags, signs), length = self._draw_rows(), STREAMS * self.bags
        rows, offsets = np.empty(self._rows, "i4"), []
        for first in range(0, self._rows, length):
            span = slice(first, first + length)
            order = bags[span].argsort(kind="stable")
            rows[span], signs[span] = order + first, signs[span][order]
            offsets.append(bags[span][order].searchsorted(np.arange(self.bags)))
        tables = (rows, length), (np.concatenate(offsets, dtype="i4"), self.bags), (signs, length)
        parts = (torch.from_numpy(table).to(device).split(size) for table, size in tables)
        return [_Pass(*each) for each in zip(*parts, strict=True)]

    def _draw_rows(self) -> tuple[np.ndarray, np.ndarray]:
        rows = np.arange(self._rows)
        rotations = self._draw("rotations", self._rows // self.bags + 1, self.bags)
        signs = 1 - 2 * self._draw("signs", self._rows, 2)
        return (rows + rotations[rows // self.bags]) % self.bags, signs.astype(np.float32)

    def _draw_slots(self) -> np.ndarray:
        if self.dim <= self.size:
            return np.arange(self.dim)  # room for everything, so lose nothing
        count = self.dim % WIDTH + WIDTH * self.bags if self._rows else self.dim
        return self._draw("slots", count, 2 * self.size)

    def _draw(self, purpose: str, count: int, below: int) -> np.ndarray:
        # SHAKE's output is fixed by a standard, which no library's generator is.
        stream = hashlib.shake_128(f"{purpose}/{self.seed}".encode()).digest(8 * count)
        return (np.frombuffer(stream, "<u8") % np.uint64(below)).astype(np.int64)


@lru_cache(maxsize=2)
def shared_sketch(dim: int, size: int, seed: int) -> CountSketch:
    """One set of tables for all the nodes of a simulation."""
    return CountSketch(dim, size, seed)
