"""A file of instruction data, and what is said of it before training."""

import json
from collections.abc import Iterator
from functools import cached_property
from itertools import compress
from pathlib import Path

import numpy as np

from peerfl.config import Config
from peerfl.data.chat.conversations import conversations_in
from peerfl.data.files import units
from peerfl.data.files.formats import read_table, within_memory
from peerfl.errors import InputError

MOST_NAMED = 5  # rows


class ChatFile:
    classes = None

    def __init__(self, path: Path, config: Config) -> None:
        table, unit = read_table(path, (), config), config.privacy_unit
        with within_memory(path):
            found = list(conversations_in(table))
        is_answered = np.array([bool(each.answers) for each in found])
        if not is_answered.any():
            raise InputError(f"{path} has no answers to learn")
        self.path, self.conversations = path, list(compress(found, is_answered))
        self.rows, self._unanswered = np.arange(is_answered.sum()), table.rows[~is_answered]
        self._units = units.of_column(table.column(unit))[is_answered] if unit else None

    @cached_property
    def units(self) -> np.ndarray:
        """For each row, the key of its privacy unit."""
        if self._units is not None:
            return self._units
        texts = [json.dumps([each.messages, each.tools]) for each in self.conversations]
        return units.of_rows(len(texts), texts)

    def describe(self) -> Iterator[str]:
        yield f"{self.path.name}: {len(self.rows):,} conversations"
        if count := len(self._unanswered):
            rows = ", ".join(map(str, self._unanswered[:MOST_NAMED])) + ", …" * (count > MOST_NAMED)
            yield f"Warning: left out {count:,} of {self.path.name} without an answer (row {rows})"
