"""Where a site's file disagrees with the schema, which was made from other rows."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from peerfl.data.files import cells
from peerfl.data.files.schema import BUCKETS, MAX_CATEGORIES, Category, Number, Schema
from peerfl.data.files.table import Column

LINEAR_RANGE = 5  # standard deviations, within which a number reaches the model as it is
SHIFTED = 2  # standard deviations, between two sites' means
SMALLER = 30  # times, as another unit would make a number
ENOUGH = 10  # rows, from which an odd column is no chance
SHOWN = 5  # values
COMPARED = 10_000  # rows, in the search for a copy of the target
MEANINGS = {
    "empty": "is empty",
    "far": "is mostly far outside the schema's range; is it in another unit?",
    "shifted": "lies well away from the schema's mean; is it in another unit?",
    "dated": "mostly holds dates far from the schema's",
    "unknown": "mostly holds values that the schema does not list; are they spelt differently?",
    "new": "holds some values that the schema does not list",
    "merged": "has several spellings of a value, which are read as one",
    "copy": "is a copy of the target, so the model will learn nothing else; --ignore it",
    "lacking": "lacks some of the classes",
}
SPOILING = ("empty", "far", "unknown")  # the kinds that can make predictions unfounded


class Disagreement(NamedTuple):
    column: str
    kind: str  # of `MEANINGS`
    detail: str = ""  # it may quote cells, so it is shown at the site and never stored
    spoils: bool = False  # whether predictions would be unfounded

    @property
    def meaning(self) -> str:
        return f"the column {self.column!r} {MEANINGS[self.kind]}"

    def __str__(self) -> str:
        return f"{self.meaning} ({self.detail})" if self.detail else self.meaning


class Fit:
    """Adds up over a file's batches."""

    def __init__(self) -> None:
        self._counts: defaultdict[Number | Category, Counter[str]] = defaultdict(Counter)
        self._sums: defaultdict[Number, float] = defaultdict(float)
        self._spellings: defaultdict[Category, dict[str, int]] = defaultdict(dict)  # their slots

    def add_numbers(self, column: Number, values: np.ndarray, scaled: np.ndarray) -> None:
        sizes, filled = np.abs(values), ~np.isnan(values)
        masks = {
            "filled": filled,
            "far": np.abs(scaled) > LINEAR_RANGE,
            "zero": sizes == 0,
            "small": sizes < abs(column.mean) / SMALLER,
        }
        counts = {name: int(np.count_nonzero(mask)) for name, mask in masks.items()}
        self._counts[column].update(counts, rows=len(values))
        self._sums[column] += float(values.sum(where=filled))

    def add_categories(self, column: Category, own: Column, slots: np.ndarray) -> None:
        rows, listed = np.bincount(own.codes), len(column.categories)
        filled, unknown = int(rows[slots > 0].sum()), int(rows[slots > listed].sum())
        self._counts[column].update(rows=len(own.codes), filled=filled, unknown=unknown)
        seen = self._spellings[column]
        for code in np.argsort(-rows, kind="stable")[: 2 * MAX_CATEGORIES]:
            if slots[code] and len(seen) < 4 * MAX_CATEGORIES:
                seen[own.values[code].strip()] = int(slots[code])

    def disagreements(self) -> Iterator[Disagreement]:
        for column, counts in self._counts.items():
            if not counts["filled"]:
                is_usual = isinstance(column, Number) and not column.is_scaled
                spoils = counts["rows"] >= ENOUGH and not is_usual
                yield Disagreement(column.name, "empty", spoils=spoils)
            elif isinstance(column, Category):
                yield from self._of_categories(column, counts)
            elif column.is_scaled:
                yield from self._of_numbers(column, counts)

    def _of_numbers(self, column: Number, counts: Counter[str]) -> Iterator[Disagreement]:
        filled, mean = counts["filled"], self._sums[column] / counts["filled"]
        # Another unit can leave numbers within a few deviations of the mean, but all near zero.
        small, nonzero = counts["small"] - counts["zero"], filled - counts["zero"]
        is_small = abs(column.mean) > column.std and 2 * small > nonzero >= ENOUGH
        is_far = 2 * counts["far"] > filled or is_small
        if column.kind == "date":  # later rows are what a model is for
            yield from [Disagreement(column.name, "dated")] if is_far else []
        elif is_far or (filled >= ENOUGH and abs(mean - column.mean) > SHIFTED * column.std):
            detail = f"mean {mean:.4g}, against {column.mean:g} ± {column.std:g}"
            spoils = is_far and filled >= ENOUGH
            yield Disagreement(column.name, "far" if is_far else "shifted", detail, spoils)

    def _of_categories(self, column: Category, counts: Counter[str]) -> Iterator[Disagreement]:
        listed, by_slot = len(column.categories), defaultdict(list)
        for spelling, slot in self._spellings[column].items():
            by_slot[min(slot, listed + 1)].append(spelling)
        unknown = by_slot.pop(listed + 1, [])
        if merged := [each for each in by_slot.values() if _differ(each)]:
            yield Disagreement(column.name, "merged", _quoted(merged[0]))
        # A schema that withheld values of its own has more buckets, and expects unlisted ones.
        is_complete = column.buckets <= BUCKETS[0] and listed < MAX_CATEGORIES
        share = counts["unknown"] / counts["filled"]
        if listed and share and (is_complete or share == 1):
            spoils = share > 0.5 and counts["filled"] >= ENOUGH and is_complete
            detail = f"{_quoted(unknown)}, in {counts['unknown']:,} of {counts['rows']:,} rows"
            yield Disagreement(column.name, "unknown" if share > 0.5 else "new", detail, spoils)


def _differ(spellings: list[str]) -> bool:
    return len(spellings) > 1 and not all(map(cells.looks_numeric, spellings))


def _quoted(values: list[str]) -> str:
    return ", ".join([repr(value[:40]) for value in values[:SHOWN]] + ["…"] * (len(values) > SHOWN))


def of_the_target(
    schema: Schema, numbers: np.ndarray, places: np.ndarray, targets: np.ndarray
) -> Iterator[Disagreement]:
    """The classes that are lacking, and the inputs that give the target away."""
    assert schema.target
    if schema.classes:
        counts = np.bincount(targets, minlength=len(schema.classes))
        if lacking := [name for name, n in zip(schema.classes, counts, strict=True) if not n]:
            yield Disagreement(schema.target.name, "lacking", _quoted(lacking))
    some = slice(None, None, math.ceil(len(targets) / COMPARED))
    columns = sorted(schema.features, key=lambda column: isinstance(column, Category))
    for column, values in zip(columns, [*numbers[some].T, *places[some].T], strict=True):
        if _is_copy(values, targets[some]):
            yield Disagreement(column.name, "copy")


def _is_copy(values: np.ndarray, targets: np.ndarray) -> bool:
    if len(targets) < 2 * ENOUGH or np.ptp(targets) == 0 or not np.ptp(values) > 0:
        return False
    if targets.dtype.kind == "f":
        return bool(abs(np.corrcoef(values, targets)[0, 1]) > 0.9999)
    distinct = len(np.unique(values))
    is_as_varied = distinct == len(np.unique(targets))
    return is_as_varied and distinct == len(np.unique(values + 1j * targets))
