"""An exported language model's greedy answers."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from peerfl.config.jobs import HUB, SCHEMA_FILE
from peerfl.config.reading import Reading
from peerfl.data.chat.conversations import Conversation, conversations_in
from peerfl.data.chat.templates import render
from peerfl.data.files.formats import read_table
from peerfl.data.files.formats.lines import TEXT
from peerfl.data.files.schema import Schema
from peerfl.errors import InputError
from peerfl.export.predict import read_manifest
from peerfl.learning.checkpoints import hugging_face
from peerfl.learning.language import load_exported_generator
from peerfl.results.folder import make_directory
from peerfl.support.files import refuse_to_replace, replacing

KEYS = ["row", "prompt", "completion"]


class Generator:
    def __init__(self, folder: Path, most_tokens: int) -> None:
        schema = Schema.load(path) if (path := folder / SCHEMA_FILE).is_file() else None
        if not read_manifest(folder)[0].startswith(HUB) or (schema and schema.target):
            raise InputError(f"{folder} is no language model; apply it with `peerfl predict`")
        self._folder, self._most = str(folder), most_tokens
        self._tokenizer, self._model = load_exported_generator(self._folder)
        # A model that was trained on plain text continues its prompt.
        self._chats = bool(self._tokenizer.chat_template) and not schema

    def encode(self, conversation: Conversation) -> list[int]:
        messages = conversation.messages
        if self._chats:
            text = render(self._tokenizer, conversation, messages)
        else:
            text = "\n\n".join(message["content"] for message in messages)
        ids = self._tokenizer(text, add_special_tokens=not self._chats, verbose=False)["input_ids"]
        if not ids or self._room(ids) < 1:
            raise conversation.refusal(f"the model cannot answer a prompt of {len(ids):,} tokens")
        return list(ids)

    def _room(self, ids: list[int]) -> int:
        limit = getattr(self._model.config.get_text_config(), "max_position_embeddings", None)
        return min(self._most, limit - len(ids)) if limit else self._most

    def answer(self, ids: list[int]) -> str:
        """One prompt at a time, since padding could change its answer."""
        tokens = torch.tensor([ids])
        with hugging_face(self._folder):
            (output,) = self._model.generate(
                input_ids=tokens,
                attention_mask=torch.ones_like(tokens),
                do_sample=False,
                num_beams=1,
                max_new_tokens=self._room(ids),
            ).tolist()
        new = output[1 if self._model.config.is_encoder_decoder else len(ids) :]
        ends = self._model.generation_config.eos_token_id
        if new[-1] in (ends if isinstance(ends, list) else [ends]):
            del new[-1]  # which the tokenizer may not know to be special
        text = str(self._tokenizer.decode(new, skip_special_tokens=True))
        return text.strip() if self._chats else text


def answer(folder: Path, prompt: str, most_tokens: int) -> str:
    generator, text = Generator(folder, most_tokens), prompt.encode(errors="replace").decode()
    conversation = Conversation("--prompt", [{"role": "user", "content": text}])
    return generator.answer(generator.encode(conversation))


def answer_rows(
    folder: Path, file: Path, to: Path, most_tokens: int, force: bool, reading: Reading
) -> int:
    """Writes a line for each of the file's rows, in its order, and returns their count."""
    if to.resolve() == file.resolve():
        raise InputError(f"--to would overwrite the prompts in {file}")
    if not force:
        refuse_to_replace(to, _holds_answers, "choose another --to, or add --force")
    rows, generator = dict(_prompts(file, reading)), Generator(folder, most_tokens)
    encoded = list(map(generator.encode, rows.values()))  # first, to refuse a bad row at once
    make_directory(to.parent)
    with replacing(to) as path, path.open("w", encoding="utf-8") as output:
        for (row, conversation), ids in zip(rows.items(), encoded, strict=True):
            values = row, _as_given(conversation.messages), generator.answer(ids)
            print(json.dumps(dict(zip(KEYS, values, strict=True)), ensure_ascii=False), file=output)
    return len(rows)


def _prompts(file: Path, reading: Reading) -> Iterator[tuple[int, Conversation]]:
    """Without the last answer, if a row has one. Plain texts are prompts too."""
    table = read_table(file, (), reading)
    if table.columns.keys() == {TEXT}:
        table = replace(table, columns={"prompt": replace(table.column(TEXT), name="prompt")})
    for row, each in zip(table.rows.tolist(), conversations_in(table, False), strict=True):
        last = max(i for i, message in enumerate(each.messages) if message["role"] != "assistant")
        yield row, replace(each, messages=each.messages[: last + 1])


def _as_given(messages: Sequence[dict[str, str]]) -> object:
    return messages if messages[1:] else messages[0]["content"]


def _holds_answers(path: Path) -> bool:
    with path.open("rb") as file:
        try:
            return all(list(json.loads(line)) == KEYS for line in file)
        except (ValueError, TypeError, RecursionError):
            return False
