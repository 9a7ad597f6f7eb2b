"""A table, with the default MLP or the user's own model."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from peerfl.data.files import encoding
from peerfl.data.files.fit import Fit
from peerfl.data.files.schema import Schema
from peerfl.data.files.shards import load_file_shards
from peerfl.data.files.table import Table
from peerfl.data.samples import Shard
from peerfl.jobs.files import FileJob, Predictor
from peerfl.jobs.weights import WEIGHTS, load_weights, read_weights
from peerfl.learning.models import TableMlp
from peerfl.support import plugins

BATCH, INPUTS_AT_ONCE = 2048, 1 << 22
OWN_BATCH = 32  # since nothing is known of the memory that a user's model takes


class TableJob(FileJob):
    def named_model(self) -> nn.Module:
        return TableMlp(self.schema)

    def shards(self, ranks: Sequence[int]) -> list[Shard]:
        return load_file_shards(self.files, ranks)

    @staticmethod
    def reads(schema: Schema) -> bool:
        return not schema.text

    @staticmethod
    def predictor(folder: Path, schema: Schema, own_model: str | None) -> Predictor:
        with plugins.blame(f"--model {own_model}"):
            model: nn.Module = plugins.load(own_model)() if own_model else TableMlp(schema)
            load_weights(model.eval(), read_weights(folder / WEIGHTS), folder / WEIGHTS)
        dtype = next(model.parameters()).dtype
        size = OWN_BATCH if own_model else max(1, min(BATCH, INPUTS_AT_ONCE // schema.width))

        def forward(table: Table, fit: Fit) -> Iterator[Tensor]:
            features = encoding.features(table, schema, fit)
            for rows in np.split(np.arange(len(table)), range(size, len(table), size)):
                yield model(torch.from_numpy(features[rows]).to(dtype)).reshape(len(rows), -1)

        return forward
