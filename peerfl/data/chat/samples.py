"""Conversations as tokens, with labels for the answers alone."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from peerfl.data.chat.conversations import Conversation
from peerfl.data.chat.templates import end_of_turn, render
from peerfl.data.files.examples import IGNORED, check_embedded

MARK = "\ue000"  # stands in for an answer, to show what a template puts around it
# Llama's template would give today's date, and a run must resume alike on any day.
_render = partial(render, date_string="26 Jul 2024")


class Example(NamedTuple):
    tokens: np.ndarray
    labels: np.ndarray
    is_cut: bool


Encoder = Callable[[Conversation], Iterator[Example]]


class CausalEncoder:
    """An answer is what the template adds to the prompt for it, so the template needs no marks.

    Where a template rewrites earlier turns, or has no token to end one, an answer gets an example
    of its own. Each is then learnt after the very text that will come before it in use.
    """

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self._most = tokenizer, tokenizer.model_max_length
        self._ending = "" if end_of_turn(tokenizer) is not None else tokenizer.eos_token or ""

    def __call__(self, conversation: Conversation) -> Iterator[Example]:
        # Every turn takes a token, so any later answer is cut off.
        places = [place for place in conversation.answers if place <= self._most]
        texts: list[str] = []  # the whole, then each of its answers' prompt and end
        for place in reversed(places):
            prompt, through = self._around(conversation, place)
            if texts and not texts[0].startswith(through):
                yield self._example(texts)
                texts = []
            texts += [prompt, through] if texts else [through, prompt, through]
        if texts:
            yield self._example(texts)

    def _around(self, conversation: Conversation, place: int) -> tuple[str, str]:
        """The text up to an answer, and up to its end."""
        text = partial(_render, self._tokenizer, conversation)
        before, answer = conversation.messages[:place], conversation.messages[place]
        prompt, through = text(before, add_generation_prompt=True), text([*before, answer])
        if (content := answer["content"].strip()) and not through.startswith(prompt):
            head, _, tail = text([*before, answer | {"content": MARK}]).rpartition(MARK)
            opening = prompt.removeprefix(head).strip()  # such as <think>
            through = prompt + content.removeprefix(opening).lstrip() + tail
        return prompt, through + self._ending

    def _example(self, texts: list[str]) -> Example:
        whole, *parts = self._tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
        tokens = np.array(whole[: self._most], np.int32)
        labels, marks = np.full_like(tokens, IGNORED), [_in_common(tokens, each) for each in parts]
        for start, end in zip(marks[::2], marks[1::2], strict=True):
            labels[max(1, start) : end] = tokens[max(1, start) : end]
        used = 1 + np.flatnonzero(labels != IGNORED).max(initial=-1)
        return Example(tokens[:used], labels[:used], len(whole) > self._most)


class PairEncoder:
    """For an encoder-decoder: each answer is the target for the conversation before it."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self._most = tokenizer, tokenizer.model_max_length

    def __call__(self, conversation: Conversation) -> Iterator[Example]:
        tokenizer, most = self._tokenizer, self._most
        for place in (each for each in conversation.answers if each <= most):
            before = conversation.messages[:place]
            prompt = _render(tokenizer, conversation, before, add_generation_prompt=True)
            source = tokenizer(prompt, add_special_tokens=False, verbose=False)["input_ids"]
            answer = conversation.messages[place]["content"]
            target = tokenizer(text_target=answer, verbose=False)["input_ids"]
            if target[-1:] != [tokenizer.eos_token_id]:
                target.append(tokenizer.eos_token_id)
            is_cut = max(len(source), len(target)) > most
            # A lone instruction comes first, and a dialogue's last question last.
            source = source[:-1][: most - 1] + source[-1:] if place == 1 else source[-most:]
            yield Example(np.array(source, np.int32), np.array(target[:most], np.int32), is_cut)


class ChatSamples:
    """In the order of their length, so that evaluation pads little."""

    def __init__(
        self,
        tokenizer: Any,
        encode: Encoder,
        conversations: Sequence[Conversation],
        units: np.ndarray | None = None,
    ) -> None:
        """`units` are the conversations' keys, under `--epsilon`."""
        self._padding, found = tokenizer.pad_token_id, []
        self.conversations, self.cut, self.lost, self.unknown = len(conversations), 0, 0, 0
        # GPT-2 ends a text with its unknown token, and needs none.
        unknown = {tokenizer.unk_token_id} - {tokenizer.eos_token_id, tokenizer.bos_token_id}
        for owner, conversation in enumerate(conversations):
            examples = list(encode(conversation))
            kept = [(each, owner) for each in examples if len(each.labels)]
            self.lost += not kept
            self.cut += bool(kept) and any(each.is_cut for each in examples)
            self.unknown += any(unknown & set(each.labels.tolist()) for each in examples)
            found += kept
        found.sort(key=lambda pair: _length(pair[0]))
        self._examples = [example for example, _ in found]
        self.lengths = np.array(list(map(_length, self._examples)), int)
        self.units = None if units is None else units[[owner for _, owner in found]]
        check_embedded(tokenizer, (part for each in self._examples for part in each[:2]))

    def __len__(self) -> int:
        return len(self._examples)

    def batch(self, indices: np.ndarray) -> tuple[dict[str, Tensor], Tensor]:
        examples = [self._examples[i] for i in indices]
        tokens, labels = (
            pad_sequence([torch.from_numpy(part).long() for part in parts], True, IGNORED)
            for parts in zip(*(each[:2] for each in examples), strict=True)
        )
        real = tokens != IGNORED
        inputs = {"input_ids": tokens.where(real, self._padding), "attention_mask": real.long()}
        return inputs, labels


def _in_common(tokens: np.ndarray, beginning: list[int]) -> int:
    """How many first tokens are the same. A text's last may merge with what follows it."""
    count = min(len(tokens), len(beginning))
    return int(np.flatnonzero(tokens[:count] != beginning[:count]).min(initial=count))


def _length(example: Example) -> int:
    return max(len(example.tokens), len(example.labels))
