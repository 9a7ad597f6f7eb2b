"""Each node's training and test rows: its part of one file, or a whole file of its own."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, Protocol, TypeVar

import numpy as np

from peerfl.config import Config
from peerfl.config.jobs import for_rank
from peerfl.data import partitions
from peerfl.data.files.encoding import EncodedFile
from peerfl.data.files.examples import TableSamples, TextSamples
from peerfl.data.files.schema import Number
from peerfl.data.files.site import SiteFiles
from peerfl.data.samples import Samples, Shard
from peerfl.data.units import places
from peerfl.errors import InputError
from peerfl.support.randomness import generator

HELD_OUT = 5  # one row in so many


class Examples(Protocol):
    """What splitting needs of a file. `classes` and `units` are indexed by the `rows`."""

    @property
    def rows(self) -> np.ndarray: ...

    @property
    def classes(self) -> np.ndarray | None: ...

    @property
    def units(self) -> np.ndarray: ...


File = TypeVar("File", bound=Examples)


def load_file_shards(files: SiteFiles, ranks: Sequence[int], tokenizer: Any = None) -> list[Shard]:
    samples = partial(_samples, files.config, tokenizer=tokenizer)
    return split_files(files.config, ranks, files.encoded, samples)


def split_files(
    config: Config,
    ranks: Sequence[int],
    read: Callable[[Path], File],
    samples: Callable[[File, np.ndarray], Samples],
) -> list[Shard]:
    """(train, test) for each of `ranks`. A test file that all nodes use is one object."""

    @cache
    def parts(path: Path) -> partitions.Rows:
        file = read(path)
        return [file.rows] * config.nodes if config.file_per_node else _partition(config, file)

    @cache
    def held_out(path: Path) -> Samples:
        file = read(path)
        return samples(file, file.rows)

    def shard(rank: int) -> Shard:
        file = read(path := for_rank(config.dataset, rank))
        rows = generator(config.seed, "hold out", rank).permutation(parts(path)[rank])
        if config.test_data:
            test = held_out(for_rank(config.test_data, rank))
        elif len(rows) < 2:
            raise InputError(
                f"node {rank} has {len(rows)} row of {path}, too few to hold some out; "
                "give --test-data, or more rows"
            )
        else:
            is_test = _held_out(config, file, rows)
            test = samples(file, rows[is_test][: config.max_samples])
            rows = rows[~is_test]
        return samples(file, rows[: config.max_samples]), test

    return [shard(rank) for rank in ranks]


def _samples(config: Config, file: EncodedFile, rows: np.ndarray, tokenizer: Any) -> Samples:
    samples: TableSamples | TextSamples
    if file.features.width and file.targets is not None:
        samples = TableSamples(file.features, file.targets, rows)
    else:
        targets = None if file.targets is None else file.targets[rows]
        samples = TextSamples(tokenizer, [file.texts[row] for row in rows], targets)
    if not len(samples):
        raise InputError(
            f"{file.path} has too few rows, or too little text, to train and test every node"
        )
    if isinstance(file.target, Number):
        samples.target_scaling = file.target.mean, file.target.std
    if config.epsilon:
        samples.units = file.units[rows].repeat(getattr(samples, "parts", 1))
    return samples


def _held_out(config: Config, file: Examples, rows: np.ndarray) -> np.ndarray:
    """A mask of the shuffled rows. If stratified, it has each class's share to within a row."""
    if config.epsilon:
        return places(file.units[rows], config.seed, "test") < 1 / HELD_OUT
    count, mask = max(1, len(rows) // HELD_OUT), np.zeros(len(rows), bool)
    if file.classes is None or not config.stratify:
        mask[:count] = True
        return mask
    by_class = np.argsort(file.classes[rows].astype(np.int16), kind="stable")
    mask[by_class[((np.arange(count) + 0.5) * len(rows) / count).astype(int)]] = True
    return mask


def _partition(config: Config, file: Examples) -> partitions.Rows:
    if config.epsilon:
        owners = (places(file.units, config.seed, "partition") * config.nodes).astype(int)
        return [np.flatnonzero(owners == rank) for rank in range(config.nodes)]
    rng = generator(config.seed, "partition")
    if config.partition in (None, "iid"):
        return partitions.iid(len(file.rows), config.nodes, rng)
    if file.classes is None:
        raise InputError(f"--partition {config.partition} divides classes, and this job has none")
    beta = float(str(config.partition).removeprefix("dirichlet:"))
    return partitions.dirichlet(file.classes, beta, config.nodes, rng)
