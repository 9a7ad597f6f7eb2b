"""A `DataLoader` over `Samples`, which make a whole batch in one call."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from peerfl.data.samples import Samples

Fetch = Callable[[Samples, np.ndarray], Any]


class BatchedDataset(Dataset[Any]):
    """Gives batches that are already collated, so that arrays cost nothing for each example."""

    def __init__(self, samples: Samples, fetch: Fetch) -> None:
        self.samples, self._fetch = samples, fetch

    def __len__(self) -> int:
        return len(self.samples)

    def __getitems__(self, indices: Sequence[int]) -> Any:
        return self._fetch(self.samples, np.asarray(indices))


def make_loader(samples: Samples, fetch: Fetch, batch_sampler: Iterable[Any]) -> DataLoader[Any]:
    return DataLoader(
        BatchedDataset(samples, fetch),
        batch_sampler=batch_sampler,
        collate_fn=lambda batch: batch,
        # A loader draws a seed for its workers, by default from the generator that dropout uses.
        generator=torch.Generator(),
    )
