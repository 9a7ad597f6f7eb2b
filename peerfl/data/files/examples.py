"""Samples made of a table's rows: feature vectors, or tokenised text."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from peerfl.errors import InputError

if TYPE_CHECKING:  # or every node would load pyarrow
    from peerfl.data.files.encoding import Features

IGNORED = -100  # the label of padding, as in torch and transformers
TOKENISED_AT_ONCE = 1024


class TableSamples:
    target_scaling: tuple[float, float] | None = None  # a regression's mean and std
    units: np.ndarray | None = None  # under --epsilon, each sample's key

    def __init__(self, features: "Features", targets: np.ndarray, rows: np.ndarray) -> None:
        self.features, self.targets, self.rows = features, targets, rows

    def __len__(self) -> int:
        return len(self.rows)

    def batch(self, indices: np.ndarray) -> tuple[Tensor, Tensor]:
        rows = self.rows[indices]
        return torch.from_numpy(self.features[rows]), torch.from_numpy(self.targets[rows])


class TextSamples:
    """Texts with a target each, or without targets for a language model.

    A text with a target is cut at the tokenizer's `model_max_length`. A language model loses
    nothing: a long text becomes several samples.
    """

    target_scaling: tuple[float, float] | None = None
    units: np.ndarray | None = None

    def __init__(self, tokenizer: Any, texts: Sequence[str], targets: np.ndarray | None) -> None:
        self.targets, self.padding = targets, tokenizer.pad_token_id
        self.tokens: list[np.ndarray] = []
        self.parts: list[int] = []  # the samples that each text became
        self.segments: list[np.ndarray] = []
        # Most tokenizers put a text in segment 0, which models assume. XLNet's does not.
        has_segments = targets is not None and any(tokenizer("").get("token_type_ids", ()))
        for start in range(0, len(texts), TOKENISED_AT_ONCE):
            some = list(texts[start : start + TOKENISED_AT_ONCE])
            encoded = tokenizer(some, truncation=targets is not None, verbose=False)
            if has_segments:
                self.segments += (np.array(each, np.int8) for each in encoded["token_type_ids"])
            for ids in encoded["input_ids"]:
                parts = _windows(tokenizer, ids) if targets is None else [ids or [self.padding]]
                self.tokens += (own := [np.array(part, np.int32) for part in parts])
                self.parts.append(len(own))
        check_embedded(tokenizer, self.tokens)

    def __len__(self) -> int:
        return len(self.tokens)

    def batch(self, indices: np.ndarray) -> tuple[dict[str, Tensor], Tensor]:
        tokens = [torch.from_numpy(self.tokens[i]).long() for i in indices]
        labels = pad_sequence(tokens, batch_first=True, padding_value=IGNORED)
        real = labels != IGNORED
        inputs = {"input_ids": labels.where(real, self.padding), "attention_mask": real.long()}
        if self.segments:
            segments = [torch.from_numpy(self.segments[i]).long() for i in indices]
            inputs["token_type_ids"] = pad_sequence(segments, batch_first=True)
        return inputs, labels if self.targets is None else torch.from_numpy(self.targets[indices])


def check_embedded(tokenizer: Any, texts: Iterable[np.ndarray]) -> None:
    highest = max((int(each.max()) for each in texts), default=0)
    if highest >= getattr(tokenizer, "embedded", math.inf):
        raise InputError(
            f"a text holds {tokenizer.convert_ids_to_tokens(highest)!r}, a token that the "
            "tokenizer has but the model lacks; remove it, or resize the model's embeddings"
        )


def _windows(tokenizer: Any, ids: list[int]) -> Iterator[list[int]]:
    """They overlap by a token, so that every token after the first is predicted once."""
    if (end := tokenizer.eos_token_id) is not None and ids[-1:] != [end]:
        ids = [*ids, end]
    length = tokenizer.model_max_length
    return (ids[start : start + length] for start in range(0, len(ids) - 1, length - 1))
