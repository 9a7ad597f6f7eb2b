"""What training asks of data: a length, and batches by index."""

from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from peerfl.data import DatasetSpec
from peerfl.data.corpus import Split

Batch = tuple[Any, Tensor]


class Samples(Protocol):
    def __len__(self) -> int: ...

    def batch(self, indices: np.ndarray) -> Batch:
        """Fresh (inputs, targets) on the CPU, which the caller may change."""


class DatasetSamples:
    """A user's torch Dataset of (input, target) pairs."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def batch(self, indices: np.ndarray) -> Batch:
        inputs, targets = default_collate([self.dataset[i] for i in indices.tolist()])
        return inputs, targets


class ArraySamples:
    """Some rows of a built-in dataset. All nodes share its arrays, and copy only a batch."""

    def __init__(self, spec: DatasetSpec, split: Split, rows: np.ndarray) -> None:
        self.spec = spec
        self.split = split
        self.rows = rows

    def __len__(self) -> int:
        return len(self.rows)

    def batch(self, indices: np.ndarray) -> Batch:
        rows = self.rows[indices]
        stored = self.split.inputs.take(rows, axis=0)
        inputs = stored.astype(np.int64) if self.spec.is_text else standardise(self.spec, stored)
        return torch.from_numpy(inputs), torch.from_numpy(self.split.targets[rows])


def standardise(spec: DatasetSpec, pixels: np.ndarray) -> np.ndarray:
    """Bytes, with 255 for white, as the floats that a model sees."""
    values = pixels.astype(np.float32)
    values -= 255 * spec.mean
    values *= 1 / (255 * spec.std)
    return values
