"""A table's cells as the numbers that a schema prescribes."""

import logging
import math
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain

import numpy as np

from peerfl.data.files import cells
from peerfl.data.files.schema import Category, Classes, Number, Schema
from peerfl.data.files.table import Table
from peerfl.errors import unknown

LINEAR_RANGE = 5  # standard deviations
_warn_once = cache(logging.getLogger("peerfl").warning)


@dataclass(frozen=True)
class Features:
    """Rows of a table. Categories are spread into one-hot vectors a batch at a time."""

    numbers: np.ndarray  # scaled, with NaN for a gap
    places: np.ndarray  # of the ones in the row's vector
    width: int

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        """The scaled numbers, their missing-value marks, then each category's one-hot vector."""
        numbers, count = self.numbers[rows], self.numbers.shape[1]
        vectors = np.zeros((len(rows), self.width), np.float32)
        vectors[:, :count] = np.nan_to_num(numbers)
        vectors[:, count : 2 * count] = np.isnan(numbers)
        np.put_along_axis(vectors, self.places[rows], 1, axis=1)
        return vectors


def features(table: Table, schema: Schema) -> Features:
    numeric = [column for column in schema.features if isinstance(column, Number)]
    categorical = [column for column in schema.features if isinstance(column, Category)]
    scaled = np.empty((len(table), len(numeric)), np.float32)
    for i, column in enumerate(numeric):
        values = (dates if column.kind == "date" else numbers)(table, column.name)
        scaled[:, i] = _soft_clip((values - column.mean) / column.std)
    places, start = np.empty((len(table), len(categorical)), np.int32), 2 * len(numeric)
    for i, each in enumerate(categorical):
        slots = table.convert(table.column(each.name), _slots(each), np.int32)
        if each.categories and slots.any() and slots[slots > 0].min() > len(each.categories):
            _warn_once(
                f"{table.path}: the schema lists none of the values in {each.name!r}; "
                "does this file spell them differently?"
            )
        places[:, i] = start + slots
        start += each.width
    return Features(scaled, places, schema.width)


def targets(table: Table, target: Classes | Number) -> np.ndarray:
    """Class ids, or standardised numbers."""
    if isinstance(target, Number):
        values = numbers(table, target.name, gaps=False)
        return ((values - target.mean) / target.std).astype(np.float32)
    ids = {cells.key(name): i for i, name in enumerate(target.classes)}

    def class_id(cell: str) -> int:
        if cells.key(cell) in ids:
            return ids[cells.key(cell)]
        if cells.is_gap(cell):
            raise ValueError(_no_target(cell))
        refusal = unknown("class", cell[:60], target.classes)
        raise ValueError(f"{refusal} (--classes or the schema lists the classes)")

    return table.convert(table.column(target.name), class_id, np.int64)


def numbers(table: Table, name: str, gaps: bool = True) -> np.ndarray:
    column = table.column(name)
    mark = cells.decimal_mark(column.values)
    if mark is None and any("." in cell or "," in cell for cell in column.values):
        everything = chain.from_iterable(other.values for other in table.columns.values())
        mark = cells.decimal_mark(everything)
    return table.convert(column, partial(_number, mark=mark, gaps=gaps), np.float64)


def dates(table: Table, name: str) -> np.ndarray:
    return table.convert(table.column(name), cells.days, np.float64)


def _number(cell: str, mark: str | None, gaps: bool) -> float:
    value = cells.number(cell, mark)
    if math.isnan(value) and not gaps:
        raise ValueError(_no_target(cell))
    return value


def _no_target(cell: str) -> str:
    return f"the target is missing ({cell!r}); fill it in or remove the row"


def _soft_clip(scaled: np.ndarray) -> np.ndarray:
    """Logarithmic far out, since the scaling comes from one site and another's may be wider."""
    inside = scaled.clip(-LINEAR_RANGE, LINEAR_RANGE)
    return inside + np.sign(scaled) * np.log1p(np.abs(scaled - inside))


def bucket(name: str, buckets: int) -> int:
    """Where a value that the schema does not list goes, by its key."""
    return zlib.crc32(name.encode()) % buckets


def _slots(column: Category) -> Callable[[str], int]:
    known = dict.fromkeys(cells.GAPS, 0)
    known |= {cells.key(name): slot for slot, name in enumerate(column.categories, 1)}

    def slot(cell: str) -> int:
        name = cells.key(cell)
        return known.get(name, 1 + len(column.categories) + bucket(name, column.buckets))

    return slot
