"""What sites must agree on to train one model on their own tables, and its JSON file."""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from peerfl.config.migrations import FORMAT
from peerfl.data.files.cells import identity, key
from peerfl.errors import InputError
from peerfl.support.files import read_text, write_atomically

MAX_CATEGORIES = 100  # the commonest are listed, and the rest are hashed
# For the values that are not listed. Primes, since the CRCs of like names differ in few bits.
BUCKETS = (16, 61, 251, 1021, 2039)
# The mean and deviation of a column that shows none of its own. For dates, 2020 and ten years.
UNSCALED = {"number": (0.0, 1.0), "date": (18262.0, 3652.0)}
NOTATION = {"decimal", "order"}
IDENTIFIER, ASKED = "an identifier", "by --ignore"  # reasons for ignoring a column


class _Strict(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True
    )


class Number(_Strict):
    """A date counts in days since 1970."""

    name: str
    kind: Literal["number", "date"] = "number"
    mean: float
    std: float = Field(gt=0)
    # How the file that it was made from wrote them. Another site's may differ.
    decimal: Literal["comma"] | None = Field(default=None, exclude_if=lambda mark: not mark)
    order: Literal["dmy", "mdy", "ymd"] | None = Field(
        default=None, exclude_if=lambda order: not order
    )

    @property
    def is_scaled(self) -> bool:
        return (self.mean, self.std) != UNSCALED[self.kind]

    @property
    def width(self) -> int:
        """The scaled value, and a mark for a missing one."""
        return 2


class Category(_Strict):
    name: str
    kind: Literal["category"] = "category"
    categories: tuple[str, ...] = ()
    buckets: int = Field(default=16, ge=1, le=4096)

    @model_validator(mode="after")
    def _distinct(self) -> Self:
        _check_distinct("category", self.categories, identity)
        return self

    @property
    def width(self) -> int:
        """A missing value, the listed categories, and the buckets that others are hashed into."""
        return 1 + len(self.categories) + self.buckets


class Ignored(_Strict):
    # Changing a column's kind is enough to ignore it: its other keys may stay.
    model_config = ConfigDict(extra="ignore")
    name: str
    kind: Literal["ignored"] = "ignored"
    reason: str | None = Field(default=None, exclude_if=lambda reason: not reason)


class Classes(_Strict):
    name: str
    kind: Literal["class"] = "class"
    classes: tuple[str, ...] = Field(min_length=2)

    @model_validator(mode="after")
    def _distinct(self) -> Self:
        _check_distinct("class", self.classes)
        return self


class Schema(_Strict):
    """A table has `columns`; a Hugging Face model reads `text` or `images` instead.

    A file may leave the target and the text among the columns, for a run's flags to choose.
    """

    format: int = FORMAT
    target: Annotated[Classes | Number, Field(discriminator="kind")] | None = None
    text: str | None = None
    images: bool = Field(default=False, exclude_if=lambda images: not images)
    columns: tuple[Annotated[Number | Category | Ignored, Field(discriminator="kind")], ...] = ()

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.format != FORMAT:
            raise ValueError(f"it has format {self.format}, but this peerfl reads {FORMAT}")
        if self.target and self.target.kind == "date":
            raise ValueError("the target must be a class or a number")
        if self.text is not None and self.features:
            raise ValueError("a model reads either `text` or `columns`, not both")
        _check_distinct("column", [*self.inputs, *([self.target.name] if self.target else [])])
        return self

    @property
    def features(self) -> list[Number | Category]:
        return [column for column in self.columns if not isinstance(column, Ignored)]

    @property
    def inputs(self) -> list[str]:
        """The names of the columns that the model reads."""
        return [column.name for column in self.features] if self.text is None else [self.text]

    @property
    def width(self) -> int:
        return sum(column.width for column in self.features)

    @property
    def classes(self) -> tuple[str, ...]:
        return self.target.classes if isinstance(self.target, Classes) else ()

    @property
    def outputs(self) -> tuple[str, ...]:
        """A name for each of the model's outputs. A language model has none."""
        return self.classes or ((self.target.name,) if self.target else ())

    def digest(self) -> str:
        """Of what shapes the model. The names of the text and the target may differ by site."""
        target = self.target and self.target.model_dump(exclude={"name", "classes", *NOTATION})
        content = [target, [column.model_dump(exclude=NOTATION) for column in self.features]]
        return hashlib.sha256(key(json.dumps(content, ensure_ascii=False)).encode()).hexdigest()

    def save(self, path: Path) -> None:
        content = json.dumps(self.model_dump(mode="json"), indent=2, ensure_ascii=False)
        write_atomically(path, content + "\n")

    def is_in(self, path: Path) -> bool:
        """Whether the file holds this very schema, so that saving it there loses nothing."""
        try:
            return json.loads(read_text(path)) == self.model_dump(mode="json")
        except (ValueError, RecursionError):
            return False

    @classmethod
    def load(cls, path: Path) -> Self:
        text = read_text(path)
        try:
            return cls.model_validate(json.loads(text, object_pairs_hook=_unique_keys))
        except ValidationError as errors:
            error = errors.errors()[0]
            place = ".".join(map(str, error["loc"])) or "not a schema"
            message = f"{place}: {error['msg'].removeprefix('Value error, ')}"
        except (ValueError, RecursionError) as error:
            message = f"not valid JSON: {error}"
        raise InputError(f"{path}: {message}")


def _check_distinct(what: str, names: Iterable[str], fold: Callable[[str], str] = key) -> None:
    for name, count in Counter(map(fold, names)).items():
        if count > 1:
            raise ValueError(f"the {what} {name!r} is listed {count} times")


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    _check_distinct("key", (name for name, _ in pairs))
    return dict(pairs)
