"""What a file cannot say about itself. `schema` and `predict` take these settings too."""

import codecs
import csv
from typing import Any, Literal

from pydantic import BaseModel, field_validator

from peerfl.config.scopes import LIST, option


def split_names(names: str | None) -> tuple[str, ...]:
    """A,B,C, with quotes around a name that holds a comma."""
    rows = csv.reader((names or "").splitlines(), skipinitialspace=True)
    return tuple(name.strip() for row in rows for name in row if name.strip())


def join_names(names: Any) -> Any:
    """A list, as YAML and Python give one, in the form that `split_names` reads."""
    if not isinstance(names, list | tuple):
        return names
    return ",".join('"{}"'.format(str(name).replace('"', '""')) for name in names)


class Reading(BaseModel):
    encoding: str | None = option(None, "A text file's encoding, such as cp1252; UTF-8 if unset.")
    columns: str | None = option(None, "The names, as A,B,C, for a file without a header.", LIST)
    ignore: tuple[str, ...] = option((), "A column to leave out; may be repeated.", LIST)
    decimal: Literal["point", "comma"] | None = option(
        None, "The decimal mark, where 1.200 or 1,200 is in doubt."
    )
    date_order: Literal["dmy", "mdy", "ymd"] | None = option(
        None, "The order of day and month, where 03/04/2024 is in doubt."
    )

    @field_validator("columns", mode="before")
    @classmethod
    def _list_of_columns(cls, value: Any) -> Any:
        return join_names(value)

    @field_validator("ignore", mode="before")
    @classmethod
    def _one_or_more(cls, value: Any) -> Any:
        return (value,) if isinstance(value, str) else value

    @field_validator("decimal", "date_order", mode="before")
    @classmethod
    def _any_spelling(cls, value: Any) -> Any:
        return (
            {".": "point", ",": "comma"}.get(value, value.lower()) if type(value) is str else value
        )

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, value: str | None) -> str | None:
        try:
            "".encode(value or "utf-8")
        except LookupError:
            raise ValueError(f"{value!r} is not a known encoding of text") from None
        return value

    @property
    def reads_cells_alone(self) -> bool:
        """Whether no row may bear on how another is read."""
        return False

    @property
    def codec(self) -> str:
        """Python's name for the encoding, under which a byte order mark is no part of the text."""
        name = codecs.lookup(self.encoding or "utf-8").name
        return "utf-8-sig" if name == "utf-8" else name
