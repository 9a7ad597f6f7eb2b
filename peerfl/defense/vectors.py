"""Lengths, distances and sums of long vectors, with no full-size temporary."""

import math
from collections.abc import Iterable
from typing import cast

import numkong
import numpy as np
import torch
from torch import Tensor

FLOAT32_MAX = torch.finfo(torch.float32).max
CHUNK = 1 << 20  # a float32 sum of many more numbers loses digits


def _sum_of_squares(parts: Iterable[Tensor]) -> Tensor:
    """It stays on the parts' device, since each read of a GPU waits for all its work."""
    return torch.stack([torch.dot(part, part) for part in parts]).sum()


def _differences(a: Tensor, b: Tensor) -> Iterable[Tensor]:
    return map(torch.sub, a.split(CHUNK), b.split(CHUNK))


def norm(vector: Tensor) -> float:
    return math.sqrt(_sum_of_squares(vector.split(CHUNK)))


def distance(a: Tensor, b: Tensor) -> float:
    """‖a − b‖, which is finite only if every coordinate is, and its square fits in a float32."""
    if not a.is_cpu:
        return math.sqrt(_sum_of_squares(_differences(a, b)))
    # One pass at memory speed, where torch needs a subtraction and then a product.
    x, y = a.contiguous().numpy(force=True), b.contiguous().numpy(force=True)
    squared = cast(float, numkong.sqeuclidean(x, y))
    return math.sqrt(squared) if squared <= FLOAT32_MAX else math.inf


def if_near(own: Tensor, other: Tensor, factor: float) -> Tensor:
    """`other` if it is within `factor` times ‖own‖ of `own`, or else `own`. A GPU is not read."""
    if own.is_cpu:
        return other if distance(own, other) <= factor * norm(own) else own
    radius = factor * _sum_of_squares(own.split(CHUNK)).sqrt()
    return other.where(_sum_of_squares(_differences(own, other)).sqrt() <= radius, own)


def blend(into: Tensor, weight: float, other: Tensor, other_weight: float) -> None:
    """Makes `into` the weighted sum of itself and `other`, on a CPU in one pass."""
    if into.is_cpu:
        ours, theirs = into.numpy(), other.to(into).contiguous().numpy(force=True)
        numkong.blend(ours, theirs, alpha=weight, beta=other_weight, out=ours)
    else:
        into.mul_(weight).add_(other, alpha=other_weight)


def distances(own: Tensor, others: dict[int, Tensor]) -> dict[int, float]:
    """The distance to each of many short vectors, in one pass."""
    if not others:
        return {}
    lengths = torch.stack(list(others.values())).sub_(own).norm(dim=1)
    return dict(zip(others, lengths.tolist(), strict=True))


def with_length(direction: Tensor, length: float) -> Tensor:
    current = norm(direction)
    return direction * (length / current if 0 < current < math.inf else 0.0)


def mean_of(vectors: list[Tensor]) -> Tensor:
    total = vectors[0].clone()
    for vector in vectors[1:]:
        total += vector
    return total.div_(len(vectors))


def weighted_median(pairs: list[tuple[float, float]]) -> float:
    """The lower one, of (value, weight) pairs. Where none has a weight, all count alike."""
    values, weights = np.array(pairs or [(0.0, 1.0)]).T
    weights = weights if weights.any() else np.ones_like(weights)
    order = values.argsort()
    below = weights[order].cumsum()
    return float(values[order][below.searchsorted(below[-1] / 2)])
