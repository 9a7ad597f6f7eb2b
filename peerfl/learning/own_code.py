"""A model and data from the user's own functions."""

import logging
import math
from collections.abc import Iterable, Sized
from functools import partial
from itertools import islice
from typing import Any

from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset

from peerfl.config import Config
from peerfl.data.samples import DatasetSamples, Samples, StreamSamples
from peerfl.errors import InputError
from peerfl.learning.seeding import seeded
from peerfl.support import plugins
from peerfl.support.randomness import generator

log = logging.getLogger("peerfl")
STREAM_BLOCK = 512  # examples of a training stream that are held, and shuffled, at a time
STREAM_TEST = 10_000  # examples of a test stream that are read


def import_all(config: Config) -> None:
    """Seeded, so that what a file draws at import is the same on every node."""
    for reference in config.own_code.values():
        with seeded(config, "init", 0):
            plugins.load(reference)


def make_model(reference: str) -> nn.Module:
    factory = plugins.load(reference)
    with plugins.blame(f"--model {reference}"):
        module = factory if isinstance(factory, nn.Module) else factory()
    if not isinstance(module, nn.Module):
        raise InputError(
            f"--model {reference} must return an nn.Module, not {type(module).__name__}"
        )
    return module


def reuses_objects(config: Config) -> bool:
    """Whether two of the user's models share a layer or a tensor, which two processes would not."""
    if not (reference := config.own_code.get("model")):
        return False
    import_all(config)
    with seeded(config, "init", 0):
        models = [make_model(reference) for _ in range(2)]
    first, second = (
        {id(each) for each in (*m.modules(), *m.parameters(), *m.buffers())} for m in models
    )
    return not first.isdisjoint(second)


def make_shard(config: Config, rank: int) -> tuple[Samples, Samples]:
    import_all(config)
    factory, what = plugins.load(config.dataset), f"--dataset {config.dataset}"
    with seeded(config, "data"), plugins.blame(what):
        pair: Any = factory(rank, config.nodes)
        is_pair = isinstance(pair, tuple | list) and len(pair) == 2
        if not is_pair or not all(isinstance(part, Sized | Iterable) for part in pair):
            raise InputError(f"{what} must return (train, test), two Datasets")
        if any(isinstance(part, DataLoader) for part in pair):
            raise InputError(f"{what} must return Datasets, not DataLoaders; see --collate")
        train, test = pair
        if _is_stream(train) and config.max_samples:
            train = list(islice(train, config.max_samples))
        if _is_stream(test):
            test = list(islice(test, STREAM_TEST))
            if len(test) == STREAM_TEST:
                log.warning(f"node {rank} tests on its stream's first {STREAM_TEST:,} examples")
    options: dict[str, Any] = {"target": config.target}
    if config.collate:
        options["collate"] = plugins.load(config.collate)
    if not len(test) or not (_is_stream(train) or len(train)):
        raise InputError(f"{what} gave node {rank} no {'training' if len(test) else 'test'} data")
    if _is_stream(train):
        with plugins.blame(what):
            return _stream(config, rank, train, options), DatasetSamples(test, **options)
    if config.max_samples and len(train) > config.max_samples:
        order = generator(config.seed, "cap", rank).permutation(len(train))
        train = Subset(train, order[: config.max_samples].tolist())
    return DatasetSamples(train, **options), DatasetSamples(test, **options)


def _is_stream(data: Any) -> bool:
    """An IterableDataset may state a length. Unless it can be indexed too, that is of no use."""
    only_iterates = (
        isinstance(data, IterableDataset) and type(data).__getitem__ is Dataset.__getitem__
    )
    return only_iterates or not isinstance(data, Sized)


def _stream(config: Config, rank: int, data: Iterable[Any], options: dict[str, Any]) -> Samples:
    if config.counts_epochs:
        raise InputError("data without a length has no epochs; give --local-steps")
    if config.weigh == "samples":
        raise InputError("--weigh samples needs data with a length")
    block = math.ceil(STREAM_BLOCK / config.step_size) * config.step_size
    return StreamSamples(data, block, partial(seeded, config, "stream", rank), **options)
