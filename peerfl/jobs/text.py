"""A file of text, with a pretrained model and its tokenizer."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from peerfl.data.files.examples import TextSamples
from peerfl.data.files.schema import Schema
from peerfl.data.files.shards import load_file_shards
from peerfl.data.files.table import Table
from peerfl.data.samples import Shard
from peerfl.jobs.base import Digest
from peerfl.jobs.files import FileJob, Predictor
from peerfl.jobs.pretrained import PretrainedJob
from peerfl.learning.checkpoints import load_tokenizer, tokenizer_digest
from peerfl.learning.pretrained import load_exported


class TextJob(PretrainedJob, FileJob):
    def shards(self, ranks: Sequence[int]) -> list[Shard]:
        tokenizer = load_tokenizer(self.base, self.config.max_length)
        return load_file_shards(self.config, self.schema, ranks, tokenizer)

    def digest(self) -> Digest:
        return super().digest()._replace(tokenizer=tokenizer_digest(self.base))

    @staticmethod
    def reads(schema: Schema) -> bool:
        return bool(schema.text)

    @staticmethod
    def predictor(folder: Path, schema: Schema, table: Table, own_model: str | None) -> Predictor:
        texts = table.column(str(schema.text)).cells()
        tokenizer, model = load_exported(str(folder))
        samples = TextSamples(tokenizer, texts, np.zeros(len(texts)))
        return lambda rows: model.batching(lambda x: model(**x), samples.batch(rows)[0])["logits"]
