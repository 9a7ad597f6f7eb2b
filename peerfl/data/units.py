"""Whose each sample is, for `--epsilon`, as a key that the samples of one unit share.

A key follows from the unit's own content. So adding or removing a unit moves no other to another
node or across a split, as it would under a seeded shuffle.
"""

import hashlib
from collections.abc import Iterable

import numpy as np

from peerfl.support.randomness import derive


def hashed(contents: Iterable[bytes]) -> np.ndarray:
    digests = (hashlib.blake2b(each, digest_size=8).digest() for each in contents)
    return np.frombuffer(b"".join(digests), "<u8")


def mixed(keys: np.ndarray, values: np.ndarray | int) -> np.ndarray:
    """Keys that depend on these values too, by the finaliser of SplitMix64."""
    keys = (keys ^ np.asarray(values).astype(np.uint64)) + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        keys = (keys ^ (keys >> np.uint64(shift))) * np.uint64(factor)
    return np.asarray(keys ^ (keys >> np.uint64(31)))


def each_its_own(keys: np.ndarray) -> np.ndarray:
    """Equal rows become different units, by their number among their equals."""
    order = np.argsort(keys, kind="stable")
    repeats = np.empty(len(keys), np.int64)
    repeats[order] = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    return mixed(keys, repeats)


def places(keys: np.ndarray, seed: int, purpose: str) -> np.ndarray:
    """For each key a number in [0, 1), by which to split. Purposes are independent."""
    return np.asarray((mixed(keys, derive(seed, purpose) % 2**63) >> np.uint64(11)) / 2**53)


class Units:
    """Some samples, grouped by their keys."""

    def __init__(self, keys: np.ndarray, chosen: np.ndarray | None = None) -> None:
        """`chosen` masks the samples to take."""
        indices = np.arange(len(keys)) if chosen is None else np.flatnonzero(chosen)
        self._samples = indices[np.argsort(keys[indices], kind="stable")]
        _, self._starts, self._sizes = np.unique(
            keys[self._samples], return_index=True, return_counts=True
        )

    def __len__(self) -> int:
        return len(self._starts)

    def draw(self, rng: np.random.Generator, rate: float = 1.0) -> np.ndarray:
        """Poisson sampling: each unit with this probability, and one of its samples at random."""
        units = rng.choice(len(self), rng.binomial(len(self), rate), replace=False)
        return np.asarray(self._samples[self._starts[units] + rng.integers(self._sizes[units])])
