"""What a schema may show of a table: only what rests on many rows, of several people."""

import math
import re
from bisect import bisect_left
from typing import Literal

import numpy as np

from peerfl.data.files.people import (
    EMAIL,
    MIN_PEOPLE,
    People,
    are_names_or_codes,
    holds_people,
    may_name_people,
    names_people,
)
from peerfl.data.files.schema import UNSCALED, Category, Number, Schema
from peerfl.data.files.table import Column, Table

MIN_ROWS = 10  # behind a mean, or a category that has under a tenth of the rows
_LONG_NUMBER = re.compile(r"(\d[ ()./-]*){5}")  # a telephone, an account, a birthday or a sum


class Disclosure:
    """The values and statistics of one table that may be shared."""

    def __init__(self, table: Table) -> None:
        self.table, self._people, self._traits = table, People.of(table), People.of_traits(table)
        self.identifying = [each.name for each in (*self._people.columns, *self._traits.columns)]
        self.unscaled: list[str] = []  # the columns that had no statistics to show

    def common_values(self, column: Column, rows: dict[str, np.ndarray]) -> list[str]:
        """Those of the column's values that a schema may list."""
        if may_name_people(column):
            return []
        fewest = min(MIN_ROWS, len(column.codes) / 10)
        return [
            name
            for name, own in rows.items()
            if len(own) >= fewest
            and not (EMAIL.search(name) or _LONG_NUMBER.search(name))
            and self._count(column, own) >= MIN_PEOPLE
        ]

    def number(self, column: Column, values: np.ndarray, kind: Literal["number", "date"]) -> Number:
        if not (scaling := self._scaling(column, values)):
            self.unscaled.append(column.name)
        mean, std = scaling or UNSCALED[kind]
        return Number(name=column.name, kind=kind, mean=mean, std=std)

    def _count(self, column: Column, rows: np.ndarray, but: Column | None = None) -> int:
        """The people behind some of a column's rows. Rows that agree in a trait are one's."""
        if self._traits.count(rows, 2, but=column) < 2:
            return 1
        return self._people.count(rows, but=but)

    def _scaling(self, column: Column, values: np.ndarray) -> tuple[float, float] | None:
        """A rounded mean and deviation that nobody dominates, or None if too few are behind them.

        A value that most rows share has the mean 0, and its order of magnitude as the deviation.
        """
        rows = np.argsort(values)[: np.count_nonzero(~np.isnan(values))]
        if len(rows) < MIN_ROWS or self._count(column, rows) < MIN_PEOPLE:
            return None
        low, high = sorted(values[self._edge(column, order)] for order in (rows, rows[::-1]))
        if low == high:
            if 2 * np.count_nonzero(values == low) <= len(values):
                return None
            return 0.0, 10.0 ** math.ceil(math.log10(abs(low) or 1))
        margin = (high - low) / 2
        known = values[rows].clip(low - margin, high + margin)
        weights = self._weights(column, values, rows)
        mean = np.average(known, weights=weights)
        std = margin * math.sqrt(np.average(((known - mean) / margin) ** 2, weights=weights))
        # So coarse that the difference of two schemas does not give a row's value away.
        digits = int(round(weights.sum()) >= 100) - math.floor(math.log10(std))
        return round(float(mean), digits) + 0.0, round(std, digits)  # -0.0 would show a sign

    def _edge(self, column: Column, rows: np.ndarray) -> int:
        """The first row of the fifth person, or of the third in a small table."""
        rank = MIN_PEOPLE if self._people.count(rows, 4 * MIN_PEOPLE) == 4 * MIN_PEOPLE else 3
        places = range(len(rows))
        return rows[bisect_left(places, rank, key=lambda n: self._count(column, rows[: n + 1]))]

    def _weights(self, column: Column, values: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Of the sorted rows. A value that a few people repeat counts once for each of them."""
        weights = self._people.weights(rows)
        _, starts, counts = np.unique(values[rows], return_index=True, return_counts=True)
        heavy = counts >= max(MIN_PEOPLE, len(rows) / 50)
        for start, count in zip(starts[heavy], counts[heavy], strict=True):
            same = slice(start, start + count)
            if (found := self._count(column, rows[same], but=column)) < MIN_PEOPLE:
                weights[same] = np.minimum(weights[same], found / count)
        return weights


def columns_that_list_people(schema: Schema) -> list[str]:
    """What the schema alone shows to be personal, as in one that an earlier release made."""
    return [
        column.name
        for column in schema.columns
        if isinstance(column, Category) and column.categories and _lists_people(column)
    ]


def _lists_people(column: Category) -> bool:
    name, listed = column.name, column.categories
    return (
        holds_people(name, listed)
        or (names_people(name, listed) and are_names_or_codes(listed))
        or any(map(EMAIL.search, listed))
    )
