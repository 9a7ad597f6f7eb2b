"""Instruction tuning: a pretrained language model learns the answers in conversations."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from peerfl.config import Config
from peerfl.config.jobs import for_rank, kept_schema, kind_of
from peerfl.data.chat.conversations import are_instructions, columns_of
from peerfl.data.chat.file import ChatFile
from peerfl.data.chat.samples import CausalEncoder, ChatSamples, Encoder, PairEncoder
from peerfl.data.chat.templates import end_of_turn, give_template
from peerfl.data.files.formats import read_batches, within_memory
from peerfl.data.files.schema import Schema
from peerfl.data.files.shards import split_files
from peerfl.data.samples import Shard
from peerfl.errors import InputError
from peerfl.jobs.base import Digest
from peerfl.jobs.pretrained import PretrainedJob, stop_at
from peerfl.learning.checkpoints import (
    hugging_face,
    load_settings,
    load_tokenizer,
    tokenizer_digest,
)
from peerfl.learning.language import load_language_model
from peerfl.results.folder import NodeFolder

MAX_LENGTH = 1024  # tokens, unless --max-length or the model says otherwise


def has_instruction_data(config: Config) -> bool:
    """By the columns of the first file here. A run on text has kept a schema by its first round."""
    if config.text or config.target or kept_schema(config) or kind_of(config.dataset) == ".txt":
        return False
    if config.schema and ((schema := Schema.load(config.schema)).text or schema.target):
        return False
    if (
        config.resume
        and config.out
        and any(each.recorded_bytes for each in NodeFolder.all_in(config.out))
    ):
        return True
    ranks = range(config.nodes) if config.rank is None else [config.rank]
    for path in filter(Path.is_file, (for_rank(config.dataset, rank) for rank in ranks)):
        with within_memory(path):
            return are_instructions(columns_of(next(read_batches(path, (), config))))
    return False


class ChatJob(PretrainedJob):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._files: dict[Path, ChatFile] = {}
        self._shards: dict[int, Shard] = {}

    @cached_property
    def _is_encoder_decoder(self) -> bool:
        return bool(load_settings(self.base).is_encoder_decoder)

    @cached_property
    def _tokenizer(self) -> Any:
        tokenizer = load_tokenizer(self.base, self.config.max_length, MAX_LENGTH)
        give_template(tokenizer, self._is_encoder_decoder)
        return tokenizer

    @cached_property
    def _encoder(self) -> Encoder:
        with hugging_face(self.base):
            return (PairEncoder if self._is_encoder_decoder else CausalEncoder)(self._tokenizer)

    def named_model(self) -> nn.Module:
        if self._is_encoder_decoder and self.config.loss not in ("auto", "cross-entropy"):
            raise InputError("an encoder-decoder trains on its own loss, so --loss does not apply")
        return load_language_model(self.base, self.config.lora, self.config.precision, answers=True)

    def shards(self, ranks: Sequence[int]) -> list[Shard]:
        new = [rank for rank in ranks if rank not in self._shards]
        self._shards |= zip(
            new, split_files(self.config, new, self._file, self._samples), strict=True
        )
        return [self._shards[rank] for rank in ranks]

    def _file(self, path: Path) -> ChatFile:
        if path not in self._files:
            self._files[path] = ChatFile(path, self.config)
        return self._files[path]

    def _samples(self, file: ChatFile, rows: np.ndarray) -> ChatSamples:
        units = file.units[rows] if self.config.epsilon else None
        conversations = [file.conversations[row] for row in rows]
        samples = ChatSamples(self._tokenizer, self._encoder, conversations, units)
        if not len(samples):
            most = self._tokenizer.model_max_length
            raise InputError(
                f"{file.path}: no answer begins within {most:,} tokens; raise --max-length"
                if samples.lost
                else f"{file.path} has too few conversations to train and test every node"
            )
        return samples

    def describe(self, ranks: Sequence[int], in_full: bool = False) -> list[str]:
        config, most = self.config, self._tokenizer.model_max_length
        names = list(map(str, filter(None, (config.dataset, config.test_data))))
        paths = dict.fromkeys(for_rank(name, rank) for rank in ranks for name in names)
        lines = [line for path in paths for line in self._file(path).describe()]
        for rank, shard in zip(ranks, self.shards(ranks), strict=True):
            parts: Any = shard
            counts = [(p.conversations, p.cut, p.lost, p.unknown) for p in parts]
            total, cut, lost, unknown = np.sum(counts, axis=0)
            start = f"Warning: of node {rank}'s {total:,} conversations,"
            if cut or lost:
                lines.append(
                    f"{start} {cut:,} are cut at {most:,} tokens (--max-length), "
                    f"and {lost:,} more lose their whole answer"
                )
            if unknown:
                lines.append(f"{start} {unknown:,} have answers with signs that the model lacks")
        return lines

    def digest(self) -> Digest:
        tokenizer = tokenizer_digest(self.base), self._tokenizer.chat_template
        return super().digest()._replace(tokenizer=tokenizer)

    def export_preprocessing(self, model: Any, folder: Path) -> None:
        tokenizer = self._tokenizer
        stop_at(model, tokenizer.eos_token_id)
        if not self._is_encoder_decoder:
            stop_at(model, end_of_turn(tokenizer))
        tokenizer.save_pretrained(folder)

    def exports_base(self, model: Any) -> bool:
        """transformers would take the generation settings from the base, which may not stop."""
        return True
