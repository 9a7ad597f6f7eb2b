"""Each node's training and test rows: its part of one file, or a whole file of its own."""

from collections.abc import Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from peerfl.config import Config
from peerfl.config.jobs import for_rank
from peerfl.data import partitions
from peerfl.data.files import encoding
from peerfl.data.files.checks import check_not_nested
from peerfl.data.files.examples import TableSamples, TextSamples
from peerfl.data.files.schema import Number, Schema
from peerfl.data.files.table import read_table
from peerfl.data.samples import Samples
from peerfl.errors import InputError
from peerfl.support.randomness import generator

HELD_OUT = 5  # one row in so many


class _File:
    """A file whose every cell has been checked against the schema."""

    def __init__(self, path: Path, schema: Schema, tokenizer: Any, resumed: bool) -> None:
        self.path, self.target, self.tokenizer = path, schema.target, tokenizer
        table = read_table(path, [*([self.target.name] if self.target else []), *schema.inputs])
        if schema.text and not resumed:  # a run that has started may finish
            check_not_nested(table, table.column(schema.text))
        self.rows = np.arange(len(table))
        self.targets = encoding.targets(table, self.target) if self.target else None
        self.texts = table.column(schema.text).cells() if schema.text else []
        self.features = None if schema.text else encoding.features(table, schema)

    def samples(self, rows: np.ndarray) -> Samples:
        samples: TableSamples | TextSamples
        if self.features and self.targets is not None:
            samples = TableSamples(self.features, self.targets, rows)
        else:
            targets = None if self.targets is None else self.targets[rows]
            samples = TextSamples(self.tokenizer, [self.texts[row] for row in rows], targets)
        if not len(samples):
            raise InputError(f"{self.path} has too little text to train and test every node")
        if isinstance(self.target, Number):
            samples.target_scaling = self.target.mean, self.target.std
        return samples


def load_file_shards(
    config: Config, schema: Schema, ranks: Sequence[int], tokenizer: Any = None
) -> list[tuple[Samples, Samples]]:
    """(train, test) for each of `ranks`. A test file that all nodes use is one object."""

    @lru_cache(maxsize=1)
    def parts(path: Path) -> tuple[_File, partitions.Rows]:
        file = _File(path, schema, tokenizer, config.resume)
        whole = [file.rows] * config.nodes
        return file, whole if config.file_per_node else _partition(config, schema, file)

    @cache
    def held_out(path: Path) -> Samples:
        file = _File(path, schema, tokenizer, config.resume)
        return file.samples(file.rows)

    def shard(rank: int) -> tuple[Samples, Samples]:
        file, all_rows = parts(for_rank(config.dataset, rank))
        rows = generator(config.seed, "hold out", rank).permutation(all_rows[rank])
        if config.test_data:
            test = held_out(for_rank(config.test_data, rank))
        elif len(rows) < 2:
            raise InputError(
                f"node {rank} has one row of {file.path}, too few to hold some out; "
                "give --test-data, or more rows"
            )
        else:
            tested, rows = np.split(rows, [max(1, len(rows) // HELD_OUT)])
            test = file.samples(tested[: config.max_samples])
        return file.samples(rows[: config.max_samples]), test

    return [shard(rank) for rank in ranks]


def _partition(config: Config, schema: Schema, file: _File) -> partitions.Rows:
    rng = generator(config.seed, "partition")
    if config.partition in (None, "iid"):
        return partitions.iid(len(file.rows), config.nodes, rng)
    if file.targets is None or not schema.classes:
        raise InputError(f"--partition {config.partition} divides classes, and this job has none")
    beta = float(str(config.partition).removeprefix("dirichlet:"))
    return partitions.dirichlet(file.targets, beta, config.nodes, rng)
