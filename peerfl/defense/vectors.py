"""Lengths and distances of long vectors, with no full-size temporary."""

import math

import torch
from torch import Tensor

CHUNK = 1 << 16  # three of these fit in a core's cache


def norm(vector: Tensor) -> float:
    return math.sqrt(torch.dot(vector, vector))


def distance(a: Tensor, b: Tensor) -> float:
    """‖a − b‖, which is finite only if every coordinate is."""
    if a.is_cuda or len(a) <= CHUNK:
        return norm(a - b)
    scratch, total = a.new_empty(CHUNK), 0.0
    for x, y in zip(a.split(CHUNK), b.split(CHUNK), strict=True):
        difference = torch.sub(x, y, out=scratch) if x.numel() == CHUNK else x - y
        total += difference.dot(difference).item()
    return math.sqrt(total)


def distances(own: Tensor, others: dict[int, Tensor]) -> dict[int, float]:
    """The distance to each of many short vectors, in one pass."""
    if not others:
        return {}
    lengths = torch.stack(list(others.values())).sub_(own).norm(dim=1)
    return dict(zip(others, lengths.tolist(), strict=True))


def with_length(direction: Tensor, length: float) -> Tensor:
    current = norm(direction)
    return direction * (length / current if 0 < current < math.inf else 0.0)
