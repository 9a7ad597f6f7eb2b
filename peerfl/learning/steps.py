"""Divides samples into the optimizer's steps, and a step into passes through the model."""

import numpy as np

from peerfl.data.samples import Samples, Subset

POOL = 16  # steps whose samples are sorted by length together; more would make all epochs alike
# Padding included. A pass of this size keeps the device busy, and a larger one only takes memory.
TOKENS_IN_A_PASS = {"cpu": 1024, "cuda": 8192}


def lengths_of(data: Samples) -> np.ndarray | None:
    """Each sample's tokens, if they are to be batched by length."""
    if isinstance(data, Subset):
        return None if (lengths := lengths_of(data.samples)) is None else lengths[data.indices]
    return getattr(data, "lengths", None)


def cuts(count: int, size: int) -> range:
    """BatchNorm cannot train on one sample, so a last one joins the batch before it."""
    return range(size, count - (size > 1), size)


def epoch(
    count: int, size: int, rng: np.random.Generator, lengths: np.ndarray | None
) -> list[np.ndarray]:
    order = rng.permutation(count) if count > 1 else np.zeros(2, dtype=int)
    if lengths is None:
        return np.split(order, cuts(count, size))
    pools = np.arange(len(order)) // (POOL * size)
    steps = np.split(order[np.lexsort((lengths[order], pools))], cuts(count, size))
    return [steps[i] for i in rng.permutation(len(steps))]


def by_tokens(indices: np.ndarray, size: int, lengths: np.ndarray, device: str) -> list[np.ndarray]:
    """Passes of at most `size` samples of like length."""
    rest, passes = indices[np.argsort(-lengths[indices], kind="stable")], []
    while len(rest):
        fitting = min(size, max(1, TOKENS_IN_A_PASS[device] // lengths[rest[0]]))
        passes.append(rest[:fitting])
        rest = rest[fitting:]
    return passes
