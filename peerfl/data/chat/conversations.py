"""Reads a table's rows as conversations, whichever of the usual formats each has."""

import json
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from peerfl.data.files.cells import key
from peerfl.data.files.table import Table
from peerfl.errors import InputError

Message = dict[str, Any]
Row = dict[str, str]
# Each field, under the names that Alpaca, Dolly and ShareGPT have for it too.
FIELDS = {
    "messages": ("messages", "conversations"),
    "prompt": ("prompt", "instruction"),
    "completion": ("completion", "output", "response"),
    "input": ("input",),
    "context": ("context",),
    "history": ("history",),
    "system": ("system",),
    "tools": ("tools",),
}
ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool")}
ROLES |= {"human": "user", "gpt": "assistant"}
FORMATS = "`messages`, `prompt` and `completion`, or `instruction` and `output`"


@dataclass(frozen=True)
class Conversation:
    place: str  # its file and row
    messages: list[Message]
    tools: list[Any] | None = None

    @property
    def answers(self) -> list[int]:
        """The numbers of the turns to learn. An opening greeting answers nothing."""
        return [
            turn
            for turn, message in enumerate(self.messages)
            if turn and message["role"] == "assistant" and message.get("weight") != 0
            if message["content"].strip() or message.get("tool_calls")
        ]

    def refusal(self, reason: object) -> InputError:
        return InputError(f"{self.place}: {reason}")


def columns_of(table: Table) -> set[str]:
    return table.columns.keys() - set(map(key, table.source.reading.ignore))


def are_instructions(columns: Collection[str]) -> bool:
    present = {field for field, names in FIELDS.items() if set(names) & set(columns)}
    return "messages" in present or {"prompt", "completion"} <= present


def conversations_in(table: Table, answered: bool = True) -> Iterator[Conversation]:
    """Unless they must be `answered`, prompts alone will do."""
    columns = columns_of(table)
    if answered and not are_instructions(columns):
        raise InputError(f"{table.path} holds no instruction data; expected {FORMATS}")
    cells = {
        field: [table.column(name).cells() for name in names if name in columns]
        for field, names in FIELDS.items()
    }
    for index, number in enumerate(table.rows.tolist()):
        row = {
            field: next((each[index] for each in found if each[index].strip()), "")
            for field, found in cells.items()
        }
        place = f"{table.path}, row {number}"
        try:
            tools = _listed(row["tools"], "its tools") if row["tools"] else None
            yield Conversation(place, _messages(row, answered), tools or None)
        except ValueError as error:
            raise InputError(f"{place}: {error}") from None


def _messages(row: Row, answered: bool) -> list[Message]:
    if row["messages"]:
        turns = _listed(row["messages"], "its messages")
    elif row["prompt"]:
        prompt = "\n\n".join(filter(None, (row["prompt"], row["context"], row["input"])))
        turns = _history(row["history"] or "[]") + _turns(prompt, "user")
        turns += _turns(row["completion"], "assistant")
    else:
        raise ValueError(f"it has no prompt; expected {FORMATS}")
    messages = [_message(turn, place) for place, turn in enumerate(turns, 1)]
    roles = [message["role"] for message in messages]
    if "user" not in roles:
        raise ValueError("the conversation has no turn of the user")
    if answered and "assistant" not in roles[roles.index("user") :]:
        raise ValueError("the conversation has no answer from the assistant")
    if row["system"] and roles[0] != "system":
        messages.insert(0, {"role": "system", "content": row["system"]})
    return messages


def _listed(cell: str, what: str) -> list[Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(cell), list):
            return value
    raise ValueError(f"{what} are not a list in JSON")


def _history(cell: str) -> list[Any]:
    pairs = _listed(cell, "its earlier turns")
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise ValueError("its history is not a list of [question, answer] pairs")
    roles = ("user", "assistant")
    return [{"role": r, "content": c} for pair in pairs for r, c in zip(roles, pair, strict=True)]


def _turns(cell: str, role: str) -> list[Any]:
    """A prompt or a completion is one turn's text, or a list of messages."""
    with suppress(ValueError):
        turns = _listed(cell, "") if cell.startswith("[") else []
        if turns and all(isinstance(each, dict) and "role" in each for each in turns):
            return turns
    return [{"role": role, "content": cell}]


def _message(turn: Any, place: int) -> Message:
    if not isinstance(turn, dict):
        raise ValueError(f"message {place} is not an object with a role and a content")
    # Parquet gives every message the fields that any has.
    fields = {name.lower(): value for name, value in turn.items() if value is not None}
    role = key(str(fields.pop("from", fields.get("role"))))
    content = fields.pop("value", fields.get("content", "" if "tool_calls" in fields else None))
    if role not in ROLES:
        raise ValueError(f"message {place} needs one of the roles system, user, assistant and tool")
    if isinstance(content, list) and all(isinstance(each, dict) for each in content):
        with suppress(KeyError, TypeError):
            content = "".join(each["text"] for each in content)
    if not isinstance(content, str | int | float):
        raise ValueError(f"message {place} has no text as its content")
    # JSON can hold half an emoji, which no tokenizer takes.
    return fields | {"role": ROLES[role], "content": str(content).encode(errors="replace").decode()}
