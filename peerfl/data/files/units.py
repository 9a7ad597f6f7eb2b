"""The keys of a table's rows, for `--epsilon`."""

import numpy as np

from peerfl.data import units
from peerfl.data.files import cells
from peerfl.data.files.table import Column


def of_column(column: Column) -> np.ndarray:
    """By `--privacy-unit`. The rows that lack one count as one unit, since they may be."""
    names = ("" if cells.is_gap(value) else cells.key(value) for value in column.values)
    return np.asarray(units.hashed(name.encode() for name in names)[column.codes])


def of_rows(count: int, texts: list[str], *arrays: np.ndarray | None) -> np.ndarray:
    """By all that a model sees of each."""
    keys = units.hashed(map(str.encode, texts)) if texts else np.zeros(count, np.uint64)
    for array in arrays:
        for column in () if array is None else array.reshape(count, -1).T:
            keys = units.mixed(keys, np.ascontiguousarray(column).view(f"u{column.itemsize}"))
    return units.each_its_own(keys)
