"""What training asks of data: a length, and batches by index."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from itertools import chain, islice
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from peerfl.config.datasets import DatasetSpec
from peerfl.data.corpus import Split
from peerfl.errors import InputError, unknown

Batch = tuple[Any, Any]  # (inputs, targets)
TARGET_KEYS = ("labels", "label", "targets", "target", "y")


class Samples(Protocol):
    def __len__(self) -> int: ...

    def batch(self, indices: np.ndarray) -> Batch:
        """Fresh (inputs, targets) on the CPU, which the caller may change."""


Shard = tuple[Samples, Samples]  # a node's (train, test)


class Subset:
    def __init__(self, samples: Samples, indices: np.ndarray) -> None:
        self.samples, self.indices = samples, indices

    def __len__(self) -> int:
        return len(self.indices)

    def batch(self, indices: np.ndarray) -> Batch:
        return self.samples.batch(self.indices[indices])


class Fields(dict[str, Any]):
    """The inputs of examples that are mappings: all their fields but the target."""


def collate(examples: list[Any]) -> Any:
    """torch's collation, but a field that is a list of numbers becomes a row, not many fields."""
    if isinstance(examples[0], Mapping):
        examples = [{key: _as_row(value) for key, value in each.items()} for each in examples]
    return default_collate(examples)


def _as_row(value: Any) -> Any:
    is_row = isinstance(value, list) and value and not isinstance(value[0], str | Tensor)
    return torch.tensor(np.array(value)) if is_row else value


class DatasetSamples:
    """A user's examples. The target is the last of a tuple, or a field of a mapping."""

    def __init__(
        self, dataset: Any, collate: Callable[[list[Any]], Any] = collate, target: str | None = None
    ) -> None:
        self.dataset, self.collate, self.target = dataset, collate, target

    def __len__(self) -> int:
        return len(self.dataset)

    def batch(self, indices: np.ndarray) -> Batch:
        batch = self.collate([self.dataset[i] for i in indices.tolist()])
        if isinstance(batch, Mapping):
            if self.target and self.target not in batch:
                raise InputError(f"--target: {unknown('field', self.target, batch)}")
            inputs = Fields(batch)
            key = self.target or next((key for key in TARGET_KEYS if key in batch), "")
            return inputs, inputs.pop(key, None)
        if not isinstance(batch, list | tuple) or len(batch) < 2:
            raise InputError("an example must be a tuple that ends with its target, or a mapping")
        return (tuple(batch[:-1]) if batch[2:] else batch[0]), batch[-1]


class StreamSamples(DatasetSamples):
    """Data without a length, read in blocks of equal size. At its end it starts again.

    One block is held at a time. A resumed node reads on to the block where it had been.
    """

    def __init__(
        self,
        stream: Iterable[Any],
        block_size: int,
        seeded: Callable[[int], AbstractContextManager[None]],
        **options: Any,
    ) -> None:
        super().__init__([], **options)
        self._examples, self._block_size, self._seeded = _repeated(stream), block_size, seeded
        self._block = -1
        self.advance_to(0)

    def advance_to(self, block: int) -> None:
        while self._block < block:
            self._block += 1
            with self._seeded(self._block):
                self.dataset = list(islice(self._examples, self._block_size))


def _repeated(stream: Iterable[Any]) -> Iterator[Any]:
    while True:
        examples = iter(stream)
        if not (first := list(islice(examples, 1))):
            raise InputError(
                "the training data has run dry; give an IterableDataset, which can start again"
            )
        yield from chain(first, examples)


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
