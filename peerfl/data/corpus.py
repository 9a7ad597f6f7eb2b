"""The shapes that data takes between its files and a node: Source, then Chunks, then a Corpus."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

SIDES = ("train", "test")


@dataclass(frozen=True)
class Chunk:
    """Checked samples on their way into the cache, few enough to hold in memory."""

    side: str
    inputs: np.ndarray
    targets: np.ndarray
    users: Sequence[str]  # one name a sample, or empty where the data has no users
    done: float  # the share of the source that has been read, for the progress bar


@dataclass(frozen=True)
class Source:
    """Raw data that has been found but not yet parsed."""

    location: Path
    files: Sequence[Path]  # all whose change makes a cache stale
    read: Callable[[], Iterator[Chunk]]


@dataclass(frozen=True)
class Split:
    inputs: np.ndarray  # uint8 pixels or uint16 tokens
    targets: np.ndarray
    users: np.ndarray  # one number a sample, the same on both sides, or empty

    def __len__(self) -> int:
        return len(self.targets)


@dataclass(frozen=True)
class Corpus:
    train: Split
    test: Split
