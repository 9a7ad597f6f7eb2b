"""A file of text, with a pretrained model and its tokenizer."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from torch import Tensor

from peerfl.data.files.examples import TextSamples
from peerfl.data.files.fit import Fit
from peerfl.data.files.schema import Schema
from peerfl.data.files.shards import load_file_shards
from peerfl.data.files.table import Table
from peerfl.data.samples import Shard
from peerfl.jobs.base import Digest, Job
from peerfl.jobs.chat import ChatJob, has_instruction_data
from peerfl.jobs.files import FileJob, Predictor
from peerfl.jobs.pretrained import PretrainedJob
from peerfl.learning.checkpoints import load_tokenizer, tokenizer_digest
from peerfl.learning.pretrained import load_exported

BATCH = 32


class TextJob(PretrainedJob, FileJob):
    def for_its_data(self) -> Job:
        return ChatJob(self.config) if has_instruction_data(self.config) else self

    def shards(self, ranks: Sequence[int]) -> list[Shard]:
        tokenizer = load_tokenizer(self.base, self.config.max_length)
        return load_file_shards(self.files, ranks, tokenizer)

    def digest(self) -> Digest:
        return super().digest()._replace(tokenizer=tokenizer_digest(self.base))

    @staticmethod
    def reads(schema: Schema) -> bool:
        return bool(schema.text)

    @staticmethod
    def predictor(folder: Path, schema: Schema, own_model: str | None) -> Predictor:
        tokenizer, model = load_exported(str(folder))

        def forward(table: Table, fit: Fit) -> Iterator[Tensor]:
            texts = table.column(str(schema.text)).cells()
            samples = TextSamples(tokenizer, texts, np.zeros(len(texts)))
            for rows in np.split(np.arange(len(texts)), range(BATCH, len(texts), BATCH)):
                yield model.batching(lambda x: model(**x), samples.batch(rows)[0])["logits"]

        return forward
