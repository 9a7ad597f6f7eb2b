"""What training asks of data: a length, and batches by index."""

from typing import Any, Protocol

import numpy as np
from torch import Tensor
from torch.utils.data import default_collate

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
