"""A node's training and test samples, which follow from the settings alone.

Every node works out the whole partition from the seed and keeps its own part, so that nodes
agree without talking.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from peerfl.config.datasets import DATASETS
from peerfl.data import partitions
from peerfl.data.corpus import Split
from peerfl.data.samples import ArraySamples, Samples
from peerfl.data.sources import load_corpus
from peerfl.errors import InputError, unknown
from peerfl.support.randomness import generator


def load_shards(
    dataset: str,
    data_dir: Path | None,
    *,
    partition: str | None,
    nodes: int,
    ranks: Sequence[int],
    seed: int,
    max_samples: int | None,
) -> list[tuple[Samples, Samples]]:
    """(train, test) for each of `ranks`. A test set that all nodes use is one object."""
    if dataset not in DATASETS:
        raise InputError(unknown("dataset", dataset, DATASETS))
    spec = DATASETS[dataset]
    partition = partition or ("natural" if spec.has_users else "iid")
    if partition == "natural" and not spec.has_users:
        raise InputError(
            f"partition natural deals users to nodes, and {dataset} has no users; "
            "choose iid or dirichlet:0.5"
        )
    corpus = load_corpus(dataset, data_dir)
    train, test = corpus.train, corpus.test
    rng = generator(seed, "partition")

    def shard(side: str, split: Split, all_rows: partitions.Rows, rank: int) -> Samples:
        rows = all_rows[rank]
        if max_samples is not None and len(rows) > max_samples:
            rows = generator(seed, f"cap {side}", rank).choice(rows, max_samples, replace=False)
        return ArraySamples(spec, split, rows)

    if partition == "natural":
        trains, tests = partitions.natural(train.users, test.users, nodes, rng)
        return [(shard("train", train, trains, r), shard("test", test, tests, r)) for r in ranks]

    if partition == "iid":
        trains = partitions.iid(len(train), nodes, rng)
    else:
        beta = float(partition.removeprefix("dirichlet:"))
        trains = partitions.dirichlet(train.targets, beta, nodes, rng)
    common_test = ArraySamples(spec, test, np.arange(len(test)))
    return [(shard("train", train, trains, rank), common_test) for rank in ranks]
