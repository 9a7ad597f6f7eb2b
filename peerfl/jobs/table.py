"""A table, with the default MLP or the user's own model."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import nn

from peerfl.data.files import encoding
from peerfl.data.files.schema import Schema
from peerfl.data.files.shards import load_file_shards
from peerfl.data.files.table import Table
from peerfl.data.samples import Shard
from peerfl.jobs.files import FileJob, Predictor
from peerfl.jobs.weights import WEIGHTS, load_weights, read_weights
from peerfl.learning.models import TableMlp
from peerfl.support import plugins


class TableJob(FileJob):
    def named_model(self) -> nn.Module:
        return TableMlp(self.schema)

    def shards(self, ranks: Sequence[int]) -> list[Shard]:
        return load_file_shards(self.config, self.schema, ranks)

    @staticmethod
    def reads(schema: Schema) -> bool:
        return not schema.text

    @staticmethod
    def predictor(folder: Path, schema: Schema, table: Table, own_model: str | None) -> Predictor:
        features = encoding.features(table, schema)
        with plugins.blame(f"--model {own_model}"):
            model: nn.Module = plugins.load(own_model)() if own_model else TableMlp(schema)
            load_weights(model.eval(), read_weights(folder / WEIGHTS), folder / WEIGHTS)
        dtype = next(model.parameters()).dtype
        return lambda rows: model(torch.from_numpy(features[rows]).to(dtype))
