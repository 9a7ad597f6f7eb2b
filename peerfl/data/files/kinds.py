"""What one input column holds: numbers, dates, categories, or nothing that a model should see."""

import re
from collections import Counter
from collections.abc import Collection
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from peerfl.data.files import cells
from peerfl.data.files.categories import bucket, rows_by_value
from peerfl.data.files.dates import dates, is_a_date, order_of
from peerfl.data.files.disclosure import Disclosure
from peerfl.data.files.numbers import numbers, with_notation
from peerfl.data.files.people import MIN_PEOPLE, are_emails, words_of
from peerfl.data.files.schema import (
    BUCKETS,
    IDENTIFIER,
    MAX_CATEGORIES,
    Category,
    Ignored,
    Number,
)
from peerfl.data.files.table import Column
from peerfl.errors import InputError

FEW = 20  # distinct values, up to which whole numbers may be labels
MOSTLY = 0.8  # of a column's cells are dates, so that the others are bad cells
FEW_WORDS = 3  # distinct ones among numbers, which then stand for gaps
BUCKETS_PER_VALUE = 20  # so that one value in 20 shares its bucket, at most
_IDENTIFIER = re.compile(r"(.* )?(id|uuid|guid)|index|unnamed \d+|index level \d+|row( n\w+)?")
_TIME = re.compile(r"\b(year|month|week|day|hour)s?\b")  # which may count up and yet matter
_PERSONS_NUMBER = re.compile(r"(patient|person|customer|client|subject|record) ?(id|no|nr|number)")


def describe(
    column: Column, whole: Column, shown: Disclosure, is_alone: bool
) -> Number | Category | Ignored:
    """`column` is in the sample that `shown` has, and `whole` has all the file's rows.

    The only input of a table is meant as one, even if it counts the rows.
    """
    name, filled = column.name, column.filled()
    if not filled:
        return Ignored(name=name, reason="empty")
    is_varied = 2 * len(filled) > filled.total()
    if names_an_identifier(name) and (is_varied or (len(filled) > FEW and is_numeric(filled))):
        return Ignored(name=name, reason=IDENTIFIER)
    if len(filled) > FEW and are_emails(islice(filled, 10 * FEW)):
        return Ignored(name=name, reason=IDENTIFIER)
    sample = [cell for cell in islice(filled, FEW) if not cells.has_no_value(cell)]
    if sum(map(is_a_date, sample)) > MOSTLY * len(sample):
        order = order_of(shown.table, column)
        scaled = shown.number(column, dates(shown.table, name, order), "date")
        return scaled.model_copy(update={"order": order})
    if column.holds_numbers or is_numeric(filled):
        values = _numbers(column, shown)
        if not (is_alone or _TIME.search(words_of(name))) and _counts_rows(values):
            return Ignored(name=name, reason=IDENTIFIER)
        return with_notation(shown.table, shown.number(column, values, "number"))
    if is_varied and len(filled) > FEW and _is_varied(whole):
        is_text = 2 * sum(len(cell.split()) > 1 for cell in sample) > len(sample)
        return Ignored(name=name, reason="free text" if is_text else IDENTIFIER)
    return category(column, shown)


def names_an_identifier(name: str) -> bool:
    return bool(_IDENTIFIER.fullmatch(words_of(name)) or _PERSONS_NUMBER.fullmatch(words_of(name)))


def _is_varied(whole: Column) -> bool:
    """A sample cannot tell this, where thousands of categories each have many rows."""
    if pa.types.is_nested(whole.data.type):
        return True
    return bool(2 * len(pc.unique(whole.data)) > len(whole.data) - whole.data.null_count)


def is_numeric(filled: Counter[str]) -> bool:
    """A stray word among numbers is a bad cell. Common ones, like `4+` or `PC 175`, make text."""
    words = [n for c, n in filled.items() if not (cells.looks_numeric(c) or cells.has_no_value(c))]
    padded = any(cell[0] == "0" and cell[1:].isdecimal() for cell in filled)
    if padded and len(set(map(len, filled))) == 1:  # as postcodes are
        return False
    is_common = sum(words) > max(2, filled.total() / 20)
    if is_common and (len(filled) <= FEW or len(words) > FEW_WORDS):
        return False
    return 2 * len(words) < len(filled) and any(map(cells.looks_numeric, filled))


def _numbers(column: Column, shown: Disclosure) -> np.ndarray:
    try:
        return numbers(shown.table, column.name)
    except InputError as error:
        advice = "; mend the cell, or else give --ignore, or `peerfl schema --categories`"
        raise InputError(f"{error}{advice * ('--decimal' not in str(error))}") from None


def _counts_rows(values: np.ndarray) -> bool:
    """Whole numbers that never repeat, though by chance they would; or sorted serial numbers."""
    known = values[~np.isnan(values)]
    if len(known) <= FEW or (known % 1).any() or len(np.unique(known)) < len(known):
        return False
    expected_repeats, steps = len(known) ** 2 / (2 * np.ptp(known)), np.diff(known)
    is_serial = known.min() >= 1e5 and known.max() < 2 * known.min()
    return bool(expected_repeats > 10 or (is_serial and abs(np.sign(steps).sum()) == len(steps)))


def could_be_labels(column: Column) -> bool:
    """Whether the column holds a few whole numbers that repeat."""
    if len(column.values) > 10 * FEW:
        return False
    distinct = set(map(cells.key, column.filled()))
    few = 0 < len(distinct) <= min(FEW, max(2, len(column.codes) / 2))
    return few and all(name.removeprefix("-").isdecimal() for name in distinct)


def category(column: Column, shown: Disclosure) -> Category:
    rows = rows_by_value(column)
    listed = shown.common_values(column, dict(islice(rows.items(), MAX_CATEGORIES)))
    withheld = {name for name in rows if len(rows[name]) > 1}.difference(listed)
    return Category(name=column.name, categories=in_order(listed), buckets=_buckets(withheld))


def _buckets(withheld: set[str]) -> int:
    """A few values never share one, since the model would lose much of their column."""

    def suffices(count: int) -> bool:
        apart = len({bucket(name, count) for name in withheld}) == len(
            set(map(cells.key, withheld))
        )
        roomy = count >= BUCKETS_PER_VALUE * (len(withheld) - 1)
        return roomy and (apart or len(withheld) >= 2 * MIN_PEOPLE)

    return next(filter(suffices, BUCKETS), BUCKETS[-1])


def in_order(names: Collection[str]) -> tuple[str, ...]:
    """Alphabetical, or by value for whole numbers."""
    keys = {name: cells.key(name) for name in names}
    numeric = all(key.isdecimal() for key in keys.values())
    return tuple(sorted(names, key=lambda name: (numeric * len(keys[name]), keys[name], name)))
