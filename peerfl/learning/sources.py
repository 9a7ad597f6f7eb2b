"""Makes a node's model and data from the settings, built in or the user's own."""

from collections.abc import Sequence
from contextlib import suppress

import torch
from safetensors import SafetensorError, safe_open
from torch import nn

from peerfl.config import Config
from peerfl.data import DATASETS, DatasetSpec
from peerfl.data.files.agreement import schema_of
from peerfl.data.files.schema import Number
from peerfl.data.files.shards import load_file_shards
from peerfl.data.samples import Samples
from peerfl.data.shards import load_shards
from peerfl.learning import models, own_code, pretrained
from peerfl.learning.checkpoints import load_tokenizer
from peerfl.learning.flat import FlatModel
from peerfl.learning.seeding import seeded
from peerfl.results.folder import NodeFolder
from peerfl.support import plugins

Shard = tuple[Samples, Samples]


def make_model(config: Config, rank: int) -> nn.Module:
    name = config.model_name
    own_code.import_all(config)
    with seeded(config, "init", rank if config.init == "independent" else 0):
        if config.pretrained:
            return _pretrained(config, config.pretrained)
        if config.reads_files and not plugins.is_reference(name):
            return models.TableMlp(schema_of(config))
        if not plugins.is_reference(name):
            return models.build(name, _spec(config))
        return own_code.make_model(name)


def make_flat(config: Config, module: nn.Module, device: torch.device | str) -> FlatModel:
    return FlatModel(module.to(device), own_storage=True, personal=config.personal)


def _pretrained(config: Config, name: str) -> nn.Module:
    schema = schema_of(config) if config.reads_files else None
    if not (labels := schema.outputs if schema else config.class_names):
        return pretrained.load_language_model(name, config.lora)
    quantity = schema.target if schema and isinstance(schema.target, Number) else None
    return pretrained.load_classifier(
        name, labels, config.lora, quantity, config.reads_files, _stored_names(config)
    )


def _stored_names(config: Config) -> list[str]:
    """Of the tensors that a resumed run with adapters has trained."""
    for node in (
        NodeFolder.all_in(config.out) if config.lora and config.resume and config.out else ()
    ):
        for path in (node.model, *node.checkpoints().values()):
            with suppress(OSError, SafetensorError), safe_open(path, "pt") as file:
                return file.keys()
    return []


def _spec(config: Config) -> DatasetSpec:
    """On the user's own data, a built-in model has the shape that it has on its own dataset."""
    home = {"lstm": "sent140", "celeba": "celeba"}.get(config.model_name, "demo")
    return DATASETS.get(config.dataset, DATASETS[home])


def make_shards(config: Config, ranks: Sequence[int]) -> list[Shard]:
    if config.reads_files:
        name = config.pretrained
        tokenizer = load_tokenizer(name, config.max_length) if name else None
        return load_file_shards(config, schema_of(config), ranks, tokenizer)
    if plugins.is_reference(config.dataset):
        return [own_code.make_shard(config, rank) for rank in ranks]
    return load_shards(
        config.dataset,
        config.data_dir,
        partition=config.partition,
        nodes=config.nodes,
        ranks=ranks,
        seed=config.seed,
        max_samples=config.max_samples,
    )
