"""Which cells of a column are one value, however they are spelt."""

import unicodedata
import zlib
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from peerfl.data.files import cells
from peerfl.data.files.cells import LONGEST_CODE, identity
from peerfl.data.files.table import Column

COMMON = 3  # rows, from which a spelling is no slip


def rows_by_value(column: Column) -> dict[str, np.ndarray]:
    """The rows that hold each value, under its commonest spelling. The commonest value is first."""
    counts = np.bincount(column.codes).tolist()
    meanings, names = _meanings(column, counts), dict[object, str]()
    for code in sorted(range(len(counts)), key=lambda i: (-counts[i], column.values[i])):
        names.setdefault(meanings[code], unicodedata.normalize("NFC", column.values[code].strip()))
    places = {meaning: place for place, meaning in enumerate(names)}
    codes = np.array([places[meaning] for meaning in meanings], np.int32)[column.codes]
    groups = np.split(np.argsort(codes, kind="stable"), np.bincount(codes).cumsum()[:-1])
    found = {
        names[each]: rows for each, rows in zip(names, groups, strict=True) if each is not None
    }
    return dict(sorted(found.items(), key=lambda item: (-len(item[1]), cells.key(item[0]))))


def _meanings(column: Column, counts: list[int]) -> Sequence[object]:
    """For each distinct cell, something that is equal for one value, and None for a gap."""
    values = column.values
    if cells.are_yes_or_no(values):
        return list(map(cells.truth, values))
    keys = list(map(cells.key, values))
    common: defaultdict[str, set[str]] = defaultdict(set)
    for value, name, count in zip(values, keys, counts, strict=True):
        if count >= COMMON:
            common[name].add(identity(value))
    gaps, words = cells.GAPS & set(keys), set(keys) - cells.GAPS
    if len(gaps) > 1 and all(len(word) <= LONGEST_CODE for word in words):
        gaps -= {"na", "-"} & common.keys()  # North America, or a negative test
    apart = {name for name in common if len(common[name]) > 1 and words != {"m", "f"}}
    return [
        None if name in gaps else (identity(value),) if name in apart else name
        for value, name in zip(values, keys, strict=True)
    ]


class Vocabulary:
    """Finds a cell among a schema's categories or classes."""

    def __init__(self, names: Sequence[str]) -> None:
        self._exact = {identity(name): place for place, name in enumerate(names)}
        self._folded = _unique(list(map(cells.key, names)))
        # Beside other values, 1 or F need not say yes or no.
        self._is_yes_or_no = cells.are_yes_or_no(names)
        self._truths = _unique(list(map(self._truth, names)))

    def _truth(self, cell: str) -> bool | None:
        return cells.truth(cell) if self._is_yes_or_no or len(cells.key(cell)) > 1 else None

    def find(self, cell: str) -> int | None:
        place = self._exact.get(identity(cell), self._folded.get(cells.key(cell)))
        return self._truths.get(self._truth(cell)) if place is None else place


def _unique(items: Sequence[object]) -> dict[object, int]:
    counts = Counter(items)
    return {item: i for i, item in enumerate(items) if counts[item] == 1 and item is not None}


def bucket(cell: str, buckets: int) -> int:
    """Where a value that the schema does not list goes."""
    return zlib.crc32(cells.key(cell).encode()) % buckets
